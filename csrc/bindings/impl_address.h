// Where a tensor's Python object keeps the address of its c10::TensorImpl.
#pragma once

#include <pybind11/pybind11.h>

#include <cstring>

namespace fused::bindings {

inline uintptr_t word_at(uintptr_t address) {
  uintptr_t word;
  memcpy(&word, reinterpret_cast<const void*>(address), sizeof word);
  return word;
}

class ImplAddress {
 public:
  ImplAddress() = default;

  // Searches `probe` for the address that it reports.
  ImplAddress(pybind11::handle probe, size_t object_size) {
    if (!pybind11::hasattr(probe, "_cdata")) return;
    const auto impl = probe.attr("_cdata").cast<uintptr_t>();
    for (offset_ = sizeof(PyObject); offset_ + sizeof impl <= object_size; offset_ += sizeof impl) {
      if (of(probe) == impl) return;
    }
    offset_ = 0;
  }

  bool is_known() const { return offset_ != 0; }

  uintptr_t of(pybind11::handle tensor) const {
    return word_at(reinterpret_cast<uintptr_t>(tensor.ptr()) + offset_);
  }

 private:
  size_t offset_ = 0;
};

}  // namespace fused::bindings
