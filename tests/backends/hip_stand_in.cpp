// A libamdhip64 with two imaginary GPUs. Each function has HIP's documented signature, refuses
// what HIP documents as invalid, and logs what it was asked to do.
#include <elf.h>

#include <cstdint>
#include <cstring>
#include <map>
#include <set>
#include <sstream>
#include <string>
#include <utility>

#include "common/args.h"

enum hipError_t {
  hipSuccess = 0,
  hipErrorInvalidValue = 1,
  hipErrorInvalidConfiguration = 9,
  hipErrorInvalidDevice = 101,
  hipErrorInvalidImage = 200,
  hipErrorInvalidHandle = 400,
  hipErrorNotFound = 500,
  hipErrorNotReady = 600,
};

enum hipDeviceAttribute_t {
  hipDeviceAttributeClockRate = 5,
  hipDeviceAttributeL2CacheSize = 19,
  hipDeviceAttributeMaxThreadsPerMultiProcessor = 57,
  hipDeviceAttributeMemoryBusWidth = 59,
  hipDeviceAttributeMemoryClockRate = 60,
  hipDeviceAttributeMultiprocessorCount = 63,
  hipDeviceAttributeMaxSharedMemoryPerBlock = 74,
  hipDeviceAttributeWarpSize = 87,
};

struct Module {
  int device;
  const char* image;  // HIP reads the caller's copy again when it looks a function up
  std::string copy;
};

struct Function {
  int device;
  std::string name;
};

struct Event {
  int device;
  double time_ms = -1;
  bool complete = false;
};

using hipModule_t = Module*;
using hipFunction_t = Function*;
using hipEvent_t = Event*;
using hipStream_t = struct Stream*;

namespace {

constexpr int kDevices = 2, kSharedBytes = 65536, kMaxThreads = 1024;
constexpr double kLaunchMs = 0.25;

// An MI300X and a Radeon RX 7900 XTX.
const std::map<int, int> kAttributes[kDevices] = {
    {{hipDeviceAttributeClockRate, 2100000},
     {hipDeviceAttributeL2CacheSize, 4 << 20},
     {hipDeviceAttributeMaxThreadsPerMultiProcessor, 2048},
     {hipDeviceAttributeMemoryBusWidth, 8192},
     {hipDeviceAttributeMemoryClockRate, 1300000},
     {hipDeviceAttributeMultiprocessorCount, 304},
     {hipDeviceAttributeMaxSharedMemoryPerBlock, kSharedBytes},
     {hipDeviceAttributeWarpSize, 64}},
    {{hipDeviceAttributeClockRate, 2500000},
     {hipDeviceAttributeL2CacheSize, 6 << 20},
     {hipDeviceAttributeMaxThreadsPerMultiProcessor, 2048},
     {hipDeviceAttributeMemoryBusWidth, 384},
     {hipDeviceAttributeMemoryClockRate, 1249000},
     {hipDeviceAttributeMultiprocessorCount, 48},
     {hipDeviceAttributeMaxSharedMemoryPerBlock, kSharedBytes},
     {hipDeviceAttributeWarpSize, 32}}};
constexpr unsigned kMachines[kDevices] = {0x4c, 0x41};  // ELF flags of gfx942 and gfx1100

thread_local int current_device = 0;
thread_local hipError_t last_error = hipSuccess;
std::set<const void*> handles;
std::map<hipStream_t, double> stream_time_ms;
std::ostringstream launches;

template <class T>
T* issue(T value) {
  T* handle = new T(std::move(value));
  handles.insert(handle);
  return handle;
}

// A handle belongs to the device that was current when it was made.
template <class T>
bool usable(const T* handle) {
  return handles.count(handle) && handle->device == current_device;
}

}  // namespace

#define REQUIRE(condition, error) \
  if (!(condition)) return last_error = error

extern "C" {

const char* hipGetErrorString(hipError_t error) {
  static const std::map<int, const char*> texts = {
      {hipErrorInvalidValue, "invalid argument"},
      {hipErrorInvalidConfiguration, "invalid configuration argument"},
      {hipErrorInvalidDevice, "invalid device ordinal"},
      {hipErrorInvalidImage, "device kernel image is invalid"},
      {hipErrorInvalidHandle, "invalid resource handle"},
      {hipErrorNotFound, "named symbol not found"},
      {hipErrorNotReady, "device not ready"}};
  return texts.at(error);
}

hipError_t hipGetLastError() { return std::exchange(last_error, hipSuccess); }

hipError_t hipGetDevice(int* deviceId) {
  REQUIRE(deviceId, hipErrorInvalidValue);
  *deviceId = current_device;
  return hipSuccess;
}

hipError_t hipSetDevice(int deviceId) {
  REQUIRE(0 <= deviceId && deviceId < kDevices, hipErrorInvalidDevice);
  current_device = deviceId;
  return hipSuccess;
}

hipError_t hipDeviceGetAttribute(int* pi, hipDeviceAttribute_t attr, int deviceId) {
  REQUIRE(0 <= deviceId && deviceId < kDevices, hipErrorInvalidDevice);
  REQUIRE(pi && kAttributes[deviceId].count(attr), hipErrorInvalidValue);
  *pi = kAttributes[deviceId].at(attr);
  return hipSuccess;
}

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  REQUIRE(module && image, hipErrorInvalidValue);
  const char* bytes = static_cast<const char*>(image);
  REQUIRE(!std::strncmp(bytes, ELFMAG, SELFMAG), hipErrorInvalidImage);
  const auto& header = *static_cast<const Elf64_Ehdr*>(image);
  REQUIRE(header.e_machine == EM_AMDGPU, hipErrorInvalidImage);
  REQUIRE((header.e_flags & 0xff) == kMachines[current_device], hipErrorInvalidImage);
  const size_t size = header.e_shoff + header.e_shnum * header.e_shentsize;
  *module = issue(Module{current_device, bytes, {bytes, size}});
  return hipSuccess;
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* kname) {
  REQUIRE(function && kname, hipErrorInvalidValue);
  REQUIRE(usable(module), hipErrorInvalidHandle);
  const std::string& copy = module->copy;
  REQUIRE(!std::memcmp(module->image, copy.data(), copy.size()), hipErrorInvalidImage);
  const std::string descriptor = '\0' + std::string(kname) + ".kd" + '\0';
  REQUIRE(copy.find(descriptor) != std::string::npos, hipErrorNotFound);
  *function = issue(Function{current_device, kname});
  return hipSuccess;
}

