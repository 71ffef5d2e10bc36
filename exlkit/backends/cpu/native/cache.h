// The paged key and value cache, in half floats or in int8.
//
//   cache   [page][layer][kv head][keys, values, scales]
//   keys    [strip of W positions][dim][W]
//   values  [strip of W dims][position][W]
//   scales  a float for each position's key, then one for each value; only with int8
//
// Keys and values are float strips (see matrix.h), so attention runs on the float matmul kernel.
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

struct Cache {
    int pages, layers, kv_heads, head_dim, bits, strip_width;
    Memory data;

    int padded_dim() const { return round_up(head_dim, strip_width); }
    size_t key_bytes() const { return size_t(kPageSize) * head_dim * bits / 8; }
    size_t value_bytes() const { return size_t(kPageSize) * padded_dim() * bits / 8; }
    size_t scale_bytes() const { return bits == 8 ? 2 * kPageSize * sizeof(float) : 0; }
    size_t head_bytes() const { return key_bytes() + value_bytes() + scale_bytes(); }
    size_t bytes() const { return head_bytes() * kv_heads * layers * pages; }

    int key_index(int slot, int dim) const {
        return (slot / strip_width * head_dim + dim) * strip_width + slot % strip_width;
    }
    int value_index(int slot, int dim) const {
        return (dim / strip_width * kPageSize + slot) * strip_width + dim % strip_width;
    }
};

// One kv head's part of a page. T is Half or int8_t.
template <class T>
struct HeadPage {
    T *keys, *values;
    float *key_scales, *value_scales;

    HeadPage(const Cache& cache, int page, int layer, int kv_head) {
        const size_t index = (size_t(page) * cache.layers + layer) * cache.kv_heads + kv_head;
        uint8_t* start = cache.data.get() + index * cache.head_bytes();
        keys = reinterpret_cast<T*>(start);
        values = reinterpret_cast<T*>(start + cache.key_bytes());
        key_scales = reinterpret_cast<float*>(start + cache.key_bytes() + cache.value_bytes());
        value_scales = cache.bits == 8 ? key_scales + kPageSize : nullptr;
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

// The softmax over some chunks is, for each query row, the weighted sum of the values, and then
// the highest score and the sum of the weights. This is the stride of such rows.
inline size_t softmax_stride(const Cache& cache) { return cache.padded_dim() + kMaxStrip / 2; }

}  // namespace exlkit
