// The work on gradients alone: zero_grad, and their norm.
#pragma once

#include "bindings/torch_api.h"

namespace fused::bindings {

// Sets every gradient to None.
void drop_grads(py::handle groups);

// Zeroes the plain, dense gradients on the CPU that are too small for threads. Returns the rest.
py::list zero_small_grads(py::handle groups);

// Returns the gradients of all parameters but the DTensors, the DTensors themselves, and whether
// any parameter is float64 or complex128.
py::tuple sort_for_norm(py::handle params);

// Adds the squares of the plain, dense gradients on its device to `parts`, and returns the rest.
// On a GPU there are kNormParts, for the caller to sum; on the CPU there is one.
// `in_double` forbids partial sums in float.
py::list add_squares(const py::list& grads, py::handle parts, bool in_double);

}  // namespace fused::bindings
