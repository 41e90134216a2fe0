#include "bindings/grads.h"

#include "bindings/devices.h"
#include "bindings/groups.h"
#include "bindings/shards.h"
#include "bindings/view.h"

namespace fused::bindings {
namespace {

constexpr int64_t kSmall = 32768;  // elements; torch starts its threads above this

bool read_dense(py::handle grad, View& view) {
  return torch->is_plain_tensor(grad) && torch->is_strided(grad) && view.read(grad) &&
         view.is_float() && view.is_dense();
}

template <class Visit>
void for_each_param(py::handle groups, Visit visit) {
  for_each_item(groups, [&](py::handle group, size_t) {
    for_each_item(params_of(group), [&](py::handle param, size_t) { visit(param); });
  });
}

}  // namespace

void drop_grads(py::handle groups) {
  for_each_param(groups, [](py::handle param) { py::setattr(param, torch->grad, py::none()); });
}

py::list zero_small_grads(py::handle groups) {
  py::list zeroed, others;
  for_each_param(groups, [&](py::handle param) {
    const py::object grad = torch->grad_of(param);
    if (grad.is_none()) return;
    View view;
    if (read_dense(grad, view) && view.device().device_type == dlpack::kCpu && view.size() != 0 &&
        view.size() <= kSmall && !is_true(attribute(grad, torch->requires_grad))) {
      memset(view.data(), 0, view.bytes());
      zeroed.append(grad);
    } else {
      others.append(grad);
    }
  });
  torch->increment_version(zeroed);
  return others;
}

py::tuple sort_for_norm(py::handle params) {
  py::list grads, dtensors;
  bool has_double = false;
  for_each_item(params, [&](py::handle param, size_t) {
    const py::object dtype = attribute(param, torch->dtype);
    has_double |= dtype.is(torch->dtype_of(Format::kFloat64)) || dtype.is(torch->complex128);
    if (is_dtensor(param)) return dtensors.append(param);
    if (const py::object grad = torch->grad_of(param); !grad.is_none()) grads.append(grad);
  });
  return py::make_tuple(grads, dtensors, has_double);
}

py::list add_squares(const py::list& grads, py::handle parts, bool in_double) {
  View sums;
  if (!sums.read(parts) || sums.format() != Format::kFloat64 || !sums.is_dense() ||
      sums.size() != (sums.device().device_type == dlpack::kCuda ? kNormParts : 1)) {
    throw py::value_error("a norm needs one float64 on the CPU, and norm_parts of them on a GPU");
  }
  std::vector<Gradient> gradients;
  gradients.reserve(grads.size());
  py::list others;
  for (const py::handle grad : grads) {
    View view;
    if (read_dense(grad, view) && view.device() == sums.device() && has_kernels(view.device())) {
      gradients.push_back({view.data(), view.size(), view.format()});
    } else {
      others.append(grad);
    }
  }
  if (!gradients.empty())
    add_squares_on(sums.device(), gradients, in_double, static_cast<double*>(sums.data()));
  return others;
}

}  // namespace fused::bindings
