// The interface between driver.cc and kernels.cc.
#include "include/emulator.h"

struct Work {
  GpuLaunch launch;
  void (*call)(void *kernel, void *const *arguments);
};

// Tests read these, and set `launches_until_failure`.
struct Counters {
  long kernels, bank_conflicts, shared_accesses, graphs_built, graph_launches, bytes_copied, live_handles;
  long launches_until_failure;
};
extern "C" Counters counters;

bool is_allocated(const char *address, size_t size);
const char *run_kernel(const Work &work);  // returns the fault, if there was one
