// The loop for arrays that have the format of the arithmetic. It works in place.
#pragma once

#include "core/update.h"
#include "cpu/vectorise.h"

namespace fused::cpu {

// Every loop takes its arguments by value. Through a reference, the compiler would load them again
// after each store to an array.
template <class Update>
FUSED_INLINE void in_place_loop(const Update update, const Arrays arrays, void* average,
                                int64_t size) {
  using Real = typename Update::Real;
  constexpr int kBuffers = Update::kBuffers;
  for (int64_t at = 0; at < size; at += kTile) {
    Real* const params = stream<Real, kTile>(arrays.param, at);
    Real* const grads = stream<Real, kTile>(arrays.grad, at);
    Real* buffers[kBuffers] = {};
    FUSED_UNROLL
    for (int b = 0; b < kBuffers; ++b) {
      if (contains(Update::kKept, b)) buffers[b] = stream<Real, kTile>(arrays.state[b], at);
    }
    apply_to_each<kTile>(update, params, grads, buffers);
    if (average != nullptr) average_each<kTile>(update, stream<Real, kTile>(average, at), params);
    if (update.rewrites_grad()) unscale_each<kTile>(update, grads);
  }
}

}  // namespace fused::cpu
