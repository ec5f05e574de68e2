// The fast path of a kernel call. It launches when the arguments are plainly right for a variant
// that is already compiled, and leaves every other case to the subclass's `_call_slowly`.
#include <nanobind/nanobind.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <memory>
#include <optional>
#include <string>

#include "formula.h"
#include "library.h"
#include "tensor.h"
#include "watch.h"

namespace nb = nanobind;

namespace wave {
namespace {

constexpr size_t kMostParameters = 64, kMostFacts = 1024;
constexpr int64_t kMostWaiting = 4096;
// DLPack's codes, and ours for a parameter that takes integers of either sign.
constexpr int kInt = 0, kUnsigned = 1, kBool = 6, kEitherSign = -1;
// Below the first, waking threads costs more than it saves. Below the second, so does the GIL.
constexpr int64_t kCyclesForThreads = 16'000, kCyclesToRelease = 16'000;

// Borrowed for the life of the process, as torch is never unloaded.
struct {
  const ExchangeApi* exchange;
  PyObject *tensor_type, *parameter_type, *get_num_threads, *increment_version;
  PyObject *is_tracing, *count_modes;
  PyObject *is_neg, *requires_grad, *call_slowly, *watched;
} torch;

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
};

struct Variant {
  std::unique_ptr<Library> library;
  uint64_t dense;
  std::vector<Formula> zeros;  // all 0 if the variant fits
  std::vector<Formula> derived;
  std::vector<size_t> words;   // the facts that the kernel is given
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

bool is_false(PyObject* owned) {
  if (!owned) PyErr_Clear();
  Py_XDECREF(owned);
  return owned == Py_False;
}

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

bool read_tensor(const Parameter& parameter, PyObject* object, bool vetted, Tensor& tensor) {
  auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
  if (type != torch.tensor_type && type != torch.parameter_type && !vetted) return false;
  if (torch.exchange->describe(object, &tensor)) {
    PyErr_Clear();
    return false;
  }
  const bool is_of_kind = parameter.dtype_code == kEitherSign
                              ? tensor.dtype_code == kInt || tensor.dtype_code == kUnsigned
                              : tensor.dtype_code == parameter.dtype_code;
  if (!tensor.is_on_cpu() || tensor.rank != parameter.rank || (!tensor.data && !tensor.is_empty()) ||
      !is_of_kind || tensor.dtype_bits != parameter.dtype_bits)
    return false;
  return vetted ||
         (is_false(PyObject_CallMethodNoArgs(object, torch.is_neg)) &&
          (!parameter.is_written || is_false(PyObject_GetAttr(object, torch.requires_grad))));
}

bool nothing_changed(PyObject* self) {
  const nb::object watched = nb::steal(PyObject_GetAttr(self, torch.watched));
  if (!watched.is_valid()) throw nb::python_error();
  return watch::holds(*torch.exchange, watched);
}

// A tracer would not see the launch.
bool may_be_traced() {
  return !is_false(PyObject_CallNoArgs(torch.is_tracing)) ||
         nb::cast<int>(nb::handle(torch.count_modes)()) > 0;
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
    variants_.push_back(std::make_shared<Variant>(
        Variant{std::make_unique<Library>(image.c_str(), image.size()), dense, conditions, steps,
                words, Formula(workgroups, facts), Formula(cycles, given), together, checks,
                std::move(report)}));
  }

