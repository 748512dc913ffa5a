// Lets a test call an export through ctypes. The structs are those of tests/jobs/exports.py.
#ifdef WITH_LAUNCH
#include "attention_tuner_launch.h"
#else
#include "attention_tuner.h"
#endif

#include <string>

namespace at = attention_tuner;

struct Shape {
  long long numbers[14];
  double softcap;
  const char* mask_shape;

  at::Problem problem() const {
    const long long* n = numbers;
    at::Problem p{int(n[0]), int(n[1]), int(n[2]), int(n[3]), int(n[4]), int(n[5]), int(n[6])};
    p.dtype = at::Dtype(n[7]), p.causal = n[8], p.align = at::Align(n[9]);
    p.mask = at::Mask(n[10]), p.window_left = n[11], p.window_right = n[12];
    p.layout = at::Layout(n[13]), p.softcap = softcap, p.mask_shape = mask_shape;
    return p;
  }
};

struct Facts {
  const char *vendor, *name, *arch, *matrix_units;
  int multiprocessors, shared_bytes, memory_bus_bits;
};

// The source, the device's name, the kernel, its time and its settings, with 0x1f between them.
extern "C" const char* selected(const Facts* f, const Shape* shape, int own) {
  const at::Device device{f->vendor,          f->name,         f->arch,           f->matrix_units,
                          f->multiprocessors, f->shared_bytes, f->memory_bus_bits};
  const at::Match match = at::select(device, shape->problem(), own);
  const char* sources[] = {"exact", "nearest", "related", "untuned"};
  static std::string text;
  text = sources[int(match.source)];
  if (!match) return text.c_str();
  auto add = [&](std::string_view word) { text.append("\x1f").append(word); };
  add(at::kDevices[match.entry->device].name);
  add(match.choice->kernel);
  add(std::to_string(match.choice->time_us));
  for (const at::Setting& setting : *match.choice) {
    add(setting.name);
    add(setting.text.empty() ? std::to_string(match.choice->get(setting.name)) : setting.text);
  }
  return text.c_str();
}

#ifdef WITH_LAUNCH
extern "C" int attend(const Shape* shape, void** pointers, float scale, at::Stream stream) {
  at::Args args(shape->problem());
  args.query = pointers[0], args.key = pointers[1], args.value = pointers[2];
  args.output = pointers[3], args.mask = pointers[4];
  args.lse = static_cast<float*>(pointers[5]), args.workspace = pointers[6];
  if (scale) args.scale = scale;
  return at::launch(args, stream);
}

extern "C" long long workspace_bytes(const Shape* shape) {
  return at::workspace_bytes(shape->problem());
}
#endif
