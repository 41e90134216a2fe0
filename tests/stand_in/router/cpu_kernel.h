// Runs an operator's CPU kernel, at once or in the replay of a graph.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>

#include "router/aliases.h"

namespace stand_in {

// With a seed, the CPU's own stream of random numbers is left as it was.
inline void run_cpu_kernel(const c10::OperatorHandle& op, Stack& stack,
                           std::optional<uint64_t> seed) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const Tensor state = seed ? generator.get_state() : Tensor();
  if (seed) generator.set_current_seed(*seed);
  const auto restore = c10::make_scope_exit([&] {
    if (seed) generator.set_state(state);
  });
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
}

// A graph keeps device addresses, but the values of CPU tensors. `targets` has the address for each
// tensor among the results, or null for one that the kernel writes in place.
inline Work replay_of(const c10::OperatorHandle& op, Stack arguments, std::vector<void*> targets,
                      bool is_random) {
  for (IValue& argument : arguments) {
    argument = map_tensors(argument, [](const Tensor& tensor) {
      const bool is_number = tensor.unsafeGetTensorImpl()->is_wrapped_number();
      return tensor.is_cpu() && !is_number ? tensor.clone() : tensor;
    });
  }
  return [op, targets, is_random, frozen = Aliases().of(arguments)] {
    static uint64_t next_seed = 1 << 20;
    Stack stack = frozen;
    run_cpu_kernel(op, stack, is_random ? std::optional(next_seed++) : std::nullopt);
    auto target = targets.begin();
    for (const IValue& result : stack) {
      for_each_tensor(result, [&](const Tensor& tensor) {
        if (void* address = *target++) copy_bytes(tensor, address);
      });
    }
  };
}

}  // namespace stand_in
