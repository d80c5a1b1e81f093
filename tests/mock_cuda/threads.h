// Part of a mock of CUDA, for tests: just enough to run a kernel's source on the CPU. It is not a GPU.
// Each thread is a coroutine. One warp runs as far as it can before the next starts, which shows a missing barrier.
typedef unsigned long Word;
struct Copy { void* to; const void* from; unsigned nbytes, batch; };
struct Thread { unsigned x, y, z, batches, copy_count; Copy copies[128]; };
struct Machine {
  Thread* thread;
  struct { unsigned x, y, z; } block;
  int lane;
  void (*wait_for_warp)(), (*wait_for_block)();
  Word board[32][8];  // where the lanes of a warp leave values for each other
};
