// Two H100s that compute nothing. Preloaded, this takes the place of libcuda, the CUDA runtime and cuBLAS, so that
// PyTorch's and Triton's real host code runs: allocators, launchers, streams and graph capture.
//
// Device memory is address space that is never touched, and it all reads back as zeros. What a real driver would
// refuse is counted in `stub.faults`. build.py gives every other function that PyTorch imports a body of `return 0`.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "cuda.h"
#include "driver_types.h"

#define DEVICES 2
#define VERSION 13000
#define ANSWER(place, value) return *(place) = (value), 0

// Shared with observe.py, which has the same fields in the same order.
struct {
  int64_t torch_kernels, triton_kernels, matmuls, syncs, captures, replays, faults;
  int64_t memory_limit, echoes_uploads;
  void (*on_triton_launch)(const char* name, const unsigned* geometry, void* stream, void** parameters);
  char last_fault[128];
} stub = {.memory_limit = 80ll << 30};

static int fault(int code, const char* what, const char* why) {
  stub.faults++;
  snprintf(stub.last_fault, sizeof stub.last_fault, "%s %s", what, why);
  return code;
}

static void* new_handle(void) {
  static uintptr_t next = 1 << 16;
  return (void*)__atomic_add_fetch(&next, 16, __ATOMIC_RELAXED);
}

// Devices and contexts

static __thread int current_device;
static __thread bool has_context;

static int ATTRIBUTES[256] = {
    [CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR] = 9,
    [CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT] = 132,
    [CU_DEVICE_ATTRIBUTE_WARP_SIZE] = 32,
    [CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK] = 1024,
    [CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR] = 2048,
    [CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR] = 32,
    [CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X] = INT32_MAX,
    [CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y] = UINT16_MAX,
    [CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z] = UINT16_MAX,
    [CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK] = 1 << 16,
    [CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR] = 1 << 16,
    [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK] = 48 << 10,
    [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN] = 227 << 10,
    [CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR] = 228 << 10,
    [CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE] = 50 << 20,
    // No real card has this width, and it is part of the name under which tuning choices are kept.
    [CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH] = 1,
};
#define ATTRIBUTE(name) ATTRIBUTES[CU_DEVICE_ATTRIBUTE_##name]

// Under STUB_CARD=t4 they are T4s.
__attribute__((constructor)) static void choose_card(void) {
  if (strcmp(getenv("STUB_CARD") ?: "", "t4")) return;
  ATTRIBUTE(COMPUTE_CAPABILITY_MAJOR) = 7, ATTRIBUTE(COMPUTE_CAPABILITY_MINOR) = 5;
  ATTRIBUTE(MULTIPROCESSOR_COUNT) = 40, ATTRIBUTE(MAX_THREADS_PER_MULTIPROCESSOR) = 1024;
  ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) = ATTRIBUTE(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR) = 64 << 10;
  stub.memory_limit = 14ll << 30;  // what its 15 GB leave beside a context
}

