// Looks at what a kernel's trace has read, to tell whether it still holds. `language/watch.py`
// chooses the places.
#pragma once

#include <nanobind/nanobind.h>

#include <cstring>
#include <string>

#include "tensor.h"

namespace wave::watch {

namespace nb = nanobind;

// As `Kind` in `language/watch.py`.
enum Kind : long { kItem, kAttribute, kMembers, kBuffer, kTensorLayout, kTensorValues };

// The same object, or equal numbers or strings of one type, or tuples of such.
inline bool is_same(PyObject* a, PyObject* b) {
  if (a == b) return true;
  if (Py_TYPE(a) != Py_TYPE(b)) return false;
  if (PyFloat_Check(a)) {
    const double values[] = {PyFloat_AS_DOUBLE(a), PyFloat_AS_DOUBLE(b)};
    return !std::memcmp(values, values + 1, sizeof(double));
  }
  if (PyLong_CheckExact(a) || PyUnicode_CheckExact(a) || PyBytes_CheckExact(a))
    return PyObject_RichCompareBool(a, b, Py_EQ) == 1;
  if (!PyTuple_CheckExact(a) || PyTuple_GET_SIZE(a) != PyTuple_GET_SIZE(b)) return false;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(a); ++i)
    if (!is_same(PyTuple_GET_ITEM(a, i), PyTuple_GET_ITEM(b, i))) return false;
  return true;
}

// Borrowed, or null. A class's items are its attributes, inherited ones too, and not yet bound.
inline PyObject* item(PyObject* holder, PyObject* key) {
  if (PyDict_Check(holder)) return PyDict_GetItemWithError(holder, key);
  if (PyCell_Check(holder)) return PyCell_GET(holder);
  if (PyType_Check(holder)) return _PyType_Lookup(reinterpret_cast<PyTypeObject*>(holder), key);
  const Py_ssize_t position = PyLong_AsSsize_t(key);
  return PyList_GetItem(holder, position < 0 ? position + PyList_Size(holder) : position);
}

// A collection's members in order, and then a dict's values.
inline PyObject* members(PyObject* holder) {
  if (!PyDict_Check(holder)) return PySequence_Tuple(holder);
  const nb::object keys = nb::steal(PySequence_Tuple(holder));
  const nb::object values = nb::steal(keys.is_valid() ? PyDict_Values(holder) : nullptr);
  if (!values.is_valid()) return nullptr;
  return nb::make_tuple(keys, nb::tuple(values)).release().ptr();
}

inline PyObject* tensor_bytes(const ExchangeApi& exchange, PyObject* holder, bool with_values) {
  Tensor tensor;
  if (exchange.describe(holder, &tensor)) return nullptr;
  std::string text{static_cast<char>(tensor.dtype_code), static_cast<char>(tensor.dtype_bits)};
  for (const int64_t* facts : {tensor.sizes, tensor.strides})
    text.append(reinterpret_cast<const char*>(facts), tensor.rank * sizeof(int64_t));
  if (with_values && tensor.is_on_cpu() && tensor.data) text.append(tensor.begin(), tensor.end());
  return PyBytes_FromStringAndSize(text.data(), text.size());
}

// What is there now, or `NotImplemented` if nothing is.
inline nb::object look(const ExchangeApi& exchange, long kind, nb::handle holder, nb::handle key) {
  PyObject* found;
  switch (kind) {
    case kItem: found = Py_XNewRef(item(holder.ptr(), key.ptr())); break;
    case kAttribute: found = PyObject_GetAttr(holder.ptr(), key.ptr()); break;
    case kMembers: found = members(holder.ptr()); break;
    case kBuffer: found = PyBytes_FromObject(holder.ptr()); break;
    default: found = tensor_bytes(exchange, holder.ptr(), kind == kTensorValues);
  }
  if (found) return nb::steal(found);
  if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) throw nb::python_error();
  PyErr_Clear();
  return nb::borrow(Py_NotImplemented);
}

// Whether each (kind, holder, key, what `look` found) would be found again.
inline bool holds(const ExchangeApi& exchange, nb::tuple watched) {
  for (nb::handle entry : watched) {
    PyObject** parts = &PyTuple_GET_ITEM(entry.ptr(), 0);
    if (!is_same(look(exchange, PyLong_AsLong(parts[0]), parts[1], parts[2]).ptr(), parts[3]))
      return false;
  }
  return true;
}

}  // namespace wave::watch
