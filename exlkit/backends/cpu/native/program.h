// A forward pass as a list of operations on numbered buffers. Python describes it once, at load.
#pragma once

#include <functional>

#include "attention.h"

namespace exlkit {

class Program {
public:
    using Target = std::pair<std::shared_ptr<Matrix>, int>;  // a matrix and its output buffer

    Program(std::shared_ptr<Runtime> runtime, Attention attention, int max_rows);
    Program(const Program&) = delete;  // operations point back at it

    int add_buffer(int width);
    // Each run of weight.size() columns is normalised alone, so this serves single heads too.
    void add_rms_norm(int source, int target, std::vector<float> weight, float epsilon);
    void add_linear(int source, std::vector<Target> targets, bool accumulate);
    void add_attention(int layer, int window, int queries, int keys, int values, int target);
    // gate = silu(gate) * up
    void add_gated_silu(int gate, int up);
    // From here on only the rows whose logits are wanted exist, in the buffers named.
    void add_keep_wanted(std::vector<int> buffers);

    int input_width() const { return width(0); }
    int rope_pairs() const { return attention_.pairs(); }
    int output_width() const { return width(int(buffers_.size()) - 1); }
    // The rows in and out of a pass over these spans.
    std::pair<int, int> count_rows(const std::vector<Span>& spans) const;
    // `input` fills the first buffer, and the last buffer is copied to `output`.
    void run(const float* input, const std::vector<Span>& spans, const int32_t* positions, float* output);
    void copy(int source, int target, int count) { attention_.copy(source, target, count); }

    Runtime& runtime() const { return *runtime_; }
    size_t cache_bytes() const { return attention_.cache().bytes(); }

private:
    struct Buffer {
        int width;
        Memory memory;
        Rows rows;
    };

    const Buffer& at(int buffer) const;
    int width(int buffer) const { return at(buffer).width; }
    Rows rows_of(int buffer, int expected_width) const;

    std::shared_ptr<Runtime> runtime_;
    Attention attention_;
    int max_rows_;
    bool narrowed_ = false;
    std::vector<Buffer> buffers_;
    std::vector<std::function<void()>> operations_;

    int rows_ = 0;
    std::vector<int> wanted_;
};

}  // namespace exlkit
