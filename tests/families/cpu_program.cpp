// The cpu kernel inside a program, as an engine would include it.
//
// Reads AttentionArgs, a thread count and six buffers (each a size and its bytes) from standard
// input, and writes the last two buffers, the output and the log-sum-exp, to standard output.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

#include "cpu/attention.cpp"

static void receive(void* to, size_t bytes) {
  if (fread(to, 1, bytes, stdin) != bytes) exit(1);
}

// Ends at a page that may not be touched, so that reading past a tensor is a crash.
struct Buffer {
  size_t bytes;
  char* data = nullptr;

  Buffer() {
    receive(&bytes, sizeof bytes);
    if (bytes == 0) return;
    const size_t page = getpagesize(), usable = (bytes + page - 1) / page * page;
    void* pages = mmap(nullptr, usable + page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mprotect(pages, usable, PROT_READ | PROT_WRITE)) exit(1);
    data = static_cast<char*>(pages) + usable - bytes;
    receive(data, bytes);
  }
};

int main() {
  AttentionArgs args;
  int threads;
  receive(&args, sizeof args);
  receive(&threads, sizeof threads);
  const Buffer query, key, value, mask, output, lse;
  args.query = query.data;
  args.key = key.data;
  args.value = value.data;
  args.mask = mask.data;
  args.output = output.data;
  args.lse = reinterpret_cast<float*>(lse.data);
  attention_cpu(&args, threads);
  fwrite(output.data, 1, output.bytes, stdout);
  if (lse.data) fwrite(lse.data, 1, lse.bytes, stdout);
}
