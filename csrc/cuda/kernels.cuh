// The two kernels of a step. The first advances the step counts and the second only reads them,
// so no block races with the write.
#pragma once

#include "core/update.h"
#include "cuda/launch.cuh"
#include "cuda/operand.cuh"
#include "cuda/table.h"

namespace fused::cuda {

template <int kMost>
__global__ void count_kernel(FUSED_GRID_CONSTANT(CountTable<kMost>) table) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index < table.size && !table.settings.skips_step()) table.counts[index].advance();
}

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

template <int kElements, class Update>
__device__ __forceinline__ void update_packet(const Update& update, Formats formats,
                                              const Arrays& arrays, const OptionalState& optional,
                                              Place place) {
  using Real = typename Update::Real;
  constexpr int kBuffers = Update::kBuffers;
  Operand<Real, kElements> buffers[kBuffers], average(formats.real(), optional.average);
  Operand<Real, kElements> param(formats.param, arrays.param, optional.master_bits, formats.master);
  Operand<Real, kElements> grad(formats.grad, arrays.grad);
  const auto for_each_buffer = [&](auto visit) {
    FUSED_UNROLL
    for (int b = 0; b < kBuffers; ++b) {
      if (contains(Update::kKept, b)) visit(b);
    }
  };

  // The gradient is last: it is most often misaligned, and then its load waits for its elements.
  for_each_buffer([&](int b) {
    buffers[b] = {Update::format_of(b, formats), arrays.state[b], optional.scales[b]};
    buffers[b].load(place);
  });
  if (formats.averaged) average.load(place);
  param.load(place);
  grad.load(place);

  Real p[kElements], g[kElements], s[kBuffers][kElements] = {};
  param.decode(p);
  grad.decode(g);
  for_each_buffer([&](int b) { buffers[b].decode(s[b]); });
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
  if (update.draws_noise(formats)) {
    Rounding stochastic[kElements];
    const auto first_pair =
        static_cast<uint32_t>(static_cast<uint64_t>(place.begin + place.at) / 2);
    FUSED_UNROLL
    for (int i = 0; i < kElements; i += 2) {
      const uint32_t weights = is_narrow(formats.param) ? param.stored_pair(i / 2) : 0;
      const uint32_t grad_bits = upper_halves(float(g[i]), float(g[i + 1]));
      const uint32_t noise = noise_at(update.key, first_pair + i / 2, weights, grad_bits);
      stochastic[i] = {true, noise_unless_nan(p[i], noise & 0xffff)};
      stochastic[i + 1] = {true, noise_unless_nan(p[i + 1], noise >> 16)};
    }
    encode(stochastic);
  } else {
    encode(nearest);
  }
  param.store(place);
  for_each_buffer([&](int b) { buffers[b].store(place); });

  if (formats.averaged) {
    Real a[kElements];
    average.decode(a);
    FUSED_UNROLL
    for (int i = 0; i < kElements; ++i) a[i] = update.averaged(a[i], p[i]);
    average.encode(a, nearest);
    average.store(place);
  }
  if (update.rewrites_grad()) {
    grad.decode(g);
    FUSED_UNROLL
    for (int i = 0; i < kElements; ++i) g[i] *= update.unscale;
    grad.encode(g, nearest);
    grad.store(place);
  }
}

template <class Update, class KernelFormats, int kResidentBlocks, class Table>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    update_kernel(FUSED_GRID_CONSTANT(Table) table) {
  const auto& entry = table.entry_of(blockIdx.x);
  const Formats formats = KernelFormats::of(table.formats);
  const OptionalState optional = entry.optional_or_none();

  // One thread does the arithmetic in double, which most cards have few units for.
  __shared__ Update shared;
  __shared__ bool skipped;
  if (threadIdx.x == 0) {
    const Settings& settings = table.settings[entry.settings];
    const Count count = {entry.count, static_cast<Source>(entry.count_source)};
    shared = Update::at(settings, formats, count, optional.average_count, entry.fresh);
    skipped = settings.skips_step();
  }
  __syncthreads();
  if (skipped) return;

  constexpr int kElements = packet_elements<Update, KernelFormats>();
  const Update update = shared;
  const int64_t begin = table.begin_of(blockIdx.x, entry);
  const int size = table.size_from(begin, entry);
  // With codes a warp stays together to the end, since its threads agree on their scales.
  const int ahead = is_coded(formats.state) ? threadIdx.x % kWarp * kElements : 0;
  for (int at = threadIdx.x * kElements; at - ahead < size; at += kThreads * kElements) {
    update_packet<kElements>(update, formats, entry.arrays, optional, {begin, at, size - at});
  }
}

}  // namespace fused::cuda
