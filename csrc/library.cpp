#include "library.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <future>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

namespace wave {
namespace {

constexpr uint32_t kLibraryVersion = 6;
constexpr size_t kScratchPage = 4096;
const uint64_t kEnvironment[16] = {};

struct ExportAttributes {
  uint64_t flags;
  uint16_t scratch_pages;
};

struct LibraryTable {
  const uint32_t* version;
  struct {
    uint32_t count;
    const void* names;
  } imports;
  struct {
    uint32_t count;
    void* const* entries;
    const ExportAttributes* attributes;
  } exports;
};

void (*omp_parallel)(void (*)(void*), void*, unsigned, unsigned) = nullptr;
int (*omp_thread_number)() = nullptr;

class ThreadScratch {
 public:
  ~ThreadScratch() { release(); }

  void* reserve(size_t bytes) {
    if (bytes <= size_) return data_;
    release();
    // In a huge page, tiles that are meant to fill L2 spread evenly over its sets.
    const bool is_large = bytes >= kHugePage / 8;
    const size_t unit = is_large ? kHugePage : kGuard;
    if (is_large) bytes = (bytes + unit - 1) / unit * unit;
    const size_t whole = bytes + unit + 2 * kGuard;
    void* fresh = mmap(nullptr, whole, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (fresh == MAP_FAILED) return nullptr;
    mapping_ = fresh;
    mapped_ = whole;
    size_ = bytes;
    const uintptr_t first = reinterpret_cast<uintptr_t>(fresh) + kGuard;
    data_ = reinterpret_cast<void*>((first + unit - 1) / unit * unit);
    if (is_large) madvise(data_, bytes, MADV_HUGEPAGE);
    if (mprotect(data_, bytes, PROT_READ | PROT_WRITE)) release();
    return data_;
  }

 private:
  // Unmapped on either side, so that a stray access cannot reach a tensor. A multiple of any page.
  static constexpr size_t kGuard = 1 << 16;
  static constexpr size_t kHugePage = 1 << 21;

  void release() {
    if (data_) munmap(mapping_, mapped_);
    data_ = nullptr;
    size_ = 0;
  }

  void *mapping_ = nullptr, *data_ = nullptr;
  size_t mapped_ = 0, size_ = 0;
};

thread_local ThreadScratch thread_scratch;

// dlopen returns an earlier library if it has seen the path, and descriptors are reused. So each
// load spells its path differently, with a serial number in binary: "./" for 1 and "/" for 0.
std::string unique_path(int descriptor) {
  static std::atomic<uint64_t> serial{1};
  std::string path = "/proc/self/fd/";
  for (uint64_t bits = serial++; bits; bits >>= 1) path += bits & 1 ? "./" : "/";
  return path + std::to_string(descriptor);
}

void* open_image(const char* image, size_t size) {
  const int descriptor = memfd_create("wave_kernel", MFD_CLOEXEC);
  if (descriptor < 0) throw std::runtime_error(std::strerror(errno));
  const bool written = write(descriptor, image, size) == static_cast<ssize_t>(size);
  void* handle = written ? dlopen(unique_path(descriptor).c_str(), RTLD_NOW | RTLD_LOCAL) : nullptr;
  close(descriptor);
  if (!handle) throw std::runtime_error(written ? dlerror() : "out of memory");
  return handle;
}

}  // namespace

Library::Library(const char* image, size_t size) : handle_(open_image(image, size)) {
  using Query = const LibraryTable* (*)(uint32_t, const void*);
  const auto query = reinterpret_cast<Query>(dlsym(handle_, "iree_hal_executable_library_query"));
  const LibraryTable* table = query ? query(kLibraryVersion, kEnvironment) : nullptr;
  if (!table || *table->version != kLibraryVersion || table->imports.count ||
      table->exports.count != 1) {
    dlclose(handle_);
    throw std::runtime_error("it is not an IREE executable of version 6 with one entry point");
  }
  entry_ = reinterpret_cast<decltype(entry_)>(table->exports.entries[0]);
  const size_t pages = table->exports.attributes ? table->exports.attributes->scratch_pages : 0;
  scratch_bytes_ = std::max<size_t>(pages, 1) * kScratchPage;
}

Library::~Library() { dlclose(handle_); }

// Each thread has a range of workgroups, so that from call to call it meets the same data in its
// cache. When that runs out it helps with the others.
struct Library::Job {
  struct alignas(64) Range {
    std::atomic<uint64_t> next;
    uint64_t end;
  };
  const Library& library;
  const Dispatch& dispatch;
  std::vector<Range> ranges;
  uint64_t chunk;
};

void Library::work(void* argument) {
  Job& job = *static_cast<Job*>(argument);
  Workgroup group;
  group.scratch_bytes = job.library.scratch_bytes_;
  group.scratch = thread_scratch.reserve(group.scratch_bytes);
  if (!group.scratch) return;  // the calling thread has its own, and will take over
  const size_t own = omp_thread_number();
  for (size_t i = 0; i < job.ranges.size(); ++i) {
    Job::Range& range = job.ranges[(own + i) % job.ranges.size()];
    for (uint64_t first; (first = range.next.fetch_add(job.chunk)) < range.end;) {
      const uint64_t last = std::min(first + job.chunk, range.end);
      for (group.x = first; group.x < last; ++group.x)
        job.library.entry_(kEnvironment, &job.dispatch, &group);
    }
  }
}

bool Library::run(const Dispatch& dispatch, int threads) const {
  Workgroup group;
  group.scratch_bytes = scratch_bytes_;
  group.scratch = thread_scratch.reserve(scratch_bytes_);
  if (!group.scratch) return false;
  const uint64_t count = dispatch.count_x;
  if (threads <= 1 || count <= 1) {
    for (; group.x < count; ++group.x) entry_(kEnvironment, &dispatch, &group);
    return true;
  }
  const uint64_t shares = std::min<uint64_t>(threads, count);
  Job job{*this, dispatch, std::vector<Job::Range>(shares), 1 + count / (32 * shares)};
  for (uint64_t i = 0; i < shares; ++i) {
    job.ranges[i].next = count * i / shares;
    job.ranges[i].end = count * (i + 1) / shares;
  }
  // A smaller team would make OpenMP end the spare threads, and start them again for PyTorch.
  omp_parallel(work, &job, threads, 0);
  return true;
}

bool Library::run_together(const Dispatch& dispatch) const {
  std::vector<ThreadScratch> scratch(dispatch.count_x);
  std::vector<std::thread> threads;
  threads.reserve(dispatch.count_x);
  // None may start unless all can, or it would wait for ever.
  std::promise<bool> all_ready;
  const std::shared_future<bool> starts = all_ready.get_future();
  Workgroup group;
  group.scratch_bytes = scratch_bytes_;
  try {
    for (; group.x < dispatch.count_x; ++group.x) {
      if (!(group.scratch = scratch[group.x].reserve(scratch_bytes_))) break;
      threads.emplace_back([=, &dispatch] {
        if (starts.get()) entry_(kEnvironment, &dispatch, &group);
      });
    }
  } catch (const std::exception&) {
  }
  all_ready.set_value(threads.size() == dispatch.count_x);
  for (std::thread& thread : threads) thread.join();
  return starts.get();
}

void adopt_threads_of(const char* path) {
  void* handle = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
  if (!handle) return;
  omp_parallel = reinterpret_cast<decltype(omp_parallel)>(dlsym(handle, "GOMP_parallel"));
  omp_thread_number = reinterpret_cast<int (*)()>(dlsym(handle, "omp_get_thread_num"));
  pthread_atfork(nullptr, nullptr, [] { omp_parallel = nullptr; });
}

bool threads_are_usable() { return omp_parallel && omp_thread_number; }

}  // namespace wave
