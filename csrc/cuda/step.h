#pragma once

#include "core/conversion.h"
#include "core/norm.h"
#include "core/work.h"

namespace fused::cuda {

// Queues the tasks on `stream`, whose device must be current. Never copies, allocates or waits.
void step(Tasks tasks, Passes passes, void* stream);

void convert(const Conversion& conversion, void* stream);

// Queues the adding of the gradients' squares to `parts`, of which there are kNormParts.
// `in_double` forbids partial sums in float.
void add_squares(std::span<const Gradient> gradients, bool in_double, double* parts, void* stream);

}  // namespace fused::cuda
