// Streams and events. Work computes nothing, but keeps its stream busy for as long as the settings say.
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "null_gpu.h"

namespace {
constexpr int DEFAULT_STREAM_ID = 7, FIRST_STREAM_ID = 13;  // As CUPTI numbers them.
constexpr size_t QUEUE_DEPTH = 1024;

struct Event {
  TaskRef task;
  uint64_t capture_id = 0;
  Stream* stream = nullptr;
};

enum { SOUND, FAULT_UNSEEN, FAULT_SEEN } health;
const char* faulty_kernel = getenv("NULL_GPU_FAULTY_KERNEL");
const double launch_us = setting("NULL_GPU_LAUNCH_US", 2), cupti_us = setting("NULL_GPU_CUPTI_US", 1);

Stream& state_of(Stream* stream) {
  return is_default(stream) ? immortal<std::map<int, Stream>>()[current_device()] : *stream;
}

// A task of no length, which ends when the stream has come so far.
TaskRef mark(Stream* stream) { return append(stream, std::make_shared<Task>()); }

// As in CUDA, a kernel's fault shows only once the host waits, and never goes away.
int report_fault() {
  if (health == SOUND) return 0;
  health = FAULT_SEEN;
  return fail(cudaErrorAssert);
}

int query(ApiCall call, const TaskRef& task) {
  if (int error = forbidden_in_capture()) return error;
  ProfiledCall profiled(call);
  int64_t end = task ? end_of(task) : 1;
  return end && end <= clock_ns() ? report_fault() : cudaErrorNotReady;
}

int synchronize(ApiCall call, const std::vector<TaskRef>& tasks) {
  if (int error = forbidden_in_capture()) return error;
  ProfiledCall profiled(call);
  for (const TaskRef& task : tasks)
    if (task) wait_for(task);
  return report_fault();
}
}  // namespace

bool is_default(Stream* stream) { return reinterpret_cast<uintptr_t>(stream) <= 2; }
int id_of(Stream* stream) { return is_default(stream) ? DEFAULT_STREAM_ID : stream->id; }
std::vector<Stream*>& all_streams() { return immortal<std::vector<Stream*>>(); }

TaskRef append(Stream* stream, TaskRef task) {
  LOCKED;
  Graph* graph = capture_of(stream);
  TaskRef& last = graph ? stream->last_captured : state_of(stream).last;
  if (last) task->after.push_back(last);
  if (graph) {
    task->position = graph->tasks.size();
    graph->tasks.push_back(task);
  } else {
    schedule(task);
  }
  return last = task;
}

void pay_for_launch(Stream* stream) {
  spin_until(clock_ns() + 1000 * (launch_us + cupti_us * cupti_is_attached()));
  TaskRef oldest;
  if (LOCKED; !capture_of(stream) && state_of(stream).queue.size() >= QUEUE_DEPTH) {
    oldest = state_of(stream).queue.front();
    state_of(stream).queue.pop_front();
  }
  if (oldest) wait_for(oldest);
}

void enqueue(Stream* stream, TaskRef task) {
  LOCKED;
  append(stream, task);
  if (!capture_of(stream)) state_of(stream).queue.push_back(task);
}

int submit(Stream* stream, Work work) {
  if (health == FAULT_SEEN) return fail(cudaErrorAssert);
  if (!is_default(stream) && stream->device != current_device()) return fail(cudaErrorInvalidResourceHandle);
  ProfiledCall profiled(work.call);
  pay_for_launch(stream);
  LOCKED;
  // The observer takes each integer input's minimum and maximum, also between DDP's upload and its use.
  bool only_reads = std::string_view(work.name).find("reduce_kernel") != std::string_view::npos;
  if (work.call != ApiCall::COPY && !work.communicator && !only_reads) forget_uploads();
  work.device = current_device(), work.stream_id = id_of(stream);
  if (Graph* graph = capture_of(stream)) {
    if (graph->invalid) return fail(cudaErrorStreamCaptureInvalidated);
    if (work.communicator && graph->communicators.insert(work.communicator).second)
      work.communicator->graphs++;
    stream->unjoined = true;
  } else if (faulty_kernel && strstr(work.name, faulty_kernel)) {
    health = FAULT_UNSEEN;
  }
  enqueue(stream, std::make_shared<Task>(Task{work, length_of(work), profiled.correlation}));
  return 0;
}

