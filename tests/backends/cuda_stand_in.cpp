// A stand-in for libcuda that runs nothing, and notes the context of each launch. A context is a
// number: its device times 10, plus 1 for the primary context or 2 for a green one.
#include <cstdint>

static intptr_t current, launched_in;

extern "C" {
intptr_t last_launch_context() { return launched_in; }

int cuDevicePrimaryCtxRetain(intptr_t* context, int device) {
  *context = 10 * device + 1;
  return 0;
}
int cuCtxGetCurrent(intptr_t* context) {
  *context = current;
  return 0;
}
int cuCtxSetCurrent(intptr_t context) {
  current = context;
  return 0;
}
int cuCtxGetDevice(int* device) {
  *device = current / 10;
  return current ? 0 : 201;  // CUDA_ERROR_INVALID_CONTEXT
}
int cuLaunchKernelEx() {
  launched_in = current;
  return 0;
}
int cuGetErrorString(int, const char** text) {
  *text = "invalid device context";
  return 0;
}

int cuDeviceGetAttribute() { return 0; }
int cuEventCreate() { return 0; }
int cuEventElapsedTime() { return 0; }
int cuEventRecord() { return 0; }
int cuEventSynchronize() { return 0; }
int cuFuncSetAttribute() { return 0; }
int cuModuleGetFunction() { return 0; }
int cuModuleLoadData() { return 0; }
int cuOccupancyMaxActiveBlocksPerMultiprocessor() { return 0; }
int cuTensorMapEncodeTiled() { return 0; }
}
