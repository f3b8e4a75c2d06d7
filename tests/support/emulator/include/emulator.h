// The emulator functions that translated CUDA source calls.
#include <stddef.h>
#include <stdint.h>

struct CUstream_st;

struct GpuLaunch {
  void *kernel;
  void *arguments[128];
  unsigned blocks, threads, shared_bytes;
  bool starts_early;
};

extern "C" {
int gpu_launch(const GpuLaunch *launch, void (*call)(void *kernel, void *const *arguments), CUstream_st *stream);
int gpu_allow_shared(void *kernel, int bytes);
int gpu_fill(void *target, int byte, size_t count, CUstream_st *stream);
int gpu_copy(void *target, const void *source, size_t count, int is_to_host, CUstream_st *stream);
int gpu_synchronize(CUstream_st *stream);

unsigned gpu_block(void) __attribute__((const));
unsigned gpu_thread(void) __attribute__((const));
char *gpu_shared(size_t static_bytes);
void gpu_barrier(void);
void gpu_await_last_kernel(void);
void gpu_copy_async(uint32_t target, const void *source, unsigned size, unsigned read, const void *site);
void gpu_commit_copies(void);
void gpu_await_copies(unsigned groups_left);
uint32_t gpu_butterfly(uint32_t value, unsigned distance);
void gpu_mma(bool is_half, float *accumulators, const uint32_t *a, const uint32_t *b);
}
