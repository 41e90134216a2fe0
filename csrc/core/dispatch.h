// From a run-time Kind to the kernel that was compiled for it.
#pragma once

#include <array>
#include <utility>

#include "core/update.h"
#include "rules/all.h"

namespace fused {

template <class Algorithm>
constexpr bool can_keep(StateSet kept) {
  int buffer = 0;
  for (const StateKey& key : Algorithm::kState) {
    if (!contains(kept, buffer++) && key.only_with == nullptr) return false;
  }
  return kept >> buffer == 0;
}

// Holds Kernels::of<Update, Variant>() for every Kind.
template <class Function, class Kernels>
class KernelTable {
 public:
  constexpr KernelTable() : functions_(all(std::make_index_sequence<kSize>{})) {}

  Function* operator[](Kind kind) const {
    return functions_[(kind.algorithm * kStateSets + kind.kept) * kVariants + kind.variant];
  }

 private:
  static constexpr size_t kStateSets = 1 << kMaxState;
  static constexpr size_t kSize = std::tuple_size_v<Algorithms> * kStateSets * kVariants;

  template <size_t kIndex>
  static constexpr Function* one() {
    using Algorithm = std::tuple_element_t<kIndex / kVariants / kStateSets, Algorithms>;
    constexpr auto kVariant = Variant(kIndex % kVariants);
    constexpr StateSet kKept = kIndex / kVariants % kStateSets;
    if constexpr (can_keep<Algorithm>(kKept)) {
      return Kernels::template of<Update<Algorithm, kKept, RealOf<kVariant>>, kVariant>();
    } else {
      return nullptr;
    }
  }

  template <size_t... kIndex>
  static constexpr std::array<Function*, kSize> all(std::index_sequence<kIndex...>) {
    return {one<kIndex>()...};
  }

  std::array<Function*, kSize> functions_;
};

}  // namespace fused
