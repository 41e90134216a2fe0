// The part of a task that one call of a kernel works on.
#pragma once

#include "cpu/instruction_set.h"

namespace fused::cpu {

// Calls visit(array, bytes of an element) for each array in use that has the parameter's size.
template <class Visit>
void for_each_array(Formats formats, Slice& slice, Visit visit) {
  auto& [arrays, optional, first, size] = slice;
  visit(arrays.param, bytes_of(formats.param));
  visit(arrays.grad, bytes_of(formats.grad));
  for (int b = 0; b < kMaxState; ++b) {
    const bool is_bfloat16 = is_coded(formats.state) && optional.scales[b] == nullptr;
    if (arrays.state[b]) visit(arrays.state[b], is_bfloat16 ? 2 : bytes_of(formats.state));
  }
  if (formats.master) visit(optional.master_bits, 2);
  if (formats.averaged) visit(optional.average, bytes_of(formats.real()));
}

inline Slice slice_of(const Task& task, int64_t first, int64_t size) {
  Slice slice = {task.arrays, *task.optional, first, size};
  if (first == 0) return slice;
  for_each_array(task.kind.formats, slice, [&](void*& array, int bytes) {
    array = static_cast<char*>(array) + first * bytes;
  });
  for (void*& scales : slice.optional.scales) {
    if (scales) scales = static_cast<int16_t*>(scales) + first / kBlock;
  }
  return slice;
}

// A copy of a task's last elements, padded with zeros, so that they run through the vector loop.
class PaddedTail {
 public:
  PaddedTail(const Task& task, int64_t first, int padded_size)
      : slice(slice_of(task, first, padded_size)) {
    for_each_array(task.kind.formats, slice, [&](void*& array, int bytes) {
      Copy& copy = copies_[used_++];
      copy.original = array;
      copy.bytes = (task.size - first) * bytes;
      array = memcpy(memset(copy.padded, 0, padded_size * bytes), array, copy.bytes);
    });
  }

  void write_back(bool with_gradient) const {
    for (const Copy& copy : std::span(copies_, used_)) {
      if (copy.padded != slice.arrays.grad || with_gradient)
        memcpy(copy.original, copy.padded, copy.bytes);
    }
  }

  Slice slice;

 private:
  struct Copy {
    alignas(64) char padded[kBlock * sizeof(double)];
    void* original;
    size_t bytes;
  } copies_[4 + kMaxState];
  int used_ = 0;
};

}  // namespace fused::cpu
