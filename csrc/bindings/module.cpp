// The native module. _fused_optim-stubs/ describes it for Python.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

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

py::list pending_of(const WorkList& work) {
  py::list pending;
  for (const auto& [slot, group, param] : work.pending())
    pending.append(py::make_tuple(slot, group, param));
  return pending;
}

py::dict buffers_of(const Algorithm& algorithm) {
  py::dict buffers;
  for (const Algorithm::Buffer& buffer : algorithm.buffers) {
    buffers[buffer.name] = buffer.only_with ? buffer.only_with : py::none();
  }
  return buffers;
}

py::dict codable_in(const Algorithm& algorithm, const py::dict& group) {
  py::dict is_signed;
  for (const Algorithm::Buffer& buffer : algorithm.buffers) {
    const Format format = buffer.key.narrowest_among(algorithm.kept_by(group));
    if (is_coded(format)) is_signed[buffer.name] = format == Format::kSigned8;
  }
  return is_signed;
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

  py::class_<WorkList>(module, "WorkList")
      .def("__len__", &WorkList::size)
      .def("pending", pending_of)
      .def("fill", &WorkList::fill)
      .def("run", &WorkList::run)
      .def("release", &WorkList::release);
  py::class_<Algorithm>(module, "Algorithm")
      .def_readonly("counts", &Algorithm::counts)
      .def_readonly("takes_sparse", &Algorithm::takes_sparse)
      .def("check", &Algorithm::check)
      .def("required_settings", &Algorithm::required_settings)
      .def_property_readonly("buffers", buffers_of)
      .def("codable_in", codable_in)
      .def("step", step);
  module.attr("algorithms") = make_algorithms();
  module.def("lines_up", lines_up);
  module.def("add_squares", add_squares);
  module.def("drop_grads", drop_grads);
  module.def("zero_small_grads", zero_small_grads);

  module.def("instruction_sets", cpu::instruction_sets);
  module.def("instruction_set", cpu::instruction_set);
  module.def("use_instruction_set", cpu::use_instruction_set);
  module.attr("reads_lazy_flags") =
      torch->negated.is_read_directly() && torch->conjugated.is_read_directly();
  module.attr("block") = kBlock;
  module.attr("least_coded_size") = kLeastCodedSize;
  module.attr("norm_parts") = kNormParts;
  module.attr("tile") = cpu::kTile;
  module.attr("thread_grain") = cpu::kThreadGrain;
  module.attr("cuda_targets") = FUSED_CUDA_TARGETS;
  module.attr("compiler") = FUSED_COMPILER;
}

}  // namespace fused::bindings
