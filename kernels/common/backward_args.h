// What every kernel of the backward pass receives.
//
// The fields of AttentionArgs are as in the forward pass, but `output` and `lse` hold its results
// and are only read. Every element of every gradient must be written, also where it is 0.
#pragma once

#include "common/args.h"

struct BackwardArgs : AttentionArgs {
  const void* output_gradient;
  void* query_gradient;
  void* key_gradient;  // summed over the heads of a group, as the values' is
  void* value_gradient;
  const float* lse_gradient;  // laid out as `lse`, or null for zeros
  // Where the macro MASK_GRADIENT is 1. It has the bias's type, and is summed along each axis whose
  // stride here is 0. Its other axes are contiguous.
  void* mask_gradient;

  RowStrides output_gradient_strides, query_gradient_strides;
  RowStrides key_gradient_strides, value_gradient_strides;
  MaskStrides mask_gradient_strides;
};
