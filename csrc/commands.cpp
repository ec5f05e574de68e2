#include "commands.h"

#include <time.h>

#include <algorithm>

namespace wave {
namespace {

constexpr size_t kMostBindings = UINT8_MAX, kPieceBytes = 1 << 15;
// Work is shared with a crew that stands by from the first, and is worth a new one from the second.
constexpr int64_t kLeastShared = 2'500, kLeastForCrew = 10'000;
constexpr int64_t kLeastBetweenPolls = 2'000'000, kTimesAsLongAsAPoll = 20;

int64_t nanoseconds(clockid_t clock = CLOCK_MONOTONIC) {
  timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec * int64_t{1'000'000'000} + now.tv_nsec;
}

uint64_t mixed(uint64_t hash, uint64_t word) {
  hash = (hash ^ word) * 0x9E3779B97F4A7C15;
  return hash ^ hash >> 29;
}

// How long a command took when it last had the same sizes. A file says nothing of what IREE's own
// kernels cost, so this is what tells whether one is worth sharing out.
class Estimate {
 public:
  explicit Estimate(uint64_t key) : entry_(table_[key % kEntries]), tag_(key >> 32 | 1) {
    const uint64_t stored = entry_.load(std::memory_order_relaxed);
    value_ = stored >> 32 == tag_ ? static_cast<uint32_t>(stored) : UINT32_MAX;
  }

  int64_t value() const { return value_; }

  // Seldom writes, since all threads read the table.
  void update(int64_t measured) {
    measured = std::min(measured, 4 * kLeastForCrew);
    if (std::abs(measured - value_) > value_ / 4 + kLeastShared / 4)
      entry_.store(tag_ << 32 | measured, std::memory_order_relaxed);
  }

 private:
  static constexpr size_t kEntries = 1 << 13;
  static inline std::atomic<uint64_t> table_[kEntries];

  std::atomic<uint64_t>& entry_;
  uint64_t tag_;
  int64_t value_;
};

// A copy or a fill, in pieces.
struct Transfer {
  const char* source;
  char* target;
  size_t bytes;
  uint64_t pattern;

  static bool run_range(const void* context, uint32_t first, uint32_t last) {
    const auto& [source, target, bytes, pattern] = *static_cast<const Transfer*>(context);
    size_t at = first * kPieceBytes;
    const size_t end = std::min(last * kPieceBytes, bytes);
    if (source) {
      std::memmove(target + at, source + at, end - at);
    } else if (pattern == (pattern & 0xFF) * 0x0101010101010101) {
      std::memset(target + at, pattern & 0xFF, end - at);
    } else {
      for (; at + sizeof pattern <= end; at += sizeof pattern)
        std::memcpy(target + at, &pattern, sizeof pattern);
      std::memcpy(target + at, &pattern, end - at);
    }
    return true;
  }
};

// The same range, in a buffer that is known.
Binding resolved(const Binding& binding, const std::vector<Binding>& table) {
  Binding found = binding;
  if (!binding.buffer) {
    if (binding.slot >= table.size() || !table[binding.slot].buffer)
      throw Fault("a command has no buffer");
    found.buffer = table[binding.slot].buffer;
    found.offset += table[binding.slot].offset;
  }
  found.length = found.buffer->checked_length(found.offset, found.length);
  return found;
}

}  // namespace

void Commands::bind(const Binding& binding) {
  bindings.push_back(binding);
  const auto recent = held.end() - std::min<size_t>(held.size(), 6);
  if (std::none_of(recent, held.end(), [&](auto& x) { return x.get() == binding.buffer; }))
    held.push_back(binding.buffer);
}

void Commands::add(Command command) {
  command.words_end = words.size();
  command.bindings_end = bindings.size();
  commands.push_back(command);
}

struct Executor::Job {
  Crew::Work work;
  const void* context;
  uint64_t count;
  uint64_t key;  // equal for jobs that should take equally long
  bool is_last;
};

void Executor::run(const Commands& list, const std::vector<Binding>& table) {
  size_t next = 0;
  while (next < list.commands.size() && run(list, next, table, nullptr)) ++next;
  if (next == list.commands.size()) return;
  forgone_nanoseconds_ = 0;
  Crew::assemble(threads(), [&](Crew& crew) {
    for (; next < list.commands.size(); ++next) run(list, next, table, &crew);
  });
}

bool Executor::run(const Commands& list, size_t position, const std::vector<Binding>& table,
                   Crew* crew) {
  check_in();
  const Commands::Command& command = list.commands[position];
  const uint32_t first_word = position ? (&command)[-1].words_end : 0;
  const uint32_t first_binding = position ? (&command)[-1].bindings_end : 0;
  const uint32_t* words = list.words.data() + first_word;
  const size_t word_count = command.words_end - first_word;
  const size_t binding_count = command.bindings_end - first_binding;
  if (binding_count > kMostBindings) throw Fault("a kernel has too many tensors");

  Binding bindings[kMostBindings];
  for (size_t i = 0; i < binding_count; ++i) {
    bindings[i] = resolved(list.bindings[first_binding + i], table);
    Buffer& root = bindings[i].buffer->root();
    if (root.origin == Buffer::kArgument && !root.is_aligned() && command.kernel &&
        command.kernel->needs_alignment)
      root.stop_borrowing();
  }
  void* pointers[kMostBindings];
  size_t lengths[kMostBindings];
  for (size_t i = 0; i < binding_count; ++i) {
    pointers[i] = bindings[i].buffer->data() + bindings[i].offset;
    lengths[i] = bindings[i].length;
  }

  const bool is_last = position + 1 == list.commands.size();
  const int64_t start = profile ? nanoseconds() : 0;
  std::string_view name = command.kind == command.kCopy ? "copy" : "fill";
  if (command.kind == command.kLaunch) {
    name = command.kernel->name;
    const auto [x, y, z] = command.counts;
    Launch launch{*command.kernel, {}};
    launch.dispatch.count_x = x;
    launch.dispatch.count_y = y;
    launch.dispatch.count_z = z;
    launch.dispatch.constant_count = word_count;
    launch.dispatch.constants = words;
    launch.dispatch.binding_count = binding_count;
    launch.dispatch.bindings = pointers;
    launch.dispatch.binding_lengths = lengths;
    if (z > UINT16_MAX || (z && uint64_t{x} * y > UINT32_MAX / z))
      throw Fault("a kernel needs more workgroups than a launch can have");
    Job job{Launch::run_range, &launch, launch.count(), 0, is_last};
    if (job.count > 1 && threads() > 1) {
      job.key = mixed(reinterpret_cast<uintptr_t>(command.kernel), job.count);
      for (size_t i = 0; i < word_count; ++i) job.key = mixed(job.key, words[i]);
    }
    if (!run(job, crew)) return false;
  } else {
    const size_t last = binding_count - 1, bytes = std::min(lengths[0], lengths[last]);
    Transfer transfer{nullptr, static_cast<char*>(pointers[last]), bytes, 0};
    if (command.kind == command.kCopy)
      transfer.source = static_cast<const char*>(pointers[0]);
    else
      std::memcpy(&transfer.pattern, words, sizeof transfer.pattern);
    const uint64_t pieces = (transfer.bytes + kPieceBytes - 1) / kPieceBytes;
    if (!run({Transfer::run_range, &transfer, pieces, mixed(command.kind, pieces), is_last}, crew))
      return false;
  }
  if (profile) profile->push_back({name, nanoseconds() - start});
  return true;
}

bool Executor::run(const Job& job, Crew* crew) {
  const int width = job.count > 1 ? claim_.share() : 1;
  const auto require_memory = [](bool is_done) {
    if (!is_done) throw std::bad_alloc();
  };
  has_begun_ = true;
  if (width == 1) {
    require_memory(!job.count || job.work(job.context, 0, job.count));
    return true;
  }
  Estimate estimate(job.key);
  if (estimate.value() >= kLeastShared && crew) {
    crew->post(job.count, width, job.work, job.context, job.is_last);
    const int64_t start = nanoseconds();
    const uint32_t own = crew->take_part();
    if (own) estimate.update((nanoseconds() - start) / static_cast<double>(own) * job.count);
    require_memory(crew->await(own));
    return true;
  }
  if (estimate.value() >= kLeastShared) {
    forgone_nanoseconds_ += estimate.value();
    if (forgone_nanoseconds_ >= kLeastForCrew) return false;
  }
  const int64_t start = nanoseconds();
  require_memory(job.work(job.context, 0, job.count));
  estimate.update(nanoseconds() - start);
  return true;
}

void Executor::check_in() {
  if (!poll) return;
  const int64_t now = nanoseconds(CLOCK_MONOTONIC_COARSE);
  if (!next_poll_) next_poll_ = now + kLeastBetweenPolls;
  if (now < next_poll_) return;
  // A poll may wait for a lock that other threads hold, and so gets a fixed part of the time.
  const int64_t start = nanoseconds();
  poll();
  next_poll_ = now + std::max(kLeastBetweenPolls, kTimesAsLongAsAPoll * (nanoseconds() - start));
}

}  // namespace wave
