#include "crew.h"

#include <dlfcn.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <exception>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>

namespace wave {
namespace {

using Clock = std::chrono::steady_clock;
// A waiting thread spins at first, then lets others run between looks, and at last sleeps.
constexpr auto kUntilYielding = std::chrono::microseconds(20);
constexpr auto kUntilSleeping = std::chrono::microseconds(300);
constexpr unsigned kForkedWithoutExec = 0x40;  // Linux's PF_FORKNOEXEC

struct OpenMp {
  void (*parallel)(void (*)(void*), void*, unsigned, unsigned);
  int (*thread_number)();
  int (*team_size)();
  int (*cpus)();
} found_openmp;
std::atomic<const OpenMp*> openmp{nullptr};

std::atomic<int> claimed_threads{0};

// The crews that have threads of their own, and no leader. They last as long as the process.
std::mutex idle_lock;
std::vector<Crew*>& idle_crews = *new std::vector<Crew*>;

// No thread survives a fork, and OpenMP would wait for its own for ever.
const int at_fork = pthread_atfork([] { idle_lock.lock(); }, [] { idle_lock.unlock(); },
                                   [] {
                                     idle_crews.clear();
                                     idle_lock.unlock();
                                     openmp = nullptr;
                                     claimed_threads = 0;
                                   });

void pause_briefly() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// False if `patience` runs out first.
template <class Condition>
bool spin_until(Condition holds, Clock::duration patience) {
  Clock::time_point start;
  for (bool is_first = true;; is_first = false) {
    for (int i = 0; i < 32; ++i, pause_briefly())
      if (holds()) return true;
    const Clock::time_point now = Clock::now();
    if (is_first) start = now;
    if (now - start > patience) return false;
    if (now - start > kUntilYielding) sched_yield();
  }
}

void futex(std::atomic<uint32_t>& word, int operation) {
  syscall(SYS_futex, &word, operation, 1, nullptr, nullptr, 0);
}

// The process's may have changed since this thread began, or its creator may have been pinned.
void follow_affinity_of_process() {
  cpu_set_t own, wanted;
  if (!sched_getaffinity(getpid(), sizeof wanted, &wanted) &&
      !sched_getaffinity(0, sizeof own, &own) && !CPU_EQUAL(&own, &wanted))
    sched_setaffinity(0, sizeof wanted, &wanted);
}

// A team of another size would make OpenMP end threads, or start them, on every change of turn.
bool openmp_has_team_of(int size) {
  const OpenMp* found = openmp;
  return found && found->team_size() == size;
}

uint32_t next_of(uint64_t range) { return range >> 32; }
uint32_t left_in(uint64_t range) { return static_cast<uint32_t>(range) - next_of(range); }

}  // namespace

void Crew::assemble(int size, const std::function<void(Crew&)>& lead) {
  if (openmp_has_team_of(size)) return on_openmp(size, lead);
  const auto give_back = [](Crew* crew) {
    const std::lock_guard<std::mutex> lock(idle_lock);
    idle_crews.push_back(crew);
  };
  const std::unique_ptr<Crew, decltype(give_back)> crew(with_own_threads(size), give_back);
  lead(*crew);
}

bool Crew::do_job(int size, uint32_t count, Work work, const void* context) {
  if (openmp_has_team_of(size)) {
    Crew crew(size, false);
    crew.post(count, size, work, context, false);
    found_openmp.parallel(
        [](void* own) { static_cast<Crew*>(own)->work_from(found_openmp.thread_number()); }, &crew,
        size, 0);
    return !crew.has_failed_;
  }
  bool is_done = false;
  assemble(size, [&](Crew& crew) {
    crew.post(count, size, work, context, true);
    is_done = crew.await(crew.take_part());
  });
  return is_done;
}

Crew* Crew::with_own_threads(int size) {
  {
    const std::lock_guard<std::mutex> lock(idle_lock);
    for (size_t i = idle_crews.size(); i--;)
      if (Crew* crew = idle_crews[i]; crew->seats_.size() == static_cast<size_t>(size)) {
        idle_crews.erase(idle_crews.begin() + i);
        return crew;
      }
  }
  Crew* crew = new Crew(size, true);
  sigset_t every, before;
  sigfillset(&every);
  pthread_sigmask(SIG_SETMASK, &every, &before);
  try {
    for (int seat = 1; seat < size; ++seat)
      std::thread([=] {
        pthread_setname_np(pthread_self(), "wave-worker");
        follow_affinity_of_process();
        crew->stand_by(seat);
      }).detach();
  } catch (const std::system_error& error) {  // the others take the ranges of the empty seats
    std::fprintf(stderr, "wave_lang runs on fewer threads than it asked for: %s\n", error.what());
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return crew;
}

void Crew::on_openmp(int size, const std::function<void(Crew&)>& lead) {
  struct Region {
    Crew crew;
    const std::function<void(Crew&)>& lead;
    std::exception_ptr error;
  } region{Crew(size, false), lead, nullptr};
  const auto member = [](void* argument) {
    auto& [crew, lead, error] = *static_cast<Region*>(argument);
    if (const int seat = found_openmp.thread_number()) return crew.stand_by(seat);
    try {
      lead(crew);
    } catch (const std::exception&) {
      error = std::current_exception();
    }
    if (!crew.is_dismissed_) crew.dismiss();
  };
  found_openmp.parallel(member, &region, size, 0);
  if (region.error) std::rethrow_exception(region.error);
}

void Crew::post(uint32_t count, int width, Work work, const void* context, bool is_last) {
  width = std::min<uint64_t>({static_cast<uint64_t>(width), seats_.size(), count});
  work_ = work;
  context_ = context;
  count_ = count;
  width_ = width;
  done_.store(0, std::memory_order_relaxed);
  // The leader's own comes first, so a thread that looks for more work finds it.
  for (int seat = 0; seat < width; ++seat) {
    const uint64_t first = uint64_t{count} * seat / width;
    const uint64_t end = uint64_t{count} * (seat + 1) / width;
    seats_[seat].range.store(first << 32 | end, std::memory_order_release);
  }
  is_last && !has_own_threads_ ? dismiss() : wake(width);
}

void Crew::dismiss() {
  is_dismissed_.store(true, std::memory_order_release);
  wake(seats_.size());
}

void Crew::wake(int width) {
  // It writes, as a sleeper does: so either this sees the sleeper, or the sleeper sees the job.
  if (!sleepers_.fetch_add(0)) return;
  for (int seat = 1; seat < width; ++seat)
    if (seats_[seat].is_asleep.exchange(0)) futex(seats_[seat].is_asleep, FUTEX_WAKE_PRIVATE);
}

uint32_t Crew::work_from(int seat) {
  uint32_t items = 0;
  const auto drain = [&](std::atomic<uint64_t>& range) {
    for (uint64_t seen = range.load(std::memory_order_relaxed); left_in(seen);) {
      const uint64_t taken = 1 + left_in(seen) / 16;
      if (!range.compare_exchange_weak(seen, seen + (taken << 32))) continue;
      if (!work_(context_, next_of(seen), next_of(seen) + taken)) has_failed_ = true;
      items += taken;
      seen = range.load(std::memory_order_relaxed);
    }
  };
  drain(seats_[seat].range);
  if (seat && !items) return 0;  // the job may be over
  for (int i = 1; i < width_; ++i) drain(seats_[(seat + i) % width_].range);
  return items;
}

bool Crew::await(uint32_t leaders_items) {
  const uint32_t others = count_ - leaders_items;
  spin_until([&] { return done_.load(std::memory_order_acquire) == others; },
             Clock::duration::max());
  return !has_failed_.load(std::memory_order_relaxed) || !has_failed_.exchange(false);
}

bool Crew::is_wanted(const Seat& seat) const { return left_in(seat.range) || is_dismissed_; }

void Crew::stand_by(int number) {
  Seat& seat = seats_[number];
  for (;;) {
    if (spin_until([&] { return is_wanted(seat); }, kUntilSleeping)) {
      const bool is_last = is_dismissed_;
      if (const uint32_t items = work_from(number)) done_ += items;
      if (is_last) return;
      continue;
    }
    seat.is_asleep = 1;
    ++sleepers_;
    while (!is_wanted(seat) && seat.is_asleep) futex(seat.is_asleep, FUTEX_WAIT_PRIVATE);
    seat.is_asleep = 0;
    --sleepers_;
    if (has_own_threads_) follow_affinity_of_process();
  }
}

Claim::Claim(int threads, int cpus) : threads_(threads), cpus_(std::max(threads, cpus)) {
  claimed_threads += threads_;
}

Claim::~Claim() { claimed_threads -= threads_; }

int Claim::share() const {
  const int64_t claimed = claimed_threads.load(std::memory_order_relaxed);
  return claimed <= cpus_ ? threads_ : std::max<int64_t>(int64_t{threads_} * cpus_ / claimed, 1);
}

bool is_forked_child() {
  char text[1024] = {};
  if (FILE* file = std::fopen("/proc/self/stat", "re")) {
    std::fread(text, 1, sizeof text - 1, file);
    std::fclose(file);
  }
  unsigned flags = 0;
  if (const char* fields = std::strrchr(text, ')'))
    std::sscanf(fields, ") %*c %*d %*d %*d %*d %*d %u", &flags);
  return flags & kForkedWithoutExec;
}

void adopt_openmp_of(const char* path) {
  void* library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
  if (!library || is_forked_child()) return;
  // As the dynamic linker looks: a runtime that is preloaded wins over the one that is linked.
  void* scope = dlsym(RTLD_DEFAULT, "GOMP_parallel") ? RTLD_DEFAULT : library;
  const auto find = [&](auto& function, const char* name) {
    function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(dlsym(scope, name));
    return function != nullptr;
  };
  if (find(found_openmp.parallel, "GOMP_parallel") &&
      find(found_openmp.thread_number, "omp_get_thread_num") &&
      find(found_openmp.team_size, "omp_get_max_threads") &&
      find(found_openmp.cpus, "omp_get_num_procs"))
    openmp = &found_openmp;
}

int openmp_cpus() {
  const OpenMp* found = openmp;
  return found ? found->cpus() : 0;
}

}  // namespace wave
