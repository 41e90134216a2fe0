// Whether torch still has to negate, or to conjugate, the values in a tensor's memory. This is the
// only file that reads torch's objects at an offset.
//
// DLPack does not say, and Tensor.is_neg() gives up the GIL and costs as much as all other checks
// of a tensor. So the flag is found once, as the one bit that flips when torch sets it on a tensor
// of our own, and is then read directly. Should no such bit be found, the method is called.
//
// Inside a training loop on two Zen 3 cores, that saves 10% of AdamW's step for SmolLM2-360M's LoRA
// (3.43 ms for 3.81), and 17 to 30% for smaller adapters.
#pragma once

#include <pybind11/pybind11.h>

#include <bit>
#include <cstring>

namespace fused::bindings {

class LazyFlag {
 public:
  LazyFlag() = default;
  explicit LazyFlag(pybind11::object method) : method_(std::move(method)) {}

  // `probe` is a complex tensor whose Python object has `object_size` bytes, one word of which is
  // `impl`, the address of its c10::TensorImpl. set_flag(probe, bool) switches the flag.
  void find(pybind11::handle probe, size_t object_size, uintptr_t impl, pybind11::handle set_flag) {
    const auto object = reinterpret_cast<uintptr_t>(probe.ptr());
    for (impl_offset_ = sizeof(PyObject);; impl_offset_ += sizeof impl) {
      if (impl_offset_ + sizeof impl > object_size) return;
      if (word_at(object + impl_offset_) == impl) break;
    }
    // Word by word, so that nothing past the flag is ever read.
    constexpr size_t kSearched = 256;
    for (word_offset_ = 0; word_offset_ < kSearched; word_offset_ += sizeof mask_) {
      set_flag(probe, false);
      const uintptr_t off = word_of(probe);
      set_flag(probe, true);
      const uintptr_t on = word_of(probe);
      if (on == off) continue;
      if (on > off && std::has_single_bit(on ^ off)) mask_ = on ^ off;
      return;
    }
  }

  bool is_set(pybind11::handle tensor) const {
    if (mask_ == 0) return method_(tensor).ptr() == Py_True;
    return (word_of(tensor) & mask_) != 0;
  }

  bool is_read_directly() const { return mask_ != 0; }

 private:
  static uintptr_t word_at(uintptr_t address) {
    uintptr_t word;
    memcpy(&word, reinterpret_cast<const void*>(address), sizeof word);
    return word;
  }

  uintptr_t word_of(pybind11::handle tensor) const {
    return word_at(word_at(reinterpret_cast<uintptr_t>(tensor.ptr()) + impl_offset_) +
                   word_offset_);
  }

  pybind11::object method_;
  size_t impl_offset_ = 0;  // of the TensorImpl's address, in the Python object
  size_t word_offset_ = 0;  // of the flag's word, in the TensorImpl
  uintptr_t mask_ = 0;
};

}  // namespace fused::bindings
