#include "cpu/threads.h"

#include <pthread.h>

#include <atomic>

// With a pragma, clang would start a pool of its own.
extern "C" {
void GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags);
int omp_get_num_threads();
int omp_get_thread_num();
}

namespace fused::cpu {
namespace {

// Torch's own operators start threads on tensors larger than this.
constexpr int64_t kTorchGrain = 32768;

// A forked child inherits OpenMP's pool without its threads, and would wait for them for ever.
// OpenMP cannot be asked whether there is a pool, so only one that we have used is known.
enum class Pool { kNotUsedYet, kRunning, kMaybeLost, kLost };
std::atomic<Pool> pool = Pool::kNotUsedYet;

void after_fork() {
  if (pool == Pool::kRunning) pool = Pool::kLost;
  if (pool == Pool::kNotUsedYet) pool = Pool::kMaybeLost;
}

[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, after_fork);

}  // namespace

int usable_threads(int threads, int64_t largest_tensor) {
  // In doubt, we start threads only where torch's optimizer would start them too.
  if (pool == Pool::kMaybeLost) return largest_tensor > kTorchGrain ? threads : 1;
  return pool == Pool::kLost ? 1 : threads;
}

void run_on_threads(int threads, ThreadBody* body, void* data) {
  pool = Pool::kRunning;
  auto run = [&] { body(data, omp_get_thread_num(), omp_get_num_threads()); };
  GOMP_parallel([](void* call) { (*static_cast<decltype(run)*>(call))(); }, &run, threads, 0);
}

}  // namespace fused::cpu
