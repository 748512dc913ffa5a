// A program on the header that `export --format header` writes from h100.json and tuned/.
#include <cstdio>
#include <iterator>
#include <string>

#include "attention_tuner.h"

namespace at = attention_tuner;

static std::string text(std::string_view view) { return std::string(view); }

static const char* name_of(at::Source source) {
  if (source == at::Source::exact) return "exact";
  if (source == at::Source::nearest) return "nearest";
  if (source == at::Source::related) return "related";
  return source == at::Source::untuned ? "untuned" : "unknown";
}

// Only settings that it knows by name, since a family may gain parameters.
static void print(const at::Choice& choice) {
  std::printf(" %s %.3f us nthreads=%d nbatch_fa=%d absent=%d", text(choice.kernel).c_str(),
              choice.time_us, choice.get("nthreads"), choice.get("nbatch_fa"),
              choice.get("absent", -7));
  for (const char* name : {"backend", "real", "skip_hidden", "tile_q", "tiles", "nstages"}) {
    for (const at::Setting& setting : choice) {
      if (setting.name != name) continue;
      if (setting.text.empty()) std::printf(" %s=%g", name, setting.number);
      if (!setting.text.empty()) std::printf(" %s=%s", name, text(setting.text).c_str());
    }
  }
}

static void ask(const char* title, const at::Device& device, const at::Problem& problem) {
  for (const bool own : {false, true}) {
    const at::Match match = own ? at::select(device, problem, true) : at::select(device, problem);
    std::printf("%s%s: %s", title, own ? ", own" : "", name_of(match.source));
    if (match) {
      std::printf(" on %s", text(at::kDevices[match.entry->device].name).c_str());
      print(*match.choice);
    }
    std::printf("\n");
  }
}

int main() {
  std::printf("%zu entries, reach %g\n", std::size(at::kEntries), double(at::kMaxRatio));
  for (const at::Device& d : at::kDevices) {
    std::printf("%s, %s, %s, %s, %d, %d, %d\n", text(d.vendor).c_str(), text(d.name).c_str(),
                text(d.arch).c_str(), text(d.matrix_units).c_str(), d.multiprocessors,
                d.shared_bytes, d.memory_bus_bits);
  }
  for (const at::Entry& entry : at::kEntries) {
    const at::Problem& p = entry.problem;
    std::printf("b%d h%d/%d q%d k%d d%d/%d dtype %d causal %d align %d mask %d %s", p.batch,
                p.heads, p.kv_heads, p.q_len, p.kv_len, p.head_dim, p.v_head_dim, int(p.dtype),
                p.causal, int(p.align), int(p.mask), text(p.mask_shape).c_str());
    std::printf(" window %lld %lld cap %g layout %d: %s, own %s\n", p.window_left, p.window_right,
                p.softcap, int(p.layout), text(entry.fastest.kernel).c_str(),
                text(entry.own.kernel).c_str());
    ask("  itself", at::kDevices[entry.device], p);
  }

  const at::Device h100{"nvidia", "NVIDIA H100 80GB HBM3", "sm_90", "wgmma", 132, 232448, 5120};
  const at::Device h200{"nvidia", "NVIDIA H200", "sm_90", "wgmma", 132, 232448, 6016};
  const at::Device a100{"nvidia", "NVIDIA A100", "sm_80", "mma", 108, 166912, 5120};
  at::Problem chess{64, 24, 64, 32};
  ask("chess with no bias", h100, chess);
  chess.mask = at::Mask::bias;
  ask("chess", h100, chess);
  ask("chess on a relative", h200, chess);
  ask("chess on another architecture", a100, chess);
  chess.batch = 256, chess.layout = at::Layout::bhld;
  ask("chess at four times the batch", h100, chess);
  chess.batch = 257;
  ask("chess beyond reach", h100, chess);
  chess.batch = 64, chess.mask = at::Mask::boolean;
  ask("chess with a boolean mask", h100, chess);

  // Every field by its position.
  const at::Problem decode{1,
                           32,
                           1,
                           128,
                           8,
                           5000,
                           128,
                           at::Dtype::bf16,
                           true,
                           at::Align::bottom_right,
                           at::Mask::none,
                           "bhqk",
                           -1,
                           -1,
                           0,
                           at::Layout::blhd};
  ask("decode", h100, decode);
  at::Problem other = decode;
  other.align = at::Align::top_left;
  ask("decode at the first key", h100, other);
  other = decode, other.window_left = 128;
  ask("decode in a window", h100, other);
  other = decode, other.softcap = 30;
  ask("decode with a cap", h100, other);
  other = decode, other.dtype = at::Dtype::fp16;
  ask("decode in fp16", h100, other);
  other = decode, other.dtype = at::Dtype::fp32;
  ask("decode in fp32", h100, other);
  other = decode, other.kv_heads = 5;
  ask("impossible heads", h100, other);
}
