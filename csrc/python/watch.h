// Looks at what a kernel's trace has read, to tell whether it still holds. `_jit/watch.py`
// chooses the places.
#pragma once

#include <nanobind/nanobind.h>

#include <cstring>
#include <string>

#include "tensor.h"

namespace wave::watch {

namespace nb = nanobind;

// As `Kind` in `_jit/watch.py`.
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

// A place's kind, and where its value lay in a dict: the holder, or an object's own. Python keeps
// it as bytes.
struct Shortcut {
  long kind;
  Py_ssize_t position = -1;       // for `PyDict_Next`
  unsigned int type_version = 0;  // of an object's class, which may come to hide its dict
};

// Borrowed, or null.
inline PyObject* dict_of(long kind, PyObject* holder) {
  if (kind == kItem) return PyDict_Check(holder) ? holder : nullptr;
  PyObject** own = kind == kAttribute ? _PyObject_GetDictPtr(holder) : nullptr;
  return own ? *own : nullptr;
}

// The tuple (shortcut, holder, key, what is there).
inline nb::tuple place(const ExchangeApi& exchange, long kind, nb::handle holder, nb::handle key) {
  const nb::object found = look(exchange, kind, holder, key);
  Shortcut shortcut{kind, -1, kind == kAttribute ? Py_TYPE(holder.ptr())->tp_version_tag : 0};
  PyObject* dict = kind == kItem || shortcut.type_version ? dict_of(kind, holder.ptr()) : nullptr;
  PyObject *name, *value;
  for (Py_ssize_t next = 0; dict && PyDict_Next(dict, &next, &name, &value);)
    if (value == found.ptr() && is_same(name, key.ptr())) {
      shortcut.position = next - 1;
      key = name;
      break;
    }
  return nb::make_tuple(nb::bytes(&shortcut, sizeof shortcut), holder, key, found);
}

inline bool lies_as_before(Shortcut shortcut, PyObject* holder, PyObject* key, PyObject* before) {
  if (PyCell_Check(holder)) return PyCell_GET(holder) == before;
  if (shortcut.position < 0) return false;
  if (shortcut.type_version && shortcut.type_version != Py_TYPE(holder)->tp_version_tag)
    return false;
  PyObject *dict = dict_of(shortcut.kind, holder), *name, *value;
  return dict && PyDict_Next(dict, &shortcut.position, &name, &value) && name == key &&
         value == before;
}

// Whether each `place` has what it had.
inline bool holds(const ExchangeApi& exchange, nb::handle places) {
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(places.ptr()); ++i) {
    PyObject** parts = &PyTuple_GET_ITEM(PyTuple_GET_ITEM(places.ptr(), i), 0);
    Shortcut shortcut;
    std::memcpy(&shortcut, PyBytes_AS_STRING(parts[0]), sizeof shortcut);
    if (!lies_as_before(shortcut, parts[1], parts[2], parts[3]) &&
        !is_same(look(exchange, shortcut.kind, parts[1], parts[2]).ptr(), parts[3]))
      return false;
  }
  return true;
}

}  // namespace wave::watch
