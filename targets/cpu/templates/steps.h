/* Runs a model's steps and partitions their tasks among threads. It needs no C library.
 * The including file defines THREAD_LIMIT. */

{% include "fp_mode.h" %}

typedef struct {
  const char *weights;
  void *const *tensors; /* the inputs, the outputs, and any state */
  char *workspace;
} memory;

typedef struct {
  void (*call)(const memory *buffers, size_t thread, int32_t task);
  int32_t tasks;
} step;

/* One thread's range of tasks. The owner takes tasks from the front, for locality with the data that it wrote in the
 * previous step; a thread that has finished steals from the back. Decrementing `remaining` claims one task. */
typedef struct {
  int32_t first, remaining, end;
} __attribute__((aligned(64))) task_range;

typedef struct {
  memory buffers;
  step step;
  int threads;
  fp_register fp_mode; /* of the calling thread; every task runs in it, so results do not depend on the thread */
  task_range ranges[THREAD_LIMIT];
} job;

static int claim_task(task_range *range) {
  return __atomic_load_n(&range->remaining, __ATOMIC_RELAXED) > 0 &&
         __atomic_sub_fetch(&range->remaining, 1, __ATOMIC_RELAXED) >= 0;
}

static void run_tasks(void *argument, int thread) {
  job *step_job = argument;
  fp_register worker_fp_mode = exchange_fp_mode(step_job->fp_mode);
  for (int32_t task = step_job->ranges[thread].first; claim_task(&step_job->ranges[thread]); task++)
    step_job->step.call(&step_job->buffers, thread, task);
  for (int i = 1; i < step_job->threads; i++) {
    task_range *victim = &step_job->ranges[thread + i - (thread + i < step_job->threads ? 0 : step_job->threads)];
    while (claim_task(victim))
      step_job->step.call(&step_job->buffers, thread, __atomic_sub_fetch(&victim->end, 1, __ATOMIC_RELAXED));
  }
  exchange_fp_mode(worker_fp_mode);
}

static void run_step_tasks(job *step_job, step next, stridec_pool *pool) {
  int threads = pool ? pool->threads : 1;
  if (threads > THREAD_LIMIT) threads = THREAD_LIMIT;
  if (threads > next.tasks) threads = next.tasks;
  if (threads <= 1) {
    for (int32_t task = 0; task < next.tasks; task++) next.call(&step_job->buffers, 0, task);
    return;
  }
  for (int32_t thread = 0, first = 0; thread < threads; thread++) {
    /* Exact at the last thread. In floating point, because ARMv7 may have no integer division. */
    int32_t end = (int32_t)((double)next.tasks * (thread + 1) / threads);
    step_job->ranges[thread].first = first;
    step_job->ranges[thread].remaining = end - first;
    step_job->ranges[thread].end = first = end;
  }
  step_job->step = next;
  step_job->threads = threads;
  step_job->fp_mode = get_fp_mode();
  pool->parallel_for(pool->context, threads, run_tasks, step_job);
}
