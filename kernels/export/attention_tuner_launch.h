// Runs the exported kernels. Compile every .cu file of this folder with nvcc or hipcc, as C++17 and
// for the architecture that they were tuned on.
// The kernels are dense and forward: no gradients, sinks or dropout, no packed or paged keys, and
// no 8-bit types.
#pragma once

#include <cstddef>

#include "attention_tuner.h"

#if defined(__HIP__) || defined(__HIP_PLATFORM_AMD__)
#include <hip/hip_runtime_api.h>
#define ATTENTION_TUNER_GPU(name) hip##name
#else
#include <cuda_runtime_api.h>
#define ATTENTION_TUNER_GPU(name) cuda##name
#endif

namespace attention_tuner {

using Error = ATTENTION_TUNER_GPU(Error_t);
using Stream = ATTENTION_TUNER_GPU(Stream_t);

struct Args {
  // In elements. A row's own elements are adjacent, and every row starts on a 16-byte boundary.
  struct RowStrides {
    long long batch, head, row;
  };
  // In elements, and 0 along a broadcast dimension.
  struct MaskStrides {
    long long batch, head, row, key;
  };

  // With the strides of contiguous tensors in the problem's layout, and the usual scale.
  explicit Args(const Problem& problem);

  Problem problem;  // head_dim and v_head_dim are multiples of 8

  const void *query = nullptr, *key = nullptr, *value = nullptr;
  void* output = nullptr;
  const void* mask = nullptr;  // a bias has the inputs' type, and a boolean mask a byte an element
  float* lse = nullptr;        // contiguous [batch, heads, q_len]; null when not wanted
  // At least workspace_bytes(problem). If null, a call that needs some allocates it on its stream.
  void* workspace = nullptr;

  RowStrides query_strides, key_strides, value_strides, output_strides;
  MaskStrides mask_strides;
  float scale;  // above 0
};

// Enqueues attention on the current device, at any batch size, head count and length. It returns
//   ErrorInvalidValue   for arguments that break the rules above;
//   ErrorNotSupported   if no kernel was exported for this kind of GPU with this dtype, these head
//                       dimensions and this kind of mask, and with or without softcap;
//   ErrorNoKernelImageForDevice (HIP: ErrorNoBinaryForGpu)   if it was compiled for other GPUs
//   only.
Error launch(const Args& args, Stream stream = nullptr);

// The scratch memory that `launch` needs on the current device: 0 unless it splits the keys.
std::size_t workspace_bytes(const Problem& problem);

}  // namespace attention_tuner
