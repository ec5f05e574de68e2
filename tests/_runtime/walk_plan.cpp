// Walks a plan with no Python, so that it can be built for another CPU and emulated.
//
// It reads a plan and then calls, as `emulated.py` writes them, and answers each with its results.
#include <cstdio>
#include <cstdlib>

#include "program.h"

namespace {

using namespace wave;

int64_t number() {
  int64_t value;
  if (std::fread(&value, sizeof value, 1, stdin) != 1) std::exit(0);
  return value;
}

Ref<Buffer> bytes(Buffer::Origin origin = Buffer::kConstant) {
  Ref<Buffer> buffer = Buffer::allocate(number(), origin);
  if (std::fread(buffer->data(), 1, buffer->size, stdin) != buffer->size) std::exit(2);
  return buffer;
}

std::string_view kept_bytes() { return bytes().release()->text(); }
std::string text() { return std::string(bytes()->text()); }

template <class Read>
void each(Read read) {
  for (int64_t count = number(); count--;) read();
}

void put(int64_t value) { std::fwrite(&value, sizeof value, 1, stdout); }

Plan read_plan() {
  Plan plan;
  each([&] { plan.steps.push_back(text()); });
  each([&] { plan.code.push_back(number()); });
  each([&] {
    Function function{int32_t(number()), int32_t(number()), int32_t(number()), text(), text(), {}};
    each([&] { function.arguments.push_back(number()); });
    plan.functions.push_back(function);
  });
  each([&] { plan.initializer = number(); });
  plan.global_bytes = number();
  plan.global_references = number();
  each([&] { plan.segments.push_back(kept_bytes()); });
  each([&] {
    const std::string scope = text(), key = text();
    plan.parameters[{scope, key}] = kept_bytes();
  });
  each([&] {
    const std::string name = text();
    plan.kernels[name] = number();
  });
  return plan;
}

}  // namespace

int main() {
  constexpr int kThreads = 2;
  Program program(read_plan());
  {
    Call call(program, nullptr, kThreads, kThreads);
    program.start(call);
  }
  for (Globals state = program.fresh_state();; std::fflush(stdout)) {
    const int function = number();
    std::vector<Value> arguments;
    for (const char type : program.plan.functions.at(function).argument_types) {
      Value& value = arguments.emplace_back();
      if (type != 'r') {
        value.bits = number();
        continue;
      }
      value.buffer = bytes(Buffer::kArgument);
      each([&] { value.buffer->shape.push_back(number()); });
    }
    Call call(program, &state, kThreads, kThreads);
    for (const Value& result : call.run(function, arguments)) {
      put(result.buffer->size);
      std::fwrite(result.buffer->data(), 1, result.buffer->size, stdout);
    }
  }
}