int cudaGetDeviceProperties(struct cudaDeviceProp* properties, int device) {
  *properties = (struct cudaDeviceProp){
      .name = "Stub H100",
      .totalGlobalMem = stub.memory_limit,
      .major = ATTRIBUTE(COMPUTE_CAPABILITY_MAJOR),
      .minor = ATTRIBUTE(COMPUTE_CAPABILITY_MINOR),
      .multiProcessorCount = ATTRIBUTE(MULTIPROCESSOR_COUNT),
      .warpSize = ATTRIBUTE(WARP_SIZE),
      .maxThreadsPerBlock = ATTRIBUTE(MAX_THREADS_PER_BLOCK),
      .maxThreadsPerMultiProcessor = ATTRIBUTE(MAX_THREADS_PER_MULTIPROCESSOR),
      .maxBlocksPerMultiProcessor = ATTRIBUTE(MAX_BLOCKS_PER_MULTIPROCESSOR),
      .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {ATTRIBUTE(MAX_GRID_DIM_X), ATTRIBUTE(MAX_GRID_DIM_Y), ATTRIBUTE(MAX_GRID_DIM_Z)},
      .regsPerBlock = ATTRIBUTE(MAX_REGISTERS_PER_BLOCK),
      .regsPerMultiprocessor = ATTRIBUTE(MAX_REGISTERS_PER_MULTIPROCESSOR),
      .sharedMemPerBlock = ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK),
      .sharedMemPerBlockOptin = ATTRIBUTE(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
      .sharedMemPerMultiprocessor = ATTRIBUTE(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
      .l2CacheSize = ATTRIBUTE(L2_CACHE_SIZE),
  };
  if (properties->major == 7) strcpy(properties->name, "Stub T4");
  return 0;
}

// The runtime and the driver number their attributes alike.
int cudaDeviceGetAttribute(int* value, int which, int device) { ANSWER(value, ATTRIBUTES[which & 255]); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  return cudaDeviceGetAttribute(value, which, device);
}

int cudaGetDeviceCount(int* count) { ANSWER(count, DEVICES); }
int cudaGetDevice(int* device) { ANSWER(device, current_device); }
int cudaSetDevice(int device) { return current_device = device, has_context = true, 0; }
int cudaDriverGetVersion(int* version) { ANSWER(version, VERSION); }
int cudaRuntimeGetVersion(int* version) { ANSWER(version, VERSION); }
int cudaDeviceCanAccessPeer(int* can, int device, int peer) { ANSWER(can, 0); }
const char* cudaGetErrorName(int code) { return "stubError"; }
const char* cudaGetErrorString(int code) { return code == cudaErrorMemoryAllocation ? "out of memory" : stub.last_fault; }
CUresult cuGetErrorString(CUresult code, const char** text) { ANSWER(text, stub.last_fault); }
CUresult cuDriverGetVersion(int* version) { ANSWER(version, VERSION); }
CUresult cuDeviceGetCount(int* count) { ANSWER(count, DEVICES); }
CUresult cuDeviceGet(CUdevice* device, int index) { ANSWER(device, index); }
CUresult cuCtxGetDevice(CUdevice* device) { ANSWER(device, current_device); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) { ANSWER(context, (CUcontext)(1l + device)); }
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) { return *flags = 0, *active = 1, 0; }
CUresult cuCtxGetCurrent(CUcontext* context) { ANSWER(context, has_context ? (CUcontext)(1l + current_device) : NULL); }
CUresult cuCtxSetCurrent(CUcontext context) { return context ? cudaSetDevice((long)context - 1) : 0; }

static int succeed(void) { return 0; }

int cudaGetDriverEntryPointByVersion(const char* name, void** entry, unsigned version, uint64_t flags, int* status) {
  if (status) *status = 0;
  ANSWER(entry, dlsym(RTLD_DEFAULT, name) ?: (void*)succeed);
}

// Streams and graph capture. One capture runs at a time, on one stream.

static struct {
  void* stream;
  pthread_t thread;
  int mode;
  bool is_broken;
  unsigned long long id;
} capture;
static __thread int thread_mode = cudaStreamCaptureModeGlobal;

static bool is_captured(void* stream) { return capture.stream && capture.stream == stream; }

static int break_capture(const char* what) {
  capture.is_broken = true;
  return fault(cudaErrorStreamCaptureUnsupported, what, "during a capture");
}

// Work that is queued beside a capture runs once, and is missing from every replay.
static int enqueue(void* stream, const char* what) {
  has_context = true;
  if (capture.stream && !is_captured(stream)) fault(0, what, "on another stream during a capture");
  return 0;
}

static int potentially_unsafe(const char* what) {
  if (!capture.stream || thread_mode == cudaStreamCaptureModeRelaxed) return 0;
  bool is_barred = capture.mode == cudaStreamCaptureModeGlobal || pthread_equal(capture.thread, pthread_self());
  return is_barred ? break_capture(what) : 0;
}

static int wait_for_device(bool is_barred, const char* what) {
  stub.syncs++;
  return is_barred ? break_capture(what) : 0;
}

int cudaStreamCreateWithFlags(void** stream, unsigned flags) { ANSWER(stream, new_handle()); }
int cudaStreamCreateWithPriority(void** stream, unsigned flags, int priority) { ANSWER(stream, new_handle()); }
int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return *least = 0, *greatest = -3, 0; }
int cudaEventCreateWithFlags(void** event, unsigned flags) { ANSWER(event, new_handle()); }
int cudaEventElapsedTime(float* ms, void* start, void* end) { ANSWER(ms, 50); }  // every contender ties
int cudaStreamSynchronize(void* stream) { return wait_for_device(is_captured(stream), "a stream sync"); }
int cudaDeviceSynchronize(void) { return wait_for_device(capture.stream, "a device sync"); }
int cudaEventSynchronize(void* event) { return wait_for_device(false, "an event sync"); }
int cudaStreamWaitEvent(void* stream, void* event, unsigned flags) { return enqueue(stream, "a wait"); }

int cudaThreadExchangeStreamCaptureMode(int* mode) {
  int before = thread_mode;
  thread_mode = *mode;
  ANSWER(mode, before);
}

int cudaStreamBeginCapture(void* stream, int mode) {
  capture.stream = stream, capture.thread = pthread_self(), capture.mode = mode, capture.is_broken = false;
  capture.id++;
  return 0;
}

