// Capture and replay. Captured work also runs, because the shapes of its results come from the CPU
// kernels. The end of the capture then puts all memory back as it was.
#include <utility>
#include <vector>

#include "runtime/internal.h"

struct CUgraph_st {
  std::vector<stand_in::Work> nodes;
};

struct CUgraphExec_st : CUgraph_st {};

namespace stand_in {
namespace {

struct Capture {
  unsigned long long number = 0;
  cudaGraph_t graph = nullptr;  // null between captures
  bool is_invalid = false;
  Snapshot memory_before;
};

Capture& capture() { return immortal<Capture>(); }

thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

}  // namespace

unsigned long long current_capture() { return capture().graph ? capture().number : 0; }

bool is_capturing(Stream stream) {
  return capture().graph && !is_default(stream) && stream->capture == capture().number;
}

bool capture_forbids_allocation() {
  return capture().graph && capture_mode != cudaStreamCaptureModeRelaxed;
}

cudaError_t invalidate_capture(cudaError_t error) {
  capture().is_invalid = true;
  return fail(error);
}

void record(const std::string& name, Stream stream, Work replay) {
  const auto held = lock();
  log(name, stream);
  if (is_capturing(stream)) capture().graph->nodes.push_back(std::move(replay));
}

void run(const std::string& name, Stream stream, Work work) {
  work();
  record(name, stream, std::move(work));
}

}  // namespace stand_in

using namespace stand_in;

extern "C" {

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  const auto held = lock();
  if (is_default(stream) || capture().graph) return fail(cudaErrorStreamCaptureUnsupported);
  capture() = {capture().number + 1, new CUgraph_st, false, save_memory()};
  stream->capture = capture().number;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const auto held = lock();
  if (!is_capturing(stream)) return fail(cudaErrorIllegalState);
  restore_memory(std::exchange(capture().memory_before, {}));
  *graph = std::exchange(capture().graph, nullptr);
  if (!capture().is_invalid) return cudaSuccess;
  delete std::exchange(*graph, nullptr);
  return fail(cudaErrorStreamCaptureInvalidated);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = !is_capturing(stream)  ? cudaStreamCaptureStatusNone
            : capture().is_invalid ? cudaStreamCaptureStatusInvalidated
                                   : cudaStreamCaptureStatusActive;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  if (id) *id = is_capturing(stream) ? capture().number : 0;
  if (graph) *graph = capture().graph;
  if (dependencies) *dependencies = 0;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = graph->nodes.size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long) {
  *executable = new CUgraphExec_st{*graph};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  log(__func__, stream);
  for (const Work& node : executable->nodes) node();
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete executable;
  return cudaSuccess;
}

}  // extern "C"
