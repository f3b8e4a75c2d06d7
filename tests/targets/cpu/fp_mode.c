/* Runs the fixture model on a custom pool whose worker's floating-point mode differs from the caller's. */
#include <fenv.h>
#include <stdint.h>
#include <string.h>

#include "model.h"
#include "fixture_check.h"

#if defined(__x86_64__)
#define FLUSH_TO_ZERO 0x8040u
#define READ(value) __asm__ volatile("stmxcsr %0" : "=m"(value))
#define WRITE(value) __asm__ volatile("ldmxcsr %0" : : "m"(value) : "memory")
#elif defined(__aarch64__)
#define FLUSH_TO_ZERO (1u << 24)
#define READ(value) __asm__ volatile("mrs %0, fpcr" : "=r"(value))
#define WRITE(value) __asm__ volatile("msr fpcr, %0" : : "r"(value) : "memory")
#else
#define FLUSH_TO_ZERO (1u << 24)
#define READ(value) __asm__ volatile("vmrs %0, fpscr" : "=r"(value))
#define WRITE(value) __asm__ volatile("vmsr fpscr, %0" : : "r"(value) : "memory")
#endif

static char workspace[MODEL_WORKSPACE_BYTES] __attribute__((aligned(64)));

/* Bit 0 of a mode flushes denormals, and bit 1 rounds upward. */
static int get_mode(void) {
  uintptr_t value = 0;
  READ(value);
  return !!(value & FLUSH_TO_ZERO) | (fegetround() == FE_UPWARD) << 1;
}

static void set_mode(int mode) {
  uintptr_t value = 0;
  fesetround(mode & 2 ? FE_UPWARD : FE_TONEAREST);
  READ(value);
  value = mode & 1 ? value | FLUSH_TO_ZERO : value & ~(uintptr_t)FLUSH_TO_ZERO;
  WRITE(value);
}

static void run_in_worker_mode(void *context, int count, void (*work)(void *, int), void *job) {
  int caller_mode = get_mode(), worker_mode = *(int *)context;
  set_mode(worker_mode);
  while (count--) work(job, count);
  CHECK(get_mode() == worker_mode);
  set_mode(caller_mode);
}

int main(void) {
  static fixture_tensors input, expected[4], actual;
  for (int i = 0; i < SIZE; i++) input.x[i] = i % 2 ? 1e-42f : 0.1f;
  for (int mode = 0; mode < 4; mode++) {
    set_mode(mode);
    CHECK(!model_run(input.x, input.b, expected[mode].y, &expected[mode].total, workspace, NULL));
    for (int other = 0; other < mode; other++) CHECK(memcmp(expected[mode].y, expected[other].y, sizeof actual.y));
    for (int worker_mode = 0; worker_mode < 4; worker_mode++) {
      stridec_pool pool = {run_in_worker_mode, &worker_mode, 3};
      CHECK(!model_run(input.x, input.b, actual.y, &actual.total, workspace, &pool) && get_mode() == mode);
      CHECK(!memcmp(actual.y, expected[mode].y, sizeof actual.y));
    }
  }
  return 0;
}
