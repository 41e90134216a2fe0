#include "bindings/torch_api.h"

namespace fused::bindings {

TorchApi::TorchApi() {
  const auto module = py::module_::import("torch");
  tensor_type = module.attr("Tensor");
  parameter_type = module.attr("nn").attr("Parameter");

  const auto capsule = py::getattr(tensor_type, "__dlpack_c_exchange_api__", py::none());
  const std::string found =
      "; found torch " + py::str(module.attr("__version__")).cast<std::string>();
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) {
    throw py::import_error("fused_optim needs torch 2.11 or newer" + found);
  }
  dlpack = capsule.cast<py::capsule>().get_pointer<const dlpack::ExchangeApi>();
  if (dlpack->major != dlpack::kMajorVersion || !dlpack->dltensor_from_py_object_no_sync) {
    throw py::import_error("fused_optim needs version 1 of the DLPack exchange API" + found);
  }

  const py::object probe = module.attr("empty")(0, py::arg("dtype") = module.attr("complex64"),
                                                py::arg("device") = "cpu");
  impl = {probe, module.attr("_C").attr("TensorBase").attr("__basicsize__").cast<size_t>()};
  negated = {module, "neg", impl, probe};
  conjugated = {module, "conj", impl, probe};
  strided = module.attr("strided");
  float32 = module.attr("float32");
  bfloat16 = module.attr("bfloat16");
  int8 = module.attr("int8");
  grad_property = tensor_type.attr("grad");
  storage_offset = tensor_type.attr("storage_offset");
  increment_version = module.attr("_C").attr("_increment_version");
  get_num_threads = module.attr("get_num_threads");

  // The pair behind torch.cuda.device. It never restores a device that has no context, which
  // would create one.
  const py::object cuda = module.attr("cuda");
  exchange_device = cuda.attr("_exchange_device");
  restore_device = cuda.attr("_maybe_exchange_device");
  is_capturing = cuda.attr("is_current_stream_capturing");
}

}  // namespace fused::bindings
