// The paged key and value cache, in half floats.
//
//   cache   [page][layer][kv head][keys, values]
//   keys    [strip of 16 positions][dim][16]
//   values  [strip of 16 dims][position][16]
//
// Both are float strips (see matrix.h), so attention runs on the float matmul kernel.
#pragma once

#include "matrix.h"

namespace exlkit {

constexpr int kPageSize = 64;
// Query rows (tokens x heads) that read a page together.
constexpr int kAttentionRows = 48;

struct Cache {
    int pages, layers, kv_heads, head_dim;
    Memory data;

    int padded_dim() const { return round_up(head_dim, kStrip); }
    size_t head_size() const { return size_t(2) * kPageSize * padded_dim(); }
    size_t bytes() const { return sizeof(Half) * head_size() * kv_heads * layers * pages; }

    Half* keys(int page, int layer, int head) const {
        const size_t index = (size_t(page) * layers + layer) * kv_heads + head;
        return reinterpret_cast<Half*>(data.get()) + index * head_size();
    }
    Half* values(int page, int layer, int head) const {
        return keys(page, layer, head) + head_size() / 2;
    }
    int key_index(int slot, int dim) const {
        return (slot / kStrip * head_dim + dim) * kStrip + slot % kStrip;
    }
    static int value_index(int slot, int dim) {
        return (dim / kStrip * kPageSize + slot) * kStrip + dim % kStrip;
    }
};

// Consecutive tokens of one sequence, and some of the query heads that share a kv head.
struct AttentionTask {
    int row, position, tokens;
    int kv_head, first_head, heads;
    const int* pages;
};

}  // namespace exlkit
