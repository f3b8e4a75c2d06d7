/* Declarations common to all stridec libraries. One pool can serve any number of them. */
#ifndef STRIDEC_COMMON_1
#define STRIDEC_COMMON_1

enum {
  STRIDEC_OK = 0,
  STRIDEC_UNSUPPORTED_CPU = 1, /* this processor lacks instructions that the library was compiled for */
  STRIDEC_BAD_ARGUMENT = 2     /* a null or misaligned pointer, steps that do not exist, or another model's state */
};

/* A thread pool. To supply your own, set these fields: `parallel_for` must call `work(job, i)` once for each i
 * below `count`, in any order and on any threads, and return when all those calls have returned. `count`
 * never exceeds `threads`. */
typedef struct stridec_pool {
  void (*parallel_for)(void *context, int count, void (*work)(void *job, int i), void *job);
  void *context;
  int threads;
} stridec_pool;

#endif

/* An index or a class label was out of range. The outputs are undefined, and a training state is unchanged. */
#define STRIDEC_BAD_INDEX 3
