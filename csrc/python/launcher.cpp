// The fast path of a kernel call. It launches when the arguments are plainly right for a variant
// that is already compiled, and leaves every other case to the subclass's `_call_slowly`.
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <forward_list>
#include <memory>
#include <optional>
#include <string>

#include "../library.h"
#include "formula.h"
#include "interpreter.h"
#include "watch.h"

namespace wave {
namespace {

constexpr size_t kMostParameters = 64, kMostFacts = 1024;
constexpr int64_t kMostWaiting = 4096;
// Beside DLPack's codes, for a parameter that takes integers of either sign.
constexpr int kEitherSign = -1;
// Below the first, waking threads costs more than it saves. Below the second, so does the GIL.
constexpr int64_t kCyclesForThreads = 16'000, kCyclesToRelease = 16'000;

PyObject *call_slowly, *watched;  // the names of attributes

struct Parameter {
  int rank;  // -1 for a scalar
  int dtype_code, dtype_bits;
  bool is_written;

  bool is_tensor() const { return rank >= 0; }
};

// The facts are each tensor's sizes and strides, each scalar's bits, the number of threads, and
// then what the variant derives from those.
struct Arguments {
  int64_t facts[kMostFacts];
  void* bindings[kMostParameters];
  size_t fact_count = 0, binding_count = 0;
  uint64_t dense = 0;  // a bit for each binding
  std::forward_list<Array> arrays;
};

struct Variant {
  std::unique_ptr<Library> library;
  uint64_t dense;
  std::vector<Formula> zeros;  // all 0 if the variant fits
  std::vector<Formula> derived;
  std::vector<size_t> words;  // the facts that the kernel is given
  Formula workgroups, cycles;
  bool together;  // its workgroups wait for each other
  // With checks, it takes one more tensor: a flag for each, which `report` gets if any is set.
  size_t checks;
  nb::object report;

  // Leaves the size and the stride of the flags after the other facts.
  bool fits(Arguments& arguments) const {
    uint64_t given = arguments.dense;
    if (checks) {
      given |= uint64_t{1} << arguments.binding_count;
      arguments.facts[arguments.fact_count] = checks;
      arguments.facts[arguments.fact_count + 1] = 1;
    }
    return dense == given &&
           std::none_of(zeros.begin(), zeros.end(), [&](auto& f) { return f(arguments.facts); });
  }
};

bool read_scalar(const Parameter& parameter, PyObject* object, int64_t& word) {
  if (parameter.dtype_code == kBool) {
    word = object == Py_True;
    return PyBool_Check(object);
  }
  if (parameter.dtype_code != kInt && parameter.dtype_code != kUnsigned) {
    if (!PyFloat_CheckExact(object)) return false;
    const double value = PyFloat_AS_DOUBLE(object);
    std::memcpy(&word, &value, sizeof word);
    return true;
  }
  if (!PyLong_CheckExact(object)) return false;
  const bool is_unsigned = parameter.dtype_code == kUnsigned;
  word = is_unsigned ? PyLong_AsUnsignedLongLong(object) : PyLong_AsLongLong(object);
  if (word == -1 && PyErr_Occurred()) {
    PyErr_Clear();
    return false;
  }
  const int64_t top = word >> (parameter.dtype_bits - 1);
  return top == 0 || top == (is_unsigned && parameter.dtype_bits < 64 ? 1 : -1);
}

bool has_type_of(const Parameter& parameter, const Tensor& tensor, bool has_any_kind) {
  const bool is_of_kind = parameter.dtype_code == kEitherSign
                              ? tensor.dtype_code == kInt || tensor.dtype_code == kUnsigned
                              : tensor.dtype_code == parameter.dtype_code;
  return tensor.rank == parameter.rank && tensor.dtype_bits == parameter.dtype_bits &&
         (is_of_kind || has_any_kind);
}

bool read_tensor(const Parameter& parameter, PyObject* object, bool vetted, Tensor& tensor) {
  const Torch* torch = imported_torch();
  if (!torch || !(vetted || torch->is_plain(object)) || !torch->describe(object, tensor) ||
      !has_type_of(parameter, tensor, false))
    return false;
  return vetted ||
         (is_false(PyObject_CallMethodNoArgs(object, torch->is_neg)) &&
          (!parameter.is_written || is_false(PyObject_GetAttr(object, torch->requires_grad))));
}

bool nothing_changed(PyObject* self) {
  const nb::object places = nb::steal(PyObject_GetAttr(self, watched));
  if (!places.is_valid()) throw nb::python_error();
  return watch::holds(*required_torch().exchange, places);
}

// A tracer would not see the launch.
bool may_be_traced() {
  const Torch* torch = imported_torch();
  return torch && (!is_false(PyObject_CallNoArgs(torch->is_tracing)) ||
                   nb::cast<int>(nb::handle(torch->count_modes)()) > 0);
}

class Launcher {
 public:
  using Code = std::vector<int64_t>;

