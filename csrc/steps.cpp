// The steps that steer a call, handle its buffers and record its commands.
#include "steps.h"

#include <algorithm>

namespace wave {
namespace {

// IREE's bit for a buffer that is never written again, and its codes for bad arguments.
constexpr int32_t kImmutable = 0x80000;
constexpr int32_t kInvalidArgument = 3, kFailedPrecondition = 9, kOutOfRange = 11;
#ifdef __aarch64__
constexpr std::string_view kCodeSuffix = "-elf-arm_64";
#else
constexpr std::string_view kCodeSuffix = "-elf-x86_64";
#endif

void move_register(const Frame& from, int32_t source, Frame& to, int32_t target) {
  if (source < 0)
    to.references[~target] = from.references[~source];
  else
    to.words[target] = from.words[source];
}

void add_control(Steps& steps) {
  steps.put("jump", [](Frame& frame, const int32_t* at) {
    if (frame.code + at[0] < at) frame.call.executor.check_in();
    return frame.code + at[0];
  });
  steps.put("jump.if", [](Frame& frame, const int32_t* at) {
    if (!frame.words[at[0]]) return at + 2;
    if (frame.code + at[1] < at) frame.call.executor.check_in();
    return frame.code + at[1];
  });
  steps.put("jump.if.equal", [](Frame& frame, const int32_t* at) {
    return read<int32_t>(frame, at[0]) == at[1] ? frame.code + at[2] : at + 3;
  });
  steps.put("return", [](Frame& frame, const int32_t* at) -> const int32_t* {
    frame.returned = at;
    return nullptr;
  });
  // The caller's registers, the callee's that get their values, and the caller's for the results.
  steps.add("call", [](Frame& frame, Immediate number, Registers sources, Registers targets,
                       Registers results) {
    Frame callee(frame.call, frame.call.program.plan.functions[number.value]);
    for (int32_t i = 0; i < sources.count; ++i)
      move_register(frame, sources.places[i], callee, targets.places[i]);
    frame.call.walk(callee);
    for (int32_t i = 0; i < results.count; ++i)
      move_register(callee, callee.returned[1 + i], frame, results.places[i]);
  });
  steps.add("fail.if", [](Frame& frame, int32_t status, Immediate message) {
    if (!status) return;
    const std::string text(frame.call.segment(message.value)->text());
    if (status == kInvalidArgument || status == kFailedPrecondition || status == kOutOfRange)
      throw Refusal(text);
    throw Fault(text);
  });
}

void add_references(Steps& steps) {
  steps.add("null", []() { return Ref<>(); });
  steps.add("copy.ref", [](Object* object) { return object; });
  steps.add("select.ref", [](int32_t is_true, Object* a, Object* b) { return is_true ? a : b; });
  steps.add("switch.ref", [](Frame& frame, int32_t index, Object* otherwise, Registers cases) {
    return index >= 0 && index < cases.count ? read<Object*>(frame, cases.places[index])
                                             : otherwise;
  });
  steps.add("cmp.eq.ref", [](Object* a, Object* b) { return a == b; });
  steps.add("cmp.ne.ref", [](Object* a, Object* b) { return a != b; });
  steps.add("cmp.nz.ref", [](Object* a) { return a != nullptr; });
  steps.add("segment", [](Frame& frame, Immediate number) -> Object* {
    return frame.call.segment(number.value);
  });
  steps.add("list.get", [](List& list, uint32_t position) { return list.items.at(position); });
  steps.add("global.load.ref", [](Frame& frame, Immediate number) {
    return frame.call.globals().references[number.value];
  });
  steps.add("global.store.ref", [](Frame& frame, Immediate number, Object* object) {
    if (auto* buffer = dynamic_cast<Buffer*>(object)) {
      Buffer& root = buffer->root();
      if (root.origin == Buffer::kArgument) root.stop_borrowing();
      if (root.origin == Buffer::kArgument || root.origin == Buffer::kCall)
        root.origin = Buffer::kState;
    }
    frame.call.globals_to_change().references[number.value] = object;
  });
}

Buffer::Origin origin_for(int32_t usage) {
  return usage & kImmutable ? Buffer::kConstant : Buffer::kCall;
}

// The bytes themselves where they are only read, and kernels can take their address.
Ref<Buffer> imported(Ref<Buffer> bytes, int32_t usage) {
  if (usage & kImmutable && bytes->is_aligned()) return bytes;
  return bytes->copy(usage & kImmutable ? Buffer::kConstant : Buffer::kState);
}

void add_buffers(Steps& steps) {
  steps.add("allocate",
            [](int32_t usage, uint64_t size) { return Buffer::allocate(size, origin_for(usage)); });
  steps.add("import", [](int32_t usage, Buffer& whole, uint64_t offset, uint64_t length) {
    return imported(new Buffer(whole, offset, length), usage);
  });
  steps.add("range", [](Buffer& whole, uint64_t offset, uint64_t length) -> Object* {
    return new Buffer(whole, offset, length);
  });
  steps.add("length", [](Buffer& buffer) { return uint64_t{buffer.size}; });
  steps.add("load", [](Buffer& buffer, uint64_t offset, uint32_t bytes) {
    uint32_t value = 0;
    std::memcpy(&value, buffer.data() + offset, buffer.checked_length(offset, std::min(bytes, 4u)));
    return value;
  });
  steps.add("store", [](uint32_t value, Buffer& buffer, uint64_t offset, uint32_t bytes) {
    std::memcpy(buffer.data() + offset, &value, buffer.checked_length(offset, std::min(bytes, 4u)));
  });
  steps.add("tensor", [](Frame& frame, Buffer& whole, uint64_t offset, uint64_t length,
                         int32_t element_type, Registers shape) {
    Ref<Buffer> tensor = new Buffer(whole, offset, length);
    tensor->element_type = element_type;
    for (const int32_t size : shape) tensor->shape.push_back(read<int64_t>(frame, size));
    return tensor;
  });
  steps.add("rank", [](Buffer& tensor) { return int32_t(tensor.shape.size()); });
  steps.add("size", [](Buffer& tensor, uint32_t axis) { return tensor.shape.at(axis); });
  steps.add("require.shape", [](Frame& frame, Buffer& tensor, Registers shape) {
    if (!std::equal(
            shape.begin(), shape.end(), tensor.shape.begin(), tensor.shape.end(),
            [&](int32_t place, int64_t size) { return read<int64_t>(frame, place) == size; }))
      throw Refusal("a tensor has another shape than the one that was compiled for");
  });
  steps.add("require.length",
            [](Buffer& buffer, uint64_t least) { buffer.checked_length(0, least); });
  steps.add("trace", [](Frame& frame, Buffer& key, Registers places) {
    std::vector<Buffer*> tensors;
    for (const int32_t place : places) tensors.push_back(&read<Buffer&>(frame, place));
    if (frame.call.trace) frame.call.trace(key.text(), tensors);
  });
}

// Calls `use` with the bytes of each parameter that the tables name, and their place in a buffer.
template <class Use>
void for_parameters(const Frame& frame, Buffer* scope, Buffer& places, Buffer& keys, Buffer& spans,
                    Use use) {
  struct {
    uint32_t offset, length;
  } place;
  struct {
    uint64_t source_offset, target_offset, length;
  } span;
  const auto& known = frame.call.program.plan.parameters;
  for (size_t i = 0; i < spans.size / sizeof span; ++i) {
    std::memcpy(&place, places.data() + i * sizeof place, sizeof place);
    std::memcpy(&span, spans.data() + i * sizeof span, sizeof span);
    const std::string key(keys.text().substr(place.offset, place.length));
    const auto found = known.find({std::string(scope ? scope->text() : ""), key});
    if (found == known.end()) throw Fault("the parameter '" + key + "' is missing");
    const Ref<Buffer> whole =
        new Buffer(found->second.data(), found->second.size(), Buffer::kConstant);
    use(Ref<Buffer>(new Buffer(*whole, span.source_offset, span.length)), span.target_offset);
  }
}

void add_parameters(Steps& steps) {
  steps.add("parameters.load", [](Frame& frame, Buffer* scope, int32_t usage, Buffer& places,
                                  Buffer& keys, Buffer& spans) {
    Ref<List> list = new List;
    for_parameters(frame, scope, places, keys, spans, [&](Ref<Buffer> bytes, uint64_t) {
      list->items.push_back(imported(std::move(bytes), usage));
    });
    return list;
  });
  steps.add("parameters.gather", [](Frame& frame, Buffer* scope, Buffer& target, Buffer& places,
                                    Buffer& keys, Buffer& spans) {
    for_parameters(frame, scope, places, keys, spans, [&](Ref<Buffer> bytes, uint64_t offset) {
      std::memcpy(target.data() + offset, bytes->data(),
                  target.checked_length(offset, bytes->size));
    });
  });
}

// The answer to a question about the device. Whoever loads a plan has checked the CPU's features.
std::optional<int64_t> answer(const Frame& frame, std::string_view category, std::string_view key) {
  if (category == "hal.dispatch" && key == "concurrency") return frame.call.executor.threads();
  if (category == "hal.device.id") return key.substr(0, 5) == "local";
  if (category == "hal.executable.format") return key.find(kCodeSuffix) != key.npos;
  return std::nullopt;
}

void add_device(Steps& steps) {
  steps.add("device", [](Frame& frame) { return frame.call.device(); });
  steps.add("query", [](Frame& frame, Buffer& category, Buffer& key, Immediate is_known) {
    const std::optional<int64_t> found = answer(frame, category.text(), key.text());
    write(frame, is_known.value, found.has_value());
    return found.value_or(0);
  });
  steps.add("executable", [](Frame& frame, Buffer& image, Buffer* constants) {
    std::vector<uint32_t> words(constants ? constants->size / sizeof(uint32_t) : 0);
    if (!words.empty())
      std::memcpy(words.data(), constants->data(), words.size() * sizeof words[0]);
    Ref<Executable> executable = new Executable(image, std::move(words));
    const auto& ours = frame.call.program.plan.kernels;
    for (Kernel& kernel : executable->library.kernels)
      if (const auto found = ours.find(std::string(kernel.name)); found != ours.end()) {
        kernel.spacing = found->second;
        kernel.needs_alignment = false;
      }
    return executable;
  });
  steps.add("kernel", [](Executable& executable, Segment& name) -> int64_t {
    const std::vector<Kernel>& kernels = executable.library.kernels;
    const Kernel *first = kernels.data(), *end = first + kernels.size();
    const Kernel* found = name.kernel.load(std::memory_order_relaxed);
    if (std::less<>()(found, first) || !std::less<>()(found, end)) {
      found = std::find_if(first, end, [&](const Kernel& x) { return x.name == name.text(); });
      if (found == end) throw Fault("its code lacks " + std::string(name.text()));
      name.kernel.store(found, std::memory_order_relaxed);
    }
    return found - first;
  });
}

void add_commands(Steps& steps) {
  using Command = Commands::Command;
  steps.add("commands", []() -> Object* { return new Commands; });
  // Each binding is a slot, a buffer, an offset and a length.
  steps.add("launch", [](Frame& frame, Commands& list, Executable& executable, uint64_t kernel,
                         uint32_t x, uint32_t y, uint32_t z, Registers words, Registers bindings) {
    for (const int32_t place : words) list.words.push_back(frame.words[place]);
    for (const int32_t* at = bindings.begin(); at < bindings.end(); at += 4)
      list.bind({read<Buffer*>(frame, at[1]), frame.words[at[0]], read<uint64_t>(frame, at[2]),
                 read<uint64_t>(frame, at[3])});
    list.add({Command::kLaunch, &executable.library.kernels.at(kernel), {x, y, z}, 0, 0});
  });
  steps.add("copy", [](Commands& list, uint32_t source_slot, Buffer* source, uint64_t source_offset,
                       uint32_t slot, Buffer* target, uint64_t offset, uint64_t length) {
    list.bind({source, source_slot, source_offset, length});
    list.bind({target, slot, offset, length});
    list.add({Command::kCopy, nullptr, {}, 0, 0});
  });
  steps.add("fill", [](Commands& list, uint32_t slot, Buffer* target, uint64_t offset,
                       uint64_t length, uint64_t pattern, uint32_t pattern_bytes) {
    for (uint32_t bits = 8 * std::max(pattern_bytes, 1u); bits < 64; bits *= 2)
      pattern = pattern << bits | (pattern & ((uint64_t{1} << bits) - 1));
    list.words.insert(list.words.end(), {uint32_t(pattern), uint32_t(pattern >> 32)});
    list.bind({target, slot, offset, length});
    list.add({Command::kFill, nullptr, {}, 0, 0});
  });
  // Each entry of the table is a buffer, an offset and a length.
  steps.add("run", [](Frame& frame, Commands& list, Registers entries) {
    std::vector<Binding> table;
    for (const int32_t* at = entries.begin(); at < entries.end(); at += 3)
      table.push_back({read<Buffer*>(frame, at[0]), 0, read<uint64_t>(frame, at[1]), 0});
    frame.call.executor.run(list, table);
  });
}

}  // namespace

void Steps::put(const std::string& name, Step step) { emplace(name, step); }

Step step_named(const std::string& name) {
  static const Steps steps = [] {
    Steps all;
    for (auto add : {add_arithmetic, add_control, add_references, add_buffers, add_parameters,
                     add_device, add_commands})
      add(all);
    return all;
  }();
  const auto found = steps.find(name);
  return found == steps.end() ? nullptr : found->second;
}

}  // namespace wave
