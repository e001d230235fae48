// The few calls of NVML that tell a GPU's state. Nothing finds them unless a test names this library for NVML.
#include <cstdio>

#include "null_gpu.h"

DOES_NOTHING(nvmlInit_v2);
API nvmlSystemGetDriverVersion(char* text, unsigned size) { return snprintf(text, size, "580.0"), 0; }
API nvmlDeviceGetHandleByUUID(const char*, size_t* device) { return give<size_t>(device, 1); }
API nvmlDeviceGetClockInfo(void*, int clock, unsigned* mhz) {
  return give<unsigned>(mhz, clock == 1 ? setting("NULL_GPU_SM_MHZ", 1980) : 2619);
}
API nvmlDeviceGetEnforcedPowerLimit(void*, unsigned* milliwatts) { return give(milliwatts, 700000u); }
API nvmlDeviceGetCurrentClocksThrottleReasons(void*, uint64_t* bits) {
  return give<uint64_t>(bits, setting("NULL_GPU_THROTTLED", 0));
}
