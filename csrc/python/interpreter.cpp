#include "interpreter.h"

#include <unistd.h>

#include <cstring>
#include <string_view>

#include "../crew.h"

namespace wave {
namespace {

Torch torch;

bool find_torch(nb::handle module) {
  const nb::object tensor_type = nb::getattr(module, "Tensor", nb::none());
  const nb::object capsule = nb::getattr(tensor_type, "__dlpack_c_exchange_api__", nb::none());
  if (capsule.is_none() || !nb::hasattr(module, "nn")) return false;
  auto* exchange =
      static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (!exchange) throw nb::python_error();
  while (exchange && exchange->major_version != 1) exchange = exchange->older;
  if (!exchange || !exchange->describe) return false;
  const nb::object core = module.attr("_C");
  const auto keep = [](nb::object object) { return object.release().ptr(); };
  torch = {exchange,
           keep(tensor_type),
           keep(module.attr("nn").attr("Parameter")),
           keep(module.attr("get_num_threads")),
           keep(core.attr("_increment_version")),
           keep(core.attr("_is_tracing")),
           keep(core.attr("_len_torch_dispatch_stack")),
           PyUnicode_InternFromString("is_neg"),
           PyUnicode_InternFromString("requires_grad")};
  adopt_openmp_of(nb::str(core.attr("__file__")).c_str());
  return true;
}

// DLPack's code for a format of the `struct` module, or -1.
int code_of(std::string_view format) {
  if (format.size() == 2 && format[0] == 'Z') return kComplex;
  if (format.size() != 1) return -1;
  if (std::strchr("efd", format[0])) return kFloat;
  if (std::strchr("bhilq", format[0])) return kInt;
  if (std::strchr("BHILQ", format[0])) return kUnsigned;
  return format[0] == '?' ? kBool : -1;
}

}  // namespace

bool Torch::describe(PyObject* object, Tensor& tensor) const {
  if (exchange->describe(object, &tensor)) {
    PyErr_Clear();
    return false;
  }
  return tensor.is_on_cpu() && (tensor.data || tensor.is_empty());
}

const Torch* imported_torch() {
  if (torch.exchange) return &torch;
  static PyObject* const name = PyUnicode_InternFromString("torch");
  PyObject* module = PyDict_GetItem(PyImport_GetModuleDict(), name);
  return module && find_torch(module) ? &torch : nullptr;
}

const Torch& required_torch() {
  if (!torch.exchange && !find_torch(nb::module_::import_("torch")))
    throw nb::import_error("this torch does not offer version 1 of DLPack's exchange API");
  return torch;
}

bool is_false(PyObject* owned) {
  if (!owned) PyErr_Clear();
  Py_XDECREF(owned);
  return owned == Py_False;
}

PyTypeObject* ndarray_type() {
  static PyObject* type = nullptr;
  if (!type) type = nb::object(nb::module_::import_("numpy").attr("ndarray")).release().ptr();
  return reinterpret_cast<PyTypeObject*>(type);
}

bool Array::describe(PyObject* object, bool is_written, Tensor& tensor) {
  if (Py_TYPE(object) != ndarray_type()) return false;
  if (PyObject_GetBuffer(object, &view_, is_written ? PyBUF_RECORDS : PyBUF_RECORDS_RO)) {
    PyErr_Clear();
    return false;
  }
  const int code = code_of(view_.format);  // which has a prefix, unless it is native and aligned
  if (code < 0 || view_.itemsize > 16) return false;
  for (int axis = 0; axis < view_.ndim; ++axis) {
    if (view_.strides[axis] < 0 || view_.strides[axis] % view_.itemsize) return false;
    strides_[axis] = view_.strides[axis] / view_.itemsize;
  }
  tensor = {view_.buf,
            kCpu,
            0,
            view_.ndim,
            static_cast<uint8_t>(code),
            static_cast<uint8_t>(8 * view_.itemsize),
            1,
            view_.shape,
            strides_,
            0};
  return true;
}

void WithoutGil::take_back() noexcept {
  try {
    PyEval_RestoreThread(state_);
  } catch (...) {
    // Python is exiting, and ends a daemon thread by unwinding it, which here would abort.
    for (;;) pause();
  }
}

}  // namespace wave
