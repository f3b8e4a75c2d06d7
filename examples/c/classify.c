/* Prints the most likely class of an image, given as a binary PPM file of the model's size.
 *
 *   stridec compile resnet18.onnx -o out --input x:uint8:nhwc --mean 123.7,116.3,103.5 --std 58.4,57.1,57.4
 *   cc -Iout examples/c/classify.c out/libmodel.a -lm -pthread -o classify
 *   ./classify photo.ppm
 */
#define _POSIX_C_SOURCE 200112L
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static const int shape[] = MODEL_INPUT0_SHAPE; /* batch, height, width, colours */
static uint8_t pixels[MODEL_INPUT0_ELEMENTS];
static float scores[MODEL_OUTPUT0_ELEMENTS];

static int read_image(const char *path) {
  FILE *file = fopen(path, "rb");
  if (!file) return 0;
  int width, height;
  int valid = fscanf(file, "P6 %d %d 255%*c", &width, &height) == 2 && height == shape[1] && width == shape[2] &&
              fread(pixels, sizeof pixels, 1, file) == 1;
  fclose(file);
  return valid;
}

int main(int argc, char **argv) {
  if (argc != 2 || !read_image(argv[1])) {
    fprintf(stderr, "expected a binary PPM file of %d x %d pixels\n", shape[2], shape[1]);
    return 1;
  }

  /* Create the workspace and the pool once, and reuse them for every image. */
  void *workspace;
  if (posix_memalign(&workspace, 64, MODEL_WORKSPACE_BYTES)) return 1;
  stridec_pool *pool = stridec_pool_create(0);

  int status = model_run(pixels, scores, workspace, pool);

  stridec_pool_destroy(pool);
  free(workspace);
  if (status != STRIDEC_OK) {
    fprintf(stderr, "model_run returned %d\n", status);
    return 1;
  }

  int best = 0;
  for (int i = 1; i < MODEL_OUTPUT0_ELEMENTS; i++)
    if (scores[i] > scores[best]) best = i;
  printf("class %d\n", best);
  return 0;
}
