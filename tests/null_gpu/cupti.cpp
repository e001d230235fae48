// CUPTI's activity records, so that torch.profiler shows each launch.
#include <cupti_activity.h>
#include <pthread.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <map>
#include <utility>

#include "null_gpu.h"

namespace {
constexpr int64_t CALL_TICKS = 10;
constexpr int64_t DELAY_NS = 1000;  // Work is never shown before its launch.

union Record {
  CUpti_ActivityKernel10 kernel;
  CUpti_ActivityMemcpy6 copy;
  CUpti_ActivityMemset4 fill;
  CUpti_ActivityOverhead3 overhead;
  CUpti_ActivityAPI call;
  CUpti_ActivityExternalCorrelation link;
};
std::mutex lock;
uint8_t* buffer;
size_t capacity, filled;
CUpti_BuffersCallbackRequestFunc request;
CUpti_BuffersCallbackCompleteFunc complete;
CUpti_TimestampCallbackFunc timestamp;
double ticks_per_ns = 1;
bool enabled, has_overhead;
uint32_t correlation;
thread_local std::map<int, std::vector<uint64_t>> external_ids;

uint64_t now() {
  return timestamp ? timestamp() : std::chrono::system_clock::now().time_since_epoch().count();
}
void flush() {
  if (buffer) complete(nullptr, 0, buffer, capacity, filled);
  buffer = nullptr, filled = 0;
}
Record& add(CUpti_ActivityKind kind) {
  static Record dropped;
  size_t most;
  if (filled + sizeof(Record) > capacity) flush();
  if (!buffer) request(&buffer, &capacity, &most);
  Record& record = buffer ? *reinterpret_cast<Record*>(buffer + filled) : dropped;
  filled += sizeof(Record);
  memset(&record, 0, sizeof record);
  record.call.kind = kind;
  return record;
}

// Links the next call to the operator that the profiler says is running.
void add_links() {
  for (auto& [kind, ids] : external_ids) {
    if (ids.empty()) continue;
    auto& link = add(CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION).link;
    link.externalKind = CUpti_ExternalCorrelationKind(kind);
    link.externalId = ids.back();
    link.correlationId = correlation;
  }
}

void add_call(ApiCall id, uint64_t time, uint64_t end) {
  auto& call = add(CUPTI_ACTIVITY_KIND_RUNTIME).call;
  call.cbid = int(id), call.correlationId = correlation;
  call.start = time, call.end = end;
  call.processId = getpid(), call.threadId = uint32_t(pthread_self());
}

// CUPTI reports its own work too, such as asking for a buffer in the middle of a launch.
void add_overhead(uint64_t time) {
  auto& overhead = add(CUPTI_ACTIVITY_KIND_OVERHEAD).overhead;
  overhead.overheadKind = CUPTI_ACTIVITY_OVERHEAD_ACTIVITY_BUFFER_REQUEST;
  overhead.objectKind = CUPTI_ACTIVITY_OBJECT_THREAD;
  overhead.objectId.pt = {uint32_t(getpid()), uint32_t(pthread_self())};
  overhead.start = time, overhead.end = time + CALL_TICKS, overhead.correlationId = correlation;
}

void add_work(const Work& work, uint64_t start, uint64_t end) {
  auto place = [&](auto& record) {
    record.start = start, record.end = end, record.correlationId = correlation;
    record.deviceId = current_device(), record.streamId = work.stream_id, record.contextId = 1;
  };
  if (work.call == ApiCall::COPY) {
    auto& copy = add(CUPTI_ACTIVITY_KIND_MEMCPY).copy;
    place(copy);
    copy.copyKind = work.to != Memory::DEVICE     ? CUPTI_ACTIVITY_MEMCPY_KIND_DTOH
                    : work.from != Memory::DEVICE ? CUPTI_ACTIVITY_MEMCPY_KIND_HTOD
                                                  : CUPTI_ACTIVITY_MEMCPY_KIND_DTOD;
    copy.bytes = work.bytes, copy.srcKind = int(work.from), copy.dstKind = int(work.to);
  } else if (work.call == ApiCall::MEMSET) {
    auto& fill = add(CUPTI_ACTIVITY_KIND_MEMSET).fill;
    place(fill);
    fill.bytes = work.bytes, fill.memoryKind = int(work.to);
  } else {
    auto& kernel = add(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL).kernel;
    place(kernel);
    kernel.name = work.name, kernel.registersPerThread = 32;
    kernel.gridX = work.grid.x, kernel.gridY = work.grid.y, kernel.gridZ = work.grid.z;
    kernel.blockX = work.block.x, kernel.blockY = work.block.y, kernel.blockZ = work.block.z;
  }
}
}  // namespace

