// The part of the DLPack 1.x ABI that this module uses. Declaring it here means that the build
// needs no torch; tests/building/test_dlpack_abi.py checks it against torch's header.
#pragma once

#include <cstdint>

namespace fused::dlpack {

inline constexpr uint32_t kMajorVersion = 1;
inline constexpr int32_t kCpu = 1, kCuda = 2, kPinnedCpu = 3;
inline constexpr uint8_t kInt = 0, kUnsigned = 1, kFloat = 2, kBfloat = 4, kComplex = 5;

struct Device {
  int32_t device_type;
  int32_t device_id;

  bool operator==(const Device&) const = default;
};

struct DataType {
  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
};

struct Tensor {
  void* data;
  Device device;
  int32_t ndim;
  DataType dtype;
  int64_t* shape;
  int64_t* strides;
  uint64_t byte_offset;
};

// The functions return 0, or -1 with a Python exception set.
struct ExchangeApi {
  uint32_t major, minor;
  void* unused[4];
  int (*dltensor_from_py_object_no_sync)(void* object, Tensor* out);
  int (*current_work_stream)(int32_t device_type, int32_t device_id, void** out);
};

}  // namespace fused::dlpack
