#include "program.h"

#include "require.h"

namespace exlkit {
namespace {

Runtime& checked(const std::shared_ptr<Runtime>& runtime) {
    require(runtime != nullptr, "a program needs a runtime");
    return *runtime;
}

}  // namespace

Program::Program(std::shared_ptr<Runtime> runtime, Attention::Shape shape, int max_rows)
    : runtime_(std::move(runtime)),
      attention_(checked(runtime_), shape),
      experts_(*runtime_),
      max_rows_(max_rows) {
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
    const size_t stride = padded_stride(width);
    const Memory memory = allocate(sizeof(float) * stride * max_rows_);
    buffers_.push_back({width, memory, {reinterpret_cast<float*>(memory.get()), stride}});
    return int(buffers_.size()) - 1;
}

int Program::add_rope(std::vector<double> inverse_frequencies, double factor, bool interleaved) {
    return attention_.add_rope(std::move(inverse_frequencies), factor, interleaved);
}

void Program::add_norm(int source, int target, Norm norm, std::vector<float> gain,
                       std::vector<float> bias) {
    const int total = width(source);
    require(norm.size > 0 && total % norm.size == 0, "a norm's size does not divide its buffer");
    require(gain.size() == size_t(norm.size) || gain.size() == size_t(total),
            "a norm's gain has the wrong size");
    require(bias.empty() || bias.size() == gain.size(), "a norm's bias has the wrong size");
    const Rows input = at(source).rows, output = rows_of(target, total);
    operations_.push_back(
        [this, input, output, total, norm, gain = std::move(gain), bias = std::move(bias)] {
            runtime_->for_each("norm", rows_, sizeof(float) * total, [&](int row) {
                for (int first = 0; first < total; first += norm.size) {
                    const size_t offset = first % gain.size();
                    runtime_->kernels.normalize(norm, input[row] + first, &gain[offset],
                                                bias.empty() ? nullptr : &bias[offset],
                                                output[row] + first);
                }
            });
        });
}

Product Program::product_of(int source, const SharedMatrix& matrix, int target) {
    runtime_->check(matrix.get(), width(source));
    require(target != source, "a linear cannot work in place");
    matrices_.push_back(matrix);
    return {{at(source).rows}, 0, nullptr, matrix.get(), rows_of(target, matrix->outputs)};
}

void Program::add_products(std::vector<Product> products) {
    first_reads_.push_back(first_reads(products, runtime_->pool.size()));
    const size_t next = first_reads_.size();
    operations_.push_back([this, next, products = std::move(products)]() mutable {
        for (Product& product : products) {
            product.rows = rows_;
            product.adapters = adapters();
        }
        // The last products are followed by the first of the next pass.
        const std::vector<Reads>& next_reads = first_reads_[next % first_reads_.size()];
        runtime_->multiply(products, next_reads.data());
    });
}

void Program::add_linear(int source, std::vector<Target> targets, float scale, bool accumulate) {
    std::vector<Product> products;
    for (const auto& [matrix, target] : targets) {
        Product& product = products.emplace_back(product_of(source, matrix, target));
        product.scale = scale;
        product.accumulate = accumulate;
    }
    add_products(std::move(products));
}

void Program::add_activated(int source, int target, SharedMatrix gate, SharedMatrix up,
                            Activation activation) {
    Product product = product_of(source, up, target);
    product.activation = activation;
    if (gate) product.gate = product_of(source, gate, target).matrix;
    add_products({product});
}

void Program::add_attention(AttentionLayer layer, int queries, int keys, int values, int target) {
    require(!narrowed_, "attention needs every row");
    attention_.check(layer);
    require(target != queries && target != keys && target != values,
            "attention cannot work in place");
    const Attention::Buffers buffers{
        rows_of(queries, attention_.query_width()), rows_of(keys, attention_.key_width()),
        rows_of(values, attention_.key_width()), rows_of(target, attention_.query_width())};
    operations_.push_back([this, layer, buffers] { attention_.run(layer, buffers); });
}

void Program::add_experts(int source, int target, ExpertLayer layer, float scale) {
    layer.check(*runtime_, width(source));
    first_reads_.emplace_back(runtime_->pool.size());  // which experts are read is not known yet
    const Rows input = at(source).rows, output = rows_of(target, width(source));
    operations_.push_back([this, input, output, scale, layer = std::move(layer)] {
        experts_.run(layer, input, rows_, adapters(), scale, output);
    });
}

void Program::add_soft_cap(int buffer, float cap) {
    require(cap > 0, "a cap must be positive");
    // A row of logits is long enough to be worth sharing among threads.
    static constexpr int kPiece = 4096;
    const Buffer capped = at(buffer);
    const int pieces = ceil_div(capped.width, kPiece);
    operations_.push_back([this, capped, pieces, cap] {
        runtime_->for_each(
            "cap", rows_ * pieces, sizeof(float) * std::min(kPiece, capped.width), [&](int item) {
                const int first = item % pieces * kPiece;
                runtime_->kernels.soft_cap(capped.rows[item / pieces] + first,
                                           std::min(kPiece, capped.width - first), cap);
            });
    });
}

void Program::add_keep_wanted(std::vector<int> buffers) {
    require(!narrowed_, "the rows are already narrowed");
    std::vector<Buffer> kept;
    for (const int buffer : buffers) kept.push_back(at(buffer));
    narrowed_ = true;
    operations_.push_back([this, kept] {
        rows_ = int(wanted_.size());
        for (int row = 0; row < rows_; ++row) {
            adapters_[row] = adapters_[wanted_[row]];
            for (const Buffer& buffer : kept) {
                std::memmove(buffer.rows[row], buffer.rows[wanted_[row]],
                             sizeof(float) * buffer.width);
            }
        }
    });
}

void Program::set_output(int buffer) {
    at(buffer);
    output_ = buffer;
}

std::pair<int, int> Program::count_rows(const std::vector<Span>& spans) const {
    require(output_ >= 0, "the program has no output");
    require(!spans.empty(), "a pass needs a span");
    int rows = 0, wanted = 0;
    for (const Span& span : spans) {
        require(span.tokens > 0 && span.tokens <= max_rows_ - rows,
                "a span is empty, or the pass has too many tokens");
        require(span.logits >= 0 && span.logits <= span.tokens,
                "a span wants more logits than it has tokens");
        rows += span.tokens;
        wanted += span.logits;
    }
    return {rows, narrowed_ ? wanted : rows};
}

void Program::run(const float* input, const std::vector<Span>& spans, Positions positions,
                  float* output) {
    rows_ = count_rows(spans).first;
    attention_.begin(spans, positions);
    wanted_.clear();
    adapters_.clear();
    has_adapters_ = false;
    for (const Span& span : spans) {
        adapters_.insert(adapters_.end(), span.tokens, span.adapter);
        if (span.adapter >= 0) has_adapters_ = true;
        const int end = int(adapters_.size());
        for (int row = end - span.logits; row < end; ++row) wanted_.push_back(row);
    }

    const Buffer &first = at(0), &last = at(output_);
    for (int row = 0; row < rows_; ++row)
        std::copy_n(input + size_t(row) * first.width, first.width, first.rows[row]);
    for (const auto& operation : operations_) operation();
    runtime_->for_each("output", rows_, sizeof(float) * last.width, [&](int row) {
        std::copy_n(last.rows[row], last.width, output + size_t(row) * last.width);
    });
}

}  // namespace exlkit
