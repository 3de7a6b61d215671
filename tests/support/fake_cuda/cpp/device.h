// The simulated device: its memory, and the vector clocks that tell whether two accesses are ordered.
#pragma once
#include <dlfcn.h>
#include <driver_types.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>
#include <vector_types.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

// For each stream, how many of its operations are known to have finished.
using Clock = std::map<long, long>;
constexpr long HOST = -1;

struct Access {
  long time;
  char *from;
  char *to;
  bool writes;
  std::string what;
  bool is_captured;  // and so takes place only in a replay
};

struct Stream {
  Clock clock;
  std::vector<Access> accesses;  // that the host has not waited for
};

struct Block {
  size_t size;
  bool pinned;
  size_t counted;  // against the device's capacity
};

struct Communicator {
  int size = 1;
  int rank = 0;
  std::string name;
};

struct Graph {
  std::vector<std::function<bool()>> operations;  // each returns whether it succeeded
  std::vector<Access> accesses;
};

struct Capture {
  long id;
  long origin;
  std::set<long> streams;  // the origin, and those that have waited for an event of one of them
  Clock last_work;
  bool is_invalid = false;
  Graph graph;
};

struct Device {
  std::recursive_mutex mutex;
  Clock host;
  std::map<long, Stream> streams;
  std::map<char *, Block> blocks;
  std::string races;
  size_t used = 0;
  long stream_count = 0;
  long launches = 0;
  Capture *capture = nullptr;
  long capture_count = 0;
  int current = 0;
  pid_t owner = 0;  // the process that first allocated
  Communicator next_communicator;
  FILE *nccl_log = nullptr;
  void (*on_wait)(const char *) = nullptr;
};

// Never destroyed, since torch calls CUDA from its own static destructors.
inline Device &device() {
  static Device *state = new Device;
  return *state;
}

#define LOCK std::lock_guard<std::recursive_mutex> guard(device().mutex)
#define DO_NOTHING(name) \
  int name() { return 0; }
#define GIVE_A_HANDLE(name) \
  int name(void **handle) { \
    *handle = (void *)64;   \
    return 0;               \
  }

inline thread_local int last_error = cudaSuccess;
// While it is set, copies move nothing: the dispatch mode computes the operator's values by itself.
inline thread_local bool is_dry_run = false;

inline long setting(const char *name, long usual) {
  const char *value = getenv(name);
  return value ? atol(value) : usual;
}

inline bool has_values() {
  static bool value = setting("FAKE_CUDA_VALUES", 1);
  return value;
}

inline int device_count() { return setting("FAKE_CUDA_DEVICES", 1); }
inline int capability() { return setting("FAKE_CUDA_SM", 80); }
inline int driver_version() { return setting("FAKE_CUDA_DRIVER", 13000); }
inline size_t capacity() { return setting("FAKE_CUDA_BYTES", 80000000000); }

// Small numbers name the default stream.
inline long stream_id(void *stream) { return (long)stream < 16 ? 0 : (long)stream; }

inline void merge(Clock &into, const Clock &from) {
  for (auto &[stream, time] : from) into[stream] = std::max(into[stream], time);
}

inline bool is_capturing(long stream) { return device().capture && device().capture->streams.count(stream); }

// Returns the error of a call that a capture does not allow. As in CUDA, the capture is then lost.
inline int refuse_in_capture(int error) {
  if (device().capture) device().capture->is_invalid = true;
  return last_error = error;
}

// Moves values now, or at each replay if the stream is being captured.
inline void run_or_record(long stream, std::function<void()> operation) {
  if (!is_capturing(stream)) return operation();
  device().capture->graph.operations.push_back([operation] { return operation(), true; });
}

// Queues one operation on a stream, after all that the host has waited for.
inline void tick(long stream) {
  Clock &clock = device().streams[stream].clock;
  merge(clock, device().host);
  clock[stream]++;
  if (is_capturing(stream)) device().capture->last_work[stream] = clock[stream];
}

