// Devices, memory, streams, graphs and cuBLAS, with a GPU's refusals. The GIL is the only lock.
#include <immintrin.h>

#include <stdexcept>
#include <string>

#include "cuda_runtime.h"

#define EXPORTED extern "C" __attribute__((visibility("default")))

struct CUgraphExec_st {
    cudaGraph_t origin;
    std::vector<cpu_cuda::Launch> nodes;
    int device;
};

namespace cpu_cuda {

bool run_grid(const Launch& launch);

namespace {

constexpr int MAX_DEVICES = 16;

struct Allocation {
    size_t bytes;
    int device;
};

std::map<const char*, Allocation> allocations;
std::map<std::string, long> counts;

// As in CUDA and torch, each host thread has its own device and streams.
thread_local int device;
thread_local cudaStream_t streams[MAX_DEVICES];
thread_local cudaGraph_t capture;
thread_local cudaStream_t captured_stream;

void require(bool holds, const char* where, const char* problem) {
    if (holds) return;
    capture = nullptr;
    throw std::runtime_error(std::string("CUDA error: ") + where + ": " + problem);
}

int device_holding_all(const void* pointer, size_t bytes) {
    auto after = allocations.upper_bound((const char*)pointer);
    if (after == allocations.begin()) return -1;
    auto& [start, allocation] = *--after;
    return (const char*)pointer + bytes <= start + allocation.bytes ? allocation.device : -1;
}

void require_on_device(const void* pointer, size_t bytes, const char* where) {
    int holder = device_holding_all(pointer, bytes);
    require(holder >= 0, where,
            "a pointer to host memory, to freed memory, or past an allocation's end");
    require(holder == device, where, "a pointer to another device's memory");
}

void require_own_stream(cudaStream_t stream, const char* where) {
    require(!stream || (intptr_t)stream == device + 1, where, "the stream is another device's");
}

void execute(const Launch& launch) {
    for (int index = 0; index < launch.count; index++)
        if (launch.is_pointer[index] && launch.values[index])
            require_on_device((const void*)launch.values[index], 1, launch.where);
    counts[launch.where]++;
    require(run_grid(launch), launch.where, "a block's threads wait for each other");
}

}  // namespace

int current_device() { return device; }
int device_holding(const void* pointer) { return device_holding_all(pointer, 1); }
cudaStream_t current_stream(int device) { return streams[device]; }
void set_current_stream(int device, cudaStream_t stream) { streams[device] = stream; }

void submit(const Launch& launch, cudaStream_t stream) {
    auto [grid, block] = std::pair(launch.grid, launch.block);
    uint64_t threads = uint64_t(block.x) * block.y * block.z;
    require(launch.kernel, launch.where, "invalid device function");
    require(threads && threads <= 1024 && block.z <= 64, launch.where, "invalid block size");
    require(grid.x && grid.y && grid.z, launch.where, "an empty grid");
    require(grid.x <= INT32_MAX && grid.y <= 65535 && grid.z <= 65535, launch.where,
            "too large a grid");
    require_own_stream(stream, launch.where);
    if (!capture) return execute(launch);
    require(stream == captured_stream, launch.where, "a launch on another stream during capture");
    capture->push_back(launch);
}

// For extension.py, through ctypes.

EXPORTED void cpu_cuda_allocated(const char* start, size_t bytes, int device) {
    allocations[start] = {bytes, device};
}
EXPORTED void cpu_cuda_freed(const char* start) { allocations.erase(start); }
EXPORTED int cpu_cuda_get_device() { return device; }
EXPORTED void cpu_cuda_set_device(int index) { device = index; }
EXPORTED int cpu_cuda_get_stream(int device) { return (intptr_t)streams[device]; }
EXPORTED void cpu_cuda_set_stream(int device, int stream) {
    streams[device] = (cudaStream_t)(intptr_t)stream;
}
EXPORTED const char* cpu_cuda_counts() {
    static std::string lines;
    lines.clear();
    for (auto& [name, count] : counts) lines += std::to_string(count) + " " + name + "\n";
    return lines.c_str();
}

}  // namespace cpu_cuda

using namespace cpu_cuda;

cudaError_t cudaSetDevice(int index) {
    require(0 <= index && index < MAX_DEVICES, __func__, "invalid device, or a tensor on the host");
    device = index;
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
    require(!capture, __func__, "not permitted during capture");
    return cudaSuccess;
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
    if (posix_memalign(pointer, 256, bytes)) throw std::bad_alloc();
    cpu_cuda_allocated((const char*)memset(*pointer, 0xff, bytes), bytes, device);
    return cudaSuccess;
}

