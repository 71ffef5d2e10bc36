// Attention for a batch of spans: rotates, fills the cache, and shares the work among threads.
#pragma once

#include "runtime.h"

namespace exlkit {

struct Span {
    int tokens, start, logits;
    std::vector<int> pages;
};

class Attention {
public:
    struct Shape {
        int pages, layers, heads, kv_heads, head_dim;
    };

    Attention(Shape shape, std::vector<double> inverse_frequencies, double attention_factor);

    int query_width() const { return heads_ * cache_.head_dim; }
    int key_width() const { return cache_.kv_heads * cache_.head_dim; }
    int pairs() const { return int(inverse_frequencies_.size()); }
    const Cache& cache() const { return cache_; }

    // Checks the spans and prepares what all layers share. They must outlive the pass.
    // `positions` is [row][pair], or null where rows rotate by their places in the cache.
    void begin(const std::vector<Span>& spans, const int32_t* positions, int threads);
    // Rotates queries and keys in place.
    void run(Runtime&, int layer, int window, Rows queries, Rows keys, Rows values, Rows output);
    // Copies the first `count` positions of a page.
    void copy(int source, int target, int count);

private:
    struct Slot {
        int page, index;
    };

    void plan_tasks(const std::vector<Span>& spans, int threads);
    void rotate(float* heads, int count, int row) const;

    int heads_;
    Cache cache_;
    std::vector<double> inverse_frequencies_;
    double attention_factor_;
    std::vector<Slot> slots_;      // for each row
    std::vector<float> rotation_;  // [row][cos, sin][pair]
    std::vector<AttentionTask> tasks_;
};

}  // namespace exlkit
