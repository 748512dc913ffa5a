// Tuned attention configs, and the choice among them that the Python runtime makes. C++17.
// It covers dense, forward attention in fp16, bf16 and fp32. Entries for anything that `Problem`
// below cannot state are left out.
#pragma once

#include <algorithm>
#include <array>
#include <limits>
#include <string_view>
#include <tuple>

namespace attention_tuner {

enum class Dtype { fp16, bf16, fp32 };
enum class Align { top_left, bottom_right };
enum class Mask { none, bias, boolean };
enum class Layout { blhd, bhld };

// The fields and defaults of --shape.
struct Problem {
  int batch = 0, heads = 0, q_len = 0, head_dim = 0;
  int kv_heads = 0, kv_len = 0, v_head_dim = 0;  // 0: as heads, q_len and head_dim
  Dtype dtype = Dtype::fp16;
  bool causal = false;
  Align align = Align::top_left;
  Mask mask = Mask::none;
  std::string_view mask_shape = "bhqk";           // 1 for each broadcast dimension, as in b11k
  long long window_left = -1, window_right = -1;  // negative: no bound
  double softcap = 0;                             // 0: none
  Layout layout = Layout::blhd;                   // plays no part in the choice
};

// The facts of a lookup file's `device` that say which model it is.
struct Device {
  std::string_view vendor, name, arch, matrix_units;
  int multiprocessors = 0, shared_bytes = 0, memory_bus_bits = 0;
};

struct Setting {
  std::string_view name;
  double number;          // false and true are 0 and 1
  std::string_view text;  // of a value that is a string
};

// A kernel and its config, which is a range of settings.
struct Choice {
  std::string_view kernel;  // a family's name, or "torch" with the setting "backend"
  double time_us = 0;
  const Setting *first = nullptr, *last = nullptr;

  constexpr const Setting* begin() const { return first; }
  constexpr const Setting* end() const { return last; }

  constexpr int get(std::string_view name, int otherwise = 0) const {
    for (const Setting& setting : *this) {
      if (setting.name == name) return static_cast<int>(setting.number);
    }
    return otherwise;
  }
};

struct Entry {
  int device;  // an index in kDevices
  Problem problem;
  Choice fastest;
  Choice own;  // the best that is not PyTorch's; its kernel is empty if there is none
};

// The winning config of a whole program on one card.
struct Program {
  int device;             // an index in kDevices
  std::string_view name;  // of its space's file, without .toml
  double metric;
  std::string_view unit;
  Choice config;
};

enum class Source { exact, nearest, related, untuned };

struct Match {
  Source source = Source::untuned;
  const Entry* entry = nullptr;
  const Choice* choice = nullptr;

