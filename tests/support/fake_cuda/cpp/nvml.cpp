// Stands in for NVML, which counts the GPUs for torch, and which the allocator asks whether they have a fabric.
#include "device.h"

extern "C" {

DO_NOTHING(nvmlDeviceGetGpuFabricInfoV)
DO_NOTHING(nvmlDeviceGetHandleByPciBusId_v2)
DO_NOTHING(nvmlDeviceGetNvLinkRemoteDeviceType)
DO_NOTHING(nvmlDeviceGetNvLinkRemotePciInfo_v2)
DO_NOTHING(nvmlInit)
DO_NOTHING(nvmlInit_v2)

int nvmlDeviceGetCount_v2(int *count) {
  *count = device_count();
  return 0;
}

int nvmlSystemGetCudaDriverVersion_v2(int *version) {
  *version = driver_version();
  return 0;
}

int nvmlDeviceGetComputeRunningProcesses(void *, unsigned *count) {
  *count = 0;
  return 0;
}
}
