// Packs tasks into launch tables and launches them.
#include "cuda/kernel_table.h"
#include "cuda/kernels.cuh"
#include "cuda/step.h"
#include "cuda/sums.cuh"

namespace fused::cuda {
namespace {

using Batch = std::span<const Task* const>;

// A block takes some rounds of kRound elements. Longer blocks spread the cost of finding their
// tensor and its coefficients, but a small step needs short ones to reach every multiprocessor.
// That cost matters most with codes, where instructions are the limit and memory is not.
int block_elements(int64_t elements_in_launch, Formats formats) {
  constexpr int kRound = kThreads * kPacketBytes / sizeof(uint16_t);
  constexpr int64_t kBlocksWanted = 4096;
  const int64_t most_rounds = is_coded(formats.state) ? 16 : 4;
  const int64_t rounds = elements_in_launch / (kRound * kBlocksWanted);
  return static_cast<int>(std::clamp<int64_t>(rounds, 1, most_rounds) * kRound);
}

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

bool equal(const Settings& a, const Settings& b) {
  return memcmp(a.numbers, b.numbers, sizeof a.numbers) == 0 &&
         memcmp(a.sources, b.sources, sizeof a.sources) == 0;
}

// Fills the table with the first tasks of the batch, and returns the number of their elements.
template <class Item, int kMost>
int64_t pack(Batch batch, UpdateTable<Item, kMost>& table) {
  table.formats = batch.front()->kind.formats;
  int settings_used = 0;
  int64_t elements = 0;
  for (const Task* task : batch.first(std::min<size_t>(batch.size(), kMost))) {
    int slot = 0;
    while (slot < settings_used && !equal(table.settings[slot], *task->settings)) ++slot;
    if (slot == kSettingsPerTable) break;
    if (slot == settings_used) table.settings[settings_used++] = *task->settings;

    Item& entry = table.entries[table.size++];
    entry.arrays = task->arrays;
    entry.count = task->count.address;
    entry.size = task->size;
    entry.settings = slot;
    entry.count_source = static_cast<uint64_t>(task->count.source);
    entry.fresh = task->fresh;
    if constexpr (std::is_base_of_v<ExtendedEntry, Item>) entry.optional = *task->optional;
    if constexpr (std::is_same_v<RuleEntry, Item>) entry.rule_state = *task->rule_state;
    elements += task->size;
  }
  return elements;
}

template <class Table, class Kernel>
size_t launch_updates(Kernel kernel, Batch batch, cudaStream_t stream) {
  Table table = {};
  const int64_t elements = pack(batch, table);
  table.block_elements = block_elements(elements, table.formats);
  const uint32_t blocks = table.assign_blocks();
  launch(kernel, table, blocks, stream);
  return table.size;
}

template <class Update, class Row, class Item, int kMost>
size_t launch_with_table(Batch batch, cudaStream_t stream) {
  using Table = UpdateTable<Item, kMost>;
  // Coefficients that depend on sums take more than the 64 registers that four blocks leave.
  constexpr int kResidentBlocks =
      std::min(Row::resident_blocks(Update::kKept), Update::kSums != 0 ? 3 : 4);
  return launch_updates<Table>(
      update_kernel<Update, typename Row::KernelFormats, kResidentBlocks, Table>, batch, stream);
}

template <class Update, class Row>
size_t launch_row(Batch batch, cudaStream_t stream) {
  using KernelFormats = typename Row::KernelFormats;
  if constexpr (Update::kHasRuleState) {
    return launch_with_table<Update, Row, RuleEntry, kRuleTable>(batch, stream);
  } else if constexpr (!KernelFormats::kIsFixed || KernelFormats::of({}).has_optional_state()) {
    return launch_with_table<Update, Row, ExtendedEntry, kExtendedTable>(batch, stream);
  } else if (batch.size() <= kSmallTable) {
    return launch_with_table<Update, Row, Entry, kSmallTable>(batch, stream);
  } else {
    return launch_with_table<Update, Row, Entry, kLargeTable>(batch, stream);
  }
}

struct Launchers {
  using Kernel = size_t (*)(Batch, cudaStream_t);

  template <class Update, class Row>
  static Kernel kernel() {
    return launch_row<Update, Row>;
  }
};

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
  using Kernel = Launchers::Kernel;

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
  if (passes != Passes::kUpToSums) launch_by_kind<Launchers>(tasks, stream);
}

}  // namespace fused::cuda
