#include "bindings/algorithm.h"

#include "bindings/view.h"

namespace fused::bindings {
namespace {

// A tensor is read where it lies, when the step runs: that takes no sync, and a CUDA graph sees
// each new value. False if its value has to be read now.
bool point_at(py::object tensor, int index, GroupSettings& out) {
  View view;
  if (!torch->is_plain_tensor(tensor) || !view.read(tensor) || view.size() != 1) return false;
  if (view.device().device_type != out.device.device_type) return false;
  if (view.device() != out.device || view.source() == Source::kValue) {
    if (out.device.device_type != dlpack::kCuda) return false;
    return point_at(tensor.attr("to")(name_of(out.device)).attr("double")(), index, out);
  }
  out.settings.numbers[index].address = view.data();
  out.settings.sources[index] = view.source();
  out.tensors.push_back(std::move(tensor));
  return true;
}

double number_in(py::handle value, py::handle name) {
  const double number = PyFloat_AsDouble(value.ptr());
  if (number == -1 && PyErr_Occurred()) {
    PyErr_Clear();
    throw py::type_error(py::str("{} must be one number, not {!r}").format(name, value));
  }
  return number;
}

// Torch would crash on reading it.
void check_not_freed(py::handle tensor, py::handle name) {
  if (torch->is_plain_tensor(tensor) && is_true(tensor.attr("numel")()) &&
      !is_true(tensor.attr("untyped_storage")().attr("nbytes")())) {
    throw std::runtime_error(py::str("the storage of {} has been freed").format(name));
  }
}

void put(py::handle value, py::handle name, int index, GroupSettings& out) {
  if (!PyFloat_CheckExact(value.ptr()) && torch->is_tensor(value)) {
    if (point_at(py::reinterpret_borrow<py::object>(value), index, out)) return;
    check_not_freed(value, name);
    out.bars_capture = "a setting is a tensor that is not on the parameters' device";
  }
  out.settings.numbers[index].value = number_in(value, name);
}

// A beta of 1 would make its bias correction zero. One on a GPU is not read, which takes a sync.
py::object beta_in(py::handle betas, int index, py::handle name) {
  py::object beta = checked(PySequence_GetItem(betas.ptr(), index));
  double value = 0;
  if (View view; !torch->is_tensor(beta)) {
    value = number_in(beta, name);
  } else if (view.read(beta) && view.device().device_type == dlpack::kCpu &&
             view.source() != Source::kValue) {
    value = Number{.address = view.data()}.read(view.source());
  }
  check_range(value >= 0 && value < 1, name, betas, "at least 0 and below 1");
  return beta;
}

}  // namespace

void Algorithm::add(StateKey key) {
  buffers.push_back({.key = key,
                     .name = interned(key.name),
                     .only_with = key.only_with ? interned(key.only_with) : py::object()});
}

py::object Algorithm::value_of(py::handle group, const Setting& setting) {
  py::object value =
      setting.is_required() ? required(group, setting.name) : find(group, setting.name);
  if (!value) return py::bool_(setting.form == kFlagOnIfAbsent);
  switch (setting.form) {
    case kNumber: return value;
    case kNumberOrNone: return value.is_none() ? py::float_(0.0) : value;
    case kFirstOfPair: return beta_in(value, 0, setting.name);
    case kSecondOfPair: return beta_in(value, 1, setting.name);
    default: return py::bool_(is_true(value));
  }
}

GroupStorage Algorithm::storage_of(py::handle group) const {
  StateSet kept = 0;
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (!buffers[i].only_with || is_true(required(group, buffers[i].only_with))) kept |= 1u << i;
  }
  return {kept, read_options(group), is_on(group, torch->differentiable)};
}

GroupSettings Algorithm::read(py::handle group, const Options& options, dlpack::Device device,
                              const Scaling& scaling) const {
  GroupSettings out;
  out.group = py::reinterpret_borrow<py::object>(group);
  out.device = device;

  const auto take = [&](const Setting& setting, int index) {
    put(value_of(group, setting), setting.name, index, out);
  };
  take(maximize_, Settings::kMaximize);
  for (size_t i = 0; i < own_.size(); ++i) take(own_[i], Settings::kOwn + static_cast<int>(i));

  out.settings.numbers[Settings::kStochastic].value = options.stochastic_rounding;
  out.settings.numbers[Settings::kEmaDecay].value = options.ema_decay.value_or(0);
  if (options.max_grad_norm) {
    out.settings.numbers[Settings::kMaxNorm].value = *options.max_grad_norm;
    put(scaling.grad_norm, torch->max_grad_norm, Settings::kGradNorm, out);
  }
  out.settings.numbers[Settings::kGradScale].value = 1;
  if (!scaling.grad_scale.is_none()) {
    put(scaling.grad_scale, py::str("grad_scale"), Settings::kGradScale, out);
  }
  if (!scaling.found_inf.is_none()) {
    put(scaling.found_inf, py::str("found_inf"), Settings::kFoundInf, out);
  }

  const py::object capturable = find(group, torch->capturable);
  if (device.device_type != dlpack::kCuda) {
    out.bars_capture = "some parameters are on the CPU";
    if (capturable && is_true(capturable) && !is_on(group, torch->fused)) {
      py::set_error(PyExc_AssertionError,
                    "If capturable=True, params and state_steps must be on supported devices, "
                    "and these are on the CPU.");
      throw py::error_already_set();
    }
  } else if (capturable && !is_true(capturable)) {
    out.bars_capture = "param_groups' capturable is False";
  }
  return out;
}

void Algorithm::check(py::handle group) const {
  storage_of(group);
  for (const Setting& setting : own_) {
    const py::object value = value_of(group, setting);
    if (torch->is_tensor(value) && value.attr("numel")().cast<int64_t>() == 1) {
      check_not_freed(value, setting.name);
    } else {
      number_in(value, setting.name);
    }
  }
}

std::vector<std::string> Algorithm::required_settings() const {
  std::vector<std::string> names;
  for (const Setting& setting : own_) {
    if (setting.is_required()) names.push_back(setting.name.cast<std::string>());
  }
  return names;
}

}  // namespace fused::bindings
