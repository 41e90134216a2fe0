// An algorithm's keys as Python strings, and the reading of a parameter group by them.
#pragma once

#include <string>
#include <vector>

#include "bindings/options.h"
#include "core/update.h"

namespace fused::bindings {

// What is known of a step's gradients as a whole. Each is None, a number or a tensor.
struct Scaling {
  py::object grad_scale, found_inf, grad_norm;
};

// What decides the state of a group's parameters, and whether kernels update them.
struct GroupStorage {
  StateSet kept;
  Options options;
  bool is_differentiable;
};

// A group's settings for the parameters on one device.
struct GroupSettings {
  py::object group;
  dlpack::Device device;
  Settings settings = {};
  const char* bars_capture = nullptr;  // why a CUDA graph could not replay this
  std::vector<py::object> tensors;     // those that `settings` points into
};

class Algorithm {
 public:
  template <class Rules>
  Algorithm(Rules, uint8_t index)
      : index(index),
        counts(Rules::kCounts),
        takes_sparse(Rules::kTakesSparse),
        has_rule_state(kHasRuleState<Rules>),
        sums(Rules::kSums) {
    for (const ScalarKey& key : Rules::kScalars) scalars.push_back({key, interned(key.name)});
    for (const SettingKey& key : Rules::kSettings) add(key);
    for (const StateKey& key : Rules::kState) add(key);
  }

  GroupSettings read(py::handle group, const Options& options, dlpack::Device device,
                     const Scaling& scaling) const;

  // Raises what `read` would raise of a setting that is missing or no number.
  void check(py::handle group) const;

  std::vector<std::string> required_settings() const;

  GroupStorage storage_of(py::handle group) const;

  struct Scalar {
    ScalarKey key;
    py::object name;
  };

  struct Buffer {
    StateKey key;
    py::object name, only_with;
  };

  const uint8_t index;
  const bool counts, takes_sparse, has_rule_state;
  const int sums;
  std::vector<Scalar> scalars;
  std::vector<Buffer> buffers;

 private:
  struct Setting {
    py::object name;
    SettingForm form;

    bool is_required() const {
      return form != kNumberOrNone && form != kFlagOnIfAbsent && form != kFlagOffIfAbsent;
    }
  };

  void add(SettingKey key) { own_.push_back({interned(key.name), key.form}); }
  void add(StateKey key);
  static py::object value_of(py::handle group, const Setting& setting);

  Setting maximize_ = {interned("maximize"), kFlagOffIfAbsent};
  std::vector<Setting> own_;
};

}  // namespace fused::bindings