cudaError_t cudaFree(void* pointer) {
    cpu_cuda_freed((const char*)pointer);
    free(pointer);
    return cudaSuccess;
}

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                              size_t width, size_t height, cudaMemcpyKind kind,
                              cudaStream_t stream) {
    require(!capture, __func__, "copies in graphs are not implemented");
    require(width <= to_pitch && width <= from_pitch, __func__, "invalid pitch");
    if (!width || !height) return cudaSuccess;
    if (kind != cudaMemcpyDeviceToHost)
        require_on_device(to, (height - 1) * to_pitch + width, __func__);
    if (kind != cudaMemcpyHostToDevice)
        require_on_device(from, (height - 1) * from_pitch + width, __func__);
    for (size_t row = 0; row < height; row++)
        memcpy((char*)to + row * to_pitch, (const char*)from + row * from_pitch, width);
    return cudaSuccess;
}

// Graphs

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, int) {
    require(stream, __func__, "the default stream cannot be captured");
    require(!capture, __func__, "a capture is under way");
    require_own_stream(stream, __func__);
    capture = new std::vector<Launch>, captured_stream = stream;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
    require(capture && stream == captured_stream, __func__, "the stream is not being captured");
    *graph = std::exchange(capture, nullptr);
    counts["graph captures"]++;
    return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
    *count = nodes ? std::min(*count, graph->size()) : graph->size();
    for (size_t index = 0; nodes && index < *count; index++) nodes[index] = &(*graph)[index];
    return cudaSuccess;
}

cudaError_t cudaGraphKernelNodeGetParams(cudaGraphNode_t node, cudaKernelNodeParams* parameters) {
    for (int index = 0; index < node->count; index++) node->addresses[index] = &node->values[index];
    *parameters = {node->kernel, node->grid, node->block, 0, node->addresses};
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, void*, void*,
                                 size_t) {
    *executable = new CUgraphExec_st{graph, *graph, device};
    return cudaSuccess;
}

cudaError_t cudaGraphExecKernelNodeSetParams(cudaGraphExec_t executable, cudaGraphNode_t node,
                                             const cudaKernelNodeParams* parameters) {
    Launch& copy = executable->nodes.at(node - executable->origin->data());
    copy.kernel = parameters->func, copy.grid = parameters->gridDim,
    copy.block = parameters->blockDim;
    for (int index = 0; index < copy.count; index++)
        memcpy(&copy.values[index], parameters->kernelParams[index], copy.sizes[index]);
    counts["graph node updates"]++;
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    require(executable->device == device, __func__, "the graph is another device's");
    require_own_stream(stream, __func__);
    counts["graph replays"]++;
    for (const Launch& node : executable->nodes) execute(node);
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete graph, cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
    return delete executable, cudaSuccess;
}

// cuBLAS

void cublasSetStream(cublasHandle_t, cudaStream_t stream) { require_own_stream(stream, __func__); }

// Column-major. Hgemm accumulates in FP16: here the sum is rounded every 16 terms, as tensor cores
// do.
void cublasHgemm(cublasHandle_t handle, cublasOperation_t a_op, cublasOperation_t b_op, int m,
                 int n, int k, const half* alpha, const half* a, int lda, const half* b, int ldb,
                 const half* beta, half* c, int ldc) {
    auto check = [where = __func__](const half* matrix, bool transposed, size_t rows,
                                    size_t columns, int stride) {
        if (transposed) std::swap(rows, columns);
        require(rows && columns && rows <= stride, where, "invalid size");
        require_on_device(matrix, sizeof(half) * ((columns - 1) * stride + rows), where);
    };
    require(handle == device && !capture, __func__,
            "another device's handle, or a call during capture");
    check(a, a_op, m, k, lda), check(b, b_op, k, n, ldb), check(c, false, m, n, ldc);
    counts[__func__]++;

    constexpr int STRIP = 32, VECTORS = STRIP / 8, STEP = 16;
    std::vector<float> left(size_t(k) * STRIP), right(size_t(k) * n);
    for (size_t column = 0; column < n; column++)
        for (size_t term = 0; term < k; term++)
            right[column * k + term] =
                __half2float(b[b_op ? column + term * ldb : term + column * ldb]);

    for (size_t top = 0; top < m; top += STRIP) {
        size_t rows = std::min<size_t>(STRIP, m - top);
        for (size_t term = 0; term < k; term++)
            for (size_t row = 0; row < rows; row++)
                left[term * STRIP + row] =
                    __half2float(a[a_op ? term + (top + row) * lda : top + row + term * lda]);
        for (size_t column = 0; column < n; column++) {
            __m256 sums[VECTORS] = {};
            for (int first = 0; first < k; first += STEP) {
                for (int term = first; term < std::min(first + STEP, k); term++)
#pragma GCC unroll 4
                    for (int v = 0; v < VECTORS; v++)
                        sums[v] +=
                            _mm256_loadu_ps(&left[term * STRIP + 8 * v]) * right[column * k + term];
#pragma GCC unroll 4
                for (int v = 0; v < VECTORS; v++)
                    sums[v] = _mm256_cvtph_ps(_mm256_cvtps_ph(sums[v], 0));
            }
            for (size_t row = 0; row < rows; row++) {
                half& result = c[top + row + column * ldc];
                float kept = __half2float(*beta) ? __half2float(*beta) * __half2float(result) : 0;
                result = __float2half(__half2float(*alpha) * sums[row / 8][row % 8] + kept);
            }
        }
    }
}
