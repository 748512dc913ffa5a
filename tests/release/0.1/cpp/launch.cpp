// A program on the folder that `export --format source` writes from h100.json.
#include <cstdio>

#include "attention_tuner_launch.h"

namespace at = attention_tuner;

static void print_defaults(const at::Args& args) {
  for (const at::Args::RowStrides& s :
       {args.query_strides, args.key_strides, args.value_strides, args.output_strides}) {
    std::printf("%lld %lld %lld, ", s.batch, s.head, s.row);
  }
  const at::Args::MaskStrides& m = args.mask_strides;
  std::printf("mask %lld %lld %lld %lld, scale %.6f\n", m.batch, m.head, m.row, m.key, args.scale);
}

static const char* name_of(at::Error error) {
  if (error == cudaSuccess) return "success";
  if (error == cudaErrorInvalidValue) return "invalid value";
  return error == cudaErrorNotSupported ? "not supported" : "another error";
}

int main() {
  at::Problem grouped{2, 8, 5, 32, 2, 7, 16};
  grouped.mask = at::Mask::boolean, grouped.mask_shape = "b11k";
  print_defaults(at::Args(grouped));
  grouped.layout = at::Layout::bhld;
  print_defaults(at::Args(grouped));

  at::Problem chess{64, 24, 64, 32}, decode{1, 32, 1, 128, 8, 8192};
  chess.mask = at::Mask::bias, decode.dtype = at::Dtype::bf16;
  const std::size_t none = at::workspace_bytes(chess), some = at::workspace_bytes(decode);
  std::printf("needs a workspace: chess %d, decode %d\n", none > 0, some > 0);

  alignas(16) static float memory[8];
  at::Args args(chess);
  print_defaults(args);
  std::printf("no tensors: %s\n", name_of(at::launch(args)));
  args.query = args.key = args.value = args.mask = memory, args.output = memory;
  args.lse = memory, args.workspace = nullptr;
  const at::Stream stream = nullptr;
  std::printf("chess: %s\n", name_of(at::launch(args, stream)));
  args.problem.softcap = 30;
  std::printf("with a cap: %s\n", name_of(at::launch(args, stream)));
  args.problem.softcap = 0, args.key = memory + 1;
  std::printf("misaligned: %s\n", name_of(at::launch(args, stream)));
}
