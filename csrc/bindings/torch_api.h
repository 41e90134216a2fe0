// What a step uses of torch, and the keys that it reads. All is looked up at import, and nothing is
// linked, so one binary serves every version of torch.
#pragma once

#include "bindings/dlpack.h"
#include "bindings/lazy_flag.h"
#include "bindings/objects.h"
#include "formats/formats.h"

namespace fused::bindings {

struct TorchApi {
  TorchApi();

  // Takes what fused_optim/_torch_compat.py has found of torch's private names.
  void connect(const py::kwargs& names);

  // A subclass may keep its data elsewhere, or give operations another meaning.
  bool is_plain_tensor(py::handle object) const {
    const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object.ptr()));
    return type == tensor_type.ptr() || type == parameter_type.ptr();
  }

  bool acts_as_plain_tensor(py::handle object) const {
    return is_plain_tensor(object) || (is_tensor(object) && is_true(is_harmless_subclass(object)));
  }

  const py::object& dtype_of(Format format) const { return dtypes[int(format)]; }

  Format format_of(py::handle dtype) const {
    int index = 0;
    while (Format(index) != Format::kOther && !dtypes[index].is(dtype)) ++index;
    return Format(index);
  }

  bool is_tensor(py::handle object) const {
    return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type.ptr()));
  }

  py::object grad_of(py::handle param) const {
    if (!is_plain_tensor(param)) return attribute(param, grad);
    return checked(
        Py_TYPE(grad_property.ptr())->tp_descr_get(grad_property.ptr(), param.ptr(), nullptr));
  }

  // DLPack refuses a sparse tensor with a C++ exception, which takes a millisecond. So this is
  // asked first wherever one is to be expected.
  bool is_strided(py::handle tensor) const { return attribute(tensor, layout).is(strided); }

  const dlpack::ExchangeApi* dlpack;
  py::object tensor_type, parameter_type;
  LazyFlag negated, conjugated;
  bool is_rocm;
  py::object strided, empty, complex128, dtypes[std::size(kFormatTraits)];
  py::object grad_property, storage_offset;
  py::object get_num_threads, is_capturing;

  // From `connect`.
  py::object increment_version, exchange_device, restore_device, is_harmless_subclass;
  py::object shard_attribute, spec_attribute, mesh_attribute, finish_shard, add_across_ranks;

  py::object grad = interned("grad"), params = interned("params"), step = interned("step");
  py::object max_grad_norm = interned("max_grad_norm"), ema_decay = interned("ema_decay");
  py::object master_weights = interned("master_weights"), state_dtype = interned("state_dtype");
  py::object master_bits = interned("master_bits"), ema = interned("ema"),
             ema_step = interned("ema_step");
  py::object codes = interned("codes"), scales = interned("scales");
  py::object layout = interned("layout"), dtype = interned("dtype");
  py::object stochastic_rounding = interned("stochastic_rounding");
  py::object dtensor_module = interned("torch.distributed.tensor");
  py::object device_mesh = interned("device_mesh"), placements = interned("placements");
  py::object capturable = interned("capturable"), fused = interned("fused");
  py::object differentiable = interned("differentiable"), requires_grad = interned("requires_grad");
};

// Valid from import on, and never freed: the interpreter may be gone by then.
inline TorchApi* torch = nullptr;

}  // namespace fused::bindings
