// An IREE CPU executable, loaded into this process.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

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

struct Environment {
  const uint32_t* constants = nullptr;
  uint64_t imports_and_processor[11] = {};
};

// One of an executable's entry points.
struct Kernel {
  int (*entry)(const Environment*, const Dispatch*, const Workgroup*);
  const Environment* environment;
  std::string_view name;
  uint32_t scratch_bytes;
  // Only every so many workgroups along x have work, for the sake of IREE's own runtime.
  uint32_t spacing = 1;
  // Whether its tensors must start at multiples of 64 bytes, as IREE's generated code assumes.
  bool needs_alignment = true;
};

// A kernel with its arguments. Nothing here needs the GIL.
struct Launch {
  const Kernel& kernel;
  Dispatch dispatch;

  // Of the workgroups that have work.
  uint64_t count() const;
  // A `Crew::Work`. False, with nothing run, if there is no memory for the tiles.
  static bool run_range(const void* launch, uint32_t first, uint32_t last);

  // Run every workgroup, or throw std::bad_alloc.
  void run(int threads) const;
  // For workgroups that wait for each other: each has a thread of its own.
  void run_together() const;
};

class Library {
 public:
  // Throws std::runtime_error unless the bytes are an executable of the known version.
  Library(const char* image, size_t size, std::vector<uint32_t> constants = {});
  ~Library();
  Library(const Library&) = delete;
  Library& operator=(const Library&) = delete;

  std::vector<Kernel> kernels;

 private:
  void* handle_;
  std::vector<uint32_t> constants_;
  Environment environment_;
};

}  // namespace wave
