// The launch tables. They travel in the kernel arguments, so a step needs no copy to the device,
// and a captured graph owns its own.
#pragma once

#include "core/work.h"

namespace fused::cuda {

// Every byte of a table is sent with each launch, so small models get a small one.
inline constexpr int kSmallTable = 48, kLargeTable = 496, kExtendedTable = 256;
inline constexpr int kRuleTable = 160;
inline constexpr int kSettingsPerTable = 5;
inline constexpr size_t kArgumentLimit = 32764;  // since CUDA 12.1

// A Task, packed.
struct Entry {
  Arrays arrays;
  void* count;
  uint64_t size : 48;
  uint64_t settings : 8;  // index into the table's
  uint64_t count_source : 7;
  uint64_t fresh : 1;
  uint32_t first_block;

  FUSED_INLINE OptionalState optional_or_none() const { return {}; }
  FUSED_INLINE const RuleState* rule_state_or_none() const { return nullptr; }
  FUSED_INLINE Count step_count() const { return {count, static_cast<Source>(count_source)}; }
};

struct ExtendedEntry : Entry {
  OptionalState optional;

  FUSED_INLINE OptionalState optional_or_none() const { return optional; }
};

struct RuleEntry : ExtendedEntry {
  RuleState rule_state;

  FUSED_INLINE const RuleState* rule_state_or_none() const { return &rule_state; }
};

struct GradientEntry {
  const void* data;
  int64_t size;
  uint32_t first_block;
};

// Assigns its entries to blocks of threads: each block works on one slice of one entry.
template <class Item, int kMost>
struct Table {
  static constexpr int kCapacity = kMost;

  int size;
  int block_elements;
  Item entries[kCapacity];

  // Returns the number of blocks.
  uint32_t assign_blocks() {
    uint32_t blocks = 0;
    for (int i = 0; i < size; ++i) {
      entries[i].first_block = blocks;
      blocks += static_cast<uint32_t>((entries[i].size + block_elements - 1) / block_elements);
    }
    return blocks;
  }

  FUSED_INLINE const Item& entry_of(uint32_t block) const {
    int low = 0, high = size;
    while (high - low > 1) {
      const int middle = (low + high) / 2;
      if (entries[middle].first_block <= block) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return entries[low];
  }

  FUSED_INLINE int64_t begin_of(uint32_t block, const Item& entry) const {
    return static_cast<int64_t>(block - entry.first_block) * block_elements;
  }

  FUSED_INLINE int size_from(int64_t begin, const Item& entry) const {
    const int64_t left = static_cast<int64_t>(entry.size) - begin;
    return left < block_elements ? static_cast<int>(left) : block_elements;
  }
};

template <class Item, int kMost>
struct UpdateTable : Table<Item, kMost> {
  Formats formats;
  Settings settings[kSettingsPerTable];
};

using RuleTable = UpdateTable<RuleEntry, kRuleTable>;

template <int kMost>
struct CountTable {
  int size;
  Settings settings;  // of any group: they all skip the same steps
  Count counts[kMost];
};

struct NormTable : Table<GradientEntry, kLargeTable> {
  uint32_t blocks;
  bool in_double;
  double* parts;
};

static_assert(sizeof(UpdateTable<Entry, kSmallTable>) <= 4096);
static_assert(sizeof(UpdateTable<Entry, kLargeTable>) <= kArgumentLimit);
static_assert(sizeof(UpdateTable<ExtendedEntry, kExtendedTable>) <= kArgumentLimit);
static_assert(sizeof(RuleTable) <= kArgumentLimit);

}  // namespace fused::cuda
