// A stand-in for the CUDA runtime, on which the real onnxruntime-gpu sees several GPUs.
//
// Device memory is host memory, with a cap. Kernels do nothing, so only copies give true numbers.
// As on a real GPU, the host crashes if it touches a device's address: the bytes lie elsewhere.
// An asynchronous copy to a device waits until its stream is next used: legal, and the worst case.

#include <cuda_runtime_api.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

struct Copy {
  void* to;
  const void* from;  // null if the bytes were staged from the host
  size_t size;
  std::vector<char> staged;
};

struct CUgraph_st {
  std::vector<Copy> copies;  // by their addresses, which every launch uses again
};

struct CUstream_st {
  int device;
  std::vector<Copy> pending;
  cudaGraph_t capture = nullptr;
};

namespace {

struct Block {
  size_t size;
  int device;
  char* bytes;
};

int setting(const char* name, int fallback) {
  const char* value = getenv(name);
  return value ? atoi(value) : fallback;
}

constexpr int kHost = -1, kMostDevices = 8;
const int device_count = setting("STAND_IN_GPUS", 4);
const int sync_microseconds = setting("STAND_IN_SYNC_US", 0);
size_t capacity = size_t(setting("STAND_IN_MIB", 16000)) << 20;

// Never destroyed, since onnxruntime frees memory after static destructors have run.
auto& blocks = *new std::map<const char*, Block>;
auto& streams = *new std::vector<cudaStream_t>;
std::recursive_mutex mutex;
using Lock = std::lock_guard<std::recursive_mutex>;
size_t used[kMostDevices], peak[kMostDevices], moved[kMostDevices + 1][kMostDevices + 1];
thread_local int current = 0;
thread_local cudaStream_t configured;

bool is_default(cudaStream_t stream) { return size_t(stream) < 16; }

int device_of(const void* pointer) {
  auto found = blocks.upper_bound(static_cast<const char*>(pointer));
  if (found == blocks.begin()) return kHost;
  --found;
  return pointer < found->first + found->second.size ? found->second.device : kHost;
}

// Where the bytes of a pointer, on the host or on a device, can be read and written.
char* bytes_of(const void* pointer) {
  auto address = static_cast<const char*>(pointer);
  if (device_of(pointer) == kHost) return const_cast<char*>(address);
  auto found = --blocks.upper_bound(address);
  return found->second.bytes + (address - found->first);
}

bool is_capturing(cudaStream_t stream) { return !is_default(stream) && stream->capture; }

cudaError_t flush(cudaStream_t stream) {
  Lock lock(mutex);
  if (is_default(stream)) return cudaSuccess;
  for (auto& copy : stream->pending)
    memmove(copy.to, copy.from ? copy.from : copy.staged.data(), copy.size);
  stream->pending.clear();
  return cudaSuccess;
}

cudaError_t launch(cudaStream_t stream) {
  if (!is_default(stream) && stream->device != current) return cudaErrorInvalidResourceHandle;
  return flush(stream);
}

}  // namespace

extern "C" {

// For tests, through ctypes. Device -1 is the host.
size_t stand_in_used(int device) { return used[device]; }
size_t stand_in_peak(int device) { return peak[device]; }
size_t stand_in_moved(int from, int to) { return moved[from + 1][to + 1]; }
void stand_in_reset(size_t new_capacity) {
  Lock lock(mutex);
  capacity = new_capacity;
  std::copy_n(used, kMostDevices, peak);
  memset(moved, 0, sizeof moved);
}

// Devices

int cuDeviceGetCount(int* count) { return *count = device_count, 0; }
cudaError_t cudaGetDeviceCount(int* count) { return *count = device_count, cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = current, cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = 13000, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = 13000, cudaSuccess; }

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= device_count) return cudaErrorInvalidDevice;
  return current = device, cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  strcpy(properties->name, "stand-in");
  properties->major = 8;
  properties->totalGlobalMem = capacity;
  properties->warpSize = 32;
  properties->multiProcessorCount = 108;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->sharedMemPerBlock = 49152;
  properties->sharedMemPerBlockOptin = properties->sharedMemPerMultiprocessor = 166912;
  std::fill_n(properties->maxThreadsDim, 3, 1024);
  std::fill_n(properties->maxGridSize, 3, 65535);
  properties->maxGridSize[0] = 2147483647;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = 8; break;
    case cudaDevAttrComputeCapabilityMinor: *value = 0; break;
    case cudaDevAttrMultiProcessorCount: *value = 108; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = 166912; break;
    default: *value = 1024;
  }
  return cudaSuccess;
}

