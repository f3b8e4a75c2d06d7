/* Reads and writes the calling thread's floating-point control register. FP_MODE_MASK selects its mode bits
 * (denormal handling, rounding and traps) and leaves out its status flags. */
#if defined(__x86_64__)
#define FP_MODE_MASK 0xffc0u /* MXCSR: DAZ, the exception masks, the rounding mode, FTZ */
typedef uint32_t fp_register;
#define READ_FP_REGISTER(value) __asm__ volatile("stmxcsr %0" : "=m"(value))
#define WRITE_FP_REGISTER(value) __asm__ volatile("ldmxcsr %0" : : "m"(value) : "memory")
#elif defined(__aarch64__)
#define FP_MODE_MASK 0xffffffffu /* FPCR has no status flags */
typedef uint64_t fp_register;
#define READ_FP_REGISTER(value) __asm__ volatile("mrs %0, fpcr" : "=r"(value))
#define WRITE_FP_REGISTER(value) __asm__ volatile("msr fpcr, %0" : : "r"(value) : "memory")
#else
#define FP_MODE_MASK 0x07ff9f00u /* FPSCR: bits 16-26 (AHP, DN, FZ, RMode, ...) and the trap enables */
typedef uint32_t fp_register;
#define READ_FP_REGISTER(value) __asm__ volatile("vmrs %0, fpscr" : "=r"(value))
#define WRITE_FP_REGISTER(value) __asm__ volatile("vmsr fpscr, %0" : : "r"(value) : "memory")
#endif

static fp_register get_fp_mode(void) {
  fp_register value;
  READ_FP_REGISTER(value);
  return value & FP_MODE_MASK;
}

/* Returns the previous mode. A write can stall the pipeline, so it is skipped if the mode is unchanged. */
static fp_register exchange_fp_mode(fp_register mode) {
  fp_register value;
  READ_FP_REGISTER(value);
  fp_register previous = value & FP_MODE_MASK;
  if (previous != mode) {
    value ^= previous ^ mode;
    WRITE_FP_REGISTER(value);
  }
  return previous;
}
