// Divides the elements of many tensors among threads, in one parallel region.
#pragma once

#include <algorithm>
#include <atomic>
#include <vector>

#include "cpu/step.h"
#include "cpu/threads.h"
#include "formats/blocks.h"

namespace fused::cpu {

// Lays `items`, each of which has a size, end to end, and cuts them between blocks of kBlock.
template <class Item>
class Partition {
 public:
  explicit Partition(std::span<const Item> items) : items_(items) {
    for (const Item& item : items) {
      blocks_ += blocks_in(item.size);
      elements_ += item.size;
      largest_ = std::max(largest_, item.size);
    }
  }

  // How many chunks would each be worth a thread, from 1 to `most`.
  int64_t worthwhile_chunks(int64_t most) const {
    return std::clamp<int64_t>(elements_ / kThreadGrain, 1, most);
  }

  // Cuts equal chunks, and calls visit(chunk, item, first element, end element) on each thread's
  // own copy of `visit`. Each thread has the same queue of chunks in every call, which its cache
  // may still hold. When that is empty, it steals from the queues of the next threads.
  template <class Visit>
  void for_each(int64_t chunks, int threads, const Visit& visit) const {
    const int64_t wanted = worthwhile_chunks(usable_threads(threads, largest_));
    if (wanted == 1) {
      Cursor<Visit> cursor{*this, chunks, visit};
      for (int64_t chunk = 0; chunk < chunks; ++chunk) cursor.visit_chunk(chunk);
      return;
    }
    struct alignas(64) Queue {
      std::atomic<int64_t> taken = 0;
    };
    std::vector<Queue> queues(wanted);
    auto work = [&](int64_t thread, int64_t team_size) {
      const int64_t workers = std::min(wanted, team_size);
      if (thread >= workers) return;
      Cursor<Visit> cursor{*this, chunks, visit};
      for (int64_t turn = thread; turn < thread + std::min(workers, kQueuesTried); ++turn) {
        const int64_t queue = turn % workers;
        const int64_t begin = chunks * queue / workers, end = chunks * (queue + 1) / workers;
        std::atomic<int64_t>& taken = queues[queue].taken;
        while (begin + taken.load(std::memory_order_relaxed) < end) {
          if (const int64_t chunk = begin + taken++; chunk < end) cursor.visit_chunk(chunk);
        }
      }
    };
    // The whole team starts, as in torch: a smaller one would make OpenMP resize the shared pool.
    run_on_threads(
        threads,
        [](void* data, int thread, int size) {
          (*static_cast<decltype(work)*>(data))(thread, size);
        },
        &work);
  }

 private:
  // In a large team, looking at every queue would take longer than a small step.
  static constexpr int64_t kQueuesTried = 4;

  // One thread's place among the items. It saves a search, as chunks nearly always come in order.
  template <class Visit>
  struct Cursor {
    const Partition& all;
    int64_t chunks;
    Visit visit;
    size_t index = 0;
    int64_t passed = 0;  // blocks before that item

    void visit_chunk(int64_t chunk) {
      const int64_t begin = all.blocks_ * chunk / chunks, end = all.blocks_ * (chunk + 1) / chunks;
      if (begin < passed) index = passed = 0;
      for (; index < all.items_.size(); ++index) {
        const Item& item = all.items_[index];
        const int64_t from = std::max<int64_t>(begin - passed, 0) * kBlock;
        const int64_t to = std::min((end - passed) * kBlock, item.size);
        if (from < to) visit(chunk, item, from, to);
        if (to < item.size) return;
        passed += blocks_in(item.size);
      }
    }
  };

  std::span<const Item> items_;
  int64_t blocks_ = 0, elements_ = 0, largest_ = 0;
};

}  // namespace fused::cpu