int cudaStreamEndCapture(void* stream, void** graph) {
  capture.stream = *graph = NULL;
  if (capture.is_broken) return cudaErrorStreamCaptureInvalidated;
  stub.captures++;
  ANSWER(graph, new_handle());
}

int cudaStreamIsCapturing(void* stream, int* status) {
  if (!is_captured(stream)) ANSWER(status, cudaStreamCaptureStatusNone);
  ANSWER(status, capture.is_broken ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive);
}

int cudaStreamGetCaptureInfo(void* stream, int* status, unsigned long long* id, void** graph, void* nodes, void* edges,
                             size_t* count) {
  if (id) *id = is_captured(stream) ? capture.id : 0;
  if (graph) *graph = &capture;
  if (count) *count = 0;
  return cudaStreamIsCapturing(stream, status);
}

int cudaGraphGetNodes(void* graph, void* nodes, size_t* count) { ANSWER(count, 1); }
int cudaGraphInstantiateWithFlags(void** executable, void* graph, uint64_t flags) { ANSWER(executable, new_handle()); }
int cudaGraphLaunch(void* executable, void* stream) { return stub.replays++, enqueue(stream, "a replay"); }

// Memory. Each device has a range of addresses, dealt out once, so a pointer tells its device and costs no lookup.

#define RANGE (1ll << 44)
#define ALIGNMENT (2ll << 20)
static char* const FIRST_ADDRESS = (char*)RANGE;
static struct {
  int64_t dealt, in_use;
} memory[DEVICES];

static int device_of(const void* pointer) {
  int64_t device = (int64_t)((uintptr_t)pointer / RANGE) - 1;
  return 0 <= device && device < DEVICES ? device : -1;
}

// The page before an allocation holds its size. The allocation itself is not mapped, so a stray host access crashes.
int cudaMalloc(void** pointer, size_t size) {
  int code = potentially_unsafe("cudaMalloc");
  if (code) return code;
  if (memory[current_device].in_use + size > stub.memory_limit) return cudaErrorMemoryAllocation;
  int64_t span = (size / ALIGNMENT + 2) * ALIGNMENT;
  int64_t offset = __atomic_fetch_add(&memory[current_device].dealt, span, __ATOMIC_RELAXED);
  char* start = FIRST_ADDRESS + current_device * RANGE + offset + ALIGNMENT;
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
  if (mmap(start - 4096, 4096, PROT_READ | PROT_WRITE, flags, -1, 0) == MAP_FAILED) return cudaErrorMemoryAllocation;
  ((size_t*)start)[-1] = size;
  memory[current_device].in_use += size;
  ANSWER(pointer, start);
}

int cudaFree(void* pointer) {
  if (!pointer) return 0;
  memory[device_of(pointer)].in_use -= ((size_t*)pointer)[-1];
  return munmap((char*)pointer - 4096, 4096);
}

int cudaMemGetInfo(size_t* free, size_t* total) {
  *total = stub.memory_limit;
  ANSWER(free, stub.memory_limit - memory[current_device].in_use);
}

int cudaHostAlloc(void** pointer, size_t size, unsigned flags) { ANSWER(pointer, calloc(1, size)); }
int cudaFreeHost(void* pointer) { return free(pointer), 0; }
int cudaMemsetAsync(void* pointer, int value, size_t size, void* stream) { return enqueue(stream, "a memset"); }

// Under `stub.echoes_uploads`, the last small upload reads back from its address.
static struct {
  const void* address;
  char bytes[4096];
} upload;

int cudaMemcpyAsync(void* to, const void* from, size_t size, int kind, void* stream) {
  bool may_echo = stub.echoes_uploads && size <= sizeof upload.bytes;
  if (device_of(to) < 0) {
    may_echo && from == upload.address ? memcpy(to, upload.bytes, size) : memset(to, 0, size);
  } else if (may_echo && device_of(from) < 0) {
    upload.address = to;
    memcpy(upload.bytes, from, size);
  }
  bool crosses = device_of(to) < 0 || device_of(from) < 0;
  if (crosses && is_captured(stream)) fault(0, "a copy to or from the host", "was captured");
  return enqueue(stream, "a copy");
}

int cudaMemcpy(void* to, const void* from, size_t size, int kind) {
  return wait_for_device(capture.stream, "cudaMemcpy") ?: cudaMemcpyAsync(to, from, size, kind, NULL);
}

int cudaPointerGetAttributes(struct cudaPointerAttributes* attributes, const void* pointer) {
  int device = device_of(pointer);
  *attributes = (struct cudaPointerAttributes){.type = device < 0 ? 0 : cudaMemoryTypeDevice, .device = device};
  return 0;
}

