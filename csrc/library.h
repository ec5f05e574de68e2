// An IREE CPU executable, loaded into this process and run on PyTorch's threads.
#pragma once

#include <cstddef>
#include <cstdint>

namespace wave {

// These follow version 6 of IREE's executable library ABI, whose header no wheel ships.
struct Dispatch {
  uint32_t size_x = 1, size_y = 1;
  uint16_t size_z = 1, constant_count = 0;
  uint32_t count_x = 1, count_y = 1;
  uint16_t count_z = 1;
  uint8_t max_concurrency = 1, binding_count = 0;
  const uint32_t* constants = nullptr;
  void* const* bindings = nullptr;
  const size_t* binding_lengths = nullptr;
};

struct Workgroup {
  uint32_t x = 0, y = 0;
  uint16_t z = 0, reserved = 0;
  uint32_t processor = 0;
  void* scratch = nullptr;
  uint32_t scratch_bytes = 0;
};

class Library {
 public:
  // Throws std::runtime_error unless the bytes are an executable of the known version.
  Library(const char* image, size_t size);
  ~Library();
  Library(const Library&) = delete;
  Library& operator=(const Library&) = delete;

  // Runs every workgroup. False, with nothing run, if there is no memory for their tiles.
  // Needs no GIL.
  bool run(const Dispatch& dispatch, int threads) const;

  // The same for workgroups that wait for each other: each has a thread of its own.
  bool run_together(const Dispatch& dispatch) const;

 private:
  struct Job;
  static void work(void* job);

  void* handle_ = nullptr;
  int (*entry_)(const void*, const Dispatch*, const Workgroup*) = nullptr;
  size_t scratch_bytes_ = 0;
};

// Finds the OpenMP runtime that the shared object at `path`, already loaded, is linked with.
void adopt_threads_of(const char* path);

// False without OpenMP, and in a forked child, where the parent's pool would hang.
bool threads_are_usable();

}  // namespace wave
