// Shares the blocks of many tensors among torch's threads, in one parallel region.
#pragma once

#include <algorithm>
#include <atomic>
#include <vector>

#include "cpu/step.h"
#include "formats/blocks.h"

// GNU OpenMP, whose threads torch uses. With a pragma, clang would start a pool of its own.
extern "C" {
void GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags);
int omp_get_num_threads();
int omp_get_thread_num();
}

namespace fused::cpu {

// The blocks of `items`, each of which has a size.
template <class Item>
class Partition {
 public:
  explicit Partition(std::span<const Item> items) : items_(items) {
    for (const Item& item : items) {
      blocks_ += blocks_in(item.size);
      elements_ += item.size;
    }
  }

  // How many pieces are each worth a thread, from 1 to `most`.
  int64_t grains(int64_t most) const {
    return std::clamp<int64_t>(elements_ / kThreadGrain, 1, most);
  }

  // Cuts the blocks into equal parts, and calls visit(part, item, first element, end element) on
  // each thread's own copy of `visit`. A thread starts on the same parts in every call, which its
  // cache may still hold, and then helps its next neighbours if they are late.
  template <class Visit>
  void for_each(int64_t parts, int threads, const Visit& visit) const {
    const int64_t useful = grains(threads);
    if (useful == 1) {
      Walk<Visit> walk{*this, parts, visit};
      for (int64_t part = 0; part < parts; ++part) walk.through(part);
      return;
    }
    struct alignas(64) Counter {
      std::atomic<int64_t> taken = 0;
    };
    std::vector<Counter> counters(useful);
    auto member = [&] {
      const int64_t own = omp_get_thread_num();
      const int64_t workers = std::min<int64_t>(useful, omp_get_num_threads());
      if (own >= workers) return;
      Walk<Visit> walk{*this, parts, visit};
      for (int64_t turn = own; turn < own + std::min(workers, kQueuesTried); ++turn) {
        const int64_t queue = turn % workers;
        const int64_t begin = parts * queue / workers, end = parts * (queue + 1) / workers;
        std::atomic<int64_t>& taken = counters[queue].taken;
        while (begin + taken.load(std::memory_order_relaxed) < end) {
          if (const int64_t part = begin + taken++; part < end) walk.through(part);
        }
      }
    };
    // The whole team starts, as in torch: a smaller one would make OpenMP resize the shared pool.
    GOMP_parallel([](void* run) { (*static_cast<decltype(member)*>(run))(); }, &member, threads, 0);
  }

 private:
  // In a large team, looking at every counter would take longer than a small step.
  static constexpr int64_t kQueuesTried = 4;

  // One thread's place among the items. Its parts nearly always come in order.
  template <class Visit>
  struct Walk {
    const Partition& all;
    int64_t parts;
    Visit visit;
    size_t index = 0;
    int64_t passed = 0;  // blocks before that item

    void through(int64_t part) {
      const int64_t begin = all.blocks_ * part / parts, end = all.blocks_ * (part + 1) / parts;
      if (begin < passed) index = passed = 0;
      for (; index < all.items_.size(); ++index) {
        const Item& item = all.items_[index];
        const int64_t from = std::max<int64_t>(begin - passed, 0) * kBlock;
        const int64_t to = std::min((end - passed) * kBlock, item.size);
        if (from < to) visit(part, item, from, to);
        if (to < item.size) return;
        passed += blocks_in(item.size);
      }
    }
  };

  std::span<const Item> items_;
  int64_t blocks_ = 0, elements_ = 0;
};

}  // namespace fused::cpu