  // False, with nothing written, if no variant fits. `vetted` arguments have passed Python's
  // checks, which can tell more than these about overlaps and subclasses.
  bool launch(nb::tuple objects, bool vetted) {
    Arguments arguments;
    if (variants_.empty() || !read(objects.ptr(), vetted, arguments)) return false;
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
          !may_be_traced() && nothing_changed(self) &&
          launcher.launch(nb::borrow<nb::tuple>(objects), false))
        return Py_NewRef(launcher.result_.ptr());
    } catch (nb::python_error& error) {
      error.restore();
      return nullptr;
    } catch (const std::bad_alloc&) {
      return PyErr_NoMemory();
    } catch (const std::exception&) {
      // The slow path meets the same fault, and reports it.
    }
    const nb::object slowly = nb::steal(PyObject_GetAttr(self, torch.call_slowly));
    return slowly.is_valid() ? PyObject_Call(slowly.ptr(), objects, keywords) : nullptr;
  }

 private:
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
      if (!read_tensor(parameter, object, vetted, tensor)) return false;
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
      if (parameters_[i].is_written) written.append(nb::handle(PyTuple_GET_ITEM(objects, i)));
    nb::handle(torch.increment_version)(written);
  }

  static void run(const Variant& variant, Arguments& arguments) {
    const int64_t cycles = variant.cycles(arguments.facts);
    int threads = 1;
    if (cycles >= kCyclesForThreads && threads_are_usable())
      threads = nb::cast<int>(nb::handle(torch.get_num_threads)());
    arguments.facts[arguments.fact_count++] = threads;
    for (const Formula& step : variant.derived)
      arguments.facts[arguments.fact_count++] = step(arguments.facts);
    const int64_t workgroups = variant.workgroups(arguments.facts);
    const int64_t most = variant.together ? kMostWaiting : UINT32_MAX;
    if (workgroups < 0 || workgroups > most) throw std::overflow_error(std::to_string(most));

    uint32_t constants[2 * kMostFacts];
    for (size_t i = 0; i < variant.words.size(); ++i)
      std::memcpy(constants + 2 * i, arguments.facts + variant.words[i], sizeof(int64_t));
    Dispatch dispatch;
    dispatch.count_x = workgroups;
    dispatch.constant_count = 2 * variant.words.size();
    dispatch.constants = constants;
    dispatch.binding_count = arguments.binding_count;
    dispatch.bindings = arguments.bindings;

    std::optional<nb::gil_scoped_release> release;
    if (cycles >= kCyclesToRelease || variant.together) release.emplace();
    const Library& library = *variant.library;
    if (!(variant.together ? library.run_together(dispatch) : library.run(dispatch, threads)))
      throw std::bad_alloc();
  }

  std::vector<Parameter> parameters_;
  std::vector<std::shared_ptr<Variant>> variants_;
  size_t fact_count_ = 1;
  nb::object result_;  // a string or None, so the collector need not know of it
};

void find_torch() {
  const nb::module_ module = nb::module_::import_("torch");
  const nb::object core = module.attr("_C"), tensor_type = module.attr("Tensor");
  const nb::object capsule = tensor_type.attr("__dlpack_c_exchange_api__");
  auto* exchange =
      static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (!exchange) throw nb::python_error();
  while (exchange && exchange->major_version != 1) exchange = exchange->older;
  if (!exchange || !exchange->describe)
    throw nb::import_error("this torch does not offer version 1 of DLPack's exchange API");
  const auto keep = [](nb::object object) { return object.release().ptr(); };
  torch = {exchange,
           keep(tensor_type),
           keep(module.attr("nn").attr("Parameter")),
           keep(module.attr("get_num_threads")),
           keep(core.attr("_increment_version")),
           keep(core.attr("_is_tracing")),
           keep(core.attr("_len_torch_dispatch_stack")),
           PyUnicode_InternFromString("is_neg"),
           PyUnicode_InternFromString("requires_grad"),
           PyUnicode_InternFromString("_call_slowly"),
           PyUnicode_InternFromString("_watched")};
  adopt_threads_of(nb::str(core.attr("__file__")).c_str());
}

}  // namespace
}  // namespace wave

NB_MODULE(_native, m) {
  using wave::Launcher;
  // Kernels are usually module globals, which Python need not free before it exits.
  nb::set_leak_warnings(false);
  wave::find_torch();
  static PyType_Slot slots[] = {{Py_tp_call, reinterpret_cast<void*>(Launcher::call)}, {0, nullptr}};
  nb::class_<Launcher>(m, "Launcher", nb::type_slots(slots))
      .def(nb::init<>())
      .def("_reset", &Launcher::reset, nb::arg("parameters"), nb::arg("result").none())
      .def("_add_variant", &Launcher::add)
      .def("_launch", &Launcher::launch);
  m.def(
      "place",
      [](long kind, nb::handle holder, nb::handle key) {
        return wave::watch::place(*wave::torch.exchange, kind, holder, key);
      },
      nb::arg("kind"), nb::arg("holder"), nb::arg("key").none());
  m.def("holds", [](nb::tuple places) { return wave::watch::holds(*wave::torch.exchange, places); });
}
