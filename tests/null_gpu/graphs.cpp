// CUDA graphs, and the rules of stream capture.
#include <algorithm>

#include "null_gpu.h"

namespace {
thread_local int capture_mode = cudaStreamCaptureModeGlobal;
uint64_t last_capture;

std::map<uint64_t, Graph*>& captures() { return immortal<std::map<uint64_t, Graph*>>(); }

int drop_handle(Graph* graph) {
  LOCKED;
  if (--graph->handles) return 0;
  for (Communicator* each : graph->communicators) each->graphs--;
  delete graph;
  return 0;
}
}  // namespace

Graph* capture_of(Stream* stream) { return is_default(stream) ? nullptr : stream->capture; }
Graph* open_capture(uint64_t id) { return captures().count(id) ? captures()[id] : nullptr; }

int invalidate(Graph* graph, int error) {
  graph->invalid = true;
  return fail(error);
}

// The error for a call that CUDA forbids while a capture is under way, if one is.
int forbidden_in_capture(bool in_any_mode) {
  LOCKED;
  for (auto [id, graph] : captures())
    if (in_any_mode || (capture_mode == cudaStreamCaptureModeGlobal && graph->mode == capture_mode))
      return invalidate(graph, cudaErrorStreamCaptureUnsupported);
  return 0;
}

API cudaThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, capture_mode), 0; }
API cudaStreamBeginCapture(Stream* stream, int mode) {
  ProfiledCall profiled(ApiCall::BEGIN_CAPTURE);
  LOCKED;
  if (is_default(stream)) return fail(cudaErrorStreamCaptureUnsupported);
  if (stream->capture) return fail(cudaErrorIllegalState);
  uint64_t id = ++last_capture;
  captures()[id] = stream->capture = new Graph{stream, id, mode};
  return 0;
}
API cudaStreamEndCapture(Stream* stream, Graph** out) {
  ProfiledCall profiled(ApiCall::END_CAPTURE);
  LOCKED;
  Graph* graph = capture_of(stream);
  if (!graph) return fail(cudaErrorIllegalState);
  if (graph->origin != stream) return fail(cudaErrorStreamCaptureUnmatched);
  int error = graph->invalid ? cudaErrorStreamCaptureInvalidated : 0;
  for (Stream* each : all_streams()) {
    if (each->capture != graph) continue;
    if (each != stream && each->unjoined && !error) error = cudaErrorStreamCaptureUnjoined;
    each->capture = nullptr, each->unjoined = false, each->last_captured = nullptr;
  }
  captures().erase(graph->id);
  *out = error ? nullptr : graph;
  if (error) drop_handle(graph);
  return error ? fail(error) : 0;
}
API cudaStreamIsCapturing(Stream* stream, int* status) {
  return give(status, !capture_of(stream) ? 0 : stream->capture->invalid ? 2 : 1);
}
API cudaStreamGetCaptureInfo(Stream* stream, int* status, uint64_t* id, Graph** graph, void**, void**,
                             size_t* count) {
  if (id && capture_of(stream)) *id = stream->capture->id;
  if (graph) *graph = capture_of(stream);
  if (count) *count = 0;
  return cudaStreamIsCapturing(stream, status);
}
API cudaGraphGetNodes(Graph* graph, Task** nodes, size_t* count) {
  LOCKED;
  size_t found = 0;
  for (const TaskRef& task : graph->tasks) {
    if (!task->work.name) continue;
    if (nodes && found < *count) nodes[found] = task.get();
    found++;
  }
  return give(count, found);
}
API cuStreamIsCapturing(Stream* stream, int* status) { return cudaStreamIsCapturing(stream, status); }
API cuStreamGetCaptureInfo_v2(Stream* stream, int* status, uint64_t* id, Graph** graph, void**, size_t* count) {
  return cudaStreamGetCaptureInfo(stream, status, id, graph, nullptr, nullptr, count);
}
API cuGraphGetNodes(Graph* graph, Task** nodes, size_t* count) { return cudaGraphGetNodes(graph, nodes, count); }
API cuGraphNodeGetType(Task* node, int* type) {
  return give(type, node->work.call == ApiCall::LAUNCH ? 0 : node->work.call == ApiCall::MEMSET ? 2 : 1);
}
struct KernelNode {
  const char* function;  // Its name stands for it.
  dim3 grid, block;
};
API cuGraphKernelNodeGetParams_v2(Task* node, KernelNode* launch) {
  return give(launch, KernelNode{node->work.name, node->work.grid, node->work.block});
}
API cuFuncGetName(const char** name, const char* function) { return give(name, function); }
API cudaGraphInstantiateWithFlags(Graph** executable, Graph* graph, uint64_t) {
  graph->handles++;
  return give(executable, graph);
}
API cudaGraphLaunch(Graph* graph, Stream* stream) {
  ProfiledCall profiled(ApiCall::GRAPH_LAUNCH);
  pay_for_launch(stream);
  LOCKED;
  forget_uploads();
  TaskRef start = append(stream, std::make_shared<Task>()), end = std::make_shared<Task>();
  for (const TaskRef& captured : graph->tasks) {
    auto task = std::make_shared<Task>(*captured);
    task->correlation = profiled.correlation;
    // Only its branches show on other streams than the one that it is launched on.
    if (task->work.stream_id == graph->origin->id) task->work.stream_id = id_of(stream);
    for (TaskRef& earlier : task->after) earlier = end->after[earlier->position];
    if (task->after.empty()) task->after.push_back(start);
    schedule(task);
    end->after.push_back(task);
  }
  return enqueue(stream, end), 0;
}
API cudaGraphDestroy(Graph* graph) { return drop_handle(graph); }
API cudaGraphExecDestroy(Graph* graph) { return drop_handle(graph); }

DOES_NOTHING(cudaUserObjectCreate);
DOES_NOTHING(cudaUserObjectRelease);
DOES_NOTHING(cudaGraphRetainUserObject);
