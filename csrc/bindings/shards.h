// Finds the tensor that holds the data: a plain tensor itself, or this rank's shard of a DTensor.
#pragma once

#include "bindings/torch_api.h"

namespace fused::bindings {

// There can be none before its module is imported, and importing that is slow.
inline bool is_dtensor(py::handle object) {
  static py::handle type;
  if (torch->is_plain_tensor(object)) return false;
  if (!type) {
    const py::object module = find(PyImport_GetModuleDict(), torch->dtensor_module);
    if (!module || !py::hasattr(module, "DTensor")) return false;
    type = py::object(module.attr("DTensor")).release();
  }
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr()));
}

inline py::object shard_of(py::object tensor) {
  if (!is_dtensor(tensor)) return tensor;
  py::object shard = py::getattr(tensor, torch->shard_attribute, py::none());
  return torch->is_plain_tensor(shard) ? shard : torch->finish_shard(tensor, shard);
}

// For one parameter and the tensors of its shape.
class Sharding {
 public:
  explicit Sharding(py::handle param) {
    if (!is_dtensor(param)) return;
    param_ = param;
    spec_ = py::getattr(param, torch->spec_attribute, py::none());
  }

  bool is_sharded() const { return static_cast<bool>(param_); }

  // Null unless `tensor` is sharded as the parameter is.
  py::object shard(py::object tensor) const {
    if (!tensor || !is_sharded()) return tensor;
    if (!is_dtensor(tensor)) return {};
    const py::object spec = py::getattr(tensor, torch->spec_attribute, py::none());
    const bool is_same = spec.is(spec_) && !spec.is_none();
    if (!is_same &&
        !(has_same(torch->device_mesh, tensor, spec) && has_same(torch->placements, tensor, spec)))
      return {};
    return shard_of(std::move(tensor));
  }

 private:
  // The spec has the same public attributes as its tensor, and is quicker to ask.
  bool has_same(py::handle name, py::handle tensor, py::handle spec) const {
    if (spec.is_none()) return attribute(tensor, name).equal(attribute(param_, name));
    const py::handle field = name.is(torch->device_mesh) ? torch->mesh_attribute : name;
    return attribute(spec, field).equal(attribute(spec_, field));
  }

  py::handle param_;
  py::object spec_;
};

}  // namespace fused::bindings
