// Finds the tensor that holds the data: a plain tensor itself, or this rank's shard of a DTensor.
#pragma once

#include "bindings/torch_api.h"

namespace fused::bindings {

// For one parameter and the tensors that go with it. A result is null where Python has to decide.
class Shards {
 public:
  // `vetted` says that Python has already looked at any subclass.
  Shards(py::handle param, bool vetted) : vetted_(vetted) {
    if (!vetted && !torch->is_plain_tensor(param) && is_dtensor(param)) {
      spec_ = attribute(param, torch->spec);
    }
  }

  bool are_wrapped() const { return static_cast<bool>(spec_); }

  // A tensor that no parameter is sharded with, such as a step count.
  py::object whole(py::object tensor) const {
    return tensor && (vetted_ || torch->is_plain_tensor(tensor)) ? std::move(tensor) : py::object();
  }

  // The parameter, or a tensor of its shape.
  py::object part(py::object tensor) const { return whole(local(std::move(tensor))); }

  // The same, of any subclass.
  py::object local(py::object tensor) const { return spec_ ? shard_of(tensor) : std::move(tensor); }

 private:
  py::object shard_of(py::handle tensor) const {
    if (!tensor || !is_dtensor(tensor)) return {};
    const py::object spec = attribute(tensor, torch->spec);
    if (!spec.is(spec_) && !(same(spec, torch->mesh) && same(spec, torch->placements))) return {};
    return attribute(tensor, torch->local_tensor);
  }

  // There can be none before its module is imported, and importing that is slow.
  static bool is_dtensor(py::handle object) {
    static py::handle type;
    if (!type) {
      const py::object module = find(PyImport_GetModuleDict(), py::str("torch.distributed.tensor"));
      if (module && py::hasattr(module, "DTensor"))
        type = py::object(module.attr("DTensor")).release();
    }
    return py::type::handle_of(object).is(type);
  }

  bool same(py::handle spec, py::handle field) const {
    return attribute(spec, field).equal(attribute(spec_, field));
  }

  bool vetted_;
  py::object spec_;
};

}  // namespace fused::bindings
