// A run of launches, copies and fills with no host work between them, and what carries it out.
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "crew.h"
#include "library.h"
#include "objects.h"

namespace wave {

// Without a buffer, it is a range of the one at `slot` in the table that the commands are run with.
struct Binding {
  Buffer* buffer;
  uint32_t slot;
  uint64_t offset, length;
};

struct Commands : Object {
  struct Command {
    enum { kLaunch, kCopy, kFill } kind;
    const Kernel* kernel;
    uint32_t counts[3];
    // Where its own end, in `words` and `bindings`. A fill's words are its pattern, repeated.
    uint32_t words_end, bindings_end;
  };

  // A command's words and bindings come first, and then the command.
  void bind(const Binding& binding);
  void add(Command command);

  std::vector<Command> commands;
  std::vector<uint32_t> words;
  std::vector<Binding> bindings;
  std::vector<Ref<Buffer>> held;
};

struct Event {
  std::string_view name;
  int64_t nanoseconds;
};

// Runs the commands of one call, each to its end before the next.
class Executor {
 public:
  Executor(int threads, int cpus) : claim_(threads, cpus) {}

  void run(const Commands& commands, const std::vector<Binding>& table);
  int threads() const { return claim_.threads(); }
  bool has_begun() const { return has_begun_; }
  // Lets `poll` have its turn, if that is due.
  void check_in();

  // It is called now and then, between commands, and may throw to stop them.
  std::function<void()> poll;
  // If this is set, it gets an event for each command.
  std::vector<Event>* profile = nullptr;

 private:
  struct Job;

  // False, with nothing done, if there is no crew and the command is worth assembling one.
  bool run(const Commands& commands, size_t position, const std::vector<Binding>& table, Crew*);
  bool run(const Job& job, Crew* crew);

  Claim claim_;
  bool has_begun_ = false;
  int64_t forgone_nanoseconds_ = 0;  // of work that a crew would have shared, had there been one
  int64_t next_poll_ = 0;
};

}  // namespace wave