int wait_for_device(ApiCall call) {
  std::vector<TaskRef> ends;
  {
    LOCKED;
    ends.push_back(state_of(nullptr).last);
    for (Stream* each : all_streams())
      if (each->device == current_device()) ends.push_back(each->last);
  }
  return synchronize(call, ends);
}

API cudaDeviceSynchronize() {
  if (int error = forbidden_in_capture(true)) return error;
  {
    LOCKED;
    read_lengths();  // Again, so that a test can change them.
  }
  return wait_for_device(ApiCall::DEVICE_SYNC);
}

API cudaStreamCreate(Stream** stream) {
  LOCKED;
  all_streams().push_back(new Stream{FIRST_STREAM_ID + int(all_streams().size()), current_device()});
  return give(stream, all_streams().back());
}
API cudaStreamCreateWithFlags(Stream** stream) { return cudaStreamCreate(stream); }
API cudaStreamCreateWithPriority(Stream** stream) { return cudaStreamCreate(stream); }
API cudaStreamGetPriority(Stream*, int* priority) { return give(priority, 0); }
API cudaStreamQuery(Stream* stream) {
  if (capture_of(stream)) return invalidate(stream->capture, cudaErrorStreamCaptureUnsupported);
  LOCKED;
  return query(ApiCall::STREAM_QUERY, state_of(stream).last);
}
API cudaStreamSynchronize(Stream* stream) {
  if (capture_of(stream)) return invalidate(stream->capture, cudaErrorStreamCaptureUnsupported);
  return synchronize(ApiCall::STREAM_SYNC, {mark(stream)});
}
API cudaLaunchHostFunc(Stream*, void (*function)(void*), void* data) { return function(data), 0; }
API cudaEventCreate(Event** event) { return give(event, new Event); }
API cudaEventCreateWithFlags(Event** event, unsigned) { return cudaEventCreate(event); }
API cudaEventDestroy(Event* event) { return delete event, 0; }
API cudaEventRecord(Event* event, Stream* stream) {
  ProfiledCall profiled(ApiCall::EVENT_RECORD);
  LOCKED;
  return give(event, Event{mark(stream), capture_of(stream) ? stream->capture->id : 0, stream});
}
API cudaEventRecordWithFlags(Event* event, Stream* stream, unsigned external) {
  return cudaEventRecord(event, external ? nullptr : stream);
}
API cudaEventQuery(Event* event) {
  LOCKED;
  return event->capture_id ? fail(cudaErrorCapturedEvent) : query(ApiCall::EVENT_QUERY, event->task);
}
API cudaEventSynchronize(Event* event) {
  return event->capture_id ? fail(cudaErrorCapturedEvent) : synchronize(ApiCall::EVENT_SYNC, {event->task});
}
API cudaEventElapsedTime(float* ms, Event* start, Event* end) {
  if (start->capture_id || end->capture_id) return fail(cudaErrorCapturedEvent);
  if (!start->task || !end->task) return fail(cudaErrorInvalidResourceHandle);
  int64_t first = end_of(start->task), last = end_of(end->task);
  if (!first || !last || std::max(first, last) > clock_ns()) return fail(cudaErrorNotReady);
  return give(ms, float(last - first) / 1e6f);
}

API cudaStreamWaitEvent(Stream* stream, Event* event, unsigned external) {
  ProfiledCall profiled(ApiCall::STREAM_WAIT_EVENT);
  LOCKED;
  Graph* own = capture_of(stream);
  auto hold_back = [&] {
    auto wait = std::make_shared<Task>();
    wait->after.push_back(event->task);
    return append(stream, wait), 0;
  };
  if (external || !event->task) return 0;
  if (!event->capture_id) return own ? invalidate(own, cudaErrorStreamCaptureIsolation) : hold_back();
  Graph* theirs = open_capture(event->capture_id);
  if (!theirs) return fail(cudaErrorInvalidValue);
  if (is_default(stream)) return invalidate(theirs, cudaErrorStreamCaptureImplicit);
  if (own && own != theirs) return invalidate(own, cudaErrorStreamCaptureMerge);
  stream->capture = theirs;
  if (event->stream != stream && event->stream != theirs->origin && event->stream->unjoined)
    event->stream->unjoined = false, stream->unjoined = true;
  return hold_back();
}

DOES_NOTHING(cudaStreamDestroy);
