// A tensor as a kernel sees it.
#pragma once

#include "bindings/torch_api.h"
#include "core/work.h"

namespace fused::bindings {

inline std::string name_of(dlpack::Device device) {
  return device.device_type == dlpack::kCpu ? "cpu" : "cuda:" + std::to_string(device.device_id);
}

class View {
 public:
  // False unless `object` is a tensor whose own strided memory holds its values. The view
  // borrows the tensor's shape and strides.
  bool read(py::handle object);

  void* data() const { return data_; }
  dlpack::Device device() const { return tensor_.device; }
  bool is_complex() const { return tensor_.dtype.code == dlpack::kComplex; }

  // A complex tensor counts as pairs of reals.
  Format format() const { return format_; }
  bool is_float() const { return format_ <= Format::kFloat16; }
  int64_t size() const { return size_; }
  int64_t bytes() const { return size_ * bytes_of(format_); }

  Shape shape() const {
    Shape shape = {1, is_complex() ? 2 : 1};
    for (int d = 0; d < tensor_.ndim; ++d)
      (d == 0 ? shape.rows : shape.columns) *= tensor_.shape[d];
    return shape;
  }

  // How a kernel reads this as one Number; Source::kValue if it cannot.
  Source source() const {
    if (size_ != 1) return Source::kValue;
    if (format_ == Format::kFloat32) return Source::kFloat32;
    return format_ == Format::kFloat64 ? Source::kFloat64 : Source::kValue;
  }

  // Whether the elements fill one slice of memory, in any order of dimensions.
  bool is_dense() const;

  // Whether the same offset means the same element in both, on the same device.
  bool lines_up_with(const View& other) const;

 private:
  bool is_freed(py::handle object) const;

  dlpack::Tensor tensor_;
  void* data_;
  int64_t size_;
  Format format_;
};

}  // namespace fused::bindings
