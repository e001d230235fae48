// What the stand-ins for the CUDA runtime, the driver, the libraries and CUPTI share.
#pragma once
#include <driver_types.h>

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

// The real headers are not included, so a function may leave out the last parameters, which it has no use
// for.
#define API extern "C" __attribute__((visibility("default"))) int
#define DOES_NOTHING(name) \
  API name() { return 0; }
#define LOCKED std::lock_guard<std::recursive_mutex> guard(global_lock())

constexpr int MOST_DEVICES = 16, MOST_RANKS = 32;

// A rank meets the others on channels, each of which numbers its meetings.
constexpr int SET_UP = 0, COLLECTIVES = 1, CHANNELS = 2 + 2 * MOST_RANKS;
constexpr int sending_to(int rank) { return 2 + rank; }
constexpr int receiving_from(int rank) { return 2 + MOST_RANKS + rank; }

// The values are CUPTI's.
enum class Memory { PAGEABLE = 1, PINNED = 2, DEVICE = 3 };
enum class ApiCall {
  FREE = 22,
  COPY = 41,
  MEMSET = 51,
  STREAM_SYNC = 131,
  STREAM_QUERY = 132,
  EVENT_RECORD = 135,
  STREAM_WAIT_EVENT = 147,
  EVENT_SYNC = 137,
  EVENT_QUERY = 138,
  DEVICE_SYNC = 165,
  LAUNCH = 211,
  GRAPH_LAUNCH = 311,
  BEGIN_CAPTURE = 315,
  END_CAPTURE = 319
};

struct Task;
using TaskRef = std::shared_ptr<Task>;

struct Communicator {
  int size, rank;
  struct Board* board;  // Shared by its ranks.
  int graphs = 0;       // How many living graphs hold a call on it.
  bool aborted = false;
  int64_t meetings[CHANNELS] = {};
  TaskRef last;
};

struct Meeting {
  Communicator* communicator;
  int channel;
  int64_t number;
};

// One kernel, copy or memset.
struct Work {
  const char* name = nullptr;  // Interned, so that the profiler may keep it.
  double size = 0;             // Of its problem: threads, bytes, elements or multiplications.
  dim3 grid, block;
  ApiCall call = ApiCall::LAUNCH;
  Memory from = Memory::DEVICE, to = Memory::DEVICE;
  int64_t cycles = 0;  // What a spin kernel was asked for.
  Communicator* communicator = nullptr;
  std::vector<std::pair<Communicator*, int>> channels;  // Where it waits for other ranks.
  int device = 0, stream_id = 0;
};

// A stream's work, or without a name an event or a wait for one.
struct Task {
  Work work;
  int64_t length = 0;
  uint32_t correlation = 0;  // Of its launch, if that was profiled.
  std::vector<TaskRef> after;
  std::vector<Meeting> meetings;
  size_t position = 0;         // In its graph.
  int64_t start = 0, end = 0;  // On `clock_ns`. The end is 0 until it is known.
};

struct Stream;
struct Graph {
  Stream* origin;
  uint64_t id;
  int mode;
  bool invalid = false;
  int handles = 1;  // The graph itself, and each executable made from it.
  std::vector<TaskRef> tasks;
  std::set<Communicator*> communicators;
};

struct Stream {
  int id, device;
  Graph* capture = nullptr;
  bool unjoined = false;  // It holds captured work that no other stream of the capture has waited for.
  TaskRef last, last_captured;
  std::deque<TaskRef> queue;  // The latest launches.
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
[[noreturn]] void give_up(const std::string& cause);
size_t device_bytes();
int device_attribute(int which);

// memory.cpp
Memory memory_at(const void* pointer);
void forget_uploads();

// schedule.cpp
int64_t clock_ns();
void pause_briefly();
void spin_until(int64_t time);
void read_lengths();
int64_t length_of(const Work& work);
void schedule(const TaskRef& task);
int64_t end_of(const TaskRef& task);
void wait_for(const TaskRef& task);  // Never with the lock held, as for all that may block.

// ranks.cpp
void take_turn(const TaskRef& task);
int64_t last_arrival(const std::vector<Meeting>& meetings, int64_t own);  // 0 while a rank is missing.

// streams.cpp
bool is_default(Stream* stream);
int id_of(Stream* stream);
std::vector<Stream*>& all_streams();
TaskRef append(Stream* stream, TaskRef task);
void pay_for_launch(Stream* stream);  // In host time, and by waiting while the stream's queue is full.
void enqueue(Stream* stream, TaskRef task);
int submit(Stream* stream, Work work);
int wait_for_device(ApiCall call);

// graphs.cpp
Graph* capture_of(Stream* stream);
Graph* open_capture(uint64_t id);
int invalidate(Graph* graph, int error);
int forbidden_in_capture(bool in_any_mode = false);

// kernels.cpp
const char* intern(const std::string& text);
void name_kernel(const void* function, const char* name);
int launch(const void* function, dim3 grid, dim3 block, Stream* stream, void** arguments = nullptr);

// cupti.cpp
bool cupti_is_attached();
void profile_work(const Task& task);

// A call into CUDA, which a profile shows for as long as this lives.
struct ProfiledCall {
  explicit ProfiledCall(ApiCall call);
  ~ProfiledCall();
  ApiCall call;
  uint32_t correlation = 0;
  uint64_t start = 0;
};
