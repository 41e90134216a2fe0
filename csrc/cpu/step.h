#pragma once

#include "core/work.h"

namespace fused::cpu {

// Less work than this, in elements, does not repay waking a thread.
inline constexpr int64_t kThreadGrain = 16384;

void step(Tasks tasks, int threads);

// Adds the squares of the gradients to `total`.
void add_squares(std::span<const Gradient> gradients, double* total, int threads);

}  // namespace fused::cpu
