// A driver for two emulated GPUs. It is compiled against the real cuda.h, which checks its names and signatures.
//
// Streams are maximally lazy: an operation runs only when it is waited for, which exposes missing synchronization.
#include <cuda.h>

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "machine.h"

#undef cuEventElapsedTime  // the first version, which older drivers have too

typedef std::function<void()> Operation;
struct CUgraph_st { std::vector<Operation> operations; };
struct CUgraphExec_st : CUgraph_st {};
struct CUstream_st { std::deque<Operation> queue; long completed_count = 0; CUgraph capture = nullptr; };
struct CUevent_st { CUstream stream = nullptr; long sequence_number = 0; std::chrono::steady_clock::time_point time; };
struct CUctx_st { int device; };

Counters counters;

namespace {

struct Allocation { size_t size; int device; };

CUctx_st contexts[] = {{0}, {1}};
thread_local std::vector<CUcontext> context_stack;
std::recursive_mutex lock;
std::map<const char *, Allocation> allocations;
std::map<void *, int> max_shared_bytes;
CUstream_st default_stream;
std::set<CUstream> streams = {&default_stream};
const char *fault, *reported_fault;

CUstream resolve_stream(CUstream stream) { return stream ? stream : &default_stream; }

CUresult enqueue(CUstream stream, Operation operation) {
  if (resolve_stream(stream)->capture) resolve_stream(stream)->capture->operations.push_back(operation);
  else resolve_stream(stream)->queue.push_back(operation);
  return CUDA_SUCCESS;
}

// Unlike a real fault, this one is reported once, so later tests can continue.
CUresult drain(CUstream stream, long end_count) {
  while (streams.count(stream) && stream->completed_count < end_count && stream->queue.size()) {
    Operation operation = stream->queue.front();
    stream->queue.pop_front(), stream->completed_count++;
    operation();
  }
  return fault ? CUDA_ERROR_ILLEGAL_ADDRESS : CUDA_SUCCESS;
}

CUresult synchronize(CUstream stream) {
  if (stream->capture) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  CUresult status = drain(stream, stream->completed_count + stream->queue.size());
  if (fault) reported_fault = fault, fault = nullptr;
  return status;
}

const Allocation *find_allocation(const char *address, size_t size) {
  auto entry = allocations.upper_bound(address);
  if (entry == allocations.begin()) return nullptr;
  --entry;
  return address + size <= entry->first + entry->second.size ? &entry->second : nullptr;
}

template <typename Handle> CUresult register_handle(Handle **result, Handle *handle) {
  *result = handle, counters.live_handles++;
  return CUDA_SUCCESS;
}

template <typename Handle> CUresult destroy_handle(Handle *handle) {
  delete handle, counters.live_handles--;
  return CUDA_SUCCESS;
}

}  // namespace

bool is_allocated(const char *address, size_t size) { return find_allocation(address, size); }

#define IN_CONTEXT                                    \
  std::lock_guard<std::recursive_mutex> guard(lock); \
  if (context_stack.empty()) return CUDA_ERROR_INVALID_CONTEXT
#define ON_DEVICE(address, size) \
  if (!is_allocated((const char *)(address), size)) return CUDA_ERROR_INVALID_VALUE

extern "C" {

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult status, const char **text) {
  *text = status == CUDA_ERROR_ILLEGAL_ADDRESS ? reported_fault : "rejected by the emulator";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return register_handle(context, contexts + device); }
CUresult cuDevicePrimaryCtxRelease(CUdevice) { return counters.live_handles--, CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { return context_stack.push_back(context), CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext *context) { IN_CONTEXT; return *context = context_stack.back(), context_stack.pop_back(), CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = context_stack.size() ? context_stack.back() : nullptr, CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice *device) { IN_CONTEXT; return *device = context_stack.back()->device, CUDA_SUCCESS; }
CUresult cuCtxSynchronize() {
  IN_CONTEXT;
  for (CUstream stream : streams)
    if (CUresult status = synchronize(stream)) return status;
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *result, size_t size) {
  IN_CONTEXT;
  if (!size) return CUDA_ERROR_INVALID_VALUE;
  char *memory = (char *)memset(aligned_alloc(256, size / 256 * 256 + 512), 0xff, size);  // NaN, as floats
  allocations[memory] = {size, context_stack.back()->device};
  return register_handle((char **)result, memory);
}
CUresult cuMemFree(CUdeviceptr address) {
  IN_CONTEXT;
  for (CUstream stream : streams) drain(stream, stream->completed_count + stream->queue.size());
  if (!allocations.erase((char *)address)) return CUDA_ERROR_INVALID_VALUE;
  return free((void *)address), counters.live_handles--, CUDA_SUCCESS;
}
CUresult cuPointerGetAttribute(void *result, CUpointer_attribute attribute, CUdeviceptr address) {
  std::lock_guard<std::recursive_mutex> guard(lock);
  ON_DEVICE(address, 1);
  if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) return CUDA_ERROR_INVALID_VALUE;
  return *(int *)result = find_allocation((char *)address, 1)->device, CUDA_SUCCESS;
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void *source, size_t size, CUstream stream) {
  IN_CONTEXT; ON_DEVICE(target, size);
  counters.bytes_copied += size;
  return enqueue(stream, [=] { memcpy((void *)target, source, size); });  // as late as if `source` were pinned
}
CUresult cuMemcpyDtoHAsync(void *target, CUdeviceptr source, size_t size, CUstream stream) {
  IN_CONTEXT; ON_DEVICE(source, size);
  counters.bytes_copied += size;
  return enqueue(stream, [=] { memcpy(target, (void *)source, size); });
}

