// Torch's own pool of threads, reached through GNU OpenMP.
#pragma once

#include <cstdint>

namespace fused::cpu {

// `threads`, or 1 where starting them could hang. `largest_tensor` is in elements.
int usable_threads(int threads, int64_t largest_tensor);

using ThreadBody = void(void* data, int thread, int team_size);

// Runs `body` on every thread of a team, and waits for them.
void run_on_threads(int threads, ThreadBody* body, void* data);

}  // namespace fused::cpu
