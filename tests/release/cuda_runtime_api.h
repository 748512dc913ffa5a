// Takes the place of CUDA's header, so that a source export builds for the host and sees an H100.
#pragma once

#include "runtime_stand_in.h"

inline const bool is_an_h100 = [] {
  std::strcpy(machine.name, "NVIDIA H100 80GB HBM3");
  machine.sm = 90, machine.multiprocessors = 132, machine.shared_bytes = 232448;
  machine.memory_bus_bits = 5120, machine.max_threads = 1024;
  return true;
}();
