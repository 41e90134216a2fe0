#include "bindings/options.h"

#include <cmath>

namespace fused::bindings {
namespace {

// Null unless the group has the option, as something other than None.
py::object option(py::handle group, const py::object& key) {
  py::object value = find(group, key);
  return value && !value.is_none() ? value : py::object();
}

// NaN, which is in no range, for anything but a number.
double real_in(py::handle value) {
  if (PyBool_Check(value.ptr()) || torch->is_tensor(value)) return NAN;
  const double number = PyFloat_AsDouble(value.ptr());
  if (number != -1 || !PyErr_Occurred()) return number;
  PyErr_Clear();
  return NAN;
}

Format state_format(py::handle dtype) {
  constexpr std::pair<Format, std::string_view> kNames[] = {
      {Format::kFloat32, "float32"}, {Format::kBfloat16, "bfloat16"}, {Format::kSigned8, "int8"}};
  std::string_view text = PyUnicode_Check(dtype.ptr()) ? dtype.cast<std::string_view>() : "";
  if (text.starts_with("torch.")) text.remove_prefix(6);
  for (const auto& [format, name] : kNames) {
    if (dtype.is(torch->dtype_of(format)) || text == name) return format;
  }
  check_range(false, torch->state_dtype, dtype,
              "None, or float32, bfloat16 or int8 as a dtype or a name");
  return Format::kOther;
}

}  // namespace

void check_range(bool is_valid, py::handle name, py::handle value, const char* expected) {
  if (is_valid) return;
  throw py::value_error(
      py::str("Invalid {} value: {!r}; it must be {}").format(name, value, expected));
}

Options read_options(py::handle group) {
  Options out;
  if (const py::object limit = option(group, torch->max_grad_norm)) {
    out.max_grad_norm = real_in(limit);
    check_range(out.max_grad_norm > 0, torch->max_grad_norm, limit, "None or above 0");
  }
  if (const py::object decay = option(group, torch->ema_decay)) {
    out.ema_decay = real_in(decay);
    check_range(out.ema_decay >= 0 && out.ema_decay < 1, torch->ema_decay, decay,
                "None, or at least 0 and below 1");
  }
  if (const py::object dtype = option(group, torch->state_dtype))
    out.state_format = state_format(dtype);
  out.master_weights = is_on(group, torch->master_weights);
  const py::object stochastic = find(group, torch->stochastic_rounding);
  out.stochastic_rounding = !stochastic || is_true(stochastic);
  if (out.state_format == Format::kSigned8 && !out.stochastic_rounding) {
    throw py::value_error(
        "state_dtype=torch.int8 needs stochastic_rounding: rounded to nearest, an 8-bit moment "
        "would neither grow nor decay");
  }
  return out;
}

void check_options(const py::dict& group) {
  for (const char* flag :
       {"skip_nonfinite", "master_weights", "stochastic_rounding", "bias_correction"}) {
    const py::str name(flag);
    if (const py::object value = find(group, name))
      check_range(PyBool_Check(value.ptr()), name, value, "True or False");
  }
  read_options(group);
}

}  // namespace fused::bindings
