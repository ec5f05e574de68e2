// Passes torch tensors through DLPack's C exchange API, so that nothing links against libtorch.
#pragma once

#include <cstdint>

namespace wave {

// DLPack's codes.
constexpr int kCpu = 1;
constexpr int kInt = 0, kUnsigned = 1, kFloat = 2, kComplex = 5, kBool = 6;

// DLPack 1's DLTensor. Sizes and strides are in elements, and belong to the tensor.
struct Tensor {
  void* data;
  int32_t device_type, device_id;
  int32_t rank;
  uint8_t dtype_code, dtype_bits;
  uint16_t dtype_lanes;
  const int64_t* sizes;
  const int64_t* strides;
  uint64_t byte_offset;

  bool is_on_cpu() const { return device_type == kCpu; }
  char* begin() const { return static_cast<char*>(data) + byte_offset; }

  bool is_empty() const {
    for (int axis = 0; axis < rank; ++axis)
      if (sizes[axis] == 0) return true;
    return false;
  }

  // What torch calls contiguous.
  bool is_dense() const {
    int64_t expected = 1;
    for (int axis = rank - 1; axis >= 0; expected *= sizes[axis--])
      if (sizes[axis] != 1 && strides[axis] != expected) return is_empty();
    return true;
  }

  char* end() const {
    int64_t last = 0;
    for (int axis = 0; axis < rank; ++axis) last += (sizes[axis] - 1) * strides[axis];
    return is_empty() ? begin() : begin() + (last + 1) * (dtype_bits / 8);
  }

  // False if each axis steps over all that the axes of smaller stride can reach.
  bool may_overlap_itself() const {
    for (int axis = 0; axis < rank; ++axis) {
      int64_t reach = 0;
      for (int other = 0; other < rank; ++other)
        if (other != axis && strides[other] <= strides[axis])
          reach += (sizes[other] - 1) * strides[other];
      if (sizes[axis] > 1 && strides[axis] <= reach) return true;
    }
    return false;
  }
};

// DLPack 1's DLManagedTensorVersioned.
struct ManagedTensor {
  uint32_t major_version = 1, minor_version = 0;
  void* context = nullptr;
  void (*release)(ManagedTensor* self) = nullptr;
  uint64_t flags = 0;
  Tensor tensor;
};

// The start of DLPack 1's DLPackExchangeAPI.
struct ExchangeApi {
  uint32_t major_version, minor_version;
  const ExchangeApi* older;
  void* unused[2];
  int (*adopt)(ManagedTensor* tensor, void** python_object);
  int (*describe)(void* python_object, Tensor* out);
};

}  // namespace wave
