// Attention for a batch of spans: rotates, fills the cache, and shares the work among threads.
#pragma once

#include "runtime.h"

namespace exlkit {

// Consecutive tokens of one sequence; see backends/protocol.py.
struct Span {
    int tokens, start, logits;
    std::vector<int> pages;
    int adapter = -1;
};

// [row][pair], where rows do not rotate by their places in the cache.
struct Positions {
    const int32_t* values = nullptr;
    int pairs = 0;
};

class Attention {
public:
    struct Shape {
        int pages, layers, heads, kv_heads, head_dim, cache_bits;
    };

    struct Buffers {
        Rows queries, keys, values, output;
    };

    Attention(Runtime& runtime, Shape shape);

    int query_width() const { return heads_ * cache_.head_dim; }
    int key_width() const { return cache_.kv_heads * cache_.head_dim; }
    const Cache& cache() const { return cache_; }

    // Returns the table's number. The factor multiplies the cosines and sines.
    int add_rope(std::vector<double> inverse_frequencies, double factor, bool interleaved);
    // Throws unless the layer has a place in the cache and its settings make sense.
    void check(const AttentionLayer& layer) const;

    // Checks the spans and prepares what all layers share. They must outlive the pass, and none may
    // attend to a position that another writes.
    void begin(const std::vector<Span>& spans, Positions positions);
    void run(const AttentionLayer& layer, const Buffers& buffers);
    // Copies a whole page of every layer.
    void copy(int source, int target);

private:
    struct Rope {
        std::vector<double> inverse_frequencies;
        double factor;
        bool interleaved;
        std::vector<float> turns;  // of this pass: [row][cos, sin][pair]

        int pairs() const { return int(inverse_frequencies.size()); }
    };

    // Where a row's key and value go.
    struct Slot {
        int position, page;
    };

    // A query group, and the chunks of the context that it sees.
    struct Group {
        QueryGroup queries;
        int first_chunk, end_chunk;
        int tasks;            // more than one if its context is split
        size_t parts_offset;  // of the chunks' results, if it is split

        int chunks() const { return end_chunk - first_chunk; }
        int64_t work() const { return int64_t(queries.rows()) * chunks(); }
    };

    struct Task {
        int group, first_chunk, end_chunk;
    };

    // How far the tasks of a split group have come.
    struct alignas(kCacheLine) Progress {
        std::atomic<int> tasks_done;
        std::atomic<int> merged_end;  // the chunks before this one are merged already
    };

    // Says whose queries a thread's scratch holds, so that its next task need not round them again.
    struct alignas(kCacheLine) RoundedGroup {
        uint64_t run = 0;
        int group = 0;
    };

    void fill_turns(Rope& rope, Positions positions);
    void plan_groups(const std::vector<Span>& spans);
    void plan_tasks(const AttentionLayer& layer);
    void transform(const AttentionLayer& layer, int row, float* head, bool is_query) const;
    void store(const AttentionLayer& layer, const Buffers& buffers, int row, int kv_head);
    void store_all(const AttentionLayer& layer, const Buffers& buffers);
    void gather_queries(const AttentionLayer& layer, const QueryGroup& group, Rows queries,
                        float* transformed) const;
    void run_task(const AttentionLayer& layer, const Buffers& buffers, Task task, int thread);
    void attend_to_part(const AttentionLayer& layer, Task task, Rows output, float* scratch);

    Runtime& runtime_;
    int heads_;
    Cache cache_;
    std::vector<Rope> ropes_;

    std::vector<Slot> slots_;
    std::vector<Group> groups_;
    std::vector<Task> tasks_;
    // In decode, a new key and value are read by one task only. That task then stores them itself,
    // which saves a barrier.
    bool tasks_store_ = false;
    // A softmax for each chunk of a split group. The first one's place holds the merged softmax.
    std::vector<float> parts_;
    std::vector<Progress> progress_;     // for each group
    std::vector<RoundedGroup> rounded_;  // for each thread
    uint64_t runs_ = 0;
};

}  // namespace exlkit
