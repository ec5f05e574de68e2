// A call of a loaded model: from Python's arguments to a plan's, and back. It runs when they are
// plainly right, or once `wave_lang/_runtime/caller.py` has checked them.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unordered_map.h>
#include <nanobind/stl/vector.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <forward_list>

#include "../program.h"
#include "interpreter.h"

namespace wave {
namespace {

// Python's error is set already.
struct PythonRaised : std::exception {};

// The bytes of a memoryview, which stay for as long as it does.
std::string_view bytes_of(nb::handle view) {
  if (!PyMemoryView_Check(view.ptr())) throw nb::type_error("expected a memoryview");
  const Py_buffer& buffer = *PyMemoryView_GET_BUFFER(view.ptr());
  return {static_cast<const char*>(buffer.buf), static_cast<size_t>(buffer.len)};
}

Plan plan_of(nb::handle given, nb::handle segments, nb::dict parameters) {
  const auto field = [](nb::handle from, const char* name, auto& into) {
    into = nb::cast<std::remove_reference_t<decltype(into)>>(from.attr(name));
  };
  Plan plan;
  field(given, "steps", plan.steps);
  field(given, "initializer", plan.initializer);
  field(given, "seed_setter", plan.seed_setter);
  field(given, "global_bytes", plan.global_bytes);
  field(given, "global_references", plan.global_references);
  field(given, "kernels", plan.kernels);
  for (const nb::handle own : given.attr("functions")) {
    Function& function = plan.functions.emplace_back();
    field(own, "start", function.start);
    field(own, "words", function.word_count);
    field(own, "references", function.reference_count);
    field(own, "argument_types", function.argument_types);
    field(own, "result_types", function.result_types);
    field(own, "arguments", function.arguments);
  }
  for (const nb::handle segment : segments) plan.segments.push_back(bytes_of(segment));
  const std::string_view code = plan.segments.at(nb::cast<size_t>(given.attr("code")));
  plan.code.resize(code.size() / sizeof(int32_t));
  std::memcpy(plan.code.data(), code.data(), plan.code.size() * sizeof(int32_t));
  for (const auto [key, bytes] : parameters)
    plan.parameters[nb::cast<std::pair<std::string, std::string>>(key)] = bytes_of(bytes);
  return plan;
}

nb::tuple shape_of(const Buffer& tensor) {
  nb::tuple shape = nb::steal<nb::tuple>(PyTuple_New(tensor.shape.size()));
  for (size_t axis = 0; axis < tensor.shape.size(); ++axis)
    PyTuple_SET_ITEM(shape.ptr(), axis, PyLong_FromLongLong(tensor.shape[axis]));
  return shape;
}

// Does `work` without the GIL. Signals are handled between kernels, and may end it.
template <class Work>
void walk(Call& call, nb::handle trace, Work work) {
  try {
    WithoutGil released;
    call.executor.poll = [&released] {
      if (syscall(SYS_gettid) != getpid()) return;  // only the main thread has signals
      released.with_it([] {
        if (PyErr_CheckSignals()) throw PythonRaised();
      });
    };
    call.trace = [&released, trace](std::string_view key, const std::vector<Buffer*>& tensors) {
      released.with_it([&] {
        nb::list shown;
        for (const Buffer* x : tensors)
          shown.append(
              nb::make_tuple(x->element_type, shape_of(*x), nb::bytes(x->data(), x->size)));
        trace(nb::bytes(key.data(), key.size()), shown);
      });
    };
    work();
  } catch (const PythonRaised&) {
    throw nb::python_error();
  }
}

struct LoadedProgram {
  LoadedProgram(nb::handle plan, nb::tuple segments, nb::dict parameters, nb::object trace)
      : memory(nb::make_tuple(segments, nb::tuple(parameters.values()))),
        trace(std::move(trace)),
        program(plan_of(plan, segments, parameters)) {}

  void start(int threads, int cpus) {
    Call call(program, nullptr, threads, cpus);
    try {
      walk(call, trace, [&] { program.start(call); });
    } catch (const std::runtime_error& error) {
      throw Fault(error.what());
    }
  }

  nb::object memory, trace;
  Program program;
};

// One call at a time may have it.
struct State {
  explicit State(std::shared_ptr<LoadedProgram> given) : loaded(std::move(given)) {
    const WithoutGil released;
    globals = loaded->program.fresh_state();
  }

