/* Uses pools in every way that the header allows. Run under the sanitizers. */
#define _GNU_SOURCE
#include <dirent.h>
#include <pthread.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "model.h"
#include "fixture_check.h"

static void run_repeatedly(stridec_pool *pool, int runs) {
  void *workspace = aligned_alloc(64, MODEL_WORKSPACE_BYTES);
  for (int run = 0; run < runs; run++) {
    fixture_tensors t;
    fill_inputs(&t, run);
    CHECK(model_run(t.x, t.b, t.y, &t.total, workspace, pool) == STRIDEC_OK && is_correct(&t, 1));
    if (run % 500 == 499) usleep(2000); /* long enough for the workers to fall asleep */
  }
  free(workspace);
}

static void *run_caller(void *pool) { return run_repeatedly(pool, 2000), NULL; }

/* A barrier: blocks until every index has started, which requires one thread per index. */
static void wait_at_barrier(void *waiting, int index) {
  __atomic_sub_fetch((int *)waiting, 1, __ATOMIC_RELAXED);
  while (__atomic_load_n((int *)waiting, __ATOMIC_RELAXED)) usleep(100);
  if (index) usleep(3000); /* long enough for the caller to sleep */
}

static int count_threads_in_state(char state) {
  DIR *tasks = opendir("/proc/self/task");
  int count = 0;
  for (struct dirent *task; (task = readdir(tasks));) {
    char path[300], line[512] = "";
    snprintf(path, sizeof path, "/proc/self/task/%s/stat", task->d_name);
    FILE *file = task->d_name[0] == '.' ? NULL : fopen(path, "r");
    if (file && fgets(line, sizeof line, file)) count += strrchr(line, ')')[2] == state;
    if (file) fclose(file);
  }
  closedir(tasks);
  return count;
}

int main(void) {
  CHECK(!stridec_pool_create(-1));
  stridec_pool_destroy(NULL);
  for (int threads = 0; threads < 40; threads += 1 + threads) { /* up to far more than the cores or the scratch slots */
    stridec_pool *pool = stridec_pool_create(threads);
    run_repeatedly(pool, 600);
    stridec_pool_destroy(pool);
    stridec_pool_destroy(stridec_pool_create(threads));
  }

  stridec_pool *pool = stridec_pool_create(3);
  pthread_t callers[4];
  for (int i = 0; i < 4; i++) pthread_create(&callers[i], NULL, run_caller, pool);
  for (int i = 0; i < 4; i++) pthread_join(callers[i], NULL);

  for (int iteration = 0; iteration < 3; iteration++) { /* idle workers sleep, and work wakes them all */
    while (count_threads_in_state('R') > 1) usleep(1000);
    int waiting = 3;
    pool->parallel_for(pool->context, 3, wait_at_barrier, &waiting);
  }

  int status;
  if (fork() == 0) run_repeatedly(pool, 10), stridec_pool_destroy(pool), _exit(0);
  CHECK(wait(&status) > 0 && status == 0);
  run_repeatedly(pool, 10);
  stridec_pool_destroy(pool);
  return 0;
}
