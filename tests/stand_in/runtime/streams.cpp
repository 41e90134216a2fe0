// Streams and events. No work is ever pending, so a wait is only logged, and refused in a capture.
#include "runtime/internal.h"

struct CUevent_st {
  unsigned long long capture = 0;  // the one that it was recorded in
};

using namespace stand_in;

namespace {

cudaError_t wait(const char* name, Stream stream, bool is_in_capture) {
  log(name, stream);
  return is_in_capture ? invalidate_capture(cudaErrorStreamCaptureUnsupported) : cudaSuccess;
}

bool is_captured(cudaEvent_t event) {
  return event->capture != 0 && event->capture == current_capture();
}

}  // namespace

extern "C" {

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  *stream = new CUstream_st{current_device(), priority};
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  *priority = is_default(stream) ? 0 : stream->priority;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return wait(__func__, stream, is_capturing(stream));
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return wait(__func__, stream, is_capturing(stream));
}

cudaError_t cudaDeviceSynchronize() { return wait(__func__, nullptr, current_capture() != 0); }

// A stream that waits for a captured event joins the capture.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  if (!is_captured(event)) {
    return is_capturing(stream) ? invalidate_capture(cudaErrorStreamCaptureIsolation) : cudaSuccess;
  }
  if (is_default(stream)) return invalidate_capture(cudaErrorStreamCaptureImplicit);
  stream->capture = event->capture;
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  event->capture = is_capturing(stream) ? stream->capture : 0;
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t) { return cudaSuccess; }

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return wait(__func__, nullptr, is_captured(event));
}

// A constant, so that nobody takes it for a measurement.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  *milliseconds = 1;
  return cudaSuccess;
}

}  // extern "C"