  // Forgets every variant. `result` is what each call returns.
  void reset(const std::vector<std::tuple<int, int, int, bool>>& parameters, nb::object result) {
    parameters_.clear();
    variants_.clear();
    fact_count_ = 1;
    for (auto [rank, code, bits, is_written] : parameters) {
      parameters_.push_back({rank, code, bits, is_written});
      fact_count_ += rank < 0 ? 1 : 2 * rank;
    }
    if (parameters_.size() > kMostParameters || fact_count_ > kMostFacts)
      throw std::length_error("too many parameters");
    result_ = std::move(result);
  }

  void add(nb::bytes image, uint64_t dense, const std::vector<Code>& zeros,
           const std::vector<Code>& derived, const std::vector<size_t>& words, Code workgroups,
           Code cycles, bool together, size_t checks, nb::object report) {
    if (checks && parameters_.size() == kMostParameters)
      throw std::length_error("too many parameters");
    std::vector<Formula> conditions, steps;
    const size_t given = fact_count_ + (checks ? 2 : 0);
    size_t facts = given;
    for (const Code& code : zeros) conditions.emplace_back(code, facts);
    for (const Code& code : derived) steps.emplace_back(code, facts++);
    if (facts > kMostFacts || words.size() > kMostFacts ||
        std::any_of(words.begin(), words.end(), [&](size_t word) { return word >= facts; }))
      throw std::invalid_argument("malformed words");
    auto library = std::make_unique<Library>(image.c_str(), image.size());
    if (library->kernels.size() != 1) throw std::runtime_error("it has no single entry point");
    variants_.push_back(std::make_shared<Variant>(
        Variant{std::move(library), dense, conditions, steps, words, Formula(workgroups, facts),
                Formula(cycles, given), together, checks, std::move(report)}));
  }

  // From then on it also takes NumPy's arrays, and has that many threads if there is no PyTorch.
  void take_arrays(int threads) { threads_without_torch_ = threads; }

  // False, with nothing written, if no variant fits. `vetted` arguments have passed Python's
  // checks, which can tell more than these about overlaps and subclasses.
  bool launch(nb::tuple objects, bool vetted) {
    Arguments arguments;
    if (variants_.empty() || (!vetted && may_be_traced()) ||
        !read(objects.ptr(), vetted, arguments))
      return false;
    const auto found = std::find_if(variants_.begin(), variants_.end(),
                                    [&](auto& variant) { return variant->fits(arguments); });
    if (found == variants_.end()) return false;
    const std::shared_ptr<Variant> variant = *found;  // another thread may reset while it runs
    tell_autograd(objects.ptr());
    std::vector<int32_t> flags(variant->checks);
    if (variant->checks) {
      arguments.fact_count += 2;
      arguments.bindings[arguments.binding_count++] = flags.data();
    }
    run(*variant, arguments);
    if (std::any_of(flags.begin(), flags.end(), [](int32_t flag) { return flag; }))
      variant->report(flags);
    return true;
  }

  static PyObject* call(PyObject* self, PyObject* objects, PyObject* keywords) noexcept {
    try {
      Launcher& launcher = *nb::inst_ptr<Launcher>(self);
      if (nb::inst_ready(self) && (!keywords || !PyDict_GET_SIZE(keywords)) &&
          nothing_changed(self) && launcher.launch(nb::borrow<nb::tuple>(objects), false))
        return Py_NewRef(launcher.result_.ptr());
    } catch (nb::python_error& error) {
      error.restore();
      return nullptr;
    } catch (const std::bad_alloc&) {
      return PyErr_NoMemory();
    } catch (const std::exception&) {
      // The slow path meets the same fault, and reports it.
    }
    const nb::object slowly = nb::steal(PyObject_GetAttr(self, call_slowly));
    return slowly.is_valid() ? PyObject_Call(slowly.ptr(), objects, keywords) : nullptr;
  }

 private:
  bool is_array(PyObject* object) const {
    return threads_without_torch_ && Py_TYPE(object) == ndarray_type();
  }

