// Runs steps of a model named `trial` on a GPU. It takes the options that measure.sh gives a CPU's runner,
// and prints the same format, except that each range of steps is timed as a unit and reported as its last step.
#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "trial.cu"

struct Range {
  int first, end;
};

static void check_status(int status) {
  if (status == cudaSuccess) return;
  fprintf(stderr, "%s\n", trial_error_string(status));
  switch (status) {
    case cudaErrorIllegalAddress:
    case cudaErrorIllegalInstruction:
    case cudaErrorMisalignedAddress:
    case cudaErrorLaunchFailure:
    case cudaErrorLaunchOutOfResources: abort();  // a kernel's fault
    case cudaErrorNoKernelImageForDevice: exit(3);
    default: exit(1);
  }
}

static void *allocate_zeroed(size_t bytes) {
  void *memory;
  check_status(cudaMalloc(&memory, bytes));
  check_status(cudaMemset(memory, 0, bytes));
  return memory;
}

int main(int argc, char **argv) {
  std::vector<Range> once, only;
  int repeat = 1;
  for (int i = 1; i < argc; i++) {
    Range range;
    if (sscanf(argv[i], "--once=%d:%d", &range.first, &range.end) == 2) once.push_back(range);
    if (sscanf(argv[i], "--only=%d:%d", &range.first, &range.end) == 2) only.push_back(range);
    sscanf(argv[i], "--repeat=%d", &repeat);
  }

  std::vector<char> content(TRIAL_WEIGHTS_BYTES);
  FILE *file = fopen("trial.weights", "rb");
  if (!file || fread(content.data(), 1, content.size(), file) != content.size()) return perror("trial.weights"), 1;
  void *weights = allocate_zeroed(content.size()), *workspace = allocate_zeroed(TRIAL_WORKSPACE_BYTES);
  void *sums[] = {allocate_zeroed(4), allocate_zeroed(4)};
  check_status(cudaMemcpy(weights, content.data(), content.size(), cudaMemcpyHostToDevice));
  cudaStream_t stream;
  check_status(cudaStreamCreate(&stream));
  for (Range range : once) check_status(trial_run_steps(weights, sums, workspace, stream, range.first, range.end));
  check_status(cudaStreamSynchronize(stream));

  if (repeat == 0) {
    float results[2];
    for (int i = 0; i < 2; i++) check_status(cudaMemcpy(&results[i], sums[i], 4, cudaMemcpyDeviceToHost));
    return fwrite(results, sizeof results, 1, stdout) != 1;
  }

  // A repeat is one graph, so that the GPU never waits for the host between an event and a kernel.
  std::vector<cudaEvent_t> events(only.size() + 1);
  for (cudaEvent_t &event : events) check_status(cudaEventCreate(&event));
  cudaGraph_t graph;
  cudaGraphExec_t graph_exec;
  check_status(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  check_status(cudaEventRecordWithFlags(events[0], stream, cudaEventRecordExternal));
  for (size_t i = 0; i < only.size(); i++) {
    check_status(trial_run_steps(weights, sums, workspace, stream, only[i].first, only[i].end));
    check_status(cudaEventRecordWithFlags(events[i + 1], stream, cudaEventRecordExternal));
  }
  check_status(cudaStreamEndCapture(stream, &graph));
  check_status(cudaGraphInstantiateWithFlags(&graph_exec, graph, 0));

  printf("{\"threads\": 1, \"steps\": [");
  for (int run = 0; run < repeat; run++) {
    check_status(cudaGraphLaunch(graph_exec, stream));
    check_status(cudaStreamSynchronize(stream));
    printf(run ? ", [" : "[");
    for (size_t i = 0; i < only.size(); i++) {
      float milliseconds;
      check_status(cudaEventElapsedTime(&milliseconds, events[i], events[i + 1]));
      for (int step = only[i].first + 1; step < only[i].end; step++) printf("0, ");
      printf(i + 1 < only.size() ? "%.9f, " : "%.9f", milliseconds / 1e3);
    }
    printf("]");
  }
  printf("]}\n");
}
