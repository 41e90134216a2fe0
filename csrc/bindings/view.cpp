#include "bindings/view.h"

namespace fused::bindings {
namespace {

Format format_of(dlpack::DataType type) {
  if (type.code == dlpack::kInt && type.bits == 8) return Format::kSigned8;
  if (type.code == dlpack::kUnsigned && type.bits == 8) return Format::kUnsigned8;
  if (type.code == dlpack::kInt && type.bits == 16) return Format::kInt16;
  if (type.code == dlpack::kBfloat && type.bits == 16) return Format::kBfloat16;
  if (type.code != dlpack::kFloat && type.code != dlpack::kComplex) return Format::kOther;
  switch (type.code == dlpack::kComplex ? type.bits / 2 : type.bits) {
    case 16: return Format::kFloat16;
    case 32: return Format::kFloat32;
    case 64: return Format::kFloat64;
    default: return Format::kOther;
  }
}

}  // namespace

bool View::read(py::handle object) {
  if (!object || !torch->is_tensor(object)) return false;
  if (torch->dlpack->dltensor_from_py_object_no_sync(object.ptr(), &tensor_) != 0) {
    PyErr_Clear();  // sparse, meta and the like
    return false;
  }
  if (torch->negated.is_set(object) || torch->conjugated.is_set(object)) return false;
  if (tensor_.device.device_type == dlpack::kPinnedCpu) tensor_.device.device_type = dlpack::kCpu;
  if (tensor_.device.device_type == dlpack::kCpu) tensor_.device.device_id = 0;
  format_ = format_of(tensor_.dtype);
  size_ = is_complex() ? 2 : 1;
  for (int d = 0; d < tensor_.ndim; ++d) size_ *= tensor_.shape[d];
  if (size_ != 0 && is_freed(object)) return false;
  data_ = static_cast<char*>(tensor_.data) + tensor_.byte_offset;
  return true;
}

// A view of a freed storage has its own offset for an address. No offset reaches a terabyte, and
// most real addresses do, so the question seldom costs a call.
bool View::is_freed(py::handle object) const {
  const auto address = reinterpret_cast<uintptr_t>(tensor_.data);
  if (address >= uint64_t{1} << 40) return false;
  if (address == 0) return true;
  return address == torch->storage_offset(object).cast<uint64_t>() * tensor_.dtype.bits / 8;
}

bool View::is_dense() const {
  if (size_ == 0) return true;
  const int64_t elements = is_complex() ? size_ / 2 : size_;
  for (int64_t filled = 1; filled < elements;) {
    int d = tensor_.ndim - 1;
    while (d >= 0 && (tensor_.shape[d] == 1 || tensor_.strides[d] != filled)) --d;
    if (d < 0) return false;
    filled *= tensor_.shape[d];
  }
  return true;
}

bool View::lines_up_with(const View& other) const {
  const dlpack::Tensor &a = tensor_, &b = other.tensor_;
  if (a.device != b.device || a.ndim != b.ndim || is_complex() != other.is_complex()) return false;
  for (int d = 0; d < a.ndim; ++d) {
    if (a.shape[d] != b.shape[d]) return false;
    if (a.strides[d] != b.strides[d] && a.shape[d] != 1 && size_ != 0) return false;
  }
  return true;
}

}  // namespace fused::bindings