  bool read(PyObject* objects, bool vetted, Arguments& out) const {
    if (static_cast<size_t>(PyTuple_GET_SIZE(objects)) != parameters_.size()) return false;
    struct {
      char *begin, *end;
      bool is_written;
    } spans[kMostParameters];
    for (size_t i = 0; i < parameters_.size(); ++i) {
      const Parameter& parameter = parameters_[i];
      PyObject* object = PyTuple_GET_ITEM(objects, i);
      if (!parameter.is_tensor()) {
        if (!read_scalar(parameter, object, out.facts[out.fact_count++])) return false;
        continue;
      }
      Tensor tensor;
      if (is_array(object)) {
        // One of a dtype that NumPy lacks comes as integers, once it is vetted.
        if (!out.arrays.emplace_front().describe(object, parameter.is_written, tensor) ||
            !has_type_of(parameter, tensor, vetted))
          return false;
      } else if (!read_tensor(parameter, object, vetted, tensor)) {
        return false;
      }
      const bool is_dense = tensor.is_dense();
      auto& span = spans[out.binding_count];
      span = {tensor.begin(), tensor.end(), parameter.is_written};
      if (!vetted) {
        if (parameter.is_written && !is_dense && tensor.may_overlap_itself()) return false;
        for (auto* other = spans; other != &span; ++other)
          if ((span.is_written || other->is_written) && span.begin < other->end &&
              other->begin < span.end)
            return false;
      }
      std::copy_n(tensor.sizes, tensor.rank, out.facts + out.fact_count);
      std::copy_n(tensor.strides, tensor.rank, out.facts + out.fact_count + tensor.rank);
      out.fact_count += 2 * tensor.rank;
      out.dense |= uint64_t{is_dense} << out.binding_count;
      // Kernels are compiled for pointers that are not null, which an empty tensor's may be.
      out.bindings[out.binding_count++] = tensor.data ? tensor.begin() : static_cast<void*>(&out);
    }
    return true;
  }

  // Bumps the versions of the written tensors, so that a backward pass that saved one notices.
  void tell_autograd(PyObject* objects) const {
    nb::list written;
    for (size_t i = 0; i < parameters_.size(); ++i)
      if (PyObject* object = PyTuple_GET_ITEM(objects, i);
          parameters_[i].is_written && !is_array(object))
        written.append(nb::handle(object));
    if (written.size()) nb::handle(required_torch().increment_version)(written);
  }

  void run(const Variant& variant, Arguments& arguments) const {
    const int64_t cycles = variant.cycles(arguments.facts);
    int threads = 1;
    if (cycles >= kCyclesForThreads) {
      const Torch* torch = imported_torch();
      threads =
          torch ? nb::cast<int>(nb::handle(torch->get_num_threads)()) : threads_without_torch_;
    }
    arguments.facts[arguments.fact_count++] = threads;
    for (const Formula& step : variant.derived)
      arguments.facts[arguments.fact_count++] = step(arguments.facts);
    const int64_t workgroups = variant.workgroups(arguments.facts);
    const int64_t most = variant.together ? kMostWaiting : UINT32_MAX;
    if (workgroups < 0 || workgroups > most) throw std::overflow_error(std::to_string(most));

    uint32_t constants[2 * kMostFacts];
    for (size_t i = 0; i < variant.words.size(); ++i)
      std::memcpy(constants + 2 * i, arguments.facts + variant.words[i], sizeof(int64_t));
    Launch launch{variant.library->kernels[0], {}};
    Dispatch& dispatch = launch.dispatch;
    dispatch.count_x = workgroups;
    dispatch.constant_count = 2 * variant.words.size();
    dispatch.constants = constants;
    dispatch.binding_count = arguments.binding_count;
    dispatch.bindings = arguments.bindings;

    std::optional<WithoutGil> release;
    if (cycles >= kCyclesToRelease || variant.together) release.emplace();
    variant.together ? launch.run_together() : launch.run(threads);
  }

  std::vector<Parameter> parameters_;
  std::vector<std::shared_ptr<Variant>> variants_;
  size_t fact_count_ = 1;
  int threads_without_torch_ = 0;
  nb::object result_;  // a string or None, so the collector need not know of it
};

}  // namespace

void bind_launcher(nb::module_& module) {
  call_slowly = PyUnicode_InternFromString("_call_slowly");
  watched = PyUnicode_InternFromString("_watched");
  static PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(Launcher::call)},
                                {0, nullptr}};
  nb::class_<Launcher>(module, "Launcher", nb::type_slots(slots))
      .def(nb::init<>())
      .def("_reset", &Launcher::reset, nb::arg("parameters"), nb::arg("result").none())
      .def("_add_variant", &Launcher::add)
      .def("_take_arrays", &Launcher::take_arrays)
      .def("_launch", &Launcher::launch);
  module.def(
      "place",
      [](long kind, nb::handle holder, nb::handle key) {
        return watch::place(*required_torch().exchange, kind, holder, key);
      },
      nb::arg("kind"), nb::arg("holder"), nb::arg("key").none());
  module.def("holds",
             [](nb::tuple places) { return watch::holds(*required_torch().exchange, places); });
}

}  // namespace wave
