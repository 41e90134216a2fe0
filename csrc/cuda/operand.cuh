// A thread's elements of one operand, between its format and the format of the arithmetic.
// A format is the same across the grid, so branching on it is nearly free.
#pragma once

#include "cuda/packet.cuh"
#include "formats/blocks.h"
#include "formats/floats.h"
#include "formats/formats.h"
#include "formats/master.h"

namespace fused::cuda {

template <class Real, int kElements>
class Operand {
 public:
  using Values = Real[kElements];
  using Roundings = Rounding[kElements];

  Operand() = default;

  // `auxiliary` is the second array that some formats have: master bits, or the scales of codes.
  __device__ __forceinline__ Operand(Format format, const void* array, void* auxiliary = nullptr,
                                     bool master = false)
      : format_(format), master_(master), array_(const_cast<void*>(array)), auxiliary_(auxiliary) {}

  __device__ __forceinline__ bool is_aligned() const {
    return packet_.is_aligned(array_, bytes_of(format_)) &&
           (!master_ || remainders_.is_aligned(auxiliary_, 2));
  }

  // Only starts the loads, so that those of all operands are in flight before the first use.
  __device__ __forceinline__ void load(Place place) {
    if (is_coded(format_)) scale_ = has_elements(place) ? *scale_at(place) : int16_t{0};
    if (master_) remainders_.load(auxiliary_, 2, place);
    packet_.load(array_, bytes_of(format_), place);
  }

  __device__ __forceinline__ void decode(Values& values) const {
    const auto half = [&](int i) { return packet_.template get<uint16_t>(i); };
    const auto code = [&](int i) { return packet_.template get<uint8_t>(i); };
    const auto each = [&](auto value_at) {
      FUSED_UNROLL
      for (int i = 0; i < kElements; ++i) values[i] = static_cast<Real>(value_at(i));
    };
    if (bytes_of(format_) == sizeof(Real)) {
      each([&](int i) { return packet_.template get<Real>(i); });
    } else if (master_) {
      each([&](int i) { return Master::load(half(i), remainders_.template get<int16_t>(i)); });
    } else if (format_ == Format::kBfloat16) {
      each([&](int i) { return Bfloat16::load(half(i)); });
    } else if (format_ == Format::kFloat16) {
      each([&](int i) { return Float16::load(half(i)); });
    } else if (format_ == Format::kSigned8) {
      each([&](int i) { return bit_cast<float>(SignedCodes::decode(code(i), scale_)); });
    } else if (format_ == Format::kUnsigned8) {
      each([&](int i) { return bit_cast<float>(UnsignedCodes::decode(code(i), scale_)); });
    } else {
      each([&](int i) { return packet_.template get<float>(i); });
    }
  }

  // Two elements of a 16-bit format, as they were loaded.
  __device__ __forceinline__ uint32_t stored_pair(int pair) const { return packet_.word(pair); }

  __device__ __forceinline__ bool is_zero() const { return packet_.is_zero(); }

  // For codes, all threads of a warp must call this together.
  __device__ __forceinline__ void encode(const Values& values, const Roundings& rounding) {
    if (bytes_of(format_) == sizeof(Real)) {
      packet_.template fill<Real>([&](int i) { return values[i]; });
    } else if (master_) {
      packet_.template fill<uint16_t>([&](int i) { return Master::weight(float(values[i])); });
      remainders_.template fill<int16_t>(
          [&](int i) { return Master::remainder(float(values[i])); });
    } else if (format_ == Format::kBfloat16) {
      packet_.template fill<uint16_t>(
          [&](int i) { return Bfloat16::store(float(values[i]), rounding[i]); });
    } else if (format_ == Format::kFloat16) {
      packet_.template fill<uint16_t>(
          [&](int i) { return Float16::store(float(values[i]), rounding[i]); });
    } else if (format_ == Format::kSigned8) {
      encode_codes<SignedCodes>(values, rounding);
    } else if (format_ == Format::kUnsigned8) {
      encode_codes<UnsignedCodes>(values, rounding);
    } else {
      packet_.template fill<float>([&](int i) { return values[i]; });
    }
  }

  // Writing the scale cannot race with its reads: the shuffles of `encode` come between them.
  __device__ __forceinline__ void store(Place place) const {
    packet_.store(array_, bytes_of(format_), place);
    if (master_) remainders_.store(auxiliary_, 2, place);
    if (is_coded(format_) && place.at % kBlock == 0 && has_elements(place))
      *scale_at(place) = static_cast<int16_t>(scale_);
  }

 private:
  using SignedCodes = Codes<true, uint32_t>;
  using UnsignedCodes = Codes<false, uint32_t>;

  static constexpr int kLanesPerBlock = kBlock / kElements;
  static_assert(kLanesPerBlock <= 32);

  __device__ __forceinline__ static bool has_elements(Place place) {
    return place.is_whole || place.left > 0;
  }

  __device__ __forceinline__ int16_t* scale_at(Place place) const {
    __builtin_assume(__isGlobal(auxiliary_));
    return static_cast<int16_t*>(auxiliary_) + static_cast<uint64_t>(place.begin) / kBlock +
           static_cast<uint32_t>(place.at) / kBlock;
  }

  template <class Code>
  __device__ __forceinline__ void encode_codes(const Values& values, const Roundings& rounding) {
    uint32_t rounded[kElements], least = UINT32_MAX;
    FUSED_UNROLL
    for (int i = 0; i < kElements; ++i) {
      rounded[i] = round_to_level(float(values[i]), rounding[i].noise);
      least = min(least, Code::headroom(rounded[i]));
    }
    FUSED_UNROLL
    for (int lane = 1; lane < kLanesPerBlock; lane *= 2)
      least = min(least, __shfl_xor_sync(~0u, least, lane));
    scale_ = Code::scale_for(least);
    packet_.template fill<uint8_t>([&](int i) { return Code::encode(rounded[i], scale_); });
  }

  Format format_;
  bool master_;
  void *array_, *auxiliary_;
  Packet<kElements> packet_, remainders_;
  int scale_ = 0;
};

}  // namespace fused::cuda
