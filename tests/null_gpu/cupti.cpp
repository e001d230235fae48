// CUPTI's activity records, so that torch.profiler shows each launch.
#include <cupti.h>
#include <pthread.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <map>
#include <tuple>

#include "null_gpu.h"

namespace {
constexpr int64_t CALL_TICKS = 10;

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
int64_t origin, origin_ns, shown_until;
bool attached, enabled, has_overhead;
uint32_t last_correlation;
thread_local std::map<int, std::vector<uint64_t>> external_ids;

uint64_t now() {
  return timestamp ? timestamp() : std::chrono::system_clock::now().time_since_epoch().count();
}
// The profiler's and the null GPU's, read at one moment: again, if the thread was stopped between the two.
std::pair<int64_t, int64_t> both_clocks() {
  for (;;) {
    int64_t before = clock_ns(), ticks = now(), after = clock_ns();
    if (after - before < 1000) return {ticks, (before + after) / 2};
  }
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
void add_links(uint32_t correlation) {
  for (auto& [kind, ids] : external_ids) {
    if (ids.empty()) continue;
    auto& link = add(CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION).link;
    link.externalKind = CUpti_ExternalCorrelationKind(kind);
    link.externalId = ids.back();
    link.correlationId = correlation;
  }
}

void add_call(ApiCall id, uint32_t correlation, uint64_t time, uint64_t end) {
  auto& call = add(CUPTI_ACTIVITY_KIND_RUNTIME).call;
  call.cbid = int(id), call.correlationId = correlation;
  call.start = time, call.end = end;
  call.processId = getpid(), call.threadId = uint32_t(pthread_self());
}

// CUPTI reports its own work too, such as asking for a buffer in the middle of a launch.
void add_overhead(uint32_t correlation, uint64_t time) {
  auto& overhead = add(CUPTI_ACTIVITY_KIND_OVERHEAD).overhead;
  overhead.overheadKind = CUPTI_ACTIVITY_OVERHEAD_ACTIVITY_BUFFER_REQUEST;
  overhead.objectKind = CUPTI_ACTIVITY_OBJECT_THREAD;
  overhead.objectId.pt = {uint32_t(getpid()), uint32_t(pthread_self())};
  overhead.start = time, overhead.end = time + CALL_TICKS, overhead.correlationId = correlation;
}

void add_work(const Work& work, uint32_t correlation, uint64_t start, uint64_t end) {
  auto place = [&](auto& record) {
    record.start = start, record.end = end, record.correlationId = correlation;
    record.deviceId = work.device, record.streamId = work.stream_id, record.contextId = 1;
  };
  if (work.call == ApiCall::COPY) {
    auto& copy = add(CUPTI_ACTIVITY_KIND_MEMCPY).copy;
    place(copy);
    copy.copyKind = work.to != Memory::DEVICE     ? CUPTI_ACTIVITY_MEMCPY_KIND_DTOH
                    : work.from != Memory::DEVICE ? CUPTI_ACTIVITY_MEMCPY_KIND_HTOD
                                                  : CUPTI_ACTIVITY_MEMCPY_KIND_DTOD;
    copy.bytes = work.size, copy.srcKind = int(work.from), copy.dstKind = int(work.to);
  } else if (work.call == ApiCall::MEMSET) {
    auto& fill = add(CUPTI_ACTIVITY_KIND_MEMSET).fill;
    place(fill);
    fill.bytes = work.size, fill.memoryKind = int(work.to);
  } else {
    auto& kernel = add(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL).kernel;
    place(kernel);
    kernel.name = work.name, kernel.registersPerThread = 32;
    kernel.gridX = work.grid.x, kernel.gridY = work.grid.y, kernel.gridZ = work.grid.z;
    kernel.blockX = work.block.x, kernel.blockY = work.block.y, kernel.blockZ = work.block.z;
  }
}
}  // namespace

bool cupti_is_attached() { return attached; }

ProfiledCall::ProfiledCall(ApiCall call) : call(call) {
  if (!enabled || !request) return;
  std::lock_guard<std::mutex> guard(lock);
  correlation = ++last_correlation, start = now();
  add_links(correlation);
  if (!std::exchange(has_overhead, true)) add_overhead(correlation, start);
}

ProfiledCall::~ProfiledCall() {
  if (!correlation) return;
  std::lock_guard<std::mutex> guard(lock);
  add_call(call, correlation, start, std::max(now(), start + CALL_TICKS));
}

void profile_work(const Task& task) {
  if (!enabled || !task.correlation || !task.work.name) return;
  std::lock_guard<std::mutex> guard(lock);
  auto ticks = [](int64_t ns) { return origin + int64_t((ns - origin_ns) * ticks_per_ns); };
  // The two clocks are compared afresh only when the GPU is idle, so that a busy one shows no jitter.
  if (clock_ns() > shown_until) std::tie(origin, origin_ns) = both_clocks();
  shown_until = std::max(shown_until, task.end);
  add_work(task.work, task.correlation, ticks(task.start), ticks(task.end));
}

#pragma GCC visibility push(default)
CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc a,
                                           CUpti_BuffersCallbackCompleteFunc b) {
  return request = a, complete = b, CUPTI_SUCCESS;
}
CUptiResult cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc clock) {
  if (timestamp == clock) return CUPTI_SUCCESS;
  timestamp = clock;
  auto [first, first_ns] = both_clocks();
  usleep(20000);
  auto [last, last_ns] = both_clocks();
  return ticks_per_ns = double(last - first) / (last_ns - first_ns), CUPTI_SUCCESS;
}
CUptiResult cuptiActivityEnable(CUpti_ActivityKind) {
  return attached = enabled = true, has_overhead = false, CUPTI_SUCCESS;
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
CUptiResult cuptiGetResultString(CUptiResult, const char** text) {
  return *text = "refused by the null GPU", CUPTI_SUCCESS;
}
CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain, uint32_t call, const char** name) {
  static const std::map<ApiCall, const char*> names = {
      {ApiCall::FREE, "cudaFree"},
      {ApiCall::COPY, "cudaMemcpyAsync"},
      {ApiCall::MEMSET, "cudaMemsetAsync"},
      {ApiCall::STREAM_SYNC, "cudaStreamSynchronize"},
      {ApiCall::STREAM_QUERY, "cudaStreamQuery"},
      {ApiCall::EVENT_RECORD, "cudaEventRecord"},
      {ApiCall::STREAM_WAIT_EVENT, "cudaStreamWaitEvent"},
      {ApiCall::EVENT_SYNC, "cudaEventSynchronize"},
      {ApiCall::EVENT_QUERY, "cudaEventQuery"},
      {ApiCall::DEVICE_SYNC, "cudaDeviceSynchronize"},
      {ApiCall::LAUNCH, "cudaLaunchKernel"},
      {ApiCall::GRAPH_LAUNCH, "cudaGraphLaunch"},
      {ApiCall::BEGIN_CAPTURE, "cudaStreamBeginCapture"},
      {ApiCall::END_CAPTURE, "cudaStreamEndCapture"}};
  auto found = names.find(ApiCall(call));
  return found == names.end() ? CUPTI_ERROR_INVALID_PARAMETER : (*name = found->second, CUPTI_SUCCESS);
}
CUptiResult cuptiGetVersion(uint32_t* version) { return *version = CUPTI_API_VERSION, CUPTI_SUCCESS; }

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
