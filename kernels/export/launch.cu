// From a call to its kernel, its plan and its launches, on CUDA or HIP.
#if defined(__HIP__)
#include <hip/hip_runtime.h>
#endif

#include <cmath>
#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "attention_tuner_launch.h"
#include "common/args.h"
#include "plan.h"

#define GPU ATTENTION_TUNER_GPU

namespace attention_tuner::detail {

struct Function {
  std::string_view name;
  const void* address;
};

struct Kernel {
  Plan (*plan)(const Sizes&, const Choice&, const Fit&) = nullptr;  // null: not exported
  Fit fit;
  Function functions[4];
};

}  // namespace attention_tuner::detail

// The export writes here: the entry points, and kKernels with one element for each of kEntries.

namespace attention_tuner {
namespace {

using namespace detail;

constexpr Error kSuccess = GPU(Success);

struct Card {
  std::string name, arch;
  Device facts;  // without the names, which would point into a copy
};

#if defined(__HIP__) || defined(__HIP_PLATFORM_AMD__)

constexpr Error kOtherTarget = hipErrorNoBinaryForGpu;

Error describe(int index, Card& card) {
  hipDeviceProp_t p;
  if (const Error error = hipGetDeviceProperties(&p, index)) return error;
  const std::string target = p.gcnArchName;  // as in gfx942:sramecc+:xnack-
  card = {p.name,
          target.substr(0, target.find(':')),
          {"amd", "", "", "", p.multiProcessorCount, int(p.sharedMemPerBlock), p.memoryBusWidth}};
  return kSuccess;
}

Error enqueue(const void* function, const Fit&, const Launch& launch, void** values,
              Stream stream) {
  const dim3 grid(launch.grid[0], launch.grid[1], launch.grid[2]), block(launch.threads);
  return hipLaunchKernel(function, grid, block, values, launch.shared_bytes, stream);
}

#else

constexpr Error kOtherTarget = cudaErrorNoKernelImageForDevice;

Error describe(int index, Card& card) {
  cudaDeviceProp p;
  if (const Error error = cudaGetDeviceProperties(&p, index)) return error;
  const int shared_bytes = int(p.sharedMemPerBlockOptin);
  card = {p.name,
          "sm_" + std::to_string(10 * p.major + p.minor),
          {"nvidia", "", "", "", p.multiProcessorCount, shared_bytes, p.memoryBusWidth}};
  return kSuccess;
}

Error enqueue(const void* function, const Fit& fit, const Launch& launch, void** values,
              Stream stream) {
  if (launch.shared_bytes > 48 * 1024) {
    // Always the kernel's most, so that another thread's call cannot lower it under this one.
    const auto limit = cudaFuncAttributeMaxDynamicSharedMemorySize;
    if (Error error = cudaFuncSetAttribute(function, limit, fit.shared_bytes.back())) return error;
  }
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(launch.grid[0], launch.grid[1], launch.grid[2]);
  config.blockDim = dim3(launch.threads);
  config.dynamicSmemBytes = launch.shared_bytes;
  config.stream = stream;
  config.attrs = &overlap;
  config.numAttrs = launch.overlap;
  return cudaLaunchKernelExC(&config, function, values);
}

#endif

// No runtime reports matrix units, so they are those of the closest GPU that was tuned.
Error current_device(Device& device) {
  thread_local std::map<int, Card> cards;  // asking takes a millisecond
  int index;
  if (const Error error = GPU(GetDevice)(&index)) return error;
  if (!cards.count(index)) {
    Card card;
    if (const Error error = describe(index, card)) return error;
    cards[index] = card;
  }
  Device guess = cards[index].facts;
  guess.name = cards[index].name;
  guess.arch = cards[index].arch;
  device = guess;
  double least = kFar;
  for (const Device& tuned : kDevices) {
    guess.matrix_units = tuned.matrix_units;
    if (const double distance = device_distance(guess, tuned); distance < least) {
      least = distance;
      device = guess;
    }
  }
  return kSuccess;
}

// What a kernel is compiled for. It is right at every size and with every band.
auto variant(const Problem& p) {
  return std::make_tuple(p.dtype, ceil_div(p.head_dim, 8), ceil_div(p.v_head_dim, 8), p.mask,
                         p.softcap > 0);
}

// What `select` gives among the exported kernels, and beyond its reach the closest that fits.
const Entry* choose(const Device& device, const Problem& problem) {
  auto fits = [&](const Entry& entry) {
    return kKernels[&entry - kEntries].plan && variant(entry.problem) == variant(problem);
  };
  auto akin = [&](const Entry& entry) {
    return fits(entry) && kind(entry.problem) == kind(problem);
  };
  auto reached = [&](const Entry& entry) {
    return fits(entry) && within_reach(problem, entry.problem);
  };
  if (const Entry* entry = closest(device, problem, reached)) return entry;
  if (const Entry* entry = closest(device, problem, akin)) return entry;
  return closest(device, problem, fits);
}

struct Route {
  const Kernel* kernel;
  Plan plan;
};

Error find_route(const Problem& problem, Route& route) {
  if (!valid(problem) || problem.head_dim % 8 || problem.v_head_dim % 8) {
    return GPU(ErrorInvalidValue);
  }
  Device device;
  if (const Error error = current_device(device)) return error;
  const Entry* entry = choose(device, problem);
  if (!entry || 1.0 * problem.batch * problem.heads * problem.q_len > kMaxRows) {
    return GPU(ErrorNotSupported);
  }
  route.kernel = &kKernels[entry - kEntries];
  route.plan = route.kernel->plan(Sizes(problem, device), entry->own, route.kernel->fit);
  return kSuccess;
}

bool aligned(const void* address) { return reinterpret_cast<std::uintptr_t>(address) % 16 == 0; }

// The kernels' own struct, or nothing if a tensor is missing or misaligned.
std::optional<AttentionArgs> packed(const Args& args, const Problem& p) {
  bool sound = args.scale > 0 && aligned(args.workspace) && (args.mask || p.mask == Mask::none);
  auto used = [](long long stride, int size) { return size > 1 ? stride : 0; };
  auto rows = [&](const void* tensor, const Args::RowStrides& from, int heads, int length) {
    const RowStrides to{used(from.batch, p.batch), used(from.head, heads), used(from.row, length)};
    const bool whole = (to.batch | to.head | to.row) * element_bytes(p.dtype) % 16 == 0;
    sound = sound && tensor && aligned(tensor) && whole;
    return to;
  };
  const Args::MaskStrides& mask = args.mask_strides;
  const Band band(p);
  AttentionArgs to{};
  to.query = args.query, to.key = args.key, to.value = args.value, to.output = args.output;
  to.mask = args.mask, to.lse = args.lse, to.workspace = args.workspace;
  to.query_strides = rows(args.query, args.query_strides, p.heads, p.q_len);
  to.key_strides = rows(args.key, args.key_strides, p.kv_heads, p.kv_len);
  to.value_strides = rows(args.value, args.value_strides, p.kv_heads, p.kv_len);
  to.output_strides = rows(args.output, args.output_strides, p.heads, p.q_len);
  to.mask_strides = {used(mask.batch, p.batch), used(mask.head, p.heads), used(mask.row, p.q_len),
                     used(mask.key, p.kv_len)};
  to.batch = p.batch, to.heads = p.heads, to.kv_heads = p.kv_heads;
  to.q_len = p.q_len, to.kv_len = p.kv_len;
  to.band_first = int(band.first), to.band_last = int(band.last);
  to.scale = args.scale, to.softcap = float(p.softcap);
  return sound ? std::optional(to) : std::nullopt;
}

Error run(const Kernel& kernel, const Launch& launch, AttentionArgs args, Stream stream) {
  const void* address = nullptr;
  for (const Function& function : kernel.functions) {
    if (function.name == launch.entry) address = function.address;
  }
  // Compiled for another architecture than its own, a kernel is a stub for one thread.
  GPU(FuncAttributes) attributes;
  if (const Error error = GPU(FuncGetAttributes)(&attributes, address)) return error;
  if (attributes.maxThreadsPerBlock < launch.threads) return kOtherTarget;

  int integers[kMaxIntegers];
  void* values[1 + kMaxIntegers] = {&args};
  for (int i = 0; i < kMaxIntegers; ++i) {
    integers[i] = int(launch.integers[i]);
    values[1 + i] = &integers[i];
  }
  return enqueue(address, kernel.fit, launch, values, stream);
}

}  // namespace

Args::Args(const Problem& problem) : problem(problem) {
  const Problem p = settled(problem);
  auto rows = [&](long long heads, long long length, long long dim) -> RowStrides {
    if (p.layout == Layout::bhld) return {heads * length * dim, length * dim, dim};
    return {heads * length * dim, dim, heads * dim};
  };
  query_strides = rows(p.heads, p.q_len, p.head_dim);
  key_strides = rows(p.kv_heads, p.kv_len, p.head_dim);
  value_strides = rows(p.kv_heads, p.kv_len, p.v_head_dim);
  output_strides = rows(p.heads, p.q_len, p.v_head_dim);

  const int sizes[] = {p.batch, p.heads, p.q_len, p.kv_len};
  long long strides[4] = {}, elements = 1;
  for (int i = 3; i >= 0 && p.mask != Mask::none && valid(p); --i) {
    if (p.mask_shape[i] == '1') continue;
    strides[i] = elements;
    elements *= sizes[i];
  }
  mask_strides = {strides[0], strides[1], strides[2], strides[3]};
  scale = float(1 / std::sqrt(double(p.head_dim)));
}

Error launch(const Args& args, Stream stream) {
  const Problem problem = settled(args.problem);
  Route route;
  if (const Error error = find_route(problem, route)) return error;
  std::optional<AttentionArgs> call = packed(args, problem);
  if (!call) return GPU(ErrorInvalidValue);

  const Plan& plan = route.plan;
  const bool borrows = plan.workspace_bytes && !args.workspace;
  Error error =
      borrows ? GPU(MallocAsync)(&call->workspace, plan.workspace_bytes, stream) : kSuccess;
  if (error) return error;
  error = run(*route.kernel, plan.first, *call, stream);
  if (!error && plan.merge) error = run(*route.kernel, *plan.merge, *call, stream);
  const Error freed = borrows ? GPU(FreeAsync)(call->workspace, stream) : kSuccess;
  return error ? error : freed;
}

std::size_t workspace_bytes(const Problem& problem) {
  Route route;
  return find_route(settled(problem), route) ? 0 : route.plan.workspace_bytes;
}

}  // namespace attention_tuner
