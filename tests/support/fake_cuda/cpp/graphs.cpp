// Stands in for CUDA graphs. A launch runs the recorded operations in the order in which they were captured.
#include "device.h"

extern "C" {

DO_NOTHING(cudaGraphRetainUserObject)
DO_NOTHING(cudaUserObjectRelease)
GIVE_A_HANDLE(cudaUserObjectCreate)

int cudaStreamBeginCapture(void *stream) {
  LOCK;
  if (!stream_id(stream)) return last_error = cudaErrorStreamCaptureUnsupported;
  if (device().capture) return last_error = cudaErrorIllegalState;
  device().capture = new Capture{++device().capture_count, stream_id(stream), {stream_id(stream)}};
  return 0;
}

int cudaStreamEndCapture(void *stream, Graph **graph) {
  LOCK;
  *graph = nullptr;
  if (!is_capturing(stream_id(stream))) return last_error = cudaErrorIllegalState;
  if (stream_id(stream) != device().capture->origin) return last_error = cudaErrorStreamCaptureUnmatched;
  std::unique_ptr<Capture> capture(std::exchange(device().capture, nullptr));
  for (long other : capture->streams) {
    auto &all = device().streams[other].accesses;
    all.erase(std::remove_if(all.begin(), all.end(), [](auto &access) { return access.is_captured; }), all.end());
  }
  if (capture->is_invalid) return last_error = cudaErrorStreamCaptureInvalidated;
  for (long other : capture->streams) {
    bool is_joined = device().streams[capture->origin].clock[other] >= capture->last_work[other];
    if (!is_joined) return last_error = cudaErrorStreamCaptureUnjoined;
  }
  *graph = new Graph(std::move(capture->graph));
  return 0;
}

int cudaStreamIsCapturing(void *stream, int *status) {
  LOCK;
  *status = cudaStreamCaptureStatusNone;
  if (!is_capturing(stream_id(stream))) return 0;
  *status = device().capture->is_invalid ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
  return 0;
}

int cuStreamIsCapturing(void *stream, int *status) { return cudaStreamIsCapturing(stream, status); }

int cudaStreamGetCaptureInfo(void *stream, int *status, unsigned long long *id, Graph **graph, void **nodes,
                             void **edges, size_t *count) {
  LOCK;
  cudaStreamIsCapturing(stream, status);
  if (*status == cudaStreamCaptureStatusNone) return 0;
  if (id) *id = device().capture->id;
  if (graph) *graph = &device().capture->graph;
  if (nodes) *nodes = nullptr;
  if (edges) *edges = nullptr;
  if (count) *count = 0;
  return 0;
}

// torch asks only to warn of an empty graph.
int cudaGraphGetNodes(Graph *, void *, size_t *count) {
  *count = 1;
  return 0;
}

int cudaGraphInstantiate(Graph **executable, Graph *graph) {
  *executable = new Graph(*graph);
  return 0;
}

int cudaGraphInstantiateWithFlags(Graph **executable, Graph *graph) { return cudaGraphInstantiate(executable, graph); }

int cudaGraphDestroy(Graph *graph) {
  delete graph;
  return 0;
}

int cudaGraphExecDestroy(Graph *executable) { return cudaGraphDestroy(executable); }

int cudaGraphLaunch(Graph *graph, void *stream) {
  {
    LOCK;
    device().launches++;
    tick(stream_id(stream));
    for (auto &access : graph->accesses) {
      touch(stream_id(stream), access.from, access.to - access.from, access.writes, access.what.c_str());
    }
  }
  // Without the lock, as an operation may take Python's.
  for (auto &operation : graph->operations) {
    if (!operation()) return last_error = cudaErrorLaunchFailure;
  }
  return 0;
}
}