const char* cudaGetErrorName(cudaError_t) { return "standInError"; }
const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "refused by the stand-in";
}

// Memory

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return *total = capacity, *free = capacity - used[current], cudaSuccess;
}

cudaError_t cudaMalloc(void** pointer, size_t size) {
  Lock lock(mutex);
  if (used[current] + size > capacity) return cudaErrorMemoryAllocation;
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  *pointer = mmap(nullptr, size, PROT_NONE, flags, -1, 0);
  void* bytes = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0);
  blocks[static_cast<char*>(*pointer)] = {size, current, static_cast<char*>(bytes)};
  peak[current] = std::max(peak[current], used[current] += size);
  return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
  Lock lock(mutex);
  auto found = blocks.find(static_cast<char*>(pointer));
  if (found == blocks.end()) return cudaSuccess;
  for (auto stream : streams) flush(stream);
  used[found->second.device] -= found->second.size;
  munmap(pointer, found->second.size);
  munmap(found->second.bytes, found->second.size);
  blocks.erase(found);
  return cudaSuccess;
}

cudaError_t cudaMallocHost(void** pointer, size_t size) {
  return *pointer = aligned_alloc(256, (size + 255) / 256 * 256), cudaSuccess;
}
cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) {
  return cudaMallocHost(pointer, size);
}
cudaError_t cudaFreeHost(void* pointer) { return free(pointer), cudaSuccess; }

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  Lock lock(mutex);
  if (!size) return cudaSuccess;
  if (is_capturing(stream))
    return stream->capture->copies.push_back({to, from, size, {}}), cudaSuccess;
  flush(stream);
  moved[device_of(from) + 1][device_of(to) + 1] += size;
  const char* bytes = bytes_of(from);
  if (device_of(to) == kHost || is_default(stream))
    memmove(bytes_of(to), bytes, size);
  else if (device_of(from) == kHost)
    stream->pending.push_back({bytes_of(to), nullptr, size, {bytes, bytes + size}});
  else
    stream->pending.push_back({bytes_of(to), bytes, size, {}});
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, size, kind, nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  Lock lock(mutex);
  return flush(stream), memset(bytes_of(to), value, size), cudaSuccess;
}

// Streams

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  Lock lock(mutex);
  return streams.push_back(*stream = new CUstream_st{current, {}}), cudaSuccess;
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return cudaStreamCreate(stream);
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return cudaStreamCreate(stream);
}
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return flush(stream); }
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t stream) { return flush(stream); }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (sync_microseconds && stream) usleep(sync_microseconds);
  return flush(stream);
}

cudaError_t cudaDeviceSynchronize() {
  Lock lock(mutex);
  for (auto stream : streams)
    if (stream->device == current) flush(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = is_capturing(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  return flush(stream), function(data), cudaSuccess;
}

// Graphs

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  if (is_default(stream)) return cudaErrorStreamCaptureUnsupported;
  return stream->capture = new CUgraph_st, flush(stream);
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return *graph = stream->capture, stream->capture = nullptr, cudaSuccess;
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* ready, cudaGraph_t graph, unsigned long long) {
  return *ready = reinterpret_cast<cudaGraphExec_t>(graph), cudaSuccess;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t ready, cudaStream_t stream) {
  for (auto& copy : reinterpret_cast<cudaGraph_t>(ready)->copies)
    cudaMemcpyAsync(copy.to, copy.from, copy.size, cudaMemcpyDefault, stream);
  return cudaSuccess;
}

// Kernels

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}
unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) {
  return configured = stream, 0;
}
cudaError_t __cudaPopCallConfiguration(dim3*, dim3*, size_t*, void* stream) {
  return *static_cast<cudaStream_t*>(stream) = configured, cudaSuccess;
}
cudaError_t __cudaLaunchKernel(void*, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return launch(stream);
}
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return launch(stream);
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  return *blocks = 2, cudaSuccess;
}

}  // extern "C"
