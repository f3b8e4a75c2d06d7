/* Trains a small CNN on handwritten digits, then tests it on images that it has not seen. See prepare.py. */
#include <stdio.h>

#include "classify.h"
#include "digits.h"

enum { IMAGES = 1797, TRAINING_IMAGES = 1440, PIXELS = 64, CLASSES = 10, EPOCHS = 12 };
enum { BATCH = DIGITS_INPUT1_ELEMENTS, STEPS = EPOCHS * TRAINING_IMAGES / BATCH };

static float images[IMAGES][PIXELS];
static int64_t labels[IMAGES];
static _Alignas(64) float state[DIGITS_STATE_BYTES / sizeof(float)];
static _Alignas(64) char training_workspace[DIGITS_WORKSPACE_BYTES], workspace[CLASSIFY_WORKSPACE_BYTES];

static int train(stridec_pool *pool) {
  int status = digits_init(state);
  for (int step = 0; step < STEPS && status == STRIDEC_OK; step++) {
    int first = step * BATCH % TRAINING_IMAGES;
    float loss, rate = DIGITS_LEARNING_RATE * (step < STEPS * 2 / 3 ? 1 : 0.1f);
    status = digits_step(state, images[first], labels + first, rate, &loss, training_workspace, pool);
    if (status == STRIDEC_OK && (step < 20 || first == 0)) printf("step %d loss %.6f\n", step, loss);
  }
  return status;
}

static int test(void) {
  int correct_count = 0;
  for (int image = TRAINING_IMAGES; image < IMAGES; image++) {
    float scores[CLASSES];
    int best = 0, status = classify_run(state, images[image], scores, workspace, NULL);
    if (status != STRIDEC_OK) return status;
    for (int digit = 1; digit < CLASSES; digit++)
      if (scores[digit] > scores[best]) best = digit;
    correct_count += best == labels[image];
  }
  printf("held-out accuracy %.4f\n", (double)correct_count / (IMAGES - TRAINING_IMAGES));
  return STRIDEC_OK;
}

int main(int argc, char **argv) {
  FILE *file = argc == 2 ? fopen(argv[1], "rb") : NULL;
  if (!file || !fread(images, sizeof images, 1, file) || !fread(labels, sizeof labels, 1, file)) {
    fprintf(stderr, "usage: train DIGITS.BIN, the file that prepare.py wrote\n");
    return 2;
  }
  fclose(file);

  stridec_pool *pool = stridec_pool_create(0);
  int status = train(pool);
  stridec_pool_destroy(pool);
  if (status == STRIDEC_OK) status = test();
  if (status != STRIDEC_OK) fprintf(stderr, "the library returned %d\n", status);
  return status;
}