// `shift` is what to add to the work's times to put them on the clock.
void profile(ApiCall call, const Work* work, size_t count, int64_t shift) {
  if (!enabled || !request) return;
  std::lock_guard<std::mutex> guard(lock);
  int64_t time = now(), time_ns = clock_ns();
  auto ticks = [&](int64_t ns) {
    return time + CALL_TICKS + int64_t((ns + shift - time_ns + DELAY_NS) * ticks_per_ns);
  };
  correlation++;
  add_links();
  add_call(call, time, time + CALL_TICKS);
  if (!std::exchange(has_overhead, true)) add_overhead(time);
  for (auto each = work; each < work + count; each++) add_work(*each, ticks(each->start), ticks(each->end));
}

int profiled_wait(ApiCall call, int64_t until) {
  if (!enabled || !request) return wait_until(until);
  uint64_t start = now();
  int status = wait_until(until + DELAY_NS);
  std::lock_guard<std::mutex> guard(lock);
  correlation++;
  add_links();
  add_call(call, start, now());
  return status;
}

#pragma GCC visibility push(default)
CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc a,
                                           CUpti_BuffersCallbackCompleteFunc b) {
  return request = a, complete = b, CUPTI_SUCCESS;
}
CUptiResult cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc clock) {
  if (timestamp == clock) return CUPTI_SUCCESS;
  clock(), clock_ns();  // First calls are slow, which would skew the ratio.
  int64_t first = clock(), first_ns = clock_ns();
  usleep(20000);
  ticks_per_ns = double(clock() - first) / (clock_ns() - first_ns);
  return timestamp = clock, CUPTI_SUCCESS;
}
CUptiResult cuptiActivityEnable(CUpti_ActivityKind) {
  return enabled = true, has_overhead = false, CUPTI_SUCCESS;
}
CUptiResult cuptiActivityDisable(CUpti_ActivityKind) { return enabled = false, CUPTI_SUCCESS; }
CUptiResult cuptiActivityPushExternalCorrelationId(CUpti_ExternalCorrelationKind kind, uint64_t id) {
  return external_ids[kind].push_back(id), CUPTI_SUCCESS;
}
CUptiResult cuptiActivityPopExternalCorrelationId(CUpti_ExternalCorrelationKind kind, uint64_t*) {
  if (!external_ids[kind].empty()) external_ids[kind].pop_back();
  return CUPTI_SUCCESS;
}
CUptiResult cuptiActivityFlushAll(uint32_t) {
  std::lock_guard<std::mutex> guard(lock);
  return flush(), CUPTI_SUCCESS;
}
CUptiResult cuptiActivityGetNextRecord(uint8_t* start, size_t size, CUpti_Activity** record) {
  uint8_t* next = *record ? reinterpret_cast<uint8_t*>(*record) + sizeof(Record) : start;
  if (next >= start + size) return CUPTI_ERROR_MAX_LIMIT_REACHED;
  return *record = reinterpret_cast<CUpti_Activity*>(next), CUPTI_SUCCESS;
}
CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext, uint32_t, size_t* dropped) {
  return *dropped = 0, CUPTI_SUCCESS;
}

// These are declared with parameters in CUPTI's headers, hence the other C++ name.
#define SUCCEEDS(name)                         \
  extern "C" int null_##name() __asm__(#name); \
  int null_##name() { return 0; }
SUCCEEDS(cuptiSubscribe);
SUCCEEDS(cuptiUnsubscribe);
SUCCEEDS(cuptiEnableCallback);
SUCCEEDS(cuptiEnableDomain);
SUCCEEDS(cuptiFinalize);
SUCCEEDS(cuptiActivitySetAttribute);
SUCCEEDS(cuptiActivityEnableDriverApi);
SUCCEEDS(cuptiActivityEnableRuntimeApi);
SUCCEEDS(cuptiActivityEnableCudaEventDeviceTimestamps);
