// A forward pass as a list of operations on numbered buffers. Python describes it once, at load;
// _native.pyi says what each operation does.
#pragma once

#include <functional>

#include "attention.h"
#include "experts.h"

namespace exlkit {

class Program {
public:
    using Target = std::pair<SharedMatrix, int>;  // a matrix and its output buffer

    Program(std::shared_ptr<Runtime> runtime, Attention::Shape shape, int max_rows);
    Program(const Program&) = delete;  // operations point back at it

    int add_buffer(int width);
    int add_rope(std::vector<double> inverse_frequencies, double factor, bool interleaved);
    void add_norm(int source, int target, Norm norm, std::vector<float> gain,
                  std::vector<float> bias);
    void add_linear(int source, std::vector<Target> targets, float scale, bool accumulate);
    void add_activated(int source, int target, SharedMatrix gate, SharedMatrix up,
                       Activation activation);
    void add_attention(AttentionLayer layer, int queries, int keys, int values, int target);
    void add_experts(int source, int target, ExpertLayer layer, float scale);
    void add_soft_cap(int buffer, float cap);
    void add_keep_wanted(std::vector<int> buffers);
    void set_output(int buffer);

    int input_width() const { return width(0); }
    int output_width() const { return width(output_); }
    // The rows in and out of a pass over these spans.
    std::pair<int, int> count_rows(const std::vector<Span>& spans) const;
    // `input` fills the first buffer, and the output buffer is copied to `output`.
    void run(const float* input, const std::vector<Span>& spans, Positions positions,
             float* output);
    void copy(int source, int target) { attention_.copy(source, target); }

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
    Product product_of(int source, const SharedMatrix& matrix, int target);
    void add_products(std::vector<Product> products);
    const int* adapters() const { return has_adapters_ ? adapters_.data() : nullptr; }

    std::shared_ptr<Runtime> runtime_;
    Attention attention_;
    Experts experts_;
    int max_rows_;
    bool narrowed_ = false;
    int output_ = -1;
    std::vector<Buffer> buffers_;
    std::vector<SharedMatrix> matrices_;  // keeps alive what the products point to
    std::vector<std::function<void()>> operations_;
    // [operation with products][thread]
    std::vector<std::vector<Reads>> first_reads_;

    // Of the pass that is running.
    int rows_ = 0;
    std::vector<int> wanted_;
    std::vector<int> adapters_;  // for each row
    bool has_adapters_ = false;
};

}  // namespace exlkit
