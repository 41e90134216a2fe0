// Packs tasks into a launch table, and launches the update kernel of their row.
#pragma once

#include "cuda/kernel_table.h"
#include "cuda/kernels.cuh"

namespace fused::cuda {

using Batch = std::span<const Task* const>;

// A block takes some rounds of kRound elements. Longer blocks spread the cost of finding their
// tensor and its coefficients, but a small step needs short ones to reach every multiprocessor.
// That cost matters most with codes, where instructions are the limit and memory is not.
inline int block_elements(int64_t elements_in_launch, Formats formats) {
  constexpr int kRound = kThreads * kPacketBytes / sizeof(uint16_t);
  constexpr int64_t kBlocksWanted = 4096;
  const int64_t most_rounds = is_coded(formats.state) ? 16 : 4;
  const int64_t rounds = elements_in_launch / (kRound * kBlocksWanted);
  return static_cast<int>(std::clamp<int64_t>(rounds, 1, most_rounds) * kRound);
}

inline bool equal(const Settings& a, const Settings& b) {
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

// Launches as many tasks of the batch as fit in one table, and returns that number.
using Launcher = size_t (*)(Batch, cudaStream_t);

// In generic.cu, which is compiled beside step.cu: the generic kernels take half of nvcc's time.
size_t launch_generic(Batch batch, cudaStream_t stream);

// The launchers of the fixed rows or of the generic ones. Only their kernels are compiled.
template <bool kOfFixedRows>
struct Launchers {
  using Kernel = Launcher;

  template <class Update, class Row>
  static Launcher kernel() {
    if constexpr (Row::KernelFormats::kIsFixed == kOfFixedRows) {
      return launch_row<Update, Row>;
    } else {
      return kOfFixedRows ? launch_generic : nullptr;
    }
  }
};

}  // namespace fused::cuda
