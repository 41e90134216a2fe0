// Python objects through the C API, which is faster than pybind11's accessors.
#pragma once

#include <pybind11/pybind11.h>

namespace fused::bindings {

namespace py = pybind11;

// For lookups that compare by address.
inline py::object interned(const char* text) {
  return py::reinterpret_steal<py::object>(PyUnicode_InternFromString(text));
}

// Takes the result of a C API call that returns a new reference.
inline py::object checked(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline bool is_true(py::handle value) {
  const int truth = PyObject_IsTrue(value.ptr());
  if (truth < 0) throw py::error_already_set();
  return truth != 0;
}

// Null if the key is absent.
inline py::object find(py::handle dict, py::handle key) {
  PyObject* value = PyDict_GetItemWithError(dict.ptr(), key.ptr());
  if (value == nullptr && PyErr_Occurred()) throw py::error_already_set();
  return py::reinterpret_borrow<py::object>(value);
}

inline py::object required(py::handle group, const py::object& key) {
  py::object value = find(group, key);
  if (!value) throw py::key_error("a parameter group lacks '" + key.cast<std::string>() + "'");
  return value;
}

inline bool is_on(py::handle group, const py::object& key) {
  const py::object value = find(group, key);
  return value && is_true(value);
}

inline py::object attribute(py::handle object, py::handle name) {
  return checked(PyObject_GetAttr(object.ptr(), name.ptr()));
}

}  // namespace fused::bindings