  std::shared_ptr<LoadedProgram> loaded;
  Globals globals;
  bool is_torn = false;  // a call has been stopped midway
};

// A result's memory, for NumPy to make an array of.
struct Memory {
  static int export_bytes(PyObject* self, Py_buffer* view, int flags) {
    const Buffer& buffer = *nb::inst_ptr<Memory>(self)->buffer;
    return PyBuffer_FillInfo(view, self, buffer.data(), buffer.size, false, flags);
  }

  Ref<Buffer> buffer;
};

// A number, if `symbol` is -1, and else `factor * symbol + offset`.
struct Size {
  int symbol;
  int64_t factor, offset;
};

// An argument or a result, as `_Leaf` in `_runtime/cpu_program.py`.
struct Leaf {
  explicit Leaf(nb::handle given)
      : dtype_code(nb::cast<uint8_t>(given.attr("dlpack_code"))),
        dtype_bits(nb::cast<uint8_t>(given.attr("bits"))),
        element_type(nb::cast<int32_t>(given.attr("iree_code"))),
        is_updated(nb::cast<bool>(given.attr("is_updated"))),
        dtype(given.attr("dtype")) {
    for (const nb::handle size : given.attr("sizes"))
      sizes.push_back(
          {nb::cast<int>(size[0]), nb::cast<int64_t>(size[1]), nb::cast<int64_t>(size[2])});
  }

  uint8_t dtype_code, dtype_bits;
  int32_t element_type;
  bool is_updated;
  nb::object dtype;  // NumPy's
  std::vector<Size> sizes;
};

nb::object as_tensor(const Leaf& leaf, Ref<Buffer> buffer) {
  struct Owner : ManagedTensor {
    Ref<Buffer> buffer;
    std::vector<int64_t> strides;
  };
  const ExchangeApi& exchange = *required_torch().exchange;
  const std::vector<int64_t>& shape = buffer->shape;
  auto owner = std::make_unique<Owner>();
  owner->strides.resize(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;)
    owner->strides[axis - 1] = owner->strides[axis] * std::max<int64_t>(shape[axis], 1);
  owner->tensor = {buffer->data(),
                   kCpu,
                   0,
                   static_cast<int32_t>(shape.size()),
                   leaf.dtype_code,
                   leaf.dtype_bits,
                   1,
                   shape.data(),
                   owner->strides.data(),
                   0};
  owner->release = [](ManagedTensor* self) { delete static_cast<Owner*>(self); };
  owner->buffer = std::move(buffer);
  void* tensor;
  if (exchange.adopt(owner.release(), &tensor)) throw nb::python_error();
  return nb::steal(static_cast<PyObject*>(tensor));
}

nb::object as_array(const Leaf& leaf, Ref<Buffer> buffer) {
  const nb::tuple shape = shape_of(*buffer);
  const nb::handle ndarray(reinterpret_cast<PyObject*>(ndarray_type()));
  return ndarray(shape, leaf.dtype, nb::cast(Memory{std::move(buffer)}));
}

template <class T>
T from_bits(uint64_t bits) {
  T value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

template <class T>
uint64_t to_bits(T value) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  return bits;
}

nb::object as_number(const Leaf& leaf, char type, uint64_t bits) {
  if (leaf.dtype_code == kBool) return nb::bool_(bits & 1);
  if (type == 'f' || type == 'F')
    return nb::float_(type == 'f' ? from_bits<float>(bits) : from_bits<double>(bits));
  return nb::int_(type == 'i' ? from_bits<int32_t>(bits) : from_bits<int64_t>(bits));
}

struct Arguments {
  std::vector<Value> values;
  std::vector<char*> origins;  // of each tensor, where the caller has it
  std::vector<std::optional<int64_t>> symbols;
  std::forward_list<Array> arrays;
  bool has_tensors = false;
};

// An entry point, with what its arguments must be like.
class Entry {
 public:
  Entry(std::shared_ptr<LoadedProgram> loaded, int function, nb::list inputs, nb::list outputs,
        std::vector<std::pair<int64_t, int64_t>> ranges, bool copies_arguments, int threads,
        int cpus)
      : loaded_(std::move(loaded)),
        function_(function),
        types_(loaded_->program.plan.functions.at(function)),
        ranges_(std::move(ranges)),
        copies_arguments_(copies_arguments),
        threads_(threads),
        cpus_(cpus) {
    for (const nb::handle leaf : inputs) inputs_.emplace_back(leaf);
    for (const nb::handle leaf : outputs) outputs_.emplace_back(leaf);
    if (inputs_.size() != types_.argument_types.size() ||
        outputs_.size() != types_.result_types.size())
      throw Fault("a function does not take or give what its signature says");
  }