// Triton's launcher asks this of every tensor.
CUresult cuPointerGetAttribute(void* answer, CUpointer_attribute which, CUdeviceptr pointer) {
  if (device_of((void*)pointer) != current_device)
    return fault(CUDA_ERROR_INVALID_VALUE, "a kernel's argument", "is not on the current device");
  ANSWER((CUdeviceptr*)answer, pointer);
}

// PyTorch's kernels

typedef struct {
  unsigned x, y, z;
} Dim3;
static __thread struct Launch {
  Dim3 grid, block;
  size_t shared;
  void* stream;
} pending;

unsigned __cudaPushCallConfiguration(Dim3 grid, Dim3 block, size_t shared, void* stream) {
  pending = (struct Launch){grid, block, shared, stream};
  return 0;
}

int __cudaPopCallConfiguration(Dim3* grid, Dim3* block, size_t* shared, void** stream) {
  *grid = pending.grid, *block = pending.block, *shared = pending.shared;
  ANSWER(stream, pending.stream);
}

static int torch_kernel(void* stream) { return stub.torch_kernels++, enqueue(stream, "a PyTorch kernel"); }
void* __cudaRegisterFatBinary(void* binary) { return &pending; }
int __cudaGetKernel(const void** kernel, const void* function) { ANSWER(kernel, function); }
int __cudaLaunchKernel(void* f, Dim3 grid, Dim3 block, void** a, size_t n, void* stream) { return torch_kernel(stream); }
int cudaLaunchKernel(void* f, Dim3 grid, Dim3 block, void** a, size_t n, void* stream) { return torch_kernel(stream); }
int cudaLaunchKernelExC(const cudaLaunchConfig_t* config, void* f, void** a) { return torch_kernel(config->stream); }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) { ANSWER(blocks, 4); }

int cudaFuncGetAttributes(struct cudaFuncAttributes* attributes, const void* function) {
  *attributes = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .numRegs = 64, .ptxVersion = 90, .binaryVersion = 90};
  return 0;
}

// cuBLAS

static __thread void* blas_stream;
static int matmul(void* stream) { return stub.matmuls++, enqueue(stream, "a matmul"); }
int cublasCreate_v2(void** handle) { return *handle = new_handle(), potentially_unsafe("cublasCreate"); }
int cublasSetStream_v2(void* handle, void* stream) { return blas_stream = stream, 0; }
int cublasGetMathMode(void* handle, int* mode) { ANSWER(mode, 0); }
int cublasGemmEx(void) { return matmul(blas_stream); }
int cublasGemmStridedBatchedEx(void) { return matmul(blas_stream); }
int cublasSgemm_v2(void) { return matmul(blas_stream); }
int cublasSgemmStridedBatched(void) { return matmul(blas_stream); }
size_t cublasLtGetVersion(void) { return 10 * VERSION; }

typedef void* Any;
int cublasLtMatmulAlgoGetHeuristic(Any handle, Any operation, Any a, Any b, Any c, Any d, Any preference, int wanted,
                                   Any results, int* found) {
  ANSWER(found, 1);
}

int cublasLtMatmul(Any handle, Any operation, Any alpha, Any a, Any a_layout, Any b, Any b_layout, Any beta, Any c,
                   Any c_layout, Any d, Any d_layout, Any algorithm, Any workspace, size_t size, void* stream) {
  return matmul(stream);
}

// Triton's kernels. A function's handle is its name.

CUresult cuModuleLoadData(CUmodule* module, const void* image) { ANSWER(module, new_handle()); }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  ANSWER(function, (CUfunction)strdup(name));
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction function) {
  ANSWER(value, which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void** extra) {
  const char* name = (const char*)function;
  if (config->gridDimY > UINT16_MAX || config->gridDimZ > UINT16_MAX)
    return fault(CUDA_ERROR_INVALID_VALUE, name, "has too large a grid");
  stub.triton_kernels++;
  // The structure starts with the grid, the block and the shared memory: seven numbers.
  if (stub.on_triton_launch) stub.on_triton_launch(name, &config->gridDimX, config->hStream, parameters);
  return enqueue(config->hStream, name);
}

// The descriptor holds all that it was made from, so two are equal only if those were.
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* base,
                                const cuuint64_t* shape, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  if (!has_context) return fault(CUDA_ERROR_INVALID_CONTEXT, "a tensor descriptor", "was made with no context");
  if (rank != 2 || device_of(base) < 0 || ((uintptr_t)base | strides[0]) % 16 || box[0] > 256 || box[1] > 256)
    return fault(CUDA_ERROR_INVALID_VALUE, "a tensor descriptor", "breaks the hardware's limits");
  *map = (CUtensorMap){{(uintptr_t)base, type, shape[0], shape[1], strides[0], box[0], box[1], swizzle}};
  return 0;
}
