// The threads that share launches with the calling one: PyTorch's OpenMP team, or else our own.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <vector>

namespace wave {

// One thread leads, and posts a job at a time. The others stand by between jobs, so a job costs
// a few cache misses, and no barrier waits for a thread that took no part in it.
class Crew {
 public:
  // Does the items from `first` up to `last`. False if it could not.
  using Work = bool (*)(const void* context, uint32_t first, uint32_t last);

  // Calls `lead` on this thread, with a crew of `size`.
  static void assemble(int size, const std::function<void(Crew&)>& lead);
  // The same for a lone job, which the threads find waiting. False if any of its work failed.
  static bool do_job(int size, uint32_t count, Work work, const void* context);

  // Each of `width` threads gets a range of the items, so that from call to call it meets the
  // same data in its cache. When that runs out it helps with the others. After a job that
  // `is_last`, OpenMP's threads leave without waiting to be told.
  void post(uint32_t count, int width, Work work, const void* context, bool is_last);
  // The leader's part. Returns how many items it did.
  uint32_t take_part() { return work_from(0); }
  // Returns once the job is done: false if any of its work failed.
  bool await(uint32_t leaders_items);

 private:
  struct alignas(64) Seat {
    std::atomic<uint64_t> range{0};  // the next item, and in the low half the end
    std::atomic<uint32_t> is_asleep{0};
  };

  Crew(int size, bool has_own_threads) : has_own_threads_(has_own_threads), seats_(size) {}
  static Crew* with_own_threads(int size);
  static void on_openmp(int size, const std::function<void(Crew&)>& lead);

  uint32_t work_from(int seat);
  void stand_by(int seat);
  void dismiss();
  bool is_wanted(const Seat& seat) const;
  void wake(int width);

  const bool has_own_threads_;
  std::atomic<bool> is_dismissed_{false};
  alignas(64) std::vector<Seat> seats_;
  // A thread reads these only while it holds items, for which the leader waits.
  Work work_ = nullptr;
  const void* context_ = nullptr;
  uint32_t count_ = 0;
  int width_ = 0;
  alignas(64) std::atomic<uint32_t> done_{0};
  std::atomic<int> sleepers_{0};
  std::atomic<bool> has_failed_{false};
};

// A call's claim on the CPUs. Calls that together want more than there are share them out.
class Claim {
 public:
  Claim(int threads, int cpus);
  ~Claim();
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;

  int threads() const { return threads_; }
  // What it may use at this moment.
  int share() const;

 private:
  int threads_, cpus_;
};

// Then any OpenMP threads were the parent's, and a region would wait for them for ever.
bool is_forked_child();

// Finds the OpenMP runtime that the shared object at `path`, already loaded, calls.
void adopt_openmp_of(const char* path);

// The CPUs that OpenMP has been given, which may have bound this thread to one; or else 0.
int openmp_cpus();

}  // namespace wave
