#include "attention.h"

#include "require.h"

namespace exlkit {
namespace {

constexpr int kMaxHeadDim = 1024;
constexpr int kMaxPosition = 1 << 28;

}  // namespace

Attention::Attention(Shape shape, std::vector<double> inverse_frequencies, double attention_factor)
    : heads_(shape.heads),
      cache_{shape.pages, shape.layers, shape.kv_heads, shape.head_dim, nullptr},
      inverse_frequencies_(std::move(inverse_frequencies)),
      attention_factor_(attention_factor) {
    require(shape.pages > 0 && shape.pages <= kMaxPosition / kPageSize, "the page count is out of range");
    require(shape.layers > 0 && shape.layers <= 1024, "there must be from 1 to 1024 layers");
    require(shape.kv_heads > 0 && shape.heads > 0 && shape.heads <= 1024 && shape.heads % shape.kv_heads == 0,
            "there must be at most 1024 heads, and a whole number for each kv head");
    require(shape.head_dim > 0 && shape.head_dim <= kMaxHeadDim, "head_dim must be from 1 to 1024");
    require(2 * inverse_frequencies_.size() <= size_t(shape.head_dim), "more dimensions rotate than a head has");
    cache_.data = allocate(cache_.bytes());
}

void Attention::begin(const std::vector<Span>& spans, const int32_t* positions, int threads) {
    slots_.clear();
    rotation_.clear();
    for (const Span& span : spans) {
        require(span.start >= 0 && span.start <= kMaxPosition, "a span's start is out of range");
        require(size_t(span.start) + span.tokens <= span.pages.size() * kPageSize, "a span runs past its pages");
        for (const int page : span.pages) require(page >= 0 && page < cache_.pages, "a page is out of range");
        for (int position = span.start; position < span.start + span.tokens; ++position) {
            slots_.push_back({span.pages[position / kPageSize], position % kPageSize});
            const size_t first = rotation_.size();
            rotation_.resize(first + 2 * pairs());
            for (int pair = 0; pair < pairs(); ++pair) {
                const double angle = (positions ? *positions++ : position) * inverse_frequencies_[pair];
                rotation_[first + pair] = float(attention_factor_ * std::cos(angle));
                rotation_[first + pairs() + pair] = float(attention_factor_ * std::sin(angle));
            }
        }
    }
    plan_tasks(spans, threads);
}

void Attention::plan_tasks(const std::vector<Span>& spans, int threads) {
    const int group = heads_ / cache_.kv_heads;
    // A page is best read once for the whole group, but not at the price of idle threads.
    const int parts = ceil_div(threads, cache_.kv_heads * int(slots_.size()));
    const int heads_per_task = std::min(ceil_div(group, parts), kAttentionRows);
    const int tokens_per_task = kAttentionRows / heads_per_task;
    tasks_.clear();
    for (int kv_head = 0; kv_head < cache_.kv_heads; ++kv_head) {
        int row = 0;
        for (const Span& span : spans) {
            for (int token = 0; token < span.tokens; token += tokens_per_task) {
                for (int head = 0; head < group; head += heads_per_task) {
                    tasks_.push_back({row + token, span.start + token, std::min(tokens_per_task, span.tokens - token),
                                      kv_head, kv_head * group + head, std::min(heads_per_task, group - head),
                                      span.pages.data()});
                }
            }
            row += span.tokens;
        }
    }
}

// Dimension i pairs with dimension i + pairs, as in transformers' Llama.
void Attention::rotate(float* heads, int count, int row) const {
    const size_t pairs = inverse_frequencies_.size();
    const float* cos = rotation_.data() + row * 2 * pairs;
    const float* sin = cos + pairs;
    for (int head = 0; head < count; ++head, heads += cache_.head_dim) {
        for (size_t i = 0; i < pairs; ++i) {
            const float first = heads[i], second = heads[i + pairs];
            heads[i] = first * cos[i] - second * sin[i];
            heads[i + pairs] = second * cos[i] + first * sin[i];
        }
    }
}

void Attention::run(Runtime& runtime, int layer, int window, Rows queries, Rows keys, Rows values, Rows output) {
    const int dim = cache_.head_dim;
    runtime.for_rows(int(slots_.size()), [&](int row, int) {
        rotate(queries[row], heads_, row);
        rotate(keys[row], cache_.kv_heads, row);
        const Slot slot = slots_[row];
        Half halves[kMaxHeadDim];
        for (int head = 0; head < cache_.kv_heads; ++head) {
            Half* key = cache_.keys(slot.page, layer, head) + cache_.key_index(slot.index, 0);
            runtime.kernels.to_halves(keys[row] + head * dim, halves, dim);
            for (int i = 0; i < dim; ++i) key[i * kStrip] = halves[i];
            for (int i = 0; i < dim; i += kStrip) {
                Half* value = cache_.values(slot.page, layer, head) + Cache::value_index(slot.index, i);
                runtime.kernels.to_halves(values[row] + head * dim + i, value, std::min(kStrip, dim - i));
            }
        }
    });
    runtime.reserve_scratch(attention_scratch(cache_));
    runtime.pool.run(int(tasks_.size()), [&](int task, int thread) {
        runtime.kernels.attend(cache_, layer, window, tasks_[task], queries, output, runtime.scratch(thread));
    });
}

void Attention::copy(int source, int target, int count) {
    require(source >= 0 && source < cache_.pages && target >= 0 && target < cache_.pages, "a page is out of range");
    require(count >= 0 && count <= kPageSize, "the count is more than a page");
    if (source == target) return;
    for (int layer = 0; layer < cache_.layers; ++layer) {
        for (int head = 0; head < cache_.kv_heads; ++head) {
            for (int slot = 0; slot < count; slot += kStrip) {
                for (int dim = 0; dim < cache_.head_dim; ++dim) {
                    const int index = cache_.key_index(slot, dim);
                    std::copy_n(cache_.keys(source, layer, head) + index, std::min(kStrip, count - slot),
                                cache_.keys(target, layer, head) + index);
                }
            }
            for (int dim = 0; dim < cache_.head_dim; dim += kStrip) {
                const int index = Cache::value_index(0, dim);
                std::copy_n(cache_.values(source, layer, head) + index, count * kStrip,
                            cache_.values(target, layer, head) + index);
            }
        }
    }
}

}  // namespace exlkit
