// One parallel region for each pass of a step, over all tensors.
#include "cpu/step.h"

#include "core/dispatch.h"
#include "cpu/partition.h"
#include "cpu/slices.h"

namespace fused::cpu {
namespace {

void advance_counts_and_scalars(Tasks tasks) {
  for (const Task& task : tasks) {
    task.count.advance();
    task.optional->average_count.advance();
  }
  with_algorithm(tasks.front().kind.algorithm, [&]<class Algorithm>(Algorithm) {
    if constexpr (kScalarsOf<Algorithm> != 0) {
      for (const Task& task : tasks)
        advance_scalars<Algorithm>(*task.settings, task.count, *task.rule_state);
    }
  });
}

// Calls visit(task, first element, end element, the thread's LastUpdate) to cover all tasks.
template <class Visit>
void in_parallel(Tasks tasks, int threads, Visit visit) {
  constexpr int kChunksPerThread = 32;
  const Partition partition(tasks);
  const int64_t workers = partition.worthwhile_chunks(threads);
  const int64_t most = workers == 1 ? 1 : workers * kChunksPerThread;
  const int64_t chunks = partition.worthwhile_chunks(most) / workers * workers;
  partition.for_each(
      chunks, threads,
      [visit, last = LastUpdate()](int64_t, const Task& task, int64_t begin, int64_t end) mutable {
        visit(task, begin, end, last);
      });
}

void update_range(const Task& task, int64_t begin, int64_t end, LastUpdate& last) {
  const UpdateKernel kernel = kernels().update(task.kind);
  const int64_t whole_end = end & -int64_t{kernel.granule};
  if (begin < whole_end) {
    const Slice slice = slice_of(task, begin, whole_end - begin);
    kernel.run(&task, &slice, &last);
  }
  if (whole_end < end) {
    const PaddedTail tail(task, whole_end, kernel.granule);
    kernel.run(&task, &tail.slice, &last);
    tail.write_back(task.settings->unscales());
  }
}

void reduce_span(const Task& task, int64_t begin, double* sums, LastUpdate& last) {
  const UpdateKernel kernel = kernels().update(task.kind);
  const int64_t end = std::min(begin + kSumSpan, task.size), whole_end = end & -int64_t{kBlock};
  if (begin < whole_end) {
    const Slice slice = slice_of(task, begin, whole_end - begin);
    kernel.reduce(&task, &slice, slice.size, &last, sums);
  }
  if (whole_end < end) {
    const PaddedTail tail(task, whole_end, kBlock);
    kernel.reduce(&task, &tail.slice, end - whole_end, &last, sums);
  }
}

void take_sums(Tasks tasks, int sums, int threads) {
  // A span belongs to the range in which it starts.
  in_parallel(tasks, threads,
              [sums](const Task& task, int64_t begin, int64_t end, LastUpdate& last) {
                for (int64_t span = spans_in(begin); span * kSumSpan < end; ++span) {
                  double* const partial = task.rule_state->partial_sums + span * sums;
                  std::fill_n(partial, sums, 0.0);
                  reduce_span(task, span * kSumSpan, partial, last);
                }
              });
  for (const Task& task : tasks) {
    const RuleState& state = *task.rule_state;
    std::fill_n(state.sums, sums, 0.0);
    for (int64_t span = 0; span < spans_in(task.size); ++span) {
      for (int s = 0; s < sums; ++s) state.sums[s] += state.partial_sums[span * sums + s];
    }
  }
}

// The first tasks, as many as the update will still find in the cache after their sums.
Tasks that_stay_in_cache(Tasks tasks, int threads) {
  constexpr int64_t kElementsPerThread = 1 << 17;
  int64_t elements = tasks.front().size;
  size_t count = 1;
  while (count < tasks.size() && (elements += tasks[count].size) <= kElementsPerThread * threads)
    ++count;
  return tasks.first(count);
}

}  // namespace

void step(Tasks tasks, Passes passes, int threads) {
  if (tasks.empty() || tasks.front().settings->skips_step()) return;  // all groups skip alike
  const auto update = [](auto&&... range) { update_range(range...); };
  if (passes != Passes::kAfterSums) advance_counts_and_scalars(tasks);
  const int sums = sums_of(tasks.front().kind.algorithm);
  if (sums == 0 || passes == Passes::kAfterSums) return in_parallel(tasks, threads, update);
  if (passes == Passes::kUpToSums) return take_sums(tasks, sums, threads);
  while (!tasks.empty()) {
    const Tasks some = that_stay_in_cache(tasks, threads);
    take_sums(some, sums, threads);
    in_parallel(some, threads, update);
    tasks = tasks.subspan(some.size());
  }
}

}  // namespace fused::cpu
