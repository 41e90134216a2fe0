// A thread's elements of one array, as they are stored. They move in a single vector load or
// store wherever that is possible.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

#include "portable.h"

namespace fused::cuda {

// The widest array moves 16 bytes a thread, and narrower ones as many elements, so that every
// access of a warp is contiguous.
inline constexpr int kPacketBytes = 16;

// Where a thread works: `at` elements into a slice that starts at `begin`. Both are multiples of a
// packet, so each packet is aligned as its array is.
struct Place {
  int64_t begin;
  int at;
  int left;               // elements from here to the slice's end; not positive past the end
  bool is_whole = false;  // the caller has checked that the packet is full and its array aligned
};

// A packet holds whole 32-bit words. With an array of bytes, the compiler would unpack each load
// at once, and so wait for it before starting the next.
template <int kElements>
class Packet {
 public:
  __device__ __forceinline__ static bool is_aligned(const void* array, int bytes) {
    return reinterpret_cast<uintptr_t>(array) % (kElements * bytes) == 0;
  }

  // Elements past the end read as zero. `bytes` is that of an element.
  __device__ __forceinline__ void load(const void* array, int bytes, Place place) {
    with_element_of(bytes, [&](auto zero) {
      using Element = decltype(zero);
      const Element* from = locate<Element>(array, place);
      if (is_one_access<Element>(array, place)) {
        assign(*reinterpret_cast<const Vector<Element>*>(from));
      } else {
        fill<Element>([&](int i) { return i < place.left ? from[i] : zero; });
      }
    });
  }

  __device__ __forceinline__ void store(void* array, int bytes, Place place) const {
    with_element_of(bytes, [&](auto zero) {
      using Element = decltype(zero);
      Element* to = locate<Element>(array, place);
      if (is_one_access<Element>(array, place)) {
        // An intrinsic, because the compiler may split a plain store to merge it with those below.
        __stwb(reinterpret_cast<Vector<Element>*>(to), as_vector<Vector<Element>>());
        return;
      }
      FUSED_UNROLL
      for (int i = 0; i < kElements; ++i) {
        if (i < place.left) to[i] = get<Element>(i);
      }
    });
  }

  // A type too wide for the packet gives 0. Such calls are in branches that are never taken.
  template <class Element>
  __device__ __forceinline__ Element get(int i) const {
    constexpr int kBytes = sizeof(Element);
    if constexpr (kElements * kBytes > kPacketBytes) {
      return 0;
    } else if constexpr (kBytes == 8) {
      return bit_cast<Element>(uint64_t{words_[2 * i + 1]} << 32 | words_[2 * i]);
    } else if constexpr (kBytes == 4) {
      return bit_cast<Element>(words_[i]);
    } else {
      return static_cast<Element>(words_[i * kBytes / 4] >> 8 * (i * kBytes % 4));
    }
  }

  __device__ __forceinline__ uint32_t word(int i) const { return words_[i]; }

  __device__ __forceinline__ bool is_zero() const {
    return (words_[0] | words_[1] | words_[2] | words_[3]) == 0;
  }

  // Sets element i to element_at(i).
  template <class Element, class Make>
  __device__ __forceinline__ void fill(Make element_at) {
    constexpr int kBytes = sizeof(Element);
    if constexpr (kElements * kBytes <= kPacketBytes) {
      FUSED_UNROLL
      for (int i = 0; i < kElements; ++i) {
        const auto element = static_cast<Element>(element_at(i));
        uint32_t& word = words_[i * kBytes / 4];
        if constexpr (kBytes == 8) {
          word = static_cast<uint32_t>(bit_cast<uint64_t>(element));
          words_[2 * i + 1] = static_cast<uint32_t>(bit_cast<uint64_t>(element) >> 32);
        } else if constexpr (kBytes == 4) {
          word = bit_cast<uint32_t>(element);
        } else {
          const uint32_t bits = static_cast<std::make_unsigned_t<Element>>(element);
          word = i * kBytes % 4 == 0 ? bits : word | bits << 8 * (i * kBytes % 4);
        }
      }
    }
  }

 private:
  template <class Element, size_t kBytes = kElements * sizeof(Element)>
  using Vector = std::conditional_t<
      kBytes == 16, uint4,
      std::conditional_t<kBytes == 8, uint2, std::conditional_t<kBytes == 4, uint32_t, uint16_t>>>;

  // Where `bytes` is a constant, only one branch is compiled.
  template <class Visit>
  __device__ __forceinline__ static void with_element_of(int bytes, Visit visit) {
    if constexpr (kElements * 8 <= kPacketBytes) {
      if (bytes == 8) return visit(uint64_t{});
    }
    if constexpr (kElements * 4 <= kPacketBytes) {
      if (bytes == 4) return visit(uint32_t{});
    }
    if (bytes == 2) return visit(uint16_t{});
    visit(uint8_t{});
  }

  template <class Element>
  __device__ __forceinline__ static Element* locate(const void* array, Place place) {
    __builtin_assume(__isGlobal(array));  // the compiler cannot tell of a pointer from a table
    return static_cast<Element*>(const_cast<void*>(array)) + place.begin + place.at;
  }

  template <class Element>
  __device__ __forceinline__ static bool is_one_access(const void* array, Place place) {
    return place.is_whole || (is_aligned(array, sizeof(Element)) && place.left >= kElements);
  }

  template <class Bits>
  __device__ __forceinline__ void assign(Bits bits) {
    if constexpr (sizeof bits == 16) {
      words_[2] = bits.z;
      words_[3] = bits.w;
    }
    if constexpr (sizeof bits >= 8) {
      words_[0] = bits.x;
      words_[1] = bits.y;
    } else {
      words_[0] = bits;
    }
  }

  template <class Bits>
  __device__ __forceinline__ Bits as_vector() const {
    if constexpr (sizeof(Bits) == 16) {
      return {words_[0], words_[1], words_[2], words_[3]};
    } else if constexpr (sizeof(Bits) == 8) {
      return {words_[0], words_[1]};
    } else {
      return static_cast<Bits>(words_[0]);
    }
  }

  uint32_t words_[kPacketBytes / 4] = {};
};

}  // namespace fused::cuda
