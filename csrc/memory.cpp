#include "memory.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <new>

namespace wave {
namespace {

using Clock = std::chrono::steady_clock;
#ifdef __SANITIZE_ADDRESS__
constexpr size_t kLarge = size_t{1} << 26;  // so that most blocks are the sanitizer's own
#else
constexpr size_t kLarge = 1 << 16;  // a multiple of any page
#endif
constexpr size_t kHugePage = 1 << 21, kMostSpares = 64;
constexpr auto kLongestUnused = std::chrono::seconds(10);

struct Spare {
  char* data;
  size_t capacity;
  Clock::time_point since;
};

std::mutex lock;
Spare spares[kMostSpares];  // the oldest first
size_t spare_count = 0;

const int at_fork =
    pthread_atfork([] { lock.lock(); }, [] { lock.unlock(); }, [] { lock.unlock(); });

size_t rounded(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

Spare take_spare(size_t position) {
  const Spare taken = spares[position];
  std::copy(spares + position + 1, spares + spare_count--, spares + position);
  return taken;
}

void drop_spare(size_t position) {
  const Spare taken = take_spare(position);
  munmap(taken.data, taken.capacity);
}

// Null if there is no room.
char* map(size_t capacity) {
  const size_t slack = capacity >= kHugePage ? kHugePage : 0;
  void* fresh =
      mmap(nullptr, capacity + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (fresh == MAP_FAILED) return nullptr;
  char* data = static_cast<char*>(fresh);
  if (!slack) return data;
  const size_t before = -reinterpret_cast<uintptr_t>(data) % kHugePage;
  if (before) munmap(data, before);
  munmap(data + before + capacity, slack - before);
  madvise(data + before, capacity, MADV_HUGEPAGE);
  return data + before;
}

char* map_or_throw(size_t capacity) {
  if (char* data = map(capacity)) return data;
  Block::release_spares();
  if (char* data = map(capacity)) return data;
  throw std::bad_alloc();
}

size_t large_capacity(size_t bytes) {
  if (bytes > SIZE_MAX / 4) throw std::bad_alloc();
  return rounded(bytes, kLarge);
}

}  // namespace

Block Block::uninitialized(size_t bytes) {
  if (bytes < kLarge) {
    void* data;
    if (posix_memalign(&data, kAlignment, std::max<size_t>(bytes, 1))) throw std::bad_alloc();
    return {static_cast<char*>(data), bytes};
  }
  const size_t capacity = large_capacity(bytes);
  {
    const std::lock_guard<std::mutex> held(lock);
    // The smallest that fits, and of equals the latest, which may still be in a cache.
    size_t best = spare_count, outgrown = spare_count;
    for (size_t i = 0; i < spare_count; ++i) {
      const size_t own = spares[i].capacity;
      if (own < capacity && 2 * own >= capacity) outgrown = i;
      if (own >= capacity && own <= 2 * capacity &&
          (best == spare_count || own <= spares[best].capacity))
        best = i;
    }
    if (best < spare_count) {
      const Spare taken = take_spare(best);
      return {taken.data, taken.capacity};
    }
    // The new block serves in its place, so sizes that keep changing do not pile blocks up.
    if (outgrown < spare_count) drop_spare(outgrown);
  }
  return {map_or_throw(capacity), capacity};
}

Block Block::zeroed(size_t bytes) {
  if (bytes >= kLarge) return {map_or_throw(large_capacity(bytes)), large_capacity(bytes)};
  Block block = uninitialized(bytes);
  std::memset(block.data_, 0, bytes);
  return block;
}

Block::~Block() {
  if (capacity_ < kLarge) {
    std::free(data_);
    return;
  }
  const Clock::time_point now = Clock::now();
  const std::lock_guard<std::mutex> held(lock);
  while (spare_count == kMostSpares || (spare_count && now - spares[0].since > kLongestUnused))
    drop_spare(0);
  spares[spare_count++] = {data_, capacity_, now};
}

void Block::release_spares() {
  const std::lock_guard<std::mutex> held(lock);
  while (spare_count) drop_spare(spare_count - 1);
}

}  // namespace wave
