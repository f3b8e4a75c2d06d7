// The CUDA runtime calls that runner.cu needs in addition to an export's, implemented on the emulator's driver API.
#include <cuda_runtime.h>

typedef void *cudaEvent_t, *cudaGraph_t, *cudaGraphExec_t;
enum { cudaErrorNoKernelImageForDevice = 209, cudaErrorIllegalAddress = 700, cudaErrorLaunchOutOfResources };
enum { cudaErrorIllegalInstruction = 715, cudaErrorMisalignedAddress, cudaErrorLaunchFailure = 719 };

extern "C" int cuDevicePrimaryCtxRetain(...), cuCtxPushCurrent_v2(...), cuCtxSynchronize(), cuMemAlloc_v2(...),
    cuMemcpyHtoDAsync_v2(...), cuMemcpyDtoHAsync_v2(...), cuStreamCreate(...), cuStreamSynchronize(...),
    cuEventCreate(...), cuEventRecord(...), cuEventElapsedTime(...), cuStreamBeginCapture_v2(...),
    cuStreamEndCapture(...), cuGraphInstantiateWithFlags(...), cuGraphLaunch(...);

static void *context;
static int context_status = cuDevicePrimaryCtxRetain(&context, 0) || cuCtxPushCurrent_v2(context);

#define cudaMalloc cuMemAlloc_v2
#define cudaMemset(target, byte, count) (gpu_fill(target, byte, count, nullptr) || cuCtxSynchronize())
#define cudaMemcpyHostToDevice cuMemcpyHtoDAsync_v2
#define cudaMemcpyDeviceToHost cuMemcpyDtoHAsync_v2
#define cudaMemcpy(target, source, count, kind) (kind(target, source, size_t(count), nullptr) || cuCtxSynchronize())
#define cudaStreamCreate(stream) cuStreamCreate(stream, 1)
#define cudaStreamSynchronize cuStreamSynchronize
#define cudaEventCreate(event) cuEventCreate(event, 0)
#define cudaEventRecordWithFlags(event, stream, flags) cuEventRecord(event, stream)
#define cudaEventElapsedTime cuEventElapsedTime
#define cudaStreamBeginCapture(stream, mode) cuStreamBeginCapture_v2(stream, 2)
#define cudaStreamEndCapture cuStreamEndCapture
#define cudaGraphInstantiateWithFlags cuGraphInstantiateWithFlags
#define cudaGraphLaunch cuGraphLaunch
