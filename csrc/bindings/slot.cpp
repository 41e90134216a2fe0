#include "bindings/slot.h"

#include "bindings/groups.h"
#include "formats/blocks.h"

namespace fused::bindings {
namespace {

constexpr OptionalState kNoOptionalState = {};

// fused_optim/_state/spec.py creates the state that this expects.
Formats formats_for(const View& weights, const View& gradient, const GroupSettings& group) {
  const Format param = weights.format();
  Format state = default_state_of(param);
  if (group.state_format && group.kept != 0 && !weights.is_complex()) state = *group.state_format;
  if (is_coded(state) && weights.size() < kLeastCodedSize) state = Format::kBfloat16;
  return {.param = param,
          .grad = gradient.format(),
          .state = state,
          .master = group.master && param == Format::kBfloat16,
          .averaged = group.averaged};
}

bool read_array(py::handle tensor, Format format, const View& weights, void*& array) {
  View view;
  if (!view.read(tensor) || view.format() != format || !view.lines_up_with(weights)) return false;
  array = view.data();
  return true;
}

bool read_count(py::handle tensor, const View& weights, Count& count) {
  View view;
  if (!view.read(tensor) || view.device() != weights.device()) return false;
  count = {view.data(), view.source()};
  if (count.source == Source::kValue) return false;
  return view.device().device_type != dlpack::kCpu || count.read() >= 0;
}

bool read_scales(py::handle tensor, const View& weights, void*& scales) {
  View view;
  if (!view.read(tensor) || view.device() != weights.device()) return false;
  scales = view.data();
  return view.format() == Format::kInt16 && view.is_dense() &&
         view.size() == blocks_in(weights.size());
}

}  // namespace

bool Slot::read(const Algorithm& algorithm, const GroupSettings& group_settings,
                const Shards& shards, const View& weights, const View& gradient, py::handle state) {
  if (!weights.is_float() || !weights.is_dense() || !gradient.lines_up_with(weights)) return false;
  const Formats formats = formats_for(weights, gradient, group_settings);
  if (formats.grad != formats.param && formats.grad != formats.real()) return false;
  if (group_settings.master && formats.param == Format::kFloat16) return false;

  task.kind = {.algorithm = algorithm.index,
               .kept = static_cast<uint8_t>(group_settings.kept),
               .formats = formats};
  task.arrays = {weights.data(), gradient.data(), {}};
  task.optional = &kNoOptionalState;
  task.count = {nullptr, Source::kValue};
  task.size = weights.size();
  task.settings = &group_settings.settings;
  if (!read_state(algorithm, shards, weights, state)) return false;
  settings = &group_settings;
  return true;
}

bool Slot::read_state(const Algorithm& algorithm, const Shards& shards, const View& weights,
                      py::handle state) {
  const Formats formats = task.kind.formats;
  if (formats.has_optional_state()) {
    additions_ = std::make_unique<Additions>();
    task.optional = &additions_->optional;
  }
  DictCursor entries(state);
  const auto whole = [&](py::handle key) { return shards.whole(entries.find_next(key)); };
  const auto part = [&](py::handle key) { return shards.part(entries.find_next(key)); };

  if (algorithm.counts || formats.needs_noise()) {
    if (!read_count(count_ = whole(torch->step), weights, task.count)) return false;
  }
  for (int b = 0; b < kMaxState; ++b) {
    if (!contains(task.kind.kept, b)) continue;
    const Algorithm::Buffer& buffer = algorithm.buffers[b];
    const Format format =
        is_coded(formats.state) ? buffer.key.narrowest_among(task.kind.kept) : formats.state;
    if (is_coded(format)) {
      const py::object quantized = shards.local(entries.find_next(buffer.name));
      if (!quantized) return false;
      buffers_[b] = py::getattr(quantized, torch->codes, py::none());
      additions_->scales[b] = py::getattr(quantized, torch->scales, py::none());
      if (!read_scales(additions_->scales[b], weights, additions_->optional.scales[b]))
        return false;
    } else {
      buffers_[b] = part(buffer.name);
    }
    if (!read_array(buffers_[b], format, weights, task.arrays.state[b])) return false;
  }
  if (formats.master) {
    additions_->master_bits = part(torch->master_bits);
    if (!read_array(additions_->master_bits, Format::kInt16, weights,
                    additions_->optional.master_bits))
      return false;
  }
  if (!formats.averaged) return true;
  additions_->average = part(torch->ema);
  additions_->average_count = whole(torch->ema_step);
  return read_array(additions_->average, formats.real(), weights, additions_->optional.average) &&
         read_count(additions_->average_count, weights, additions_->optional.average_count);
}

}  // namespace fused::bindings