  // The results, or None if the arguments are not plainly right. With `gives_tensors` they have
  // been checked. `profile` gets a name and a time for each launch.
  nb::object call(nb::tuple objects, State* state, std::optional<uint64_t> seed,
                  std::optional<bool> gives_tensors, std::optional<nb::list> profile) {
    Arguments arguments;
    if (!read(objects, gives_tensors.has_value(), arguments)) return nb::none();
    if (!gives_tensors && arguments.has_tensors) tell_autograd(objects);
    std::vector<Value> results;
    std::vector<Event> events;
    {
      Call call(loaded_->program, state ? &state->globals : nullptr, threads_, cpus_);
      if (profile) call.executor.profile = &events;
      try {
        walk(call, loaded_->trace, [&] { results = run(call, arguments, seed); });
      } catch (const Refusal&) {
        throw;
      } catch (const std::exception&) {
        if (state && call.executor.has_begun()) state->is_torn = true;
        throw;
      }
    }
    for (const auto& [name, nanoseconds] : events)
      profile->append(nb::make_tuple(nb::str(name.data(), name.size()), nanoseconds));
    const bool by_default = arguments.has_tensors || (arguments.arrays.empty() && imported_torch());
    return wrapped(results, gives_tensors.value_or(by_default));
  }

 private:
  std::vector<Value> run(Call& call, Arguments& arguments, std::optional<uint64_t> seed) const {
    for (Value& value : arguments.values)
      if (copies_arguments_ && value.buffer.get()) value.buffer->stop_borrowing();
    if (seed) call.set_seed(*seed);
    std::vector<Value> results = call.run(function_, arguments.values);
    for (size_t i = 0; i < inputs_.size(); ++i)
      if (const Buffer* x = arguments.values[i].buffer.get();
          inputs_[i].is_updated && x->owns_memory())
        std::memcpy(arguments.origins[i], x->data(), x->size);
    return results;
  }

  nb::list wrapped(std::vector<Value>& results, bool as_tensors) const {
    nb::list found;
    for (size_t i = 0; i < results.size(); ++i) {
      const char type = types_.result_types[i];
      if (type != 'r')
        found.append(as_number(outputs_[i], type, results[i].bits));
      else if (results[i].buffer.get())
        found.append(
            (as_tensors ? as_tensor : as_array)(outputs_[i], std::move(results[i].buffer)));
      else
        throw Fault("a result is missing");
    }
    return found;
  }

  bool read(nb::tuple objects, bool vetted, Arguments& out) const {
    if (objects.size() != inputs_.size()) return false;
    out.values.resize(inputs_.size());
    out.origins.resize(inputs_.size());
    out.symbols.resize(ranges_.size());
    for (size_t i = 0; i < inputs_.size(); ++i) {
      PyObject* object = PyTuple_GET_ITEM(objects.ptr(), i);
      const bool is_tensor = types_.argument_types[i] == 'r';
      if (!(is_tensor ? read_tensor(i, object, vetted, out) : read_number(i, object, out)))
        return false;
    }
    return vetted || updates_are_apart(out);
  }

  bool read_tensor(size_t position, PyObject* object, bool vetted, Arguments& out) const {
    const Leaf& leaf = inputs_[position];
    Tensor tensor;
    if (Py_TYPE(object) == ndarray_type()) {
      if (!out.arrays.emplace_front().describe(object, leaf.is_updated, tensor)) return false;
    } else {
      const Torch* torch = imported_torch();
      // Only Python asks whether a complex tensor is conjugated.
      if (!torch || !torch->is_plain(object) || leaf.dtype_code == kComplex ||
          !torch->describe(object, tensor) ||
          !is_false(PyObject_CallMethodNoArgs(object, torch->is_neg)))
        return false;
      out.has_tensors = true;
    }
    if ((!vetted && tensor.dtype_code != leaf.dtype_code) || tensor.dtype_bits != leaf.dtype_bits ||
        static_cast<size_t>(tensor.rank) != leaf.sizes.size() || !tensor.is_dense())
      return false;
    for (int axis = 0; axis < tensor.rank; ++axis)
      if (!fits(leaf.sizes[axis], tensor.sizes[axis], out)) return false;
    alignas(kAlignment) static char nothing;
    out.origins[position] = tensor.is_empty() ? &nothing : tensor.begin();
    Ref<Buffer> buffer =
        new Buffer(out.origins[position], tensor.end() - tensor.begin(), Buffer::kArgument);
    buffer->shape.assign(tensor.sizes, tensor.sizes + tensor.rank);
    buffer->element_type = leaf.element_type;
    out.values[position].buffer = std::move(buffer);
    return true;
  }

