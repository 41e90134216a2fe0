#pragma once

#include "core/work.h"

namespace fused::cuda {

// Queues the tasks on `stream`, whose device must be current. Never copies, allocates or waits.
void step(Tasks tasks, void* stream);

// Queues the adding of the gradients' squares to `parts`, of which there are kNormParts.
void add_squares(std::span<const Gradient> gradients, double* parts, void* stream);

}  // namespace fused::cuda
