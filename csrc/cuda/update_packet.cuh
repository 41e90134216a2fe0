// One thread's update of one packet: load, decode, rule, encode, store.
#pragma once

#include "core/update.h"
#include "cuda/operand.cuh"

namespace fused::cuda {

// As many elements as fill a packet of the widest array.
template <class Update, class KernelFormats>
__host__ __device__ constexpr int packet_elements() {
  if constexpr (KernelFormats::kIsFixed) {
    constexpr Formats kFormats = KernelFormats::of();
    const bool has_wide_state = Update::kKept != 0 && !is_narrow(kFormats.state);
    if (is_narrow(kFormats.param) && !has_wide_state && !kFormats.averaged)
      return kPacketBytes / bytes_of(kFormats.param);
  }
  return kPacketBytes / sizeof(typename Update::Real);
}

// `grad` is a copy, since encoding overwrites what was loaded.
template <class Real, int kElements>
__device__ __forceinline__ void store_unscaled(Operand<Real, kElements> grad,
                                               const Real (&scaled)[kElements], Real unscale,
                                               Place place) {
  Real unscaled[kElements];
  FUSED_UNROLL
  for (int i = 0; i < kElements; ++i) unscaled[i] = scaled[i] * unscale;
  const Rounding nearest[kElements] = {};
  grad.encode(unscaled, nearest);
  grad.store(place);
}

template <class Real, int kElements>
__device__ __forceinline__ void make_noise(uint32_t key, Place place, Format param_format,
                                           const Operand<Real, kElements>& param,
                                           const Real (&grads)[kElements],
                                           uint32_t (&noise)[kElements / 2]) {
  const auto first_pair = static_cast<uint32_t>(static_cast<uint64_t>(place.begin + place.at) / 2);
  FUSED_UNROLL
  for (int i = 0; i < kElements / 2; ++i) {
    const uint32_t weights = is_narrow(param_format) ? param.stored_pair(i) : 0;
    const uint32_t grad_bits = upper_halves(float(grads[2 * i]), float(grads[2 * i + 1]));
    noise[i] = noise_at(key, first_pair + i, weights, grad_bits);
  }
}

template <class KernelFormats, class Update>
__device__ __forceinline__ void update_packet(const Update& update, Formats formats,
                                              const Arrays& arrays, const OptionalState& optional,
                                              Place place) {
  using Real = typename Update::Real;
  constexpr int kBuffers = Update::kBuffers, kElements = packet_elements<Update, KernelFormats>();
  const auto for_each_buffer = [&](auto visit) {
    FUSED_UNROLL
    for (int b = 0; b < kBuffers; ++b) {
      if (contains(Update::kKept, b)) visit(b);
    }
  };
  Operand<Real, kElements> buffers[kBuffers], average(formats.real(), optional.average);
  Operand<Real, kElements> param(formats.param, arrays.param, optional.master_bits, formats.master);
  Operand<Real, kElements> grad(formats.grad, arrays.grad);
  for_each_buffer([&](int b) {
    buffers[b] = {Update::format_of(b, formats), arrays.state[b], optional.scales[b]};
  });

  // The operands that are both read and written. One test of them all nearly always passes, and
  // saves one for each. A generic kernel would grow too much with a second copy of its accesses.
  const auto for_each_updated = [&](auto visit) {
    for_each_buffer([&](int b) { visit(buffers[b]); });
    if (formats.averaged) visit(average);
    visit(param);
  };
  bool all_whole = KernelFormats::kIsFixed && place.left >= kElements;
  for_each_updated([&](auto& operand) { all_whole &= operand.is_aligned(); });
  const auto access_updated = [&](auto access) {
    const Place whole = {place.begin, place.at, place.left, true};
    if (all_whole) return for_each_updated([&](auto& operand) { access(operand, whole); });
    for_each_updated([&](auto& operand) { access(operand, place); });
  };

  // The gradient is last: it is most often misaligned, and then its load waits for its elements.
  access_updated([](auto& operand, Place at) { operand.load(at); });
  grad.load(place);
  Real p[kElements], g[kElements], s[kBuffers][kElements] = {};
  param.decode(p);
  grad.decode(g);
  for_each_buffer([&](int b) { buffers[b].decode(s[b]); });

  // These two come before the rule, which frees the registers of the loaded weights and gradients.
  if (update.rewrites_grad()) store_unscaled(grad, g, update.unscale, place);
  uint32_t noise[kElements / 2];
  make_noise(update.key, place, formats.param, param, g, noise);

  FUSED_UNROLL
  for (int i = 0; i < kElements; ++i) {
    Real state[kBuffers] = {};
    for_each_buffer([&](int b) { state[b] = s[b][i]; });
    update.apply(p[i], g[i], state);
    for_each_buffer([&](int b) { s[b][i] = state[b]; });
  }

  // One branch for the packet: otherwise both roundings of each value are computed.
  const Rounding nearest[kElements] = {};
  const auto encode = [&](const Rounding(&rounding)[kElements]) {
    param.encode(p, rounding);
    for_each_buffer([&](int b) { buffers[b].encode(s[b], rounding); });
  };
  if (update.rounds_stochastically(formats)) {
    Rounding stochastic[kElements];
    FUSED_UNROLL
    for (int i = 0; i < kElements; ++i)
      stochastic[i] = {true, noise_unless_nan(p[i], noise[i / 2] >> i % 2 * 16 & 0xffff)};
    encode(stochastic);
  } else {
    encode(nearest);
  }
  if (formats.averaged) {
    Real a[kElements];
    average.decode(a);
    FUSED_UNROLL
    for (int i = 0; i < kElements; ++i) a[i] = update.averaged(a[i], p[i]);
    average.encode(a, nearest);
  }
  access_updated([](auto& operand, Place at) { operand.store(at); });
}

}  // namespace fused::cuda
