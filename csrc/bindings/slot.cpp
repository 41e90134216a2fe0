#include "bindings/slot.h"

#include "bindings/devices.h"
#include "bindings/groups.h"
#include "formats/blocks.h"

namespace fused::bindings {
namespace {

constexpr OptionalState kNoOptionalState = {};

bool read_plain(py::handle tensor, View& view) {
  return tensor && torch->acts_as_plain_tensor(tensor) && view.read(tensor);
}

// For a tensor that DLPack could not show. Null if a copy of it could be shown.
const Obstacle* why_unreadable(py::handle param) {
  const auto type = param.attr("device").attr("type").cast<std::string>();
  if (type != "cpu" && (type != "cuda" || torch->is_rocm)) return &kOtherDevice;
  return torch->is_strided(param) ? nullptr : &kOtherLayout;
}

const Obstacle* check_weights(const View& weights, const Options& options) {
  const auto type = weights.device().device_type;
  if (type != dlpack::kCpu && type != dlpack::kCuda) return &kOtherDevice;
  if (!weights.is_float()) return &kOtherDtype;
  if (!has_kernels(weights.device())) return &kNotBuilt;
  return options.master_weights && weights.format() == Format::kFloat16 ? &kFloat16Master : nullptr;
}

const Obstacle* read_array(py::handle tensor, Format format, const View& weights, void*& array) {
  View view;
  if (!tensor || !torch->is_tensor(tensor)) return &kIncompleteState;
  if (!read_plain(tensor, view) || view.format() != format) return &kIncompleteState;
  array = view.data();
  return view.lines_up_with(weights) ? nullptr : &kStateLayout;
}

bool read_scalar(py::handle tensor, const View& weights, Count& scalar) {
  View view;
  if (!read_plain(tensor, view) || view.device() != weights.device()) return false;
  scalar = {view.data(), view.source()};
  return scalar.source != Source::kValue;
}

bool read_count(py::handle tensor, const View& weights, Count& count) {
  return read_scalar(tensor, weights, count) &&
         (weights.device().device_type != dlpack::kCpu || count.read() >= 0);
}

bool read_scales(py::handle tensor, const View& weights, void*& scales) {
  View view;
  if (!read_plain(tensor, view) || view.device() != weights.device()) return false;
  scales = view.data();
  return view.format() == Format::kInt16 && view.is_dense() &&
         view.size() == blocks_in(weights.size());
}

}  // namespace

const Obstacle* Slot::read(const Algorithm& algorithm, const GroupStorage& storage,
                           py::handle whole_param, py::handle whole_grad, py::handle state) {
  if (storage.is_differentiable) return &kDifferentiable;
  const Sharding sharding(whole_param);
  if (sharding.is_sharded()) dtensor = py::reinterpret_borrow<py::object>(whole_param);
  param = shard_of(py::reinterpret_borrow<py::object>(whole_param));
  grad = sharding.shard(py::reinterpret_borrow<py::object>(whole_grad));
  if (!torch->acts_as_plain_tensor(param) || (grad && !torch->acts_as_plain_tensor(grad)))
    return &kSubclass;

  View weights, gradient;
  const bool is_readable = weights.read(param);
  if (const Obstacle* obstacle =
          is_readable ? check_weights(weights, storage.options) : why_unreadable(param))
    return obstacle;
  if (is_readable) device = weights.device();
  if (algorithm.takes_sparse && !torch->is_strided(whole_grad)) return &kSparseGrad;
  if (!is_readable || !weights.is_dense()) return &kNotDense;
  if (!grad) return &kGradPlacement;
  if (!gradient.read(grad)) return torch->is_strided(whole_grad) ? &kGradLayout : &kSparseGrad;

  Formats formats = formats_for(weights.format(), weights.is_complex(), weights.size(), storage);
  formats.grad = gradient.format();
  if (formats.grad != formats.param && formats.grad != formats.real()) return &kGradDtype;
  if (!gradient.lines_up_with(weights)) return &kGradLayout;

  task.kind = {
      .algorithm = algorithm.index, .kept = static_cast<uint8_t>(storage.kept), .formats = formats};
  task.arrays = {weights.data(), gradient.data(), {}};
  task.optional = &kNoOptionalState;
  task.rule_state = nullptr;
  task.count = {nullptr, Source::kValue};
  task.size = weights.size();
  if (formats.has_optional_state() || algorithm.has_rule_state) {
    rare_ = std::make_unique<Rare>();
    task.optional = &rare_->optional;
  }
  if (algorithm.has_rule_state) {
    task.rule_state = &rare_->rule_state;
    task.rule_state->shape = dtensor ? whole_shape() : weights.shape();
    if (dtensor && weights.is_complex()) task.rule_state->shape.columns *= 2;
  }
  return read_state(algorithm, sharding, weights, state);
}

Shape Slot::whole_shape() const {
  const auto sizes = dtensor.attr("shape").cast<py::tuple>();
  Shape shape = {1, 1};
  for (size_t d = 0; d < sizes.size(); ++d)
    (d == 0 ? shape.rows : shape.columns) *= sizes[d].cast<int64_t>();
  return shape;
}

const Obstacle* Slot::read_state(const Algorithm& algorithm, const Sharding& sharding,
                                 const View& weights, py::handle state) {
  DictCursor entries(state);
  const Obstacle* obstacle = nullptr;
  const auto array = [&](py::object& held, py::object value, Format format, void*& data) {
    held = sharding.shard(std::move(value));
    return (obstacle = read_array(held, format, weights, data)) == nullptr;
  };
  const auto codes = [&](int b, py::object value, Format format) {
    const py::object quantized = sharding.shard(std::move(value));
    if (!quantized) return false;
    buffers_[b] = py::getattr(quantized, torch->codes, py::none());
    rare_->scales[b] = py::getattr(quantized, torch->scales, py::none());
    return read_scales(rare_->scales[b], weights, rare_->optional.scales[b]) &&
           read_array(buffers_[b], format, weights, task.arrays.state[b]) == nullptr;
  };
  const auto read_entry = [&] [[gnu::always_inline]] (const StateEntry& entry) {
    if (!entry.is_in_use) return true;
    py::object value = entries.find_next(entry.key);
    const int i = entry.index;
    switch (entry.role) {
      case Role::kCount: return read_count(count_ = std::move(value), weights, task.count);
      case Role::kScalar:
        return read_scalar(rare_->scalars[i] = std::move(value), weights,
                           rare_->rule_state.scalars[i]);
      case Role::kBuffer:
        if (is_coded(entry.format)) return codes(i, std::move(value), entry.format);
        return array(buffers_[i], std::move(value), entry.format, task.arrays.state[i]);
      case Role::kMasterBits:
        return array(rare_->master_bits, std::move(value), entry.format,
                     rare_->optional.master_bits);
      case Role::kAverageCount:
        return read_count(rare_->average_count = std::move(value), weights,
                          rare_->optional.average_count);
      default:
        return array(rare_->average, std::move(value), entry.format, rare_->optional.average);
    }
  };
  if (for_each_entry(algorithm, task.kind.kept, task.kind.formats, read_entry)) return nullptr;
  return obstacle != nullptr ? obstacle : &kIncompleteState;
}

}  // namespace fused::bindings