  explicit operator bool() const { return entry != nullptr; }
};

// The export writes here: kMaxRatio, kDevices, kPlaces, kSettings, kEntries and kPrograms.

namespace detail {

inline constexpr double kFar = std::numeric_limits<double>::infinity();

constexpr double ratio(double a, double b) { return a > b ? a / b : b / a; }

inline bool banded(const Problem& p) {
  return p.causal || p.window_left >= 0 || p.window_right >= 0;
}

// With every default filled in, so that equal calls have equal fields.
inline Problem settled(Problem p) {
  if (!p.kv_heads) p.kv_heads = p.heads;
  if (!p.kv_len) p.kv_len = p.q_len;
  if (!p.v_head_dim) p.v_head_dim = p.head_dim;
  if (p.q_len == p.kv_len || !banded(p)) p.align = Align::top_left;
  if (p.mask == Mask::none) p.mask_shape = "bhqk";
  p.window_left = std::max(p.window_left, -1LL);
  p.window_right = std::max(p.window_right, -1LL);
  return p;
}

inline bool valid(const Problem& p) {
  for (int size : {p.batch, p.heads, p.kv_heads, p.q_len, p.kv_len, p.head_dim, p.v_head_dim}) {
    if (size < 1 || size > 1 << 30) return false;
  }
  if (p.mask_shape.size() != 4) return false;
  for (unsigned i = 0; i < 4; ++i) {
    if (p.mask_shape[i] != '1' && p.mask_shape[i] != "bhqk"[i]) return false;
  }
  return p.heads % p.kv_heads == 0 && p.softcap >= 0 && p.softcap < kFar;
}

// 0 for the same model, 1 or more for a related GPU, and kFar for anything else.
constexpr double device_distance(const Device& a, const Device& b) {
  if (a.vendor != b.vendor || a.arch != b.arch) return kFar;
  if (a.vendor == "cpu") {
    return a.name == b.name && a.multiprocessors == b.multiprocessors ? 0 : kFar;
  }
  if (a.matrix_units != b.matrix_units) return kFar;
  const std::array<int, 3> ours{a.multiprocessors, a.shared_bytes, a.memory_bus_bits};
  const std::array<int, 3> theirs{b.multiprocessors, b.shared_bytes, b.memory_bus_bits};
  double distance = 1;
  bool same = true;
  for (unsigned i = 0; i < 3; ++i) {
    same = same && ours[i] == theirs[i];
    distance *= ratio(std::max(ours[i], 1), std::max(theirs[i], 1));
  }
  return same ? 0 : distance;
}

// The fields that an entry must share with a problem, whatever their sizes.
inline auto kind(const Problem& p) {
  // A lone query at the last key sees every key, causal or not.
  const bool at_last_key = p.q_len == 1 && (p.align == Align::bottom_right || p.kv_len == 1);
  return std::make_tuple(p.dtype, p.head_dim, p.v_head_dim, p.mask, p.softcap,
                         p.causal && !at_last_key, p.window_left, p.window_right);
}

// Of the sizes as a kernel feels them: heads in all, heads to a KV head, and the two lengths.
inline std::array<double, 4> size_ratios(const Problem& a, const Problem& b) {
  return {ratio(1.0 * a.batch * a.heads, 1.0 * b.batch * b.heads),
          ratio(a.heads / a.kv_heads, b.heads / b.kv_heads), ratio(a.q_len, b.q_len),
          ratio(a.kv_len, b.kv_len)};
}

inline bool within_reach(const Problem& a, const Problem& b) {
  if (kind(a) != kind(b)) return false;
  if (a.q_len != a.kv_len && b.q_len != b.kv_len && banded(a) && banded(b) && a.align != b.align) {
    return false;
  }
  const int ours[] = {a.batch, a.heads, a.q_len, a.kv_len};
  const int theirs[] = {b.batch, b.heads, b.q_len, b.kv_len};
  const auto ratios = size_ratios(a, b);
  for (unsigned i = 0; i < 4; ++i) {
    // Along a dimension of size 1 a mask is broadcast and whole at once.
    if (a.mask_shape[i] != b.mask_shape[i] && ours[i] > 1 && theirs[i] > 1) return false;
    if (ratios[i] > kMaxRatio) return false;
  }
  return true;
}

// How well an entry suits a settled problem; the least is the best.
struct Rank {
  Rank(const Device& device, const Problem& problem, const Entry& entry)
      : remoteness(device_distance(device, kDevices[entry.device])),
        place(kPlaces[entry.device]),
        renamed(device.name != kDevices[entry.device].name) {
    for (double factor : size_ratios(problem, entry.problem)) distance *= factor;
    inexact = distance > 1 || problem.batch != entry.problem.batch;
  }

  auto key() const { return std::make_tuple(remoteness, distance, inexact, place, renamed); }
  bool operator<(const Rank& other) const { return key() < other.key(); }

  double remoteness, distance = 1;
  bool inexact;
  int place;
  bool renamed;
};

// The best of this device's entries and its relatives' that `accepts` takes, or null.
template <class Filter>
const Entry* closest(const Device& device, const Problem& problem, Filter accepts) {
  const Entry* best = nullptr;
  for (const Entry& entry : kEntries) {
    if (!accepts(entry)) continue;
    const Rank rank(device, problem, entry);
    if (rank.remoteness < kFar && (!best || rank < Rank(device, problem, *best))) best = &entry;
  }
  return best;
}

}  // namespace detail

// What serves the problem on this device. With `own` that is never PyTorch.
inline Match select(const Device& device, Problem problem, bool own = false) {
  problem = detail::settled(problem);
  if (!detail::valid(problem)) return {};
  const Entry* entry = detail::closest(device, problem, [&](const Entry& other) {
    return !(own && other.own.kernel.empty()) && detail::within_reach(problem, other.problem);
  });
  if (!entry) return {};
  const detail::Rank rank(device, problem, *entry);
  const Source here = rank.inexact ? Source::nearest : Source::exact;
  return {rank.remoteness > 0 ? Source::related : here, entry, own ? &entry->own : &entry->fastest};
}

// The program's entry for this card, or else for the closest related card, or else null.
constexpr const Program* select_program(const Device& device, std::string_view name) {
  const auto rank = [&](const Program& program) {
    const Device& tuned = kDevices[program.device];
    return std::make_tuple(detail::device_distance(device, tuned), kPlaces[program.device],
                           device.name != tuned.name);
  };
  const Program* best = nullptr;
  for (const Program& program : kPrograms) {
    if (program.name != name || std::get<0>(rank(program)) == detail::kFar) continue;
    if (!best || rank(program) < rank(*best)) best = &program;
  }
  return best;
}

}  // namespace attention_tuner
