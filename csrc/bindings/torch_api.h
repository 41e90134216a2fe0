// What a step uses of torch, and the keys that it reads. All is looked up at import, and nothing is
// linked, so one binary serves every version of torch.
#pragma once

#include "bindings/dlpack.h"
#include "bindings/lazy_flag.h"
#include "bindings/objects.h"

namespace fused::bindings {

struct TorchApi {
  TorchApi();

  // A subclass may keep its data elsewhere, or give operations another meaning.
  bool is_plain_tensor(py::handle object) const {
    const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object.ptr()));
    return type == tensor_type.ptr() || type == parameter_type.ptr();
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
  ImplAddress impl;
  LazyFlag negated, conjugated;
  py::object strided, float32, bfloat16, int8;
  py::object grad_property, storage_offset;
  py::object increment_version, get_num_threads;
  py::object exchange_device, restore_device, is_capturing;

  py::object grad = interned("grad"), params = interned("params"), step = interned("step");
  py::object max_grad_norm = interned("max_grad_norm"), ema_decay = interned("ema_decay");
  py::object master_weights = interned("master_weights"), state_dtype = interned("state_dtype");
  py::object master_bits = interned("master_bits"), ema = interned("ema"),
             ema_step = interned("ema_step");
  py::object codes = interned("codes"), scales = interned("scales");
  py::object layout = interned("layout");
  py::object spec = interned("_spec"), local_tensor = interned("_local_tensor");
  py::object mesh = interned("mesh"), placements = interned("placements");
  py::object capturable = interned("capturable"), fused = interned("fused");
  py::object differentiable = interned("differentiable"), requires_grad = interned("requires_grad");
};

// Valid from import on, and never freed: the interpreter may be gone by then.
inline const TorchApi* torch = nullptr;

}  // namespace fused::bindings
