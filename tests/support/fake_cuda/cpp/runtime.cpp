// Stands in for the CUDA runtime.
#include "device.h"

struct Event {
  Clock clock;
  time_t recorded = 0;
  long capture = 0;  // the one in which it was last recorded, if any
};

struct LaunchShape {
  dim3 grid;
  dim3 block;
  size_t shared;
  void *stream;
};

static thread_local LaunchShape pushed;
// NCCL's watchdog ends the process if it never sees a collective finish.
constexpr int SECONDS_UNTIL_THE_WATCHDOG_SEES = 120;

static int launch_or_fail(dim3 grid, dim3 block) {
  return launch(grid, block) ? cudaSuccess : last_error = cudaErrorInvalidConfiguration;
}

extern "C" {

// Kernels

GIVE_A_HANDLE(__cudaGetKernel)
DO_NOTHING(__cudaRegisterFatBinaryEnd)
DO_NOTHING(__cudaRegisterFunction)
DO_NOTHING(__cudaRegisterVar)
DO_NOTHING(__cudaUnregisterFatBinary)
DO_NOTHING(cudaFuncSetAttribute)
DO_NOTHING(cudaKernelSetAttributeForDevice)

void **__cudaRegisterFatBinary(void *) {
  static void *handle;
  return &handle;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *stream) {
  pushed = {grid, block, shared, stream};
  return 0;
}

int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void **stream) {
  *grid = pushed.grid;
  *block = pushed.block;
  *shared = pushed.shared;
  *stream = pushed.stream;
  return 0;
}

int __cudaLaunchKernel(void *, dim3 grid, dim3 block) { return launch_or_fail(grid, block); }
int cudaLaunchKernel(void *, dim3 grid, dim3 block) { return launch_or_fail(grid, block); }
int cudaLaunchKernelExC(cudaLaunchConfig_t *config) { return launch_or_fail(config->gridDim, config->blockDim); }
int cudaPeekAtLastError() { return last_error; }

int cudaGetLastError() {
  int error = last_error;
  last_error = cudaSuccess;
  return error;
}

int cudaFuncGetAttributes(cudaFuncAttributes *attributes, void *) {
  memset(attributes, 0, sizeof *attributes);
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion = capability();
  return 0;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks) {
  *blocks = 2;
  return 0;
}

int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) {
  *blocks = 2;
  return 0;
}

// Devices

int cudaGetDeviceCount(int *count) {
  *count = device_count();
  if (driver_version() < 13000) return cudaErrorInsufficientDriver;
  return *count ? cudaSuccess : cudaErrorNoDevice;
}

int cudaSetDevice(int index) {
  if (index >= device_count()) return last_error = cudaErrorInvalidDevice;
  device().current = index;
  return 0;
}

int cudaGetDevice(int *index) {
  *index = device().current;
  return 0;
}

int cudaDriverGetVersion(int *version) {
  *version = driver_version();
  return 0;
}

int cudaRuntimeGetVersion(int *version) {
  *version = 13000;
  return 0;
}

int cudaDeviceGetAttribute(int *value, int which, int) {
  *value = attribute(which);
  return 0;
}

int cudaDeviceGetPCIBusId(char *text, int size, int index) {
  snprintf(text, size, "0000:%02d:00.0", index);
  return 0;
}

int cudaDeviceGetStreamPriorityRange(int *least, int *most) {
  *least = 0;
  *most = -5;
  return 0;
}

int cudaGetDeviceProperties(cudaDeviceProp *properties, int index) {
  memset(properties, 0, sizeof *properties);
  strcpy(properties->name, "Simulated GPU");
  properties->uuid.bytes[0] = 1 + index;
  properties->totalGlobalMem = capacity();
  properties->major = attribute(cudaDevAttrComputeCapabilityMajor);
  properties->minor = attribute(cudaDevAttrComputeCapabilityMinor);
  properties->warpSize = attribute(cudaDevAttrWarpSize);
  properties->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  properties->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  properties->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  for (int axis = 0; axis < 3; axis++) {
    properties->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    properties->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  properties->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  properties->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  properties->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  properties->regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock);
  properties->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
  properties->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  properties->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  properties->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  properties->unifiedAddressing = 1;
  return 0;
}

DO_NOTHING(fake_unknown_driver_call)

int cudaGetDriverEntryPointByVersion(const char *name, void **function, int, long, int *status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = (void *)fake_unknown_driver_call;
  if (status) *status = 0;
  return 0;
}

// Streams and events. The device is as late as it may be: nothing has finished until the host has waited for it.

DO_NOTHING(cudaStreamDestroy)
DO_NOTHING(cudaThreadExchangeStreamCaptureMode)

int cudaStreamCreate(void **stream) {
  LOCK;
  *stream = (void *)(16 * ++device().stream_count);
  return 0;
}

int cudaStreamCreateWithFlags(void **stream) { return cudaStreamCreate(stream); }
int cudaStreamCreateWithPriority(void **stream) { return cudaStreamCreate(stream); }
int cudaStreamGetPriority(void *, int *priority) {
  *priority = 0;
  return 0;
}

int cudaStreamQuery(void *stream) {
  LOCK;
  return is_capturing(stream_id(stream)) ? refuse_in_capture(cudaErrorStreamCaptureUnsupported) : 0;
}

int cudaEventCreate(Event **event) {
  *event = new Event;
  return 0;
}

