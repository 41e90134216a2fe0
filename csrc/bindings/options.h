// The options that fused_optim adds to a parameter group, and their ranges.
#pragma once

#include <optional>

#include "bindings/torch_api.h"
#include "formats/formats.h"

namespace fused::bindings {

struct Options {
  std::optional<double> max_grad_norm, ema_decay;
  std::optional<Format> state_format;  // kSigned8 for 8 bits
  bool master_weights, stochastic_rounding;
};

// Raises ValueError for a value that is out of range. A step does so too, since groups get edited.
Options read_options(py::handle group);

// Also refuses a flag that is not a bool, which a step takes by its truth.
void check_options(const py::dict& group);

void check_range(bool is_valid, py::handle name, py::handle value, const char* expected);

}  // namespace fused::bindings
