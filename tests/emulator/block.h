// The state of a launch, shared by the scheduler (machine.cpp) and the instructions.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <vector>

#include "common/backward_args.h"
#include "machine.h"

namespace emulator {

// For each lane and each of its values, the place of that value in a row-major matrix.
struct Layout {
  int columns, depth, a_values, b_values, d_values;
  const unsigned char *a, *b, *d;
};

constexpr int kMaxIntegers = 16, kMaxWarpSize = 64;

// emulator.py has the same struct.
struct Launch {
  void* entry;
  const void* args;
  int args_bytes;
  int integers[kMaxIntegers];
  unsigned grid[3];
  int threads, shared_bytes, warp_size;
  const Layout* layouts;
  int layout_count;
  bool mirrored;
};

struct Copy {
  void* shared;
  const void* global;  // null for zeros
  int group;
};

struct Thread;
using Instruction = void (*)(Thread* warp);

struct Thread {
  enum State { kReady, kAtInstruction, kAtBarrier, kDone } state;
  Instruction instruction;
  void* operands;
  std::vector<Copy> copies;  // in flight
  int committed_groups;
  bool started;
  ucontext_t start;
  jmp_buf context;
};

extern Launch launch;
extern Thread* running;

// Ends the launch.
[[noreturn]] void fault(const char* reason);

// Waits for the rest of the warp, and then the instruction runs once for all its lanes.
void execute(Instruction instruction, void* operands);

}  // namespace emulator
