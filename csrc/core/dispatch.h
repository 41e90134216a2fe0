// The terms of a back end's kernel table, and the search of it for a task's kernel.
//
// A row has the members KernelFormats, which is Fixed or Generic, and Rules, which is EveryRule or
// Only. A task gets the first row that has its rule and its formats.
#pragma once

#include <array>
#include <type_traits>
#include <utility>

#include "core/update.h"
#include "rules/all.h"

namespace fused {

enum Option { kNoOption, kMasterBits, kAverage };

// A kernel whose formats are constants. The gradient has the parameter's format.
template <Format kParam, Format kState, Option kOption = kNoOption>
struct Fixed {
  using Real = std::conditional_t<kParam == Format::kFloat64, double, float>;
  static constexpr bool kIsFixed = true;

  // The formats that the kernel works with, given those of its task.
  FUSED_INLINE static constexpr Formats of(Formats = {}) {
    return {kParam, kParam, kState, kOption == kMasterBits, kOption == kAverage};
  }
  static bool accepts(Formats formats) { return formats == of(); }
};

// A kernel that reads its formats at run time, and computes in `Arithmetic`.
template <class Arithmetic>
struct Generic {
  using Real = Arithmetic;
  static constexpr bool kIsFixed = false;

  FUSED_INLINE static constexpr Formats of(Formats formats) { return formats; }
  static bool accepts(Formats formats) { return bytes_of(formats.real()) == sizeof(Real); }
};

struct EveryRule {
  template <class Algorithm>
  static constexpr bool kInclude = true;
};

template <class... Listed>
struct Only {
  template <class Algorithm>
  static constexpr bool kInclude = (std::is_same_v<Algorithm, Listed> || ...);
};

// Calls visit(algorithm) with the algorithm that has this index.
template <class Visit>
void with_algorithm(size_t index, Visit visit) {
  size_t at = 0;
  std::apply([&](auto... all) { ((at++ == index ? visit(all) : void()), ...); }, Algorithms{});
}

inline int sums_of(size_t index) {
  int sums = 0;
  with_algorithm(index, [&]<class Algorithm>(Algorithm) { sums = Algorithm::kSums; });
  return sums;
}

// Whether the set has every buffer that the algorithm always keeps, and none that it lacks.
template <class Algorithm>
constexpr bool can_keep(StateSet kept) {
  int buffer = 0;
  for (const StateKey& key : Algorithm::kState) {
    if (!contains(kept, buffer++) && key.only_with == nullptr) return false;
  }
  return kept >> buffer == 0;
}

// A task without buffers has its parameter's default state format, so other rows would never run.
template <class KernelFormats>
constexpr bool is_needed(StateSet kept) {
  const Formats formats = KernelFormats::of({});
  return kept != 0 || !KernelFormats::kIsFixed || formats.state == default_state_of(formats.param);
}

template <class... Rows>
class KernelTable {
 public:
  // Returns BackEnd::kernel<Update, Row>() for the row of `kind`. Only what this can return is
  // compiled: each row for its own rules, and for each set of buffers that they may keep.
  template <class BackEnd>
  static typename BackEnd::Kernel find(Kind kind) {
    static constexpr auto kSearches = searches<BackEnd>(std::make_index_sequence<kUpdates>{});
    return kSearches[kind.algorithm * kStateSets + kind.kept](kind.formats);
  }

 private:
  static constexpr size_t kStateSets = 1 << kMaxState;
  static constexpr size_t kUpdates = std::tuple_size_v<Algorithms> * kStateSets;

  template <class BackEnd, class Algorithm, StateSet kKept, class Row, class... Later>
  static typename BackEnd::Kernel search(Formats formats) {
    if constexpr (Row::Rules::template kInclude<Algorithm> &&
                  is_needed<typename Row::KernelFormats>(kKept)) {
      using Real = typename Row::KernelFormats::Real;
      if (Row::KernelFormats::accepts(formats))
        return BackEnd::template kernel<Update<Algorithm, kKept, Real>, Row>();
    }
    if constexpr (sizeof...(Later) != 0) {
      return search<BackEnd, Algorithm, kKept, Later...>(formats);
    } else {
      __builtin_unreachable();  // the generic rows accept all formats
    }
  }

  template <class BackEnd>
  using Search = typename BackEnd::Kernel (*)(Formats);

  template <class BackEnd, size_t kIndex>
  static constexpr Search<BackEnd> search_at() {
    using Algorithm = std::tuple_element_t<kIndex / kStateSets, Algorithms>;
    if constexpr (can_keep<Algorithm>(kIndex % kStateSets)) {
      return search<BackEnd, Algorithm, kIndex % kStateSets, Rows...>;
    } else {
      return nullptr;
    }
  }

  template <class BackEnd, size_t... kIndex>
  static constexpr std::array<Search<BackEnd>, kUpdates> searches(std::index_sequence<kIndex...>) {
    return {search_at<BackEnd, kIndex>()...};
  }
};

}  // namespace fused
