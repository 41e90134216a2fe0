// The walk over an optimizer's groups and state.
#pragma once

#include "bindings/torch_api.h"

namespace fused::bindings {

// Calls visit(item, index). It may run Python code that changes the sequence.
template <class Visit>
void for_each_item(py::handle sequence, Visit visit) {
  const py::object items = checked(PySequence_Fast(sequence.ptr(), "expected a list"));
  for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(items.ptr()); ++i) {
    visit(py::reinterpret_borrow<py::object>(PySequence_Fast_GET_ITEM(items.ptr(), i)),
          static_cast<size_t>(i));
  }
}

inline py::object params_of(py::handle group) {
  if (!PyDict_Check(group.ptr())) throw py::type_error("a parameter group must be a dict");
  return required(group, torch->params);
}

// Looks keys up in a dict that nearly always holds them in the order asked for. Trying the next
// entry first spares hashing, which for a tensor runs Python code.
class DictCursor {
 public:
  explicit DictCursor(py::handle dict) : dict_(dict) {}

  // Null if the key is absent.
  py::object find_next(py::handle key) {
    if (!dict_ || !PyDict_Check(dict_.ptr())) return {};
    PyObject *next_key, *value;
    if (!PyDict_Next(dict_.ptr(), &position_, &next_key, &value) || next_key != key.ptr()) {
      return find(dict_, key);
    }
    return py::reinterpret_borrow<py::object>(value);
  }

  void skip_if_next(py::handle key) {
    PyObject* next_key;
    Py_ssize_t after = position_;
    if (PyDict_Next(dict_.ptr(), &after, &next_key, nullptr) && next_key == key.ptr())
      position_ = after;
  }

 private:
  py::handle dict_;
  Py_ssize_t position_ = 0;
};

}  // namespace fused::bindings
