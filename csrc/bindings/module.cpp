// The native module. _fused_optim-stubs/ describes it for Python.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "bindings/convert.h"
#include "bindings/describe.h"
#include "bindings/grads.h"
#include "bindings/work_list.h"
#include "cpu/instruction_set.h"
#include "cpu/step.h"
#include "rules/all.h"

namespace fused::bindings {
namespace {

// Takes the whole step, or writes nothing and returns a list with pending slots.
py::object step(const Algorithm& algorithm, py::handle groups, py::handle state,
                py::object grad_scale, py::object found_inf, py::object grad_norm,
                py::handle only) {
  WorkList work(algorithm, groups, state,
                {std::move(grad_scale), std::move(found_inf), std::move(grad_norm)}, only);
  if (!work.pending().empty()) return py::cast(std::move(work));
  work.run(0, work.size());
  return py::none();
}

// Obstacles are constants, which Python must not free.
constexpr auto kBorrowed = py::return_value_policy::reference;

py::list pending_of(const WorkList& work) {
  py::list pending;
  for (const auto& [slot, group, param, obstacle] : work.pending())
    pending.append(py::make_tuple<kBorrowed>(slot, group, param, obstacle));
  return pending;
}

py::dict buffers_of(const Algorithm& algorithm) {
  py::dict buffers;
  for (const Algorithm::Buffer& buffer : algorithm.buffers) {
    buffers[buffer.name] = buffer.only_with ? buffer.only_with : py::none();
  }
  return buffers;
}

py::list scalars_of(const Algorithm& algorithm) {
  py::list names;
  for (const Algorithm::Scalar& scalar : algorithm.scalars) names.append(scalar.name);
  return names;
}

void bind_descriptions(py::module_& module) {
  py::enum_<Remedy>(module, "Remedy")
      .value("COMPLETE_STATE", Remedy::kCompleteState)
      .value("STAGE", Remedy::kStage)
      .value("SPARSE", Remedy::kSparse)
      .value("FOREIGN", Remedy::kForeign)
      .value("TORCH", Remedy::kTorch)
      .value("NONE", Remedy::kNone);
  py::class_<Obstacle>(module, "Obstacle")
      .def_readonly("remedy", &Obstacle::remedy)
      .def_readonly("reason", &Obstacle::reason);
  module.attr("float16_master") = py::cast(&kFloat16Master, kBorrowed);
  py::enum_<Role>(module, "Role")
      .value("COUNT", Role::kCount)
      .value("SCALAR", Role::kScalar)
      .value("BUFFER", Role::kBuffer)
      .value("MASTER_BITS", Role::kMasterBits)
      .value("AVERAGE_COUNT", Role::kAverageCount)
      .value("AVERAGE", Role::kAverage);
  py::enum_<Start::From>(module, "Start")
      .value("CONSTANT", Start::kConstant)
      .value("SETTING", Start::kSetting)
      .value("DEFAULT", Start::kDefault)
      .value("WEIGHTS", Start::kWeights);
}

bool lines_up(py::handle param, py::handle other) {
  View ours, theirs;
  return ours.read(param) && theirs.read(other) && ours.is_dense() && theirs.lines_up_with(ours);
}

// They are never freed, since every work list refers to one.
py::dict make_algorithms() {
  py::dict algorithms;
  uint8_t index = 0;
  const auto add = [&]<class Rules>(Rules rules) {
    algorithms[Rules::kName] =
        py::cast(new Algorithm(rules, index++), py::return_value_policy::reference);
  };
  std::apply([&](auto... rules) { (add(rules), ...); }, Algorithms{});
  return algorithms;
}

}  // namespace

PYBIND11_MODULE(_fused_optim, module) {
  torch = new TorchApi;
  module.def("connect", [](const py::kwargs& names) { torch->connect(names); });
  bind_descriptions(module);

  py::class_<WorkList>(module, "WorkList")
      .def("__len__", &WorkList::size)
      .def("pending", pending_of)
      .def("fill", &WorkList::fill, kBorrowed)
      .def("run", &WorkList::run)
      .def("release", &WorkList::release);
  py::class_<Algorithm>(module, "Algorithm")
      .def_readonly("counts", &Algorithm::counts)
      .def_readonly("takes_sparse", &Algorithm::takes_sparse)
      .def("check", &Algorithm::check)
      .def("required_settings", &Algorithm::required_settings)
      .def_property_readonly("buffers", buffers_of)
      .def_property_readonly("scalars", scalars_of)
      .def_readonly("sums", &Algorithm::sums)
      .def("describe_state", describe_state)
      .def("obstacle_to", obstacle_to, kBorrowed)
      .def("step", step);
  module.attr("algorithms") = make_algorithms();
  module.def("check_options", check_options);
  module.def("state_dtype_in", [](const py::dict& group) {
    return torch->dtype_of(read_options(group).state_format.value_or(Format::kOther));
  });
  module.def("is_dtensor", is_dtensor);
  module.def("shard_of", shard_of);
  module.def("lines_up", lines_up);
  module.def("encode", [](py::handle values, py::handle stored, py::handle auxiliary) {
    convert(Conversion::kEncode, values, stored, auxiliary);
  });
  module.def("decode", [](py::handle values, py::handle stored, py::handle auxiliary) {
    convert(Conversion::kDecode, values, stored, auxiliary);
  });
  module.def("sort_for_norm", sort_for_norm);
  module.def("add_squares", add_squares);
  module.def("drop_grads", drop_grads);
  module.def("zero_small_grads", zero_small_grads);

  module.def("instruction_sets", cpu::instruction_sets);
  module.def("instruction_set", cpu::instruction_set);
  module.def("use_instruction_set", cpu::use_instruction_set);
  module.def("find_lazy_flags", [](py::handle probe, size_t object_size, uintptr_t impl,
                                   py::handle set_neg, py::handle set_conj) {
    torch->negated.find(probe, object_size, impl, set_neg);
    torch->conjugated.find(probe, object_size, impl, set_conj);
    return torch->negated.is_read_directly() && torch->conjugated.is_read_directly();
  });
  module.attr("block") = kBlock;
  module.attr("least_coded_size") = kLeastCodedSize;
  module.attr("norm_parts") = kNormParts;
  module.attr("tile") = cpu::kTile;
  module.attr("thread_grain") = cpu::kThreadGrain;
  module.attr("cuda_targets") = FUSED_CUDA_TARGETS;
  module.attr("compiler") = FUSED_COMPILER;
}

}  // namespace fused::bindings
