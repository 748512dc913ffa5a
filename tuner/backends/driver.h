// The CUDA driver or the HIP runtime, opened at run time. The calls used here have the same shape
// in both, so neither's headers are needed and one build serves every vendor.
#pragma once

#include <dlfcn.h>

#include <cstdint>
#include <stdexcept>
#include <string>

using Handle = void*;

// CUlaunchAttribute and CUlaunchConfig.
struct LaunchAttribute {
  int id;
  alignas(8) unsigned value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  Handle stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

// A binary has no function of the name that was asked for.
struct MissingEntry : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Driver {
 public:
  template <class... Parameters>
  struct Function {
    const Driver* driver = nullptr;
    const char* name = nullptr;
    int (*address)(Parameters...) = nullptr;

    void operator()(Parameters... parameters) const {
      if (!address)
        throw std::runtime_error("this GPU's driver lacks a call that the kernel needs");
      if (int status = address(parameters...)) driver->fail(name, status);
    }
  };

  // Makes the driver's device current on this thread for as long as it lives.
  //
  // A context of that device stays current even if it is not the primary one. Under a green context
  // stream 0 is that context's own, so a launch from the primary context would leave the partition
  // and race with the caller's other kernels.
  class Scope {
   public:
    explicit Scope(const Driver& driver) : driver_(driver), device_(driver.index_) {
      if (driver.hip) {
        driver.get_device_(&device_);
        if (device_ != driver.index_) driver.set_device_(driver.index_);
        return;
      }
      driver.get_context_(&context_);
      if (context_ && context_ != driver.context_) driver.get_device_(&device_);
      if (!context_ || device_ != driver.index_) driver.set_context_(driver.context_);
    }
    ~Scope() {
      if (device_ == driver_.index_) return;
      if (driver_.hip) {
        driver_.set_device_.address(device_);
      } else {
        driver_.set_context_.address(context_);
      }
    }

   private:
    const Driver& driver_;
    int device_;  // the caller's
    Handle context_ = nullptr;
  };

  Driver(const std::string& library, bool hip, int index)
      : hip(hip), library_(dlopen(library.c_str(), RTLD_NOW)), index_(index) {
    if (!library_) throw std::runtime_error(dlerror());
    find(load_module, "cuModuleLoadData", "hipModuleLoadData");
    find(get_function, "cuModuleGetFunction", "hipModuleGetFunction");
    find(resident_blocks, "cuOccupancyMaxActiveBlocksPerMultiprocessor",
         "hipModuleOccupancyMaxActiveBlocksPerMultiprocessor");
    find(create_event, "cuEventCreate", "hipEventCreateWithFlags");
    find(record_event, "cuEventRecord", "hipEventRecord");
    find(await_event, "cuEventSynchronize", "hipEventSynchronize");
    find(elapsed_ms, "cuEventElapsedTime", "hipEventElapsedTime");
    find(get_attribute_, "cuDeviceGetAttribute", "hipDeviceGetAttribute");
    find(set_function_attribute, "cuFuncSetAttribute", nullptr);
    find(encode_tensor_map, "cuTensorMapEncodeTiled", nullptr);
    find(launch_cuda, "cuLaunchKernelEx", nullptr);
    find(launch_hip, nullptr, "hipModuleLaunchKernel");
    find(get_context_, "cuCtxGetCurrent", nullptr);
    find(set_context_, "cuCtxSetCurrent", nullptr);
    find(retain_context_, "cuDevicePrimaryCtxRetain", nullptr);
    find(get_device_, "cuCtxGetDevice", "hipGetDevice");
    find(set_device_, nullptr, "hipSetDevice");
    find(clear_error_, nullptr, "hipGetLastError");
    if (!hip) retain_context_(&context_, index);
  }
  Driver(const Driver&) = delete;

  int attribute(int id) const {
    int value = 0;
    get_attribute_(&value, id, index_);
    return value;
  }

  const bool hip;
  Function<Handle*, const void*> load_module;
  Function<Handle*, Handle, const char*> get_function;
  Function<int*, Handle, int, size_t> resident_blocks;
  Function<Handle*, unsigned> create_event;
  Function<Handle, Handle> record_event;
  Function<Handle> await_event;
  Function<float*, Handle, Handle> elapsed_ms;
  Function<Handle, int, int> set_function_attribute;
  Function<void*, int, uint32_t, void*, const uint64_t*, const uint64_t*, const uint32_t*,
           const uint32_t*, int, int, int, int>
      encode_tensor_map;
  Function<const LaunchConfig*, Handle, void**, void**> launch_cuda;
  Function<Handle, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Handle,
           void**, void**>
      launch_hip;

 private:
  template <class... Parameters>
  void find(Function<Parameters...>& function, const char* cuda_name, const char* hip_name) {
    const char* name = hip ? hip_name : cuda_name;
    if (!name) return;
    void* address = dlsym(library_, name);
    if (!address) throw std::runtime_error(std::string("the GPU driver is too old: no ") + name);
    function = {this, name, reinterpret_cast<int (*)(Parameters...)>(address)};
  }

  [[noreturn]] void fail(const char* call, int status) const {
    const char* text = nullptr;
    if (hip) {
      clear_error_.address();  // or PyTorch would take it for a fault of its own next launch
      text = reinterpret_cast<const char* (*)(int)>(dlsym(library_, "hipGetErrorString"))(status);
    } else {
      reinterpret_cast<int (*)(int, const char**)>(dlsym(library_, "cuGetErrorString"))(status,
                                                                                        &text);
    }
    const std::string message = std::string(call) + ": " + (text ? text : "unknown error") + " (" +
                                std::to_string(status) + ")";
    constexpr int kNotFound = 500;  // in CUDA and in HIP
    if (status == kNotFound) throw MissingEntry(message);
    throw std::runtime_error(message);
  }

  void* library_;
  int index_;
  Handle context_ = nullptr;
  Function<int*, int, int> get_attribute_;
  Function<Handle*> get_context_;
  Function<Handle> set_context_;
  Function<Handle*, int> retain_context_;
  Function<int*> get_device_;
  Function<int> set_device_;
  Function<> clear_error_;
};
