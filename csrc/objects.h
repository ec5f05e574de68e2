// What a plan's registers refer to.
#pragma once

#include <atomic>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string_view>
#include <utility>
#include <vector>

#include "memory.h"

namespace wave {

// The plan has found fault with the arguments, in words of its own.
struct Refusal : std::runtime_error {
  using runtime_error::runtime_error;
};

// Anything else that stops it.
struct Fault : std::runtime_error {
  using runtime_error::runtime_error;
};

struct Object {
  virtual ~Object() = default;

  std::atomic<uint32_t> references{0};
  // Then its program owns it, and threads do not contend for the count.
  bool is_uncounted = false;
};

template <class T = Object>
class Ref {
 public:
  Ref(T* object = nullptr) : object_(object) {
    if (object && !object->is_uncounted) object->references.fetch_add(1, std::memory_order_relaxed);
  }
  Ref(const Ref& other) : Ref(other.object_) {}
  Ref(Ref&& other) noexcept : object_(other.release()) {}
  template <class Derived>
  Ref(Ref<Derived>&& other) noexcept : object_(other.release()) {}
  Ref& operator=(Ref other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Ref() {
    if (object_ && !object_->is_uncounted && object_->references.fetch_sub(1) == 1) delete object_;
  }

  T* get() const { return object_; }
  T* operator->() const { return object_; }
  T& operator*() const { return *object_; }
  T* release() { return std::exchange(object_, nullptr); }

 private:
  T* object_;
};

// Bytes: its own, or another's, or a range of a buffer. With a shape it is a tensor.
class Buffer : public Object {
 public:
  enum Origin {
    kCall,      // made in the call that is running
    kArgument,  // the caller's
    kState,     // a global has it, and a call may change it
    kConstant,  // nothing changes it once the program has started
  };

  Buffer(Block block, size_t size, Origin origin)
      : size(size), origin(origin), block_(std::move(block)), data_(block_.data()) {}
  Buffer(const void* borrowed, size_t size, Origin origin)
      : size(size), origin(origin), data_(static_cast<char*>(const_cast<void*>(borrowed))) {}
  Buffer(Buffer& whole, uint64_t offset, uint64_t length)
      : size(whole.checked_length(offset, length)),
        offset(whole.offset + offset),
        root_(&whole.root()) {}

  static Ref<Buffer> allocate(size_t size, Origin origin = kCall) {
    return new Buffer(Block::uninitialized(size), size, origin);
  }
  Ref<Buffer> copy(Origin origin) const {
    Ref<Buffer> made = allocate(size, origin);
    std::memcpy(made->data(), data(), size);
    return made;
  }

  // The buffer that this is a range of, or else itself.
  Buffer& root() { return root_.get() ? *root_ : *this; }
  char* data() const { return root_.get() ? root_->data_ + offset : data_; }
  std::string_view text() const { return {data(), size}; }
  bool is_aligned() const { return reinterpret_cast<uintptr_t>(data()) % kAlignment == 0; }
  bool owns_memory() const { return block_.data(); }

  // A length of -1 stands for all the rest.
  size_t checked_length(uint64_t start, uint64_t length) const {
    if (start <= size && length == UINT64_MAX) return size - start;
    if (start > size || length > size - start) throw Fault("an access is outside its buffer");
    return length;
  }

  // A root that borrows its bytes goes on with a copy of them, as do its ranges.
  void stop_borrowing() {
    if (owns_memory()) return;
    block_ = Block::uninitialized(size);
    data_ = static_cast<char*>(std::memcpy(block_.data(), data_, size));
  }
  // A root that holds only zeros gives its pages back.
  void make_blank() {
    block_ = Block::zeroed(size);
    data_ = block_.data();
    is_blank = true;
  }

  const size_t size, offset = 0;
  Origin origin = kCall;  // of a root
  bool is_blank = false;
  std::vector<int64_t> shape;
  int32_t element_type = 0;  // as IREE numbers them

 private:
  Block block_;
  char* data_ = nullptr;
  Ref<Buffer> root_;
};

struct List : Object {
  std::vector<Ref<>> items;
};

}  // namespace wave
