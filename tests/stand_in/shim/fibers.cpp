// Runs a grid on the host, block by block. Threads are fibers, which take turns at each barrier.
#include <cuda_runtime.h>
#include <sanitizer/common_interface_defs.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <span>
#include <vector>

// AddressSanitizer must be told of each change of stack.
#ifndef __SANITIZE_ADDRESS__
#define __sanitizer_start_switch_fiber(fake_stack, ...) (void)(fake_stack)
#define __sanitizer_finish_switch_fiber(...)
#endif

namespace {

constexpr size_t kStackBytes = 32 << 10;

struct Fiber {
  ucontext_t context;
  void* resume_at[5];
  std::vector<char> stack;
  const void* bottom = nullptr;
  size_t stack_size = 0;
  bool started = false;
  enum { kRunning, kAtBarrier, kAtShuffle, kFinished } state;
  double offered, received;
  int lane;
};

std::mutex one_grid_at_a_time;
Fiber scheduler, fibers[kMaxThreadsPerBlock];
const std::function<void()>* thread_body;

[[gnu::noinline, gnu::no_sanitize_address]] void jump_to(Fiber& fiber) {
  if (fiber.started) __builtin_longjmp(fiber.resume_at, 1);
  fiber.started = true;
  setcontext(&fiber.context);
}

// swapcontext would make a system call each time, so a context only starts a fiber.
[[gnu::noinline, gnu::no_sanitize_address]] void hand_over(Fiber& from, Fiber& to) {
  void* fake_stack = nullptr;
  __sanitizer_start_switch_fiber(&fake_stack, to.bottom, to.stack_size);
  from.started = true;
  if (__builtin_setjmp(from.resume_at) == 0) jump_to(to);
  __sanitizer_finish_switch_fiber(fake_stack, &to.bottom, &to.stack_size);
}

void run_threads_for_ever() {
  __sanitizer_finish_switch_fiber(nullptr, &scheduler.bottom, &scheduler.stack_size);
  for (Fiber& self = fibers[threadIdx.x];;) {
    (*thread_body)();
    self.state = Fiber::kFinished;
    hand_over(self, scheduler);
  }
}

void create(Fiber& fiber) {
  fiber.stack.resize(kStackBytes);
  fiber.bottom = fiber.stack.data();
  fiber.stack_size = kStackBytes;
  getcontext(&fiber.context);
  fiber.context.uc_stack.ss_sp = fiber.stack.data();
  fiber.context.uc_stack.ss_size = kStackBytes;
  makecontext(&fiber.context, run_threads_for_ever, 0);
}

void require(bool condition, const char* fault) {
  if (condition) return;
  fprintf(stderr, "%s\n", fault);
  abort();
}

// The last thread goes first, so a read of what thread 0 shares fails without its barrier.
void run_block(std::span<Fiber> block) {
  const auto count = [&](auto state) {
    return size_t(std::ranges::count(block, state, &Fiber::state));
  };
  for (Fiber& fiber : block) fiber.state = Fiber::kRunning;
  while (count(Fiber::kFinished) != block.size()) {
    for (threadIdx.x = block.size(); threadIdx.x-- != 0;) {
      Fiber& fiber = block[threadIdx.x];
      if (fiber.stack.empty()) create(fiber);
      if (fiber.state == Fiber::kRunning) hand_over(scheduler, fiber);
    }
    const auto released = count(Fiber::kAtShuffle) != 0 ? Fiber::kAtShuffle : Fiber::kAtBarrier;
    for (size_t i = 0; i < block.size(); ++i) {
      if (block[i].state == Fiber::kAtShuffle) block[i].received = block[i ^ block[i].lane].offered;
      const Fiber& first = block[released == Fiber::kAtShuffle ? i / 32 * 32 : 0];
      require((block[i].state == released) == (first.state == released),
              "Only some threads of a warp reached a shuffle, or of a block a barrier");
    }
    for (Fiber& fiber : block) {
      if (fiber.state == released) fiber.state = Fiber::kRunning;
    }
  }
}

}  // namespace

void __syncthreads() {
  fibers[threadIdx.x].state = Fiber::kAtBarrier;
  hand_over(fibers[threadIdx.x], scheduler);
}

double exchange_in_warp(double value, int lane) {
  require(lane < 32, "A shuffle reached beyond its warp");
  Fiber& self = fibers[threadIdx.x];
  self.state = Fiber::kAtShuffle;
  self.offered = value;
  self.lane = lane;
  hand_over(self, scheduler);
  return self.received;
}

void run_grid(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  const std::lock_guard lock(one_grid_at_a_time);
  thread_body = &thread;
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  for (blockIdx.x = gridDim.x; blockIdx.x-- != 0;) run_block({fibers, blockDim.x});
}
