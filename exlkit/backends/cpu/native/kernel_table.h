// The kernels of one instruction set.
//
// kernels/ holds them once, written against a few vector primitives. Each isa_*.cpp defines those
// primitives and includes kernels/table.h. A row's arithmetic never depends on the rows beside it
// or on the thread that runs it, so batched, chunked and single runs give identical bits.
#pragma once

// Everything that kernels/ uses is included here, before any instruction set is switched on.
// Otherwise the linker might keep an AVX2 copy of an inline function for all callers.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "cache.h"
#include "matrix.h"

#ifdef _MSC_VER
#define EXLKIT_INLINE __forceinline
#define EXLKIT_UNROLL
#else
#define EXLKIT_INLINE inline __attribute__((always_inline))
#define EXLKIT_UNROLL _Pragma("GCC unroll 16")
#endif

namespace exlkit {

struct KernelTable {
    const char* name;
    // Fills one row of the tile. The scratch holds 34 floats a block.
    void (*quantize_row)(const InputLayout&, const float* input, const ActivationTile&, int row,
                         float* scratch);
    // Both write kStrip sums for each row to `sums`.
    void (*quantized_strip)(const Matrix&, int strip, const ActivationTile&, float* sums);
    void (*float_strip)(const Matrix&, int strip, Rows input, int rows, float* sums);
    // The scratch holds attention_scratch(cache) floats. A window of 0 sees every earlier position.
    void (*attend)(const Cache&, int layer, int window, const AttentionTask&, Rows queries,
                   Rows output, float* scratch);
    void (*to_halves)(const float* values, Half* halves, int count);
    void (*rms_norm)(const float* input, const float* weight, float* output, int count, float epsilon);
    void (*gated_silu)(float* gate, const float* up, int count);
    uint32_t (*read_through)(const uint8_t* data, size_t size);
};

inline size_t attention_scratch(const Cache& cache) {
    return size_t(kAttentionRows) * (2 * cache.padded_dim() + kPageSize + kLanes);
}

// Null where this build or this processor cannot run them.
const KernelTable* avx2_kernels();
const KernelTable* neon_kernels();
const KernelTable* portable_kernels();

}  // namespace exlkit
