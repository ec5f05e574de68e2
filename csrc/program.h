// A model's plan, as `wave_lang/_runtime/plan.py` describes it, and the calls that walk it.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "commands.h"
#include "objects.h"

namespace wave {

struct Frame;
// Does the step whose operands start at `operands`, and gives the place of the next, or null.
using Step = const int32_t* (*)(Frame& frame, const int32_t* operands);
// Null for a name that this release does not know.
Step step_named(const std::string& name);

// A register is the index of a 32-bit word, or the complement of that of a reference.
struct Function {
  int32_t start, word_count, reference_count;
  std::string argument_types, result_types;  // i, I, f, F or r for each
  std::vector<int32_t> arguments;            // the first register of each
};

struct Plan {
  std::vector<std::string> steps;
  std::vector<int32_t> code;
  std::vector<Function> functions;
  std::optional<int> initializer, seed_setter;
  size_t global_bytes = 0, global_references = 0;
  // The memory of these two must last as long as the program does.
  std::vector<std::string_view> segments;
  std::map<std::pair<std::string, std::string>, std::string_view> parameters;  // by scope and key
  // Wave's own kernels, which take tensors at any address, and the `spacing` of each.
  std::unordered_map<std::string, uint32_t> kernels;
};

struct Globals {
  std::vector<char> bytes;
  std::vector<Ref<>> references;
};

// A tensor, or the bits of a number.
struct Value {
  Ref<Buffer> buffer;
  uint64_t bits = 0;
};

// The plan's own bytes. If they name a kernel, they remember it.
struct Segment : Buffer {
  explicit Segment(std::string_view bytes) : Buffer(bytes.data(), bytes.size(), kConstant) {
    is_uncounted = true;
  }
  std::atomic<const Kernel*> kernel{nullptr};
};

struct Executable : Object {
  Executable(const Buffer& image, std::vector<uint32_t> constants)
      : library(image.data(), image.size, std::move(constants)) {}
  Library library;
};

class Call;

// Code and weights. Once it has started, nothing changes it, and any number of calls share it.
class Program {
 public:
  // Throws `Fault` if the plan has a step that is not known.
  explicit Program(Plan plan);
  ~Program();

  // Runs the initializer, which packs external weights.
  void start(Call& call);
  // The globals as they were then, with their own copy of what calls can change.
  Globals fresh_state() const;

  const Plan plan;

 private:
  friend class Call;

  std::vector<Step> steps_;
  std::vector<std::unique_ptr<Segment>> segments_;
  Object device_;
  Globals initial_;
};

class Call {
 public:
  // Without a `state`, what it stores in globals is forgotten when it ends.
  Call(Program& program, Globals* state, int threads, int cpus)
      : program(program), executor(threads, cpus), state_(state) {}

  void set_seed(uint64_t seed);
  // Each tensor that it returns has memory that nothing else refers to.
  std::vector<Value> run(int function, const std::vector<Value>& arguments);

  // For the steps.
  void walk(Frame& frame);
  const Globals& globals() const { return state_ ? *state_ : program.initial_; }
  Globals& globals_to_change();
  Segment* segment(int32_t number) const { return program.segments_[number].get(); }
  Object* device() const { return &program.device_; }

  Program& program;
  Executor executor;
  // It shows the tensors that the model traces.
  std::function<void(std::string_view key, const std::vector<Buffer*>&)> trace;

 private:
  friend class Program;

  Globals* state_;
  Globals passing_state_;
  int depth_ = 0;
};

// The registers of one function, while it runs.
struct Frame {
  Frame(Call& call, const Function& function)
      : call(call),
        code(call.program.plan.code.data()),
        start(code + function.start),
        words(function.word_count),
        references(function.reference_count) {}

  Call& call;
  const int32_t *code, *start;
  std::vector<uint32_t> words;
  std::vector<Ref<>> references;
  const int32_t* returned = nullptr;  // registers, after their count
};

}  // namespace wave
