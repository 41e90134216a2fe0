// Converts between values and their stored form: codes with scales, or weights with master bits.
#pragma once

#include "bindings/devices.h"
#include "bindings/view.h"

namespace fused::bindings {

inline void convert(Conversion::Direction direction, py::handle values, py::handle stored,
                    py::handle auxiliary) {
  View plain, narrow, second;
  bool fit = plain.read(values) && narrow.read(stored) && second.read(auxiliary) &&
             has_kernels(narrow.device()) && narrow.is_dense() && plain.lines_up_with(narrow) &&
             second.format() == Format::kInt16 && second.device() == narrow.device();
  if (fit && is_coded(narrow.format())) {
    const bool takes_float32 =
        direction == Conversion::kEncode && plain.format() == Format::kFloat32;
    fit = (plain.format() == Format::kBfloat16 || takes_float32) && second.is_dense() &&
          second.size() == blocks_in(narrow.size());
  } else if (fit) {
    fit = narrow.format() == Format::kBfloat16 && plain.format() == Format::kFloat32 &&
          second.lines_up_with(narrow);
  }
  if (!fit) throw py::value_error("the tensors of a conversion do not fit each other");
  convert_on(narrow.device(), {direction, narrow.format(), plain.format(), plain.data(),
                               narrow.data(), static_cast<int16_t*>(second.data()), narrow.size()});
}

}  // namespace fused::bindings
