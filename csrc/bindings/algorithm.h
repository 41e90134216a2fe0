// An algorithm's keys as Python strings, and the reading of a parameter group by them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bindings/torch_api.h"
#include "core/work.h"

namespace fused::bindings {

// What is known of a step's gradients as a whole. Each is None, a number or a tensor.
struct Scaling {
  py::object grad_scale, found_inf, grad_norm;
};

// A smaller tensor keeps 16-bit state: it saves little, and is often a sensitive bias or norm.
inline constexpr int64_t kLeastCodedSize = 4096;

// A group's settings for the parameters on one device.
struct GroupSettings {
  py::object group;
  dlpack::Device device;
  Settings settings = {};
  StateSet kept = 0;
  std::optional<Format> state_format;
  bool master = false, averaged = false;
  const char* bars_capture = nullptr;  // why a CUDA graph could not replay this
  std::vector<py::object> tensors;     // those that `settings` points into
};

class Algorithm {
 public:
  template <class Rules>
  Algorithm(Rules, uint8_t index)
      : index(index), counts(Rules::kCounts), takes_sparse(Rules::kTakesSparse) {
    for (const SettingKey& key : Rules::kSettings) add(key);
    for (const StateKey& key : Rules::kState) add(key);
  }

  GroupSettings read(py::handle group, dlpack::Device device, const Scaling& scaling) const;

  // Raises what `read` would raise of a setting that is missing or no number.
  void check(py::handle group) const;

  std::vector<std::string> required_settings() const;

  StateSet kept_by(py::handle group) const;

  struct Buffer {
    StateKey key;
    py::object name, only_with;
  };

  const uint8_t index;
  const bool counts, takes_sparse;
  std::vector<Buffer> buffers;

 private:
  struct Setting {
    py::object name;
    SettingForm form;
  };

  void add(SettingKey key) { own_.push_back({interned(key.name), key.form}); }
  void add(StateKey key);
  static py::object value_of(py::handle group, const Setting& setting);

  Setting maximize_ = {interned("maximize"), kFlag};
  Setting stochastic_ = {interned("stochastic_rounding"), kFlagOnIfAbsent};
  std::vector<Setting> own_;
};

}  // namespace fused::bindings
