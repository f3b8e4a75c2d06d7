/* Inputs and expected results of support/fixture_modules.py, for C and C++ test programs. */
#include <stdio.h>
#include <stdlib.h>

#define SIZE 208
#define CHECK(condition) ((condition) ? (void)0 : (printf("line %d: %s\n", __LINE__, #condition), exit(1)))

typedef struct {
  float x[SIZE], b[SIZE], y[SIZE], total;
} fixture_tensors;

static inline void fill_inputs(fixture_tensors *t, int seed) {
  for (int i = 0; i < SIZE; i++) t->x[i] = (float)((i + seed) % 7), t->b[i] = (float)(seed % 5), t->y[i] = -1;
}

static inline int is_correct(const fixture_tensors *t, int factor) {
  float total = 0;
  for (int i = 0; i < SIZE; total += t->y[i++])
    if (t->y[i] != t->x[SIZE - 1 - i] * (float)(factor * (SIZE - 1 - i)) + t->b[i]) return 0;
  return total == t->total;
}