  bool read_number(size_t position, PyObject* object, Arguments& out) const {
    const Leaf& leaf = inputs_[position];
    const char type = types_.argument_types[position];
    uint64_t& bits = out.values[position].bits;
    if (leaf.dtype_code == kBool) {
      bits = object == Py_True;
      return PyBool_Check(object);
    }
    if (type == 'f' || type == 'F') {
      if (!PyFloat_CheckExact(object)) return false;
      const double value = PyFloat_AS_DOUBLE(object);
      bits = type == 'f' ? to_bits(static_cast<float>(value)) : to_bits(value);
      return true;
    }
    if (!PyLong_CheckExact(object)) return false;
    int overflow;
    const int64_t value = bits = PyLong_AsLongLongAndOverflow(object, &overflow);
    return !overflow && (type == 'I' || value == static_cast<int32_t>(value)) &&
           (leaf.sizes.empty() || fits(leaf.sizes[0], value, out));
  }

  bool fits(const Size& size, int64_t actual, Arguments& out) const {
    if (size.symbol < 0) return actual == size.offset;
    if ((actual - size.offset) % size.factor) return false;
    const int64_t value = (actual - size.offset) / size.factor;
    std::optional<int64_t>& known = out.symbols[size.symbol];
    if (!known) known = value;
    return known == value && ranges_[size.symbol].first <= value &&
           value <= ranges_[size.symbol].second;
  }

  bool updates_are_apart(const Arguments& arguments) const {
    for (size_t i = 0; i < inputs_.size(); ++i)
      for (size_t j = 0; inputs_[i].is_updated && j < inputs_.size(); ++j) {
        const Buffer *own = arguments.values[i].buffer.get(),
                     *other = arguments.values[j].buffer.get();
        if (i != j && other && own->data() < other->data() + other->size &&
            other->data() < own->data() + own->size)
          return false;
      }
    return true;
  }

  // Bumps the versions of the changed tensors, so that a backward pass that saved one notices.
  void tell_autograd(nb::tuple objects) const {
    const Torch& torch = required_torch();
    for (size_t i = 0; i < inputs_.size(); ++i)
      if (inputs_[i].is_updated && torch.is_plain(objects[i].ptr()))
        nb::handle(torch.increment_version)(nb::make_tuple(objects[i]));
  }

  std::shared_ptr<LoadedProgram> loaded_;
  int function_;
  const Function& types_;
  std::vector<Leaf> inputs_, outputs_;
  std::vector<std::pair<int64_t, int64_t>> ranges_;  // of each symbol
  bool copies_arguments_;
  int threads_, cpus_;
};

}  // namespace

void bind_model(nb::module_& module) {
  nb::exception<Refusal>(module, "Refusal");
  nb::exception<Fault>(module, "Fault");
  static PyType_Slot slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(Memory::export_bytes)},
                                {0, nullptr}};
  nb::class_<Memory>(module, "Memory", nb::type_slots(slots));
  nb::class_<LoadedProgram>(module, "Program")
      .def(nb::init<nb::handle, nb::tuple, nb::dict, nb::object>())
      .def("start", &LoadedProgram::start);
  nb::class_<State>(module, "State")
      .def(nb::init<std::shared_ptr<LoadedProgram>>())
      .def_ro("is_torn", &State::is_torn);
  nb::class_<Entry>(module, "Entry")
      .def(nb::init<std::shared_ptr<LoadedProgram>, int, nb::list, nb::list,
                    std::vector<std::pair<int64_t, int64_t>>, bool, int, int>())
      .def("call", &Entry::call, nb::arg("arguments"), nb::arg("state").none(),
           nb::arg("seed").none(), nb::arg("gives_tensors").none(), nb::arg("profile").none());
}

}  // namespace wave