inline Block *block_of(const void *pointer) {
  auto found = device().blocks.upper_bound((char *)pointer);
  if (found == device().blocks.begin()) return nullptr;
  --found;
  return (char *)pointer < found->first + found->second.size ? &found->second : nullptr;
}

// Records an access, and a race with any other stream's that nothing orders before it.
inline void touch(long stream, const void *pointer, size_t bytes, bool writes, const char *what) {
  if (!bytes || !has_values() || !block_of(pointer)) return;
  char *from = (char *)pointer;
  char *to = from + bytes;
  Clock &own = stream == HOST ? device().host : device().streams[stream].clock;
  for (auto &[other, state] : device().streams) {
    if (other == stream) continue;
    long known = own[other];
    for (auto access = state.accesses.rbegin(); access != state.accesses.rend() && access->time > known; ++access) {
      if (access->from >= to || from >= access->to || !(writes || access->writes)) continue;
      device().races += std::string(what) + (writes ? " writes" : " reads") +
                        (stream == HOST ? " on the host" : " on a stream") + " what " + access->what +
                        (access->writes ? " writes" : " reads") + " on another\n";
      break;
    }
  }
  if (stream == HOST) return;
  Access access{own[stream], from, to, writes, what, is_capturing(stream)};
  device().streams[stream].accesses.push_back(access);
  if (access.is_captured) device().capture->graph.accesses.push_back(access);
}

inline void host_learns(const Clock &clock) {
  LOCK;
  merge(device().host, clock);
  for (auto &[id, stream] : device().streams) {
    long known = device().host[id];
    auto &all = stream.accesses;
    all.erase(all.begin(), std::find_if(all.begin(), all.end(), [&](auto &access) { return access.time > known; }));
  }
}

// Call it without the lock, as the callback takes Python's.
inline int report_wait(const char *how) {
  if (device().on_wait) device().on_wait(how);
  return cudaSuccess;
}

inline bool take_memory(size_t bytes) {
  LOCK;
  if (device().used + bytes > capacity()) return false;
  device().used += bytes;
  return true;
}

// The pages cost the host nothing until a value is written to them.
inline int allocate(void **pointer, Block block) {
  LOCK;
  if (!device().owner) device().owner = getpid();
  if (device().owner != getpid()) return last_error = cudaErrorInitializationError;  // CUDA does not survive a fork
  if (!take_memory(block.counted)) return last_error = cudaErrorMemoryAllocation;
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  *pointer = mmap(nullptr, std::max<size_t>(block.size, 1), PROT_READ | PROT_WRITE, flags, -1, 0);
  if (*pointer == MAP_FAILED) return last_error = cudaErrorMemoryAllocation;
  madvise(*pointer, block.size, MADV_DONTFORK);  // as the driver does
  device().blocks[(char *)*pointer] = block;
  return cudaSuccess;
}

inline int release(void *pointer) {
  LOCK;
  auto found = device().blocks.find((char *)pointer);
  if (found == device().blocks.end()) return cudaSuccess;
  munmap(pointer, found->second.size);
  device().used -= found->second.counted;
  device().blocks.erase(found);
  return cudaSuccess;
}

// A launch does nothing but check CUDA's limits.
inline bool launch(dim3 grid, dim3 block) {
  device().launches++;
  unsigned threads = block.x * block.y * block.z;
  bool grid_fits = grid.x && grid.y && grid.z && grid.x <= 2147483647u && grid.y <= 65535 && grid.z <= 65535;
  return grid_fits && threads && threads <= 1024 && block.z <= 64;
}

inline int attribute(int which) {
  int shared = capability() >= 90 ? 232448 : capability() == 80 ? 166912 : capability() == 75 ? 65536 : 98304;
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return 2147483647;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrL2CacheSize: return 50 << 20;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrUnifiedAddressing:
    case cudaDevAttrCooperativeLaunch: return 1;
    case cudaDevAttrComputeCapabilityMajor: return capability() / 10;
    case cudaDevAttrComputeCapabilityMinor: return capability() % 10;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return shared + 1024;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return shared;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
  }
  return 0;
}
