// Stands in for the CUDA driver, which Triton and the allocator's expandable segments call. Numbers are from cuda.h.
#include "device.h"

constexpr int INVALID_VALUE = 1;
constexpr int OUT_OF_MEMORY = 2;
constexpr int MAX_THREADS_PER_BLOCK = 0;
constexpr int NUM_REGS = 4;
constexpr int MEMORY_TYPE = 2;
constexpr int DEVICE_POINTER = 3;

extern "C" {

GIVE_A_HANDLE(cuCtxGetCurrent)
GIVE_A_HANDLE(cuDevicePrimaryCtxRetain)
GIVE_A_HANDLE(cuModuleGetFunction)
GIVE_A_HANDLE(cuModuleLoad)
GIVE_A_HANDLE(cuModuleLoadData)
GIVE_A_HANDLE(cuModuleLoadDataEx)
DO_NOTHING(cuCtxGetLimit)
DO_NOTHING(cuCtxSetCurrent)
DO_NOTHING(cuCtxSetLimit)
DO_NOTHING(cuFuncSetAttribute)
DO_NOTHING(cuFuncSetCacheConfig)
DO_NOTHING(cuInit)
DO_NOTHING(cuLaunchCooperativeKernel)
DO_NOTHING(cuLinkAddData_v2)
DO_NOTHING(cuLinkComplete)
DO_NOTHING(cuLinkCreate_v2)
DO_NOTHING(cuMemMap)
DO_NOTHING(cuMemSetAccess)
DO_NOTHING(cuModuleUnload)
DO_NOTHING(cuOccupancyMaxActiveClusters)
DO_NOTHING(cuTensorMapEncodeIm2col)
DO_NOTHING(cuTensorMapEncodeTiled)

int cuDriverGetVersion(int *version) {
  *version = driver_version();
  return 0;
}

int cuDeviceGet(int *handle, int index) {
  *handle = index;
  return 0;
}

int cuDeviceGetCount(int *count) {
  *count = device_count();
  return 0;
}

int cuCtxGetDevice(int *index) {
  *index = device().current;
  return 0;
}

int cuDeviceGetAttribute(int *value, int which, int) {
  *value = attribute(which);
  return 0;
}

int cuGetErrorString(int, const char **text) {
  *text = "an error of the simulated driver";
  return 0;
}

int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks) {
  *blocks = 2;
  return 0;
}

int cuDevicePrimaryCtxGetState(int index, unsigned *flags, int *is_active) {
  *flags = 0;
  *is_active = index == device().current;
  return 0;
}

int cuFuncGetAttribute(int *value, int which, void *) {
  *value = which == MAX_THREADS_PER_BLOCK ? 1024 : which == NUM_REGS ? 32 : 0;
  return 0;
}

int cuPointerGetAttribute(void **value, int, void *pointer) {
  LOCK;
  *value = pointer;
  return block_of(pointer) ? 0 : INVALID_VALUE;
}

int cuPointerGetAttributes(int count, int *which, void **values, void *pointer) {
  LOCK;
  Block *block = block_of(pointer);
  for (int i = 0; i < count; i++) {
    if (which[i] == DEVICE_POINTER) *(void **)values[i] = block ? pointer : nullptr;
    if (which[i] == MEMORY_TYPE) *(int *)values[i] = !block ? 0 : block->pinned ? 1 : 2;
  }
  return 0;
}

int cuLaunchKernel(void *, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y, unsigned block_z) {
  return launch(dim3(x, y, z), dim3(block_x, block_y, block_z)) ? 0 : INVALID_VALUE;
}

int cuLaunchKernelEx(unsigned *shape) {
  return cuLaunchKernel(nullptr, shape[0], shape[1], shape[2], shape[3], shape[4], shape[5]);
}

// Addresses are free. Only the pages behind them count against the device's capacity.

int cuMemAddressReserve(void **pointer, size_t bytes) { return allocate(pointer, {bytes, false, 0}); }
int cuMemAddressFree(void *pointer) { return release(pointer); }
int cuMemGetAllocationGranularity(size_t *bytes) {
  *bytes = 2 << 20;
  return 0;
}

int cuMemUnmap(void *pointer, size_t bytes) { return madvise(pointer, bytes, MADV_DONTNEED); }

int cuMemCreate(size_t **handle, size_t bytes) {
  if (!take_memory(bytes)) return OUT_OF_MEMORY;
  *handle = new size_t(bytes);
  return 0;
}

int cuMemRelease(size_t *handle) {
  LOCK;
  device().used -= *handle;
  delete handle;
  return 0;
}
}
