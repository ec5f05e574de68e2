#include "program.h"

#include <algorithm>

namespace wave {
namespace {

constexpr int kDeepest = 200;

size_t bytes_of(char type) { return type == 'I' || type == 'F' ? 8 : 4; }

bool is_zero(const Buffer& buffer) {
  const char* data = buffer.data();
  return !buffer.size || (!data[0] && !std::memcmp(data, data + 1, buffer.size - 1));
}

// The root, if the object is a buffer that calls can change.
Buffer* changing_root(const Ref<>& object) {
  auto* buffer = dynamic_cast<Buffer*>(object.get());
  return buffer && buffer->root().origin != Buffer::kConstant ? &buffer->root() : nullptr;
}

// A result keeps the memory in which it was made, unless something else has a part in that.
void make_own(std::vector<Value>& results) {
  std::vector<Buffer*> kept;
  for (Value& result : results) {
    Buffer* buffer = result.buffer.get();
    if (!buffer) continue;
    Buffer& root = buffer->root();
    size_t used = 0;
    for (const Value& other : results)
      if (other.buffer.get() && &other.buffer->root() == &root) used += other.buffer->size;
    const bool overlaps = std::any_of(kept.begin(), kept.end(), [&](Buffer* other) {
      return &other->root() == &root && other->offset < buffer->offset + buffer->size &&
             buffer->offset < other->offset + other->size;
    });
    if (root.origin == Buffer::kCall && !overlaps && 2 * used + kAlignment >= root.size) {
      kept.push_back(buffer);
      continue;
    }
    Ref<Buffer> copy = buffer->copy(Buffer::kCall);
    copy->shape = buffer->shape;
    result.buffer = std::move(copy);
  }
}

}  // namespace

Program::Program(Plan given) : plan(std::move(given)) {
  for (const std::string& name : plan.steps) {
    steps_.push_back(step_named(name));
    if (!steps_.back()) throw Fault("its plan has the step " + name + ", which is not known");
  }
  for (const std::string_view bytes : plan.segments)
    segments_.push_back(std::make_unique<Segment>(bytes));
  device_.is_uncounted = true;
  initial_.bytes.resize(plan.global_bytes);
  initial_.references.resize(plan.global_references);
}

Program::~Program() {
  initial_ = {};
  Block::release_spares();
}

void Program::start(Call& call) {
  call.state_ = &initial_;
  if (plan.initializer) call.run(*plan.initializer, {});
  // State that starts as zeros, as a cache does, needs no original to be copied from.
  for (const Ref<>& object : initial_.references)
    if (Buffer* root = changing_root(object); root && !root->is_blank && is_zero(*root))
      root->make_blank();
  Block::release_spares();
}

Globals Program::fresh_state() const {
  Globals state = initial_;
  std::map<Buffer*, Ref<Buffer>> copies;
  for (Ref<>& object : state.references) {
    Buffer* root = changing_root(object);
    if (!root) continue;
    Ref<Buffer>& copy = copies[root];
    if (!copy.get())
      copy = root->is_blank ? new Buffer(Block::zeroed(root->size), root->size, Buffer::kState)
                            : root->copy(Buffer::kState);
    const auto& old = static_cast<Buffer&>(*object);
    Ref<Buffer> range = new Buffer(*copy, old.offset, old.size);
    range->shape = old.shape;
    range->element_type = old.element_type;
    object = std::move(range);
  }
  return state;
}

Globals& Call::globals_to_change() {
  if (!state_) state_ = &(passing_state_ = program.initial_);
  return *state_;
}

void Call::set_seed(uint64_t seed) {
  if (program.plan.seed_setter) run(*program.plan.seed_setter, {{{}, seed}});
}

void Call::walk(Frame& frame) {
  if (++depth_ > kDeepest) throw Fault("its functions call one another too deeply");
  const Step* steps = program.steps_.data();
  for (const int32_t* at = frame.start; at;) at = steps[*at](frame, at + 1);
  --depth_;
}

std::vector<Value> Call::run(int number, const std::vector<Value>& arguments) {
  const Function& function = program.plan.functions.at(number);
  if (arguments.size() != function.arguments.size())
    throw Fault("its function does not take what its signature says");
  Frame frame(*this, function);
  for (size_t i = 0; i < arguments.size(); ++i) {
    const int32_t place = function.arguments[i];
    if (place < 0)
      frame.references[~place] = arguments[i].buffer.get();
    else
      std::memcpy(&frame.words[place], &arguments[i].bits, bytes_of(function.argument_types[i]));
  }
  walk(frame);

  std::vector<Value> results(function.result_types.size());
  const int32_t* place = frame.returned + 1;
  for (size_t i = 0; i < results.size(); ++i) {
    const size_t bytes = bytes_of(function.result_types[i]);
    if (*place < 0)
      results[i].buffer = dynamic_cast<Buffer*>(frame.references[~*place].get());
    else
      std::memcpy(&results[i].bits, &frame.words[*place], bytes);
    place += bytes / sizeof(uint32_t);
  }
  make_own(results);
  return results;
}

}  // namespace wave
