// What the stand-ins for the CUDA runtime, the driver, the libraries and CUPTI share.
#pragma once
#include <driver_types.h>

#include <cstdint>
#include <mutex>
#include <set>
#include <string>
#include <vector>

// The real headers are not included, so a function may leave out the last parameters, which it has no use
// for.
#define API extern "C" __attribute__((visibility("default"))) int
#define DOES_NOTHING(name) \
  API name() { return 0; }
#define LOCKED std::lock_guard<std::recursive_mutex> guard(global_lock())

constexpr int MOST_DEVICES = 16;
constexpr size_t DEVICE_BYTES = 80ull << 30;

// The values are CUPTI's.
enum class Memory { PAGEABLE = 1, PINNED = 2, DEVICE = 3 };
enum class ApiCall {
  COPY = 41,
  MEMSET = 51,
  STREAM_SYNC = 131,
  EVENT_SYNC = 137,
  DEVICE_SYNC = 165,
  LAUNCH = 211,
  GRAPH_LAUNCH = 311
};

struct Communicator {
  int size, rank;
  int graphs = 0;  // How many living graphs hold a call on it.
};

// One kernel, copy or memset.
struct Work {
  const char* name;  // Interned, so that the profiler may keep it.
  dim3 grid, block;
  ApiCall call = ApiCall::LAUNCH;
  size_t bytes = 0;
  Memory from = Memory::DEVICE, to = Memory::DEVICE;
  Communicator* communicator = nullptr;
  int stream_id = 0;
  int64_t start = 0, end = 0;  // On `clock_ns`; in a graph, from the graph's start.
};

struct Stream;
struct Graph {
  Stream* origin;
  uint64_t id;
  int mode;
  bool invalid = false;
  int handles = 1;  // The graph itself, and each executable made from it.
  std::vector<Work> work;
  std::set<Communicator*> communicators;
};

struct Stream {
  int id, device;
  Graph* capture = nullptr;
  bool unjoined = false;  // It holds captured work that no other stream of the capture has waited for.
  int64_t busy_until = 0, captured_until = 0;
};

// Returns through a pointer and reports success, as nearly every CUDA call does.
template <class T>
int give(T* out, T value) {
  *out = value;
  return 0;
}

// State is never destroyed, because torch calls in from its own destructors.
template <class T>
T& immortal() {
  static T& it = *new T;
  return it;
}

// devices.cpp
std::recursive_mutex& global_lock();
double setting(const char* variable, double otherwise);
bool& has_context(int device);
int current_device();
int fail(int error);
int device_attribute(int which);

// memory.cpp
Memory memory_at(const void* pointer);
void forget_uploads();

// streams.cpp
int64_t clock_ns();
bool is_default(Stream* stream);
std::vector<Stream*>& all_streams();
int64_t& end_of_work(Stream* stream);
int wait_until(int64_t time);
int submit(Stream* stream, Work work);

// graphs.cpp
Graph* capture_of(Stream* stream);
Graph* open_capture(uint64_t id);
int invalidate(Graph* graph, int error);
int forbidden_in_capture(bool in_any_mode = false);

// kernels.cpp
const char* intern(const std::string& text);
void name_kernel(const void* function, const char* name);
int launch(const void* function, dim3 grid, dim3 block, Stream* stream);

// cupti.cpp
int profiled_wait(ApiCall call, int64_t until);
void profile(ApiCall call, const Work* work, size_t count, int64_t shift = 0);
