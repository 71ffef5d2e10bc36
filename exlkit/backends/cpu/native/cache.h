// The paged key and value cache, in int16 or in int8.
//
//   cache   [page][layer][kv head][keys, values, steps]
//   keys    [strip of W positions][pair of dims][W][2]
//   values  [strip of W dims][pair of positions][W][2]
//   steps   a float for each position's key, then one for each value
//
// A key or a value is its codes times its step. The two terms that a product sums first lie side by
// side; see kernels/pairs.h.
#pragma once

#include "matrix.h"

namespace exlkit {

constexpr int kPageSize = 64;
constexpr int kMaxHeadDim = 1024;
// The context is cut into chunks at fixed positions. Each gets a softmax of its own, and the
// results are merged in order, so the outcome is the same whichever threads take the chunks.
constexpr int kChunkSize = 2 * kPageSize;
// Query rows (tokens x heads) that read a page together.
constexpr int kAttentionRows = 24;

// Heads and a chunk's weights are rounded to codes of at most this Euclidean length, since a dot
// product is at most the product of two lengths. Rounding adds up to sqrt(kMaxHeadDim) / 2 to it.
constexpr int kCodeLength = 32700;
// The codes of one dim of a page's values have a length of at most sqrt(kPageSize) times this.
constexpr int kMaxValueCode = 8191;
static_assert(kMaxHeadDim <= 32 * 32 && kCodeLength + 32 / 2 <= INT16_MAX,
              "scores must fit in int32");
static_assert(kPageSize <= 8 * 8 && int64_t(INT16_MAX) * 8 * kMaxValueCode <= INT32_MAX,
              "a page's weighted values must fit in int32");

struct Cache {
    int pages, layers, kv_heads, head_dim, bits, strip_width;
    Memory data;

    int padded_dim() const { return round_up(head_dim, strip_width); }
    int pairs() const { return ceil_div(head_dim, 2); }
    size_t key_bytes() const { return size_t(kPageSize) * 2 * pairs() * bits / 8; }
    size_t value_bytes() const { return size_t(kPageSize) * padded_dim() * bits / 8; }
    size_t step_bytes() const { return 2 * kPageSize * sizeof(float); }
    size_t head_bytes() const { return key_bytes() + value_bytes() + step_bytes(); }
    size_t page_bytes() const { return head_bytes() * kv_heads * layers; }
    size_t bytes() const { return page_bytes() * pages; }
};

// One kv head's part of a page. T is int16_t or int8_t.
template <class T>
struct HeadPage {
    T *keys, *values;
    float *key_steps, *value_steps;

    HeadPage(const Cache& cache, int page, int layer, int kv_head) {
        const size_t index = (size_t(page) * cache.layers + layer) * cache.kv_heads + kv_head;
        uint8_t* start = cache.data.get() + index * cache.head_bytes();
        keys = reinterpret_cast<T*>(start);
        values = reinterpret_cast<T*>(start + cache.key_bytes());
        key_steps = reinterpret_cast<float*>(start + cache.key_bytes() + cache.value_bytes());
        value_steps = key_steps + kPageSize;
    }
};

// What differs between the attention of one layer and another.
struct AttentionLayer {
    int index;
    int window;      // positions that a token sees, itself included; 0 for all
    int rope;        // the number of a RoPE table, or -1 for none
    float scale;     // of the scores
    float soft_cap;  // of the scores; 0 for none

    int first_visible(int position) const {
        return window > 0 ? std::max(position - window + 1, 0) : 0;
    }
};

// Consecutive tokens of one sequence, and some of the query heads that share a kv head.
struct QueryGroup {
    int row, position, tokens;
    int kv_head, first_head, heads;
    const int* pages;

    int rows() const { return tokens * heads; }
};

// Where the softmaxes of some chunks go. They begin a merged one, extend that of all the chunks
// before them, or are left end to end, to be merged later.
enum class ChunkResults { kBegin, kExtend, kApart };

// The softmax over some chunks is, for each query row, the weighted sum of the values, and then
// the highest score and the sum of the weights. This is the stride of such rows.
inline size_t softmax_stride(const Cache& cache) { return cache.padded_dim() + kMaxStrip / 2; }

}  // namespace exlkit
