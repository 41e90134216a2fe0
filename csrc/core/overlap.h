// A parameter listed twice, or two that share memory, would race in one parallel pass.
#pragma once

#include <algorithm>
#include <vector>

#include "core/work.h"

namespace fused {

inline bool any_overlap(Tasks tasks) {
  if (tasks.size() < 2) return false;
  struct Range {
    uintptr_t begin, end;
  };
  std::vector<Range> ranges;
  ranges.reserve(tasks.size());
  for (const Task& task : tasks) {
    const int64_t bytes = task.size * bytes_of(task.kind.formats.param);
    // An empty parameter that is listed twice still shares its step count.
    const auto begin =
        reinterpret_cast<uintptr_t>(bytes != 0 ? task.arrays.param : task.count.address);
    if (begin != 0) ranges.push_back({begin, begin + std::max<int64_t>(bytes, 1)});
  }
  std::ranges::sort(ranges, {}, &Range::begin);
  const auto touch = [](Range a, Range b) { return a.end > b.begin; };
  return std::ranges::adjacent_find(ranges, touch) != ranges.end();
}

// Calls run(tasks) on consecutive parts, none of which overlaps itself.
template <class Run>
void in_disjoint_parts(Tasks tasks, const Run& run) {
  if (!any_overlap(tasks)) return run(tasks);
  in_disjoint_parts(tasks.first(tasks.size() / 2), run);
  in_disjoint_parts(tasks.subspan(tasks.size() / 2), run);
}

}  // namespace fused
