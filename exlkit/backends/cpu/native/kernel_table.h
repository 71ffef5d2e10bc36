// The kernels of one instruction set.
//
// kernels/ holds them once, written against a few vector primitives. Each file in isa/ defines
// those primitives and includes kernels/table.h. A row's arithmetic never depends on the rows
// beside it or on the thread that runs it, so batched, chunked and single runs give identical bits.
#pragma once

// Everything that kernels/ uses is included here, before any instruction set is switched on.
// Otherwise the linker might keep an AVX2 copy of an inline function for all callers.
#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "cache.h"
#include "matrix.h"
#include "planes.h"

namespace exlkit {

enum class Activation { kNone, kSilu, kGeluTanh };

// RMSNorm, or LayerNorm if it is centered.
struct Norm {
    int size;  // the columns that are normalised together
    float epsilon;
    bool centered;
    bool accumulate;  // adds to the output instead of replacing it
};

// The sampler notes the largest of every this many logits.
constexpr int kLogitBlock = 128;

// A token's score is (logit - peak) / temperature. Its weight is exp(score), which is exactly 1 for
// the likeliest. The kernels give no weight below 2^-125, not even to a masked token.
struct LogitScale {
    float peak;  // the row's largest logit
    float inverse_temperature;
};

// A block's weight lies between these multiples of what estimate_blocks gives. They are 1 / 1.0615
// and 1, with a margin for rounding.
constexpr double kLeastOfEstimate = 0.942, kMostOfEstimate = 1.0001;

struct KernelTable {
    const char* name;
    int strip_width;
    int (*banks)();  // for each half of a quantised matrix

    // Fills one row of the batch. The scratch holds quantize_scratch(layout) floats.
    void (*quantize_row)(const InputLayout&, const float* input, const ActivationBatch&, int row,
                         float* scratch);
    // Both add products to `sums`, which is [row][strip_width] for each strip.
    void (*add_quantized_strips)(const Matrix&, int first_strip, int strips, const ActivationBatch&,
                                 float* sums);
    void (*add_float_strip)(const Matrix&, int strip, InputRows input, int rows, float* sums);
    // Writes or adds scale * sums to the output's rows.
    void (*write_strip)(const float* sums, int rows, float scale, bool accumulate, Rows output);

    // Puts one head's key and value into a slot of a page.
    void (*store_position)(const Cache&, int page, int layer, int kv_head, int slot,
                           const float* key, const float* value);
    // Leaves a group's queries, which are [row][dim], in a scratch of attention_scratch floats.
    void (*round_queries)(const Cache&, const AttentionLayer&, const QueryGroup&,
                          const float* queries, float* scratch);
    // Attends to the chunks [first_chunk, end_chunk), with the queries in the scratch.
    void (*attend)(const Cache&, const AttentionLayer&, const QueryGroup&, int first_chunk,
                   int end_chunk, ChunkResults, float* softmaxes, float* scratch);
    // Extends the softmax `merged` by those of the remaining chunks, and writes the output.
    void (*finish_attention)(const Cache&, const QueryGroup&, float* merged, float* parts,
                             int chunks, Rows output);

    // `turns` holds the cosines of the pairs, and then their sines.
    void (*rotate)(float* head, const float* turns, int pairs, bool interleaved);
    // The bias may be null.
    void (*normalize)(const Norm&, const float* input, const float* gain, const float* bias,
                      float* output);
    // The next three round `count` up to whole vectors.
    // values = activation(values) * factors, where the factors may be null.
    void (*activate)(Activation, float* values, const float* factors, int count);
    void (*soft_cap)(float* values, int count, float cap);
    void (*add_scaled)(const float* values, float scale, float* sums, int count);

    // Notes each block's largest logit, and returns the largest of all. That is NaN if a logit is,
    // and may be if the sum of the logits is not finite.
    float (*find_block_peaks)(const float* logits, int blocks, float* peaks);
    // Does as find_block_peaks does, and estimates each block's total weight as if its own peak
    // were the row's. A block that is all masked gets 0.
    float (*estimate_blocks)(const float* logits, int blocks, float inverse_temperature,
                             float* peaks, float* totals);
    // Returns the total weight of one block.
    float (*weigh_block)(const float* logits, LogitScale);
    // Replaces logits with their weights. It rounds `count` up to whole vectors.
    void (*weigh_logits)(float* logits, int count, LogitScale);
    // Lists in order the ids of the logits that reach `floor`, and returns how many there are. It
    // may read to the end of the last block, which must be padded with -infinity.
    int (*select_logits)(const float* logits, int count, float floor, int first_id, int* ids);

    // The plainest read of memory, as the yardstick for decode speed. It reads 1, 2, 4 or 8 places
    // side by side, which must be whole cache lines.
    uint32_t (*read_through)(const uint8_t* data, size_t size, int places, bool prefetches);
};

inline size_t quantize_scratch(const InputLayout& layout) {
    return size_t(layout.blocks()) * (kBlock + 1);
}

inline size_t attention_scratch(const Cache& cache) {
    return kAttentionRows * (2 * softmax_stride(cache) + 2 * padded_stride(kChunkSize) + 2);
}

// Each is null where this build or this processor cannot run it.
const KernelTable* avx512_vnni_kernels();
const KernelTable* avx512_kernels();
const KernelTable* avx_vnni_kernels();
const KernelTable* avx2_kernels();
const KernelTable* neon_kernels();
const KernelTable* portable_kernels();
// The two builds that avx512_vnni_kernels chooses from. Either runs on any processor that has the
// instructions.
const KernelTable* avx512_vnni_intel_kernels();
const KernelTable* avx512_vnni_amd_kernels();

}  // namespace exlkit
