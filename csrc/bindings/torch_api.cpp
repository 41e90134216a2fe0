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

  negated = LazyFlag(tensor_type.attr("is_neg"));
  conjugated = LazyFlag(tensor_type.attr("is_conj"));
  strided = module.attr("strided");
  is_rocm = !module.attr("version").attr("hip").is_none();
  complex128 = module.attr("complex128");
  empty = module.attr("empty");
  int format = 0;  // in the order of Format
  for (const char* name : {"float32", "float64", "bfloat16", "float16", "int8", "uint8", "int16"})
    dtypes[format++] = module.attr(name);
  dtypes[int(Format::kOther)] = py::none();
  grad_property = tensor_type.attr("grad");
  storage_offset = tensor_type.attr("storage_offset");
  get_num_threads = module.attr("get_num_threads");
  is_capturing = module.attr("cuda").attr("is_current_stream_capturing");
}

void TorchApi::connect(const py::kwargs& names) {
  const auto take = [&](const char* name, py::object& member) {
    if (names.contains(name)) member = names[name];
  };
  take("increment_version", increment_version);
  take("exchange_device", exchange_device);
  take("restore_device", restore_device);
  take("is_harmless_subclass", is_harmless_subclass);
  take("shard_attribute", shard_attribute);
  take("spec_attribute", spec_attribute);
  take("mesh_attribute", mesh_attribute);
  take("finish_shard", finish_shard);
  take("add_across_ranks", add_across_ranks);
}

}  // namespace fused::bindings
