// Whether torch still has to negate, or to conjugate, the values in a tensor's memory.
//
// DLPack does not say, and Tensor.is_neg() gives up the GIL and costs as much as all other checks
// of a tensor. So the flag is found once, as the one bit that flips when torch sets it on a tensor
// of our own, and is then read directly. Should no such bit be found, the method is called.
#pragma once

#include "bindings/impl_address.h"

namespace fused::bindings {

class LazyFlag {
 public:
  LazyFlag() = default;

  // `name` is "neg" or "conj", and `probe` a complex tensor to set it on.
  LazyFlag(pybind11::handle torch_module, const std::string& name, ImplAddress impl,
           pybind11::handle probe);

  bool is_set(pybind11::handle tensor) const {
    if (mask_ == 0) return method_(tensor).ptr() == Py_True;
    return (word_of(tensor) & mask_) != 0;
  }

  bool is_read_directly() const { return mask_ != 0; }

 private:
  uintptr_t word_of(pybind11::handle tensor) const {
    return word_at(impl_.of(tensor) + word_offset_);
  }

  pybind11::object method_;
  ImplAddress impl_;
  size_t word_offset_ = 0;  // of the flag's word, in the TensorImpl
  uintptr_t mask_ = 0;
};

}  // namespace fused::bindings
