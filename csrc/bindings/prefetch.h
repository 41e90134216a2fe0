// Prefetches torch's objects for many parameters at once. A training step has pushed them out of
// the caches, and read one by one, each costs a chain of misses.
//
// Sizes and offsets are only hints. Nothing is read through them but a TensorImpl's first words.
#pragma once

#include <span>

#include "bindings/torch_api.h"

namespace fused::bindings {

inline void prefetch(uintptr_t address, size_t bytes) {
  constexpr uintptr_t kCacheLine = 64;
  for (uintptr_t line = address & -kCacheLine; line < address + bytes; line += kCacheLine)
    __builtin_prefetch(reinterpret_cast<const void*>(line));
}

inline void prefetch(const void* object, size_t bytes) {
  prefetch(reinterpret_cast<uintptr_t>(object), bytes);
}

// Runs ahead of a walk over the parameters, through the optimizer's state, which nearly always
// has their order.
class StatePrefetcher {
 public:
  // The objects of a few parameters stay in the caches.
  explicit StatePrefetcher(py::handle state)
      : state_(state),
        is_on_(torch->impl.is_known() && PyDict_Check(state.ptr()) &&
               PyDict_GET_SIZE(state.ptr()) > kBatch) {}

  void before_each_param() {
    if (is_on_ && params_++ % kBatch == 0) fetch_batch();
  }

 private:
  static constexpr int kBatch = 32, kMostTensors = 8 * kBatch;
  static constexpr size_t kImplBytes = 192, kStorageBytes = 96, kDictKeysBytes = 128;
  static constexpr size_t kStorageAt = 16, kAutogradAt = 24, kVersionAt = 40, kGradInAutograd = 40;

  // One loop for each link of the chain, so that the misses of a loop overlap.
  void fetch_batch() {
    PyObject *tensors[kMostTensors], *states[kBatch], *value;
    int params = 0;
    while (params < kBatch && PyDict_Next(state_.ptr(), &position_, &tensors[params], &value)) {
      prefetch(tensors[params], sizeof(PyObject));
      prefetch(states[params++] = value, sizeof(PyDictObject));
    }
    for (PyObject* state : std::span(states, params)) {
      if (PyDict_Check(state))
        prefetch(reinterpret_cast<PyDictObject*>(state)->ma_keys, kDictKeysBytes);
    }
    int count = params;
    for (PyObject* state : std::span(states, params)) {
      for (Py_ssize_t at = 0; count < kMostTensors && PyDict_Next(state, &at, nullptr, &value);)
        prefetch(tensors[count++] = value, sizeof(PyObject));
    }
    uintptr_t impls[kMostTensors];
    for (int i = 0; i < count; ++i) {
      impls[i] = torch->is_plain_tensor(tensors[i]) ? torch->impl.of(tensors[i]) : 0;
      if (impls[i] != 0) prefetch(impls[i], kImplBytes);
    }
    for (int i = 0; i < count; ++i) {
      if (impls[i] == 0) continue;
      prefetch(word_at(impls[i] + kStorageAt), kStorageBytes);
      if (i >= params) continue;
      prefetch(word_at(impls[i] + kAutogradAt) + kGradInAutograd, 1);
      prefetch(word_at(impls[i] + kVersionAt), 1);
    }
  }

  py::handle state_;
  bool is_on_;
  size_t params_ = 0;
  Py_ssize_t position_ = 0;
};

}  // namespace fused::bindings
