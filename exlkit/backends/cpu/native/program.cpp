#include "program.h"

#include "require.h"

namespace exlkit {

Program::Program(std::shared_ptr<Runtime> runtime, Attention attention, int max_rows)
    : runtime_(std::move(runtime)), attention_(std::move(attention)), max_rows_(max_rows) {
    require(runtime_ != nullptr, "a program needs a runtime");
    require(max_rows > 0 && max_rows <= 1 << 16, "max_rows must be from 1 to 65536");
}

const Program::Buffer& Program::at(int buffer) const {
    require(buffer >= 0 && buffer < int(buffers_.size()), "there is no such buffer");
    return buffers_[buffer];
}

Rows Program::rows_of(int buffer, int expected_width) const {
    require(width(buffer) == expected_width, "a buffer has the wrong width for its operation");
    return at(buffer).rows;
}

int Program::add_buffer(int width) {
    require(width > 0 && width <= 1 << 22, "a buffer's width must be from 1 to 2^22");
    // The extra strip keeps rows of a power-of-two width out of each other's cache sets.
    const size_t stride = round_up(width, kStrip) + kStrip;
    const Memory memory = allocate(sizeof(float) * stride * max_rows_);
    buffers_.push_back({width, memory, {reinterpret_cast<float*>(memory.get()), stride}});
    return int(buffers_.size()) - 1;
}

void Program::add_rms_norm(int source, int target, std::vector<float> weight, float epsilon) {
    const int total = width(source), count = int(weight.size());
    require(count > 0 && total % count == 0, "a norm's weight does not divide its buffer");
    const Rows input = at(source).rows, output = rows_of(target, total);
    operations_.push_back([this, input, output, total, count, epsilon, weight = std::move(weight)] {
        runtime_->for_rows(rows_, [&](int row, int) {
            for (int first = 0; first < total; first += count) {
                runtime_->kernels.rms_norm(input[row] + first, weight.data(), output[row] + first, count, epsilon);
            }
        });
    });
}

void Program::add_linear(int source, std::vector<Target> targets, bool accumulate) {
    std::vector<Product> products;
    for (const auto& [matrix, target] : targets) {
        require(matrix && matrix->inputs == width(source), "a matrix has the wrong inputs for its buffer");
        require(target != source, "a linear cannot work in place");
        products.push_back({matrix.get(), rows_of(target, matrix->outputs)});
    }
    const Rows input = at(source).rows;
    operations_.push_back([this, input, products, accumulate, owned = std::move(targets)] {
        runtime_->multiply(input, rows_, products, accumulate);
    });
}

void Program::add_attention(int layer, int window, int queries, int keys, int values, int target) {
    require(!narrowed_, "attention needs every row");
    require(layer >= 0 && layer < attention_.cache().layers && window >= 0, "the layer or window is out of range");
    const Rows q = rows_of(queries, attention_.query_width()), output = rows_of(target, attention_.query_width());
    const Rows k = rows_of(keys, attention_.key_width()), v = rows_of(values, attention_.key_width());
    operations_.push_back([this, layer, window, q, k, v, output] { attention_.run(*runtime_, layer, window, q, k, v, output); });
}

void Program::add_gated_silu(int gate, int up) {
    const int count = width(gate);
    const Rows gates = at(gate).rows, ups = rows_of(up, count);
    operations_.push_back([this, gates, ups, count] {
        runtime_->for_rows(rows_, [&](int row, int) { runtime_->kernels.gated_silu(gates[row], ups[row], count); });
    });
}

void Program::add_keep_wanted(std::vector<int> buffers) {
    require(!narrowed_, "the rows are already narrowed");
    std::vector<Buffer> kept;
    for (const int buffer : buffers) kept.push_back(at(buffer));
    narrowed_ = true;
    operations_.push_back([this, kept] {
        rows_ = int(wanted_.size());
        for (const Buffer& buffer : kept) {
            for (int row = 0; row < rows_; ++row) {
                std::memmove(buffer.rows[row], buffer.rows[wanted_[row]], sizeof(float) * buffer.width);
            }
        }
    });
}

std::pair<int, int> Program::count_rows(const std::vector<Span>& spans) const {
    require(narrowed_ && !buffers_.empty(), "the program is not complete");
    require(!spans.empty(), "a pass needs a span");
    int rows = 0, wanted = 0;
    for (const Span& span : spans) {
        require(span.tokens > 0 && span.tokens <= max_rows_ - rows, "a span is empty, or the pass has too many tokens");
        require(span.logits >= 0 && span.logits <= span.tokens, "a span wants more logits than it has tokens");
        rows += span.tokens;
        wanted += span.logits;
    }
    return {rows, wanted};
}

void Program::run(const float* input, const std::vector<Span>& spans, const int32_t* positions, float* output) {
    rows_ = count_rows(spans).first;
    attention_.begin(spans, positions, runtime_->pool.size());
    wanted_.clear();
    int end = 0;
    for (const Span& span : spans) {
        end += span.tokens;
        for (int row = end - span.logits; row < end; ++row) wanted_.push_back(row);
    }
    const Buffer &first = buffers_.front(), &last = buffers_.back();
    for (int row = 0; row < rows_; ++row) std::copy_n(input + size_t(row) * first.width, first.width, first.rows[row]);
    for (const auto& operation : operations_) operation();
    for (int row = 0; row < rows_; ++row) std::copy_n(last.rows[row], last.width, output + size_t(row) * last.width);
}

}  // namespace exlkit