hipError_t hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(int* numBlocks, hipFunction_t f,
                                                              int blockSize,
                                                              size_t dynSharedMemPerBlk) {
  REQUIRE(usable(f), hipErrorInvalidHandle);
  REQUIRE(numBlocks && 0 < blockSize && blockSize <= kMaxThreads, hipErrorInvalidValue);
  *numBlocks = std::min<size_t>(2048 / blockSize, kSharedBytes / (dynSharedMemPerBlk ?: 1));
  return hipSuccess;
}

// Every kernel is taken to be `kernel(AttentionArgs, int, int)`.
hipError_t hipModuleLaunchKernel(hipFunction_t f, unsigned gridDimX, unsigned gridDimY,
                                 unsigned gridDimZ, unsigned blockDimX, unsigned blockDimY,
                                 unsigned blockDimZ, unsigned sharedMemBytes, hipStream_t stream,
                                 void** kernelParams, void** extra) {
  REQUIRE(usable(f), hipErrorInvalidHandle);
  REQUIRE(kernelParams && !extra && sharedMemBytes <= kSharedBytes, hipErrorInvalidValue);
  const uint64_t threads = uint64_t{blockDimX} * blockDimY * blockDimZ;
  REQUIRE(0 < threads && threads <= kMaxThreads, hipErrorInvalidConfiguration);
  for (uint64_t work_items : {uint64_t{gridDimX} * blockDimX, uint64_t{gridDimY} * blockDimY,
                              uint64_t{gridDimZ} * blockDimZ})
    REQUIRE(0 < work_items && work_items >> 32 == 0, hipErrorInvalidConfiguration);
  REQUIRE(uintptr_t(kernelParams[0]) % alignof(AttentionArgs) == 0, hipErrorInvalidValue);

  const auto& a = *static_cast<const AttentionArgs*>(kernelParams[0]);
  auto log = [](const char* name, auto... values) {
    launches << name << '=';
    ((launches << values << ' '), ...);
    launches << ';';
  };
  auto log_rows = [&](const char* name, const void* data, RowStrides strides) {
    log(name, uintptr_t(data), strides.batch, strides.head, strides.row);
  };
  log("entry", f->name);
  log("place", current_device, uintptr_t(stream));
  log("grid", gridDimX, gridDimY, gridDimZ);
  log("block", blockDimX, blockDimY, blockDimZ, sharedMemBytes);
  log_rows("query", a.query, a.query_strides);
  log_rows("key", a.key, a.key_strides);
  log_rows("value", a.value, a.value_strides);
  log_rows("output", a.output, a.output_strides);
  const MaskStrides& m = a.mask_strides;
  log("mask", uintptr_t(a.mask), m.batch, m.head, m.row, m.key);
  log("extras", uintptr_t(a.lse), uintptr_t(a.workspace));
  log("sizes", a.batch, a.heads, a.kv_heads, a.q_len, a.kv_len, a.band_first, a.band_last);
  log("factors", a.scale, a.softcap);
  log("integers", *static_cast<int*>(kernelParams[1]), *static_cast<int*>(kernelParams[2]));
  launches << '\n';
  stream_time_ms[stream] += kLaunchMs;
  return hipSuccess;
}

hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned flags) {
  constexpr unsigned hipEventBlockingSync = 1;  // the other flags disable timing or fences
  REQUIRE(event && flags <= hipEventBlockingSync, hipErrorInvalidValue);
  *event = issue(Event{current_device});
  return hipSuccess;
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  REQUIRE(usable(event), hipErrorInvalidHandle);
  *event = {current_device, stream_time_ms[stream], false};
  return hipSuccess;
}

hipError_t hipEventSynchronize(hipEvent_t event) {
  REQUIRE(usable(event), hipErrorInvalidHandle);
  event->complete = true;
  return hipSuccess;
}

hipError_t hipEventElapsedTime(float* ms, hipEvent_t start, hipEvent_t stop) {
  REQUIRE(ms, hipErrorInvalidValue);
  REQUIRE(usable(start) && usable(stop), hipErrorInvalidHandle);
  REQUIRE(start->time_ms >= 0 && stop->time_ms >= 0, hipErrorInvalidHandle);
  REQUIRE(stop->complete, hipErrorNotReady);
  *ms = stop->time_ms - start->time_ms;
  return hipSuccess;
}

// Not HIP's: the launches since the last call, one a line.
const char* take_launches() {
  static std::string text;
  text = std::exchange(launches, {}).str();
  return text.c_str();
}
}