int cudaEventCreateWithFlags(Event **event) { return cudaEventCreate(event); }
int cudaEventElapsedTime(float *milliseconds) {
  *milliseconds = 1;
  return 0;
}

int cudaEventDestroy(Event *event) {
  LOCK;
  delete event;
  return 0;
}

int cudaEventRecord(Event *event, void *stream) {
  LOCK;
  event->clock = device().streams[stream_id(stream)].clock;
  event->recorded = time(nullptr);
  event->capture = is_capturing(stream_id(stream)) ? device().capture->id : 0;
  return 0;
}

int cudaEventRecordWithFlags(Event *event, void *stream, unsigned flags) {
  LOCK;
  cudaEventRecord(event, stream);
  if (flags & cudaEventRecordExternal) event->capture = 0;
  return 0;
}

int cudaStreamWaitEvent(void *stream, Event *event, unsigned flags) {
  LOCK;
  if (event->capture) {
    if (!device().capture || device().capture->id != event->capture) return refuse_in_capture(cudaErrorInvalidValue);
    if (!stream_id(stream)) return refuse_in_capture(cudaErrorStreamCaptureImplicit);
    device().capture->streams.insert(stream_id(stream));
  } else if (event->recorded && is_capturing(stream_id(stream)) && !(flags & cudaEventWaitExternal)) {
    return refuse_in_capture(cudaErrorStreamCaptureIsolation);
  }
  merge(device().streams[stream_id(stream)].clock, event->clock);
  return 0;
}

// Without values there are no races to find, so every event is taken to have passed.
int cudaEventQuery(Event *event) {
  LOCK;
  if (event->capture) return refuse_in_capture(cudaErrorCapturedEvent);
  char thread[32];
  pthread_getname_np(pthread_self(), thread, sizeof thread);
  bool is_overdue = strstr(thread, "nccl") && time(nullptr) > event->recorded + SECONDS_UNTIL_THE_WATCHDOG_SEES;
  if (!has_values() || is_overdue) return cudaSuccess;
  for (auto &[stream, time] : event->clock) {
    if (time > device().host[stream]) return cudaErrorNotReady;
  }
  return cudaSuccess;
}

int cudaEventSynchronize(Event *event) {
  if (event->capture) return refuse_in_capture(cudaErrorCapturedEvent);
  host_learns(event->clock);
  return report_wait("event");
}

int cudaStreamSynchronize(void *stream) {
  {
    LOCK;
    if (is_capturing(stream_id(stream))) return refuse_in_capture(cudaErrorStreamCaptureUnsupported);
    host_learns(device().streams[stream_id(stream)].clock);
  }
  return report_wait("stream");
}

int cudaDeviceSynchronize() {
  {
    LOCK;
    if (device().capture) return refuse_in_capture(cudaErrorStreamCaptureUnsupported);
    for (auto &[id, stream] : device().streams) host_learns(stream.clock);
  }
  return report_wait("device");
}

// Memory

int cudaMalloc(void **pointer, size_t bytes) { return allocate(pointer, {bytes, false, bytes}); }
int cudaHostAlloc(void **pointer, size_t bytes, int) { return allocate(pointer, {bytes, true, 0}); }
int cudaFreeHost(void *pointer) { return release(pointer); }

int cudaFree(void *pointer) {
  if (pointer) cudaDeviceSynchronize();
  return release(pointer);
}

int cudaMemGetInfo(size_t *left, size_t *all) {
  *all = capacity();
  *left = capacity() - device().used;
  return 0;
}

int cudaPointerGetAttributes(cudaPointerAttributes *attributes, void *pointer) {
  LOCK;
  Block *block = block_of(pointer);
  memset(attributes, 0, sizeof *attributes);
  attributes->device = device().current;
  attributes->devicePointer = attributes->hostPointer = pointer;
  attributes->type = !block ? cudaMemoryTypeUnregistered : block->pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
  return 0;
}

int cudaMemcpyAsync(void *to, void *from, size_t bytes, int, void *stream) {
  bool is_pageable;
  bool is_to_host;
  {
    LOCK;
    long id = stream_id(stream);
    Block *target = block_of(to);
    is_to_host = !target || target->pinned;
    is_pageable = !target || !block_of(from);
    if (is_pageable && is_capturing(id)) return refuse_in_capture(cudaErrorStreamCaptureUnsupported);
    if (!is_dry_run) {
      tick(id);
      touch(id, from, bytes, false, "memcpy");
      touch(id, to, bytes, true, "memcpy");
      if (has_values()) run_or_record(id, [=] { memmove(to, from, bytes); });
    }
    if (!target) host_learns(device().streams[id].clock);
  }
  if (!has_values() && is_to_host) memset(to, bytes == 1, bytes);  // numbers read as 0, and a lone flag as true
  return is_pageable ? report_wait("pageable copy") : 0;
}

int cudaMemcpy(void *to, void *from, size_t bytes, int kind) {
  cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}

int cudaMemsetAsync(void *pointer, int value, size_t bytes, void *stream) {
  LOCK;
  if (has_values() && !is_dry_run) run_or_record(stream_id(stream), [=] { memset(pointer, value, bytes); });
  return 0;
}

int cudaMemset(void *pointer, int value, size_t bytes) { return cudaMemsetAsync(pointer, value, bytes, nullptr); }
}
