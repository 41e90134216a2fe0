#pragma once

#include "core/conversion.h"
#include "core/norm.h"
#include "core/work.h"

namespace fused::cpu {

// Less work than this, in elements, does not repay waking a thread.
inline constexpr int64_t kThreadGrain = 16384;

void step(Tasks tasks, Passes passes, int threads);

void convert(const Conversion& conversion, int threads);

// Adds the squares of the gradients to `total`. `in_double` forbids partial sums in float.
void add_squares(std::span<const Gradient> gradients, bool in_double, double* total, int threads);

}  // namespace fused::cpu
