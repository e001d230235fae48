// Streams and events. Work computes nothing, but keeps its stream busy for a fixed time.
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <string_view>
#include <thread>

#include "null_gpu.h"

namespace {
constexpr int DEFAULT_STREAM_ID = 7, FIRST_STREAM_ID = 13;  // As CUPTI numbers them.
constexpr int64_t SPIN_NS = 300'000;                        // Sleeping is too coarse for the end of a wait.

struct Event {
  int64_t time = -1;
  uint64_t capture_id = 0;
  Stream* stream = nullptr;
};

Stream default_streams[MOST_DEVICES];
enum { SOUND, FAULT_UNSEEN, FAULT_SEEN } health;

struct Durations {
  double kernel_us = setting("NULL_GPU_KERNEL_US", 1);
  double collective_us = setting("NULL_GPU_COLLECTIVE_US", kernel_us);
} durations;
const char* faulty_kernel = getenv("NULL_GPU_FAULTY_KERNEL");

int query(int64_t time) {
  int error = forbidden_in_capture();
  return error ? error : time > clock_ns() ? cudaErrorNotReady : wait_until(time);
}
}  // namespace

int64_t clock_ns() { return std::chrono::steady_clock::now().time_since_epoch().count(); }
bool is_default(Stream* stream) { return reinterpret_cast<uintptr_t>(stream) <= 2; }
std::vector<Stream*>& all_streams() { return immortal<std::vector<Stream*>>(); }

// On the clock, or within the graph that is being captured.
int64_t& end_of_work(Stream* stream) {
  if (capture_of(stream)) return stream->captured_until;
  int64_t& until = (is_default(stream) ? default_streams[current_device()] : *stream).busy_until;
  return until = std::max(until, clock_ns());
}

// As in CUDA, a kernel's fault shows only once the host waits, and never goes away.
int wait_until(int64_t time) {
  std::this_thread::sleep_for(std::chrono::nanoseconds(time - clock_ns() - SPIN_NS));
  while (clock_ns() < time) continue;
  if (health == SOUND) return 0;
  health = FAULT_SEEN;
  return fail(cudaErrorAssert);
}

int submit(Stream* stream, Work work) {
  LOCKED;
  if (health == FAULT_SEEN) return fail(cudaErrorAssert);
  if (!is_default(stream) && stream->device != current_device()) return fail(cudaErrorInvalidResourceHandle);
  // The observer takes each integer input's minimum and maximum, also between DDP's upload and its use.
  bool only_reads = std::string_view(work.name).find("reduce_kernel") != std::string_view::npos;
  if (work.call != ApiCall::COPY && !work.communicator && !only_reads) forget_uploads();
  int64_t& until = end_of_work(stream);
  work.stream_id = is_default(stream) ? DEFAULT_STREAM_ID : stream->id;
  work.start = until;
  work.end = until += 1000 * (work.communicator ? durations.collective_us : durations.kernel_us);
  Graph* graph = capture_of(stream);
  if (!graph) {
    if (faulty_kernel && strstr(work.name, faulty_kernel)) health = FAULT_UNSEEN;
    profile(work.call, &work, 1);
    return 0;
  }
  if (graph->invalid) return fail(cudaErrorStreamCaptureInvalidated);
  if (work.communicator && graph->communicators.insert(work.communicator).second) work.communicator->graphs++;
  graph->work.push_back(work);
  stream->unjoined = true;
  return 0;
}

API cudaDeviceSynchronize() {
  if (int error = forbidden_in_capture(true)) return error;
  int64_t until;
  {
    LOCKED;
    durations = {};  // Read again, so that a test can change them.
    until = end_of_work(nullptr);
    for (Stream* each : all_streams())
      if (each->device == current_device()) until = std::max(until, each->busy_until);
  }
  return profiled_wait(ApiCall::DEVICE_SYNC, until);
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
  return query(end_of_work(stream));
}
API cudaStreamSynchronize(Stream* stream) {
  int status = cudaStreamQuery(stream);
  if (status && status != cudaErrorNotReady) return status;
  return profiled_wait(ApiCall::STREAM_SYNC, end_of_work(stream));
}
API cudaLaunchHostFunc(Stream*, void (*function)(void*), void* data) { return function(data), 0; }
API cudaEventCreate(Event** event) { return give(event, new Event); }
API cudaEventCreateWithFlags(Event** event, unsigned) { return cudaEventCreate(event); }
API cudaEventDestroy(Event* event) { return delete event, 0; }
API cudaEventRecord(Event* event, Stream* stream) {
  LOCKED;
  return give(event, Event{end_of_work(stream), capture_of(stream) ? stream->capture->id : 0, stream});
}
API cudaEventRecordWithFlags(Event* event, Stream* stream, unsigned external) {
  return cudaEventRecord(event, external ? nullptr : stream);
}
API cudaEventQuery(Event* event) {
  return event->capture_id ? fail(cudaErrorCapturedEvent) : query(event->time);
}
API cudaEventSynchronize(Event* event) {
  int status = cudaEventQuery(event);
  if (status && status != cudaErrorNotReady) return status;
  return profiled_wait(ApiCall::EVENT_SYNC, event->time);
}
API cudaEventElapsedTime(float* ms, Event* start, Event* end) {
  if (start->capture_id || end->capture_id) return fail(cudaErrorCapturedEvent);
  if (start->time < 0 || end->time < 0) return fail(cudaErrorInvalidResourceHandle);
  return std::max(start->time, end->time) > clock_ns() ? fail(cudaErrorNotReady)
                                                       : give(ms, float(end->time - start->time) / 1e6f);
}

API cudaStreamWaitEvent(Stream* stream, Event* event, unsigned external) {
  LOCKED;
  Graph* own = capture_of(stream);
  auto hold_back = [&] { return give(&end_of_work(stream), std::max(end_of_work(stream), event->time)); };
  if (external || event->time < 0) return 0;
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
