// One parallel region a step, over all tensors.
#include "cpu/step.h"

#include "cpu/instruction_set.h"
#include "cpu/partition.h"

namespace fused::cpu {
namespace {

// Calls visit(array, bytes of an element) for each array in use that has the parameter's size.
template <class Visit>
void for_each_array(Formats formats, Slice& slice, Visit visit) {
  auto& [arrays, optional, first, size] = slice;
  visit(arrays.param, bytes_of(formats.param));
  visit(arrays.grad, bytes_of(formats.grad));
  for (int b = 0; b < kMaxState; ++b) {
    const bool is_bfloat16 = is_coded(formats.state) && optional.scales[b] == nullptr;
    if (arrays.state[b]) visit(arrays.state[b], is_bfloat16 ? 2 : bytes_of(formats.state));
  }
  if (formats.master) visit(optional.master_bits, 2);
  if (formats.averaged) visit(optional.average, bytes_of(formats.real()));
}

Slice slice_of(const Task& task, int64_t first, int64_t size) {
  Slice slice = {task.arrays, *task.optional, first, size};
  if (first == 0) return slice;
  for_each_array(task.kind.formats, slice, [&](void*& array, int bytes) {
    array = static_cast<char*>(array) + first * bytes;
  });
  for (void*& scales : slice.optional.scales) {
    if (scales) scales = static_cast<int16_t*>(scales) + first / kBlock;
  }
  return slice;
}

// The last elements are padded with zeros, so that they run through the same vector loop.
void run_tail(const Task& task, UpdateKernel kernel, int64_t first, LastUpdate& last) {
  struct Copy {
    alignas(64) char padded[kBlock * sizeof(double)];
    void* original;
    size_t bytes;
  } copies[4 + kMaxState];
  int used = 0;
  Slice slice = slice_of(task, first, kernel.granule);
  for_each_array(task.kind.formats, slice, [&](void*& array, int bytes) {
    Copy& copy = copies[used++];
    copy.original = array;
    copy.bytes = (task.size - first) * bytes;
    array = memcpy(memset(copy.padded, 0, kernel.granule * bytes), array, copy.bytes);
  });
  kernel.run(&task, &slice, &last);
  for (const Copy& copy : std::span(copies, used)) {
    if (copy.padded != slice.arrays.grad || task.settings->unscales()) {
      memcpy(copy.original, copy.padded, copy.bytes);
    }
  }
}

void run_task(const Task& task, int64_t begin, int64_t end, LastUpdate& last) {
  const UpdateKernel kernel = kernels().update(task.kind);
  const int64_t whole_end = end & -int64_t{kernel.granule};
  if (begin < whole_end) {
    const Slice slice = slice_of(task, begin, whole_end - begin);
    kernel.run(&task, &slice, &last);
  }
  if (whole_end < end) run_tail(task, kernel, whole_end, last);
}

}  // namespace

void step(Tasks tasks, int threads) {
  if (tasks.empty() || tasks.front().settings->skips_step()) return;  // all groups skip alike
  for (const Task& task : tasks) {
    task.count.advance();
    task.optional->average_count.advance();
  }
  constexpr int kChunksPerThread = 32;
  const Partition partition(tasks);
  const int64_t workers = partition.worthwhile_chunks(threads);
  const int64_t most = workers == 1 ? 1 : workers * kChunksPerThread;
  const int64_t chunks = partition.worthwhile_chunks(most) / workers * workers;
  partition.for_each(
      chunks, threads,
      [last = LastUpdate()](int64_t, const Task& task, int64_t begin, int64_t end) mutable {
        run_task(task, begin, end, last);
      });
}

}  // namespace fused::cpu
