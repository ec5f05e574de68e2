#include "library.h"

#include <dlfcn.h>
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

#include "crew.h"

namespace wave {
namespace {

constexpr uint32_t kLibraryVersion = 6;
constexpr uint32_t kScratchPage = 4096;

struct ExportAttributes {
  uint64_t flags;
  uint16_t scratch_pages;
  uint8_t unused[54];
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
    const void *parameters, *occupancy;
    const char* const* names;
  } exports;
};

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

Library::Library(const char* image, size_t size, std::vector<uint32_t> constants)
    : handle_(open_image(image, size)), constants_(std::move(constants)) {
  environment_.constants = constants_.data();
  using Query = const LibraryTable* (*)(uint32_t, const Environment*);
  const auto query = reinterpret_cast<Query>(dlsym(handle_, "iree_hal_executable_library_query"));
  const LibraryTable* table = query ? query(kLibraryVersion, &environment_) : nullptr;
  if (!table || *table->version != kLibraryVersion || table->imports.count) {
    dlclose(handle_);
    throw std::runtime_error("it is not an IREE executable of version 6 that stands alone");
  }
  const auto& exports = table->exports;
  for (uint32_t i = 0; i < exports.count; ++i) {
    const uint32_t pages = exports.attributes ? exports.attributes[i].scratch_pages : 0;
    kernels.push_back({reinterpret_cast<decltype(Kernel::entry)>(exports.entries[i]), &environment_,
                       exports.names ? exports.names[i] : "", std::max(pages, 1u) * kScratchPage});
  }
}

Library::~Library() { dlclose(handle_); }

uint64_t Launch::count() const {
  const uint64_t row = (uint64_t{dispatch.count_x} + kernel.spacing - 1) / kernel.spacing;
  return row * dispatch.count_y * dispatch.count_z;
}

bool Launch::run_range(const void* launch, uint32_t first, uint32_t last) {
  const auto& [kernel, dispatch] = *static_cast<const Launch*>(launch);
  Workgroup group;
  group.scratch_bytes = kernel.scratch_bytes;
  group.scratch = thread_scratch.reserve(kernel.scratch_bytes);
  if (!group.scratch) return false;
  if (first) {
    const uint32_t row = (dispatch.count_x - 1) / kernel.spacing + 1;
    group.x = first % row * kernel.spacing;
    group.y = first / row % dispatch.count_y;
    group.z = first / row / dispatch.count_y;
  }
  for (; first < last; ++first) {
    kernel.entry(kernel.environment, &dispatch, &group);
    if (dispatch.count_x - group.x > kernel.spacing) {
      group.x += kernel.spacing;
      continue;
    }
    group.x = 0;
    if (++group.y == dispatch.count_y) group.y = 0, ++group.z;
  }
  return true;
}

void Launch::run(int threads) const {
  const uint32_t workgroups = count();
  const bool is_alone = threads <= 1 || workgroups <= 1;
  if (!(is_alone ? run_range(this, 0, workgroups)
                 : Crew::do_job(threads, workgroups, run_range, this)))
    throw std::bad_alloc();
}

void Launch::run_together() const {
  std::vector<ThreadScratch> scratch(dispatch.count_x);
  std::vector<std::thread> threads;
  threads.reserve(dispatch.count_x);
  // None may start unless all can, or it would wait for ever.
  std::promise<bool> all_ready;
  const std::shared_future<bool> starts = all_ready.get_future();
  Workgroup group;
  group.scratch_bytes = kernel.scratch_bytes;
  try {
    for (; group.x < dispatch.count_x; ++group.x) {
      if (!(group.scratch = scratch[group.x].reserve(kernel.scratch_bytes))) break;
      threads.emplace_back([this, starts, group] {
        if (starts.get()) kernel.entry(kernel.environment, &dispatch, &group);
      });
    }
  } catch (const std::exception&) {
  }
  all_ready.set_value(threads.size() == dispatch.count_x);
  for (std::thread& thread : threads) thread.join();
  if (!starts.get()) throw std::bad_alloc();
}

}  // namespace wave
