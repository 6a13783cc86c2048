// Streams, events and graphs, with CUDA's rules of stream capture.
#include <pthread.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <memory>
#include <vector>

#include "driver.h"

namespace emu {
namespace {

using Graph = std::vector<Work>;
using Dependencies = std::map<cudaStream_t, size_t>;  // the last node of each stream that something comes after

struct Capture {
  unsigned long long id;
  cudaStream_t origin;
  cudaStreamCaptureMode mode;
  pthread_t thread;
  bool is_broken = false;
  bool has_ended = false;
  Graph* graph = new Graph;
  std::vector<std::function<void()>> undo;
  std::map<cudaStream_t, Dependencies> dependencies;
};

struct Event {
  double seconds = 0;
  bool is_recorded = false;
  bool is_known_done = false;
  std::shared_ptr<Capture> capture;
  Dependencies dependencies;
};

auto& captures = *new std::map<cudaStream_t, std::shared_ptr<Capture>>;
thread_local cudaStreamCaptureMode mode_of_thread = cudaStreamCaptureModeGlobal;

Event& event_of(cudaEvent_t handle) { return *reinterpret_cast<Event*>(handle); }
Graph& graph_of(void* handle) { return *static_cast<Graph*>(handle); }

Capture* capture_of(cudaStream_t stream) {
  auto found = captures.find(stream);
  return found == captures.end() ? nullptr : found->second.get();
}

// Succeeds only if there is no capture.
cudaError_t invalidate(Capture* capture, cudaError_t error = cudaErrorStreamCaptureUnsupported) {
  if (!capture) return cudaSuccess;
  capture->is_broken = true;
  return error;
}

cudaError_t describe_capture(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id = nullptr,
                             cudaGraph_t* graph = nullptr, const cudaGraphNode_t** nodes = nullptr,
                             size_t* node_count = nullptr) {
  NEEDS_DRIVER();
  *status = cudaStreamCaptureStatusNone;
  if (Capture* capture = capture_of(stream)) {
    *status = capture->is_broken ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
    if (id) *id = capture->id;
    if (graph) *graph = reinterpret_cast<cudaGraph_t>(capture->graph);
  }
  if (nodes) *nodes = nullptr;
  if (node_count) *node_count = 0;
  return cudaSuccess;
}

}  // namespace

cudaError_t refuse_in_capture(cudaStream_t stream) { return invalidate(capture_of(stream)); }

// For the calls that CUDA names "potentially unsafe". See cudaThreadExchangeStreamCaptureMode.
cudaError_t refuse_unsafe_call() {
  if (mode_of_thread == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  for (auto& [stream, capture] : captures) {
    bool is_own = pthread_equal(capture->thread, pthread_self()) && capture->mode != cudaStreamCaptureModeRelaxed;
    bool is_global = mode_of_thread == cudaStreamCaptureModeGlobal && capture->mode == cudaStreamCaptureModeGlobal;
    if (is_own || is_global) return invalidate(capture.get());
  }
  return cudaSuccess;
}

cudaError_t enqueue(cudaStream_t stream, Work work) {
  {
    NEEDS_CONTEXT();
    if (Capture* capture = capture_of(stream)) {
      if (capture->is_broken) return fail(cudaErrorStreamCaptureInvalidated);
      capture->graph->push_back(std::move(work));
      capture->dependencies[stream][stream] = capture->graph->size();
      return cudaSuccess;
    }
  }
  count_work(work(), /*is_replayed=*/false);
  return cudaSuccess;
}

void prepare(cudaStream_t stream, std::function<void()> work) {
  std::lock_guard held(driver_lock());
  work();
  if (Capture* capture = capture_of(stream)) {
    capture->graph->push_back([work] {
      work();
      return Cost{.is_launch = false};
    });
  }
}

bool is_capturing(cudaStream_t stream) {
  std::lock_guard held(driver_lock());
  return capture_of(stream);
}

void restore_after_capture(cudaStream_t stream, void* start, size_t bytes) {
  std::lock_guard held(driver_lock());
  std::string before(static_cast<char*>(start), bytes);
  capture_of(stream)->undo.push_back(
      [start, before = std::move(before)] { before.copy(static_cast<char*>(start), before.size()); });
}

void poison_after_capture(cudaStream_t stream, void* start, size_t bytes) {
  std::lock_guard held(driver_lock());
  capture_of(stream)->undo.push_back([=] { memset(start, 0xff, bytes); });
}

extern "C" {

cudaError_t cudaDeviceSynchronize() {
  NEEDS_CONTEXT();
  for (auto& [stream, capture] : captures) {
    RETURN_IF_ERROR(invalidate(capture.get()));
  }
  return cudaStreamSynchronize(nullptr);
}

// Streams

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  NEEDS_CONTEXT();
  *stream = reinterpret_cast<cudaStream_t>(new long);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  NEEDS_CONTEXT();
  RETURN_IF_ERROR(refuse_in_capture(stream));
  RETURN_IF_ERROR(refuse_unsafe_call());
  finish_downloads();
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  count(SYNCS);
  wait_until(device_seconds());
  return cudaStreamQuery(stream);
}

// Events

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned) {
  NEEDS_CONTEXT();
  *handle = reinterpret_cast<cudaEvent_t>(new Event);
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* handle) { return cudaEventCreateWithFlags(handle, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t handle) {
  NEEDS_DRIVER();
  delete &event_of(handle);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t stream) {
  NEEDS_CONTEXT();
  Event& event = event_of(handle);
  event = {.seconds = device_seconds(), .is_recorded = true};
  if (capture_of(stream)) {
    event.capture = captures[stream];
    event.dependencies = event.capture->dependencies[stream];
  }
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t handle, cudaStream_t stream, unsigned) {
  return cudaEventRecord(handle, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t handle) {
  NEEDS_DRIVER();
  RETURN_IF_ERROR(invalidate(event_of(handle).capture.get(), cudaErrorCapturedEvent));
  RETURN_IF_ERROR(refuse_unsafe_call());
  event_of(handle).is_known_done = true;
  finish_downloads();
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  if (!event_of(handle).is_known_done) count(SYNCS);
  wait_until(event_of(handle).seconds);
  return cudaEventQuery(handle);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t first, cudaEvent_t last) {
  *milliseconds = 1000 * (event_of(last).seconds - event_of(first).seconds);
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t handle, unsigned flags) {
  NEEDS_CONTEXT();
  Event& event = event_of(handle);
  if (!event.capture || event.capture->has_ended) {
    if (event.is_recorded && flags != cudaEventWaitExternal) {
      RETURN_IF_ERROR(invalidate(capture_of(stream), cudaErrorStreamCaptureIsolation));
    }
    return cudaSuccess;
  }
  if (!stream || stream == cudaStreamLegacy)
    return fail(invalidate(event.capture.get(), cudaErrorStreamCaptureImplicit));
  captures[stream] = event.capture;
  for (auto [other, node] : event.dependencies) {
    size_t& known = event.capture->dependencies[stream][other];
    known = std::max(known, node);
  }
  return cudaSuccess;
}

// Capture

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, mode_of_thread);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  static unsigned long long last_id = 0;
  NEEDS_CONTEXT();
  if (!stream) return fail(cudaErrorStreamCaptureUnsupported);
  if (capture_of(stream)) return fail(cudaErrorIllegalState);
  captures[stream].reset(new Capture{++last_id, stream, mode, pthread_self()});
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return describe_capture(stream, status);
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return CUresult(cudaStreamIsCapturing(stream, reinterpret_cast<cudaStreamCaptureStatus*>(status)));
}

#if CUDART_VERSION >= 13000
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t** nodes, const cudaGraphEdgeData**,
                                     size_t* node_count) {
#else
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t** nodes, size_t* node_count) {
#endif
  return describe_capture(stream, status, id, graph, nodes, node_count);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  NEEDS_CONTEXT();
  *graph = nullptr;
  if (!capture_of(stream)) return fail(cudaErrorIllegalState);
  std::shared_ptr<Capture> capture = captures[stream];
  if (capture->origin != stream) return fail(cudaErrorStreamCaptureUnmatched);
  std::erase_if(captures, [&](auto& entry) { return entry.second == capture; });
  capture->has_ended = true;
  for (; !capture->undo.empty(); capture->undo.pop_back()) {
    capture->undo.back()();
  }
  if (capture->is_broken) return fail(cudaErrorStreamCaptureInvalidated);
  Dependencies joined = capture->dependencies[stream];
  for (auto& [other, dependencies] : capture->dependencies) {
    if (dependencies[other] > joined[other]) return fail(cudaErrorStreamCaptureUnjoined);
  }
  count(CAPTURES);
  *graph = reinterpret_cast<cudaGraph_t>(capture->graph);
  return cudaSuccess;
}

// Graphs

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* node_count) {
  *node_count = graph_of(graph).size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* runnable, cudaGraph_t graph, unsigned long long) {
  *runnable = reinterpret_cast<cudaGraphExec_t>(new Graph(graph_of(graph)));
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* runnable, cudaGraph_t graph, unsigned long long flags) {
  return cudaGraphInstantiateWithFlags(runnable, graph, flags);
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  RETURN_IF_ERROR(cudaStreamQuery(cudaStreamPerThread));  // which fails during another capture
  delete &graph_of(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  return cudaGraphDestroy(reinterpret_cast<cudaGraph_t>(graph));
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  {
    NEEDS_CONTEXT();
    RETURN_IF_ERROR(refuse_in_capture(stream));
  }
  count(REPLAYS);
  try {
    for (const Work& node : graph_of(graph)) {
      count_work(node(), /*is_replayed=*/true);
    }
  } catch (const std::exception& error) {
    fprintf(stderr, "cuda emulator: a replayed kernel failed: %.400s\n", error.what());
    return fail(cudaErrorAssert);
  }
  return cudaSuccess;
}

}  // extern "C"
}  // namespace emu