CUresult cuStreamCreate(CUstream *result, unsigned flags) {
  IN_CONTEXT;
  if (flags != CU_STREAM_NON_BLOCKING) return CUDA_ERROR_INVALID_VALUE;
  return register_handle(result, *streams.insert(new CUstream_st).first);
}
CUresult cuStreamDestroy(CUstream stream) { IN_CONTEXT; return synchronize(stream), streams.erase(stream), destroy_handle(stream); }
CUresult cuStreamSynchronize(CUstream stream) { IN_CONTEXT; return synchronize(resolve_stream(stream)); }
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  IN_CONTEXT;
  if (resolve_stream(stream)->capture) return CUDA_ERROR_STREAM_CAPTURE_ISOLATION;
  return enqueue(stream, [recorded = *event] { drain(recorded.stream, recorded.sequence_number); });
}

CUresult cuEventCreate(CUevent *result, unsigned flags) {
  IN_CONTEXT;
  return flags && flags != CU_EVENT_DISABLE_TIMING ? CUDA_ERROR_INVALID_VALUE : register_handle(result, new CUevent_st);
}
CUresult cuEventDestroy(CUevent event) { IN_CONTEXT; return drain(event->stream, event->sequence_number), destroy_handle(event); }
CUresult cuEventSynchronize(CUevent event) { IN_CONTEXT; return drain(event->stream, event->sequence_number); }
CUresult cuEventRecord(CUevent event, CUstream stream) {
  IN_CONTEXT;
  enqueue(stream, [=] { event->time = std::chrono::steady_clock::now(); });
  event->stream = resolve_stream(stream), event->sequence_number = event->stream->completed_count + event->stream->queue.size();
  return CUDA_SUCCESS;
}
CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
  if (end->stream->completed_count < end->sequence_number) return CUDA_ERROR_NOT_READY;
  return *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count(), CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  IN_CONTEXT;
  return *status = resolve_stream(stream)->capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE, CUDA_SUCCESS;
}
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  IN_CONTEXT;
  if (!stream || stream->capture || mode != CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  return register_handle(&stream->capture, new CUgraph_st);
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
  IN_CONTEXT;
  return *graph = stream->capture, stream->capture = nullptr, CUDA_SUCCESS;
}
CUresult cuGraphInstantiateWithFlags(CUgraphExec *result, CUgraph graph, unsigned long long) {
  IN_CONTEXT;
  return counters.graphs_built++, register_handle(result, new CUgraphExec_st{*graph});
}
CUresult cuGraphDestroy(CUgraph graph) { IN_CONTEXT; return destroy_handle(graph); }
CUresult cuGraphExecDestroy(CUgraphExec graph) { IN_CONTEXT; return destroy_handle(graph); }
CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
  IN_CONTEXT;
  if (resolve_stream(stream)->capture) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  counters.graph_launches++;
  for (const Operation &operation : graph->operations) enqueue(stream, operation);
  return CUDA_SUCCESS;
}

// The runtime API, which uses the driver's error codes.

int gpu_allow_shared(void *kernel, int bytes) {
  IN_CONTEXT;
  return bytes > 227 << 10 ? CUDA_ERROR_INVALID_VALUE : (max_shared_bytes[kernel] = bytes, CUDA_SUCCESS);
}
int gpu_launch(const GpuLaunch *launch, void (*call)(void *, void *const *), CUstream stream) {
  IN_CONTEXT;
  if (counters.launches_until_failure && !--counters.launches_until_failure) return CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES;
  bool fits = launch->shared_bytes <= std::max(48 << 10, max_shared_bytes[launch->kernel]);
  if (!fits || !launch->blocks || launch->threads > 1024 || launch->threads % 32) return CUDA_ERROR_INVALID_VALUE;
  return enqueue(stream, [work = Work{*launch, call}] {
    if (!fault) counters.kernels++, fault = run_kernel(work);
  });
}
int gpu_fill(void *target, int byte, size_t count, CUstream stream) {
  IN_CONTEXT; ON_DEVICE(target, count);
  return enqueue(stream, [=] { memset(target, byte, count); });
}
int gpu_synchronize(CUstream stream) { return cuStreamSynchronize(stream); }
int gpu_copy(void *target, const void *source, size_t count, int is_to_host, CUstream stream) {
  IN_CONTEXT; ON_DEVICE(source, count);
  if (!is_to_host) { ON_DEVICE(target, count); }
  return enqueue(stream, [=] { memcpy(target, source, count); });
}

}
