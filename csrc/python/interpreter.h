// What the module needs of Python's process: the GIL, NumPy's arrays, and PyTorch if it is there.
#pragma once

#include <nanobind/nanobind.h>

#include "tensor.h"

namespace wave {

namespace nb = nanobind;

// Borrowed for the life of the process, as torch is never unloaded.
struct Torch {
  const ExchangeApi* exchange;
  PyObject *tensor_type, *parameter_type, *get_num_threads, *increment_version;
  PyObject *is_tracing, *count_modes;
  PyObject *is_neg, *requires_grad;

  // Neither a subclass, nor anything else.
  bool is_plain(PyObject* object) const {
    const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
    return type == tensor_type || type == parameter_type;
  }
  // False unless it is in the CPU's memory.
  bool describe(PyObject* object, Tensor& tensor) const;
};

// Null unless the process has imported a torch that we can read tensors of. It imports nothing.
const Torch* imported_torch();
// Imports it, or throws.
const Torch& required_torch();

// Takes over the reference. Null, with an error set, counts as true.
bool is_false(PyObject* owned);

PyTypeObject* ndarray_type();

// A NumPy array, which cannot be resized while this lasts.
class Array {
 public:
  Array() = default;
  Array(const Array&) = delete;
  ~Array() { PyBuffer_Release(&view_); }

  // False for anything else, and for elements that are not aligned or that DLPack has no code for.
  bool describe(PyObject* object, bool is_written, Tensor& tensor);

 private:
  Py_buffer view_{};
  int64_t strides_[PyBUF_MAX_NDIM];
};

// Other threads run Python while this lasts.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() { take_back(); }

  template <class Work>
  void with_it(Work work) {
    struct Release {
      ~Release() { PyEval_SaveThread(); }
    };
    take_back();
    const Release afterwards;
    work();
  }

 private:
  void take_back() noexcept;

  PyThreadState* state_;
};

void bind_launcher(nb::module_& module);
void bind_model(nb::module_& module);

}  // namespace wave
