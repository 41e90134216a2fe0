// Launches the passes of a step.
#include "cuda/launchers.cuh"
#include "cuda/step.h"
#include "cuda/sums.cuh"

namespace fused::cuda {
namespace {

// The functions that launch take as many items as fit in their table, and return that number.
template <int kMost>
size_t launch_counts(std::span<const Count> counts, const Settings& settings, cudaStream_t stream) {
  CountTable<kMost> table = {};
  table.size = static_cast<int>(std::min<size_t>(counts.size(), kMost));
  table.settings = settings;
  std::copy_n(counts.begin(), table.size, table.counts);
  launch(count_kernel<kMost>, table, (table.size + kThreads - 1) / kThreads, stream);
  return table.size;
}

// An empty tensor has nothing to update, but its step counts.
void advance_counts(Tasks tasks, cudaStream_t stream) {
  std::vector<Count> counts;
  counts.reserve(tasks.size());
  for (const Task& task : tasks) {
    for (const Count& count : {task.count, task.optional->average_count}) {
      if (count.source != Source::kValue) counts.push_back(count);
    }
  }
  for (std::span<const Count> rest = counts; !rest.empty();) {
    const auto launch_some =
        rest.size() <= kSmallTable ? launch_counts<kSmallTable> : launch_counts<kLargeTable>;
    rest = rest.subspan(launch_some(rest, *tasks.front().settings, stream));
  }
}

template <class Kernel>
size_t launch_reduce(Kernel kernel, Batch batch, cudaStream_t stream) {
  RuleTable table = {};
  pack(batch, table);
  table.block_elements = kSumSpan;
  const uint32_t blocks = table.assign_blocks();
  launch(kernel, table, blocks, stream);
  return table.size;
}

struct ReduceLaunchers {
  using Kernel = Launcher;

  template <class Update, class Row>
  static Kernel kernel() {
    if constexpr (Update::kSums == 0) {
      return nullptr;
    } else {
      return [](Batch batch, cudaStream_t stream) {
        return launch_reduce(reduce_kernel<Update, typename Row::KernelFormats>, batch, stream);
      };
    }
  }
};

template <class BackEnd>
void launch_by_kind(Tasks tasks, cudaStream_t stream) {
  launch_by_key(tasks, &Task::kind, [&](Batch batch) {
    return Kernels::find<BackEnd>(batch.front()->kind)(batch, stream);
  });
}

// Launches a kernel that gives each task, even an empty one, a thread or a block of threads.
template <class Kernel>
void launch_for_each_task(Kernel kernel, bool takes_a_block, Tasks tasks, cudaStream_t stream) {
  static_assert(kRuleTable <= kThreads);
  std::vector<const Task*> all;
  for (const Task& task : tasks) all.push_back(&task);
  for (Batch rest = all; !rest.empty();) {
    RuleTable table = {};
    pack(rest, table);
    launch(kernel, table, takes_a_block ? table.size : 1, stream);
    rest = rest.subspan(table.size);
  }
}

template <class Algorithm>
void launch_before_update(Tasks tasks, cudaStream_t stream) {
  advance_counts(tasks, stream);
  if constexpr (kScalarsOf<Algorithm> != 0)
    launch_for_each_task(scalar_kernel<Algorithm>, false, tasks, stream);
  if constexpr (Algorithm::kSums != 0) {
    launch_by_kind<ReduceLaunchers>(tasks, stream);
    launch_for_each_task(total_kernel<Algorithm::kSums>, true, tasks, stream);
  }
}

}  // namespace

void step(Tasks tasks, Passes passes, void* stream_handle) {
  const auto stream = static_cast<cudaStream_t>(stream_handle);
  if (tasks.empty()) return;
  if (passes != Passes::kAfterSums) {
    with_algorithm(tasks.front().kind.algorithm, [&](auto algorithm) {
      launch_before_update<decltype(algorithm)>(tasks, stream);
    });
  }
  if (passes != Passes::kUpToSums) launch_by_kind<Launchers<true>>(tasks, stream);
}

}  // namespace fused::cuda
