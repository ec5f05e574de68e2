// The memory of a model's tensors. Large blocks are kept for the next call, as the system would
// fault fresh ones in page by page.
#pragma once

#include <cstddef>
#include <utility>

namespace wave {

constexpr size_t kAlignment = 64;

class Block {
 public:
  Block() = default;
  // These throw std::bad_alloc.
  static Block uninitialized(size_t bytes);
  static Block zeroed(size_t bytes);  // a large one takes memory only as it is written

  Block(Block&& other) noexcept { *this = std::move(other); }
  Block& operator=(Block&& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(capacity_, other.capacity_);
    return *this;
  }
  ~Block();

  char* data() const { return data_; }

  // Gives the system all that is being kept.
  static void release_spares();

 private:
  Block(char* data, size_t capacity) : data_(data), capacity_(capacity) {}

  char* data_ = nullptr;
  size_t capacity_ = 0;
};

}  // namespace wave
