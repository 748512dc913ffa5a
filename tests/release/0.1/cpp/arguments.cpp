// Prints, as JSON, where each field of AttentionArgs lies and what the macros stand for.
#include <cstddef>
#include <cstdio>
#include <typeinfo>

#include "common/args.h"

#define FIELD(type, field)                                                                        \
  std::printf("\"%s.%s\": {\"offset\": %zu, \"bytes\": %zu, \"type\": \"%s\"},\n", #type, #field, \
              offsetof(type, field), sizeof(type::field), typeid(decltype(type::field)).name());
#define ARGUMENT(name) FIELD(AttentionArgs, name)
#define MACRO(name) std::printf("\"%s\": %d,\n", #name, name);

int main() {
  std::printf("{");
  // clang-format off
  ARGUMENT(query) ARGUMENT(key) ARGUMENT(value) ARGUMENT(output) ARGUMENT(mask) ARGUMENT(lse)
  ARGUMENT(workspace) ARGUMENT(query_strides) ARGUMENT(key_strides) ARGUMENT(value_strides)
  ARGUMENT(output_strides) ARGUMENT(mask_strides) ARGUMENT(batch) ARGUMENT(heads)
  ARGUMENT(kv_heads) ARGUMENT(q_len) ARGUMENT(kv_len) ARGUMENT(band_first) ARGUMENT(band_last)
  ARGUMENT(scale) ARGUMENT(softcap)
  FIELD(RowStrides, batch) FIELD(RowStrides, head) FIELD(RowStrides, row)
  FIELD(MaskStrides, batch) FIELD(MaskStrides, head) FIELD(MaskStrides, row) FIELD(MaskStrides, key)
  MACRO(DTYPE_FP16) MACRO(DTYPE_BF16) MACRO(DTYPE_FP32)
  MACRO(MASK_NONE) MACRO(MASK_BIAS) MACRO(MASK_BIAS_FP32) MACRO(MASK_BOOL)
  std::printf("\"bytes\": %zu}\n", sizeof(AttentionArgs));
  // clang-format on
}
