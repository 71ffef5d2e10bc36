// Causal attention over cache pages, one chunk of the context at a time.
//
// The query heads that share a kv head are the rows of one small matrix product, so a page is read
// once for all of them. Masked positions get a weight of exactly 0, which leaves a row's sums as
// they would be if it ran alone.
#pragma once

namespace exlkit {
namespace {

constexpr float kMasked = -std::numeric_limits<float>::infinity();

template <class T>
constexpr bool kHasScales = std::is_same_v<T, int8_t>;

// Converts a key or a value to the cache's type, padded with zeros. Returns its scale.
template <class T>
EXLKIT_INLINE float convert_head(const Cache& cache, const float* head, T* converted) {
    const int padded_dim = cache.padded_dim();
    float padded[kMaxHeadDim];
    std::memcpy(padded, head, sizeof(float) * cache.head_dim);
    for (int i = cache.head_dim; i < padded_dim; ++i) padded[i] = 0;
    if constexpr (kHasScales<T>) {
        const float peak = peak_of(padded, padded_dim);
        const float sum = sum_lanes(round_to_int8(padded, padded_dim, peak, converted));
        return std::isnan(sum) ? sum : peak * (1.0f / 127);
    } else {
        for (int i = 0; i < padded_dim; i += kLanes) store(converted + i, load(padded + i));
        return 1;
    }
}

template <class T>
EXLKIT_INLINE void store_in_page(const Cache& cache, HeadPage<T> page, int slot, const float* key,
                                 const float* value) {
    const int dim = cache.head_dim;
    T converted[kMaxHeadDim];
    const float key_scale = convert_head(cache, key, converted);
    T* column = page.keys + cache.key_index(slot, 0);
    for (int i = 0; i < dim; ++i) column[i * kStrip] = converted[i];

    const float value_scale = convert_head(cache, value, converted);
    for (int i = 0; i < dim; i += kStrip) {
        std::memcpy(page.values + cache.value_index(slot, i), converted + i, kStrip * sizeof(T));
    }
    if constexpr (kHasScales<T>) {
        page.key_scales[slot] = key_scale;
        page.value_scales[slot] = value_scale;
    }
}

void store_position(const Cache& cache, int page, int layer, int kv_head, int slot,
                    const float* key, const float* value) {
    if (cache.bits == 8) {
        store_in_page<int8_t>(cache, {cache, page, layer, kv_head}, slot, key, value);
    } else {
        store_in_page<Half>(cache, {cache, page, layer, kv_head}, slot, key, value);
    }
}

// The softmax of some query rows over a part of the context; see softmax_stride.
struct Softmax {
    Rows mixed;
    int padded_dim;

    EXLKIT_INLINE float& peak(int row) const { return mixed[row][padded_dim]; }
    EXLKIT_INLINE float& total(int row) const { return mixed[row][padded_dim + 1]; }
};

// Number `index` of the softmaxes that lie end to end at `start`.
EXLKIT_INLINE Softmax softmax_at(const Cache& cache, float* start, int rows, int index) {
    const size_t stride = softmax_stride(cache);
    return {{start + stride * rows * index, stride}, cache.padded_dim()};
}

EXLKIT_INLINE void clear(Softmax softmax, int rows) {
    std::memset(softmax.mixed.data, 0, sizeof(float) * rows * softmax.mixed.stride);
    for (int row = 0; row < rows; ++row) softmax.peak(row) = kMasked;
}

// Extends a softmax by the one over the next chunk.
void merge(Softmax whole, Softmax part, int rows) {
    for (int row = 0; row < rows; ++row) {
        if (part.total(row) == 0) continue;  // the row sees nothing of this chunk
        const float peak = std::max(whole.peak(row), part.peak(row));
        const Floats whole_share = exponential(splat(whole.peak(row) - peak));
        const Floats part_share = exponential(splat(part.peak(row) - peak));
        float* mixed = whole.mixed[row];
        for (int i = 0; i < whole.padded_dim; i += kLanes) {
            const Floats kept = mul(load(mixed + i), whole_share);
            store(mixed + i, mul_add(load(part.mixed[row] + i), part_share, kept));
        }
        whole.total(row) =
            whole.total(row) * max_lane(whole_share) + part.total(row) * max_lane(part_share);
        whole.peak(row) = peak;
    }
}

// Where a query row of the group lies in the queries or in the output.
EXLKIT_INLINE float* head_in(Rows buffer, const QueryGroup& group, int row, int dim) {
    return buffer[group.row + row / group.heads] + (group.first_head + row % group.heads) * dim;
}

void write_output(Softmax softmax, const QueryGroup& group, int dim, Rows output) {
    for (int row = 0; row < group.rows(); ++row) {
        float* result = head_in(output, group, row, dim);
        const float inverse = 1 / softmax.total(row);
        for (int i = 0; i < dim; ++i) result[i] = softmax.mixed[row][i] * inverse;
    }
}

// Scores are weighed this many vectors at a time.
constexpr int kWeighedVectors = 4;
constexpr int kWeighedScores = kWeighedVectors * kLanes;
static_assert(kChunkSize % kWeighedScores == 0);

// Masks all but [first, end) of a row's `count` scores, and returns the highest that is left.
EXLKIT_INLINE float mask_scores(float* scores, int count, int first, int end) {
    for (int i = 0; i < std::min(first, count); ++i) scores[i] = kMasked;
    for (int i = std::max(end, 0); i < count; ++i) scores[i] = kMasked;
    Floats peaks = splat(kMasked);
    for (int i = 0; i < count; i += kStrip)
        peaks = larger(peaks, larger(load(scores + i), load(scores + i + kLanes)));
    return max_lane(peaks);
}

// Turns a row's scores into weights, and returns their sum.
EXLKIT_INLINE float weigh(float* scores, int count, float peak) {
    // A row that sees nothing has no peak, and must get weights of 0 and not NaN.
    const Floats highest = splat(peak == kMasked ? 0 : peak);
    Floats sum = splat(0);
    for (float* part = scores; part < scores + count; part += kWeighedScores) {
        Floats weights[kWeighedVectors];
        EXLKIT_UNROLL
        for (int i = 0; i < kWeighedVectors; ++i)
            weights[i] = subtract(load(part + i * kLanes), highest);
        exponentiate(weights);
        EXLKIT_UNROLL
        for (int i = 0; i < kWeighedVectors; ++i) {
            store(part + i * kLanes, weights[i]);
            sum = add(sum, weights[i]);
        }
    }
    return sum_lanes(sum);
}

EXLKIT_INLINE void scale_columns(Rows scores, int rows, const float* scales, int count) {
    for (int i = 0; i < count; i += kLanes) {
        const Floats scale = load(scales + i);
        for (int row = 0; row < rows; ++row)
            store(scores[row] + i, mul(load(scores[row] + i), scale));
    }
}

// The pages of one sequence, for one layer and kv head.
template <class T>
struct Context {
    const Cache& cache;
    const AttentionLayer& layer;
    const QueryGroup& group;

    EXLKIT_INLINE int length() const { return group.position + group.tokens; }
    // The page that holds a position. Past the end, it is the last page.
    EXLKIT_INLINE HeadPage<T> page_at(int position) const {
        const int page = group.pages[std::min(position, length() - 1) / kPageSize];
        return {cache, page, layer.index, group.kv_head};
    }
};

template <class T>
EXLKIT_INLINE ptrdiff_t bytes_between(const T* from, const T* to) {
    return (to - from) * ptrdiff_t(sizeof(T));
}

// A page's values are fetched while its keys are multiplied, and the next chunk's keys while the
// values are.
template <class T>
void attend_chunk(const Context<T>& context, int chunk, Rows queries, Rows scores, Softmax result) {
    const QueryGroup& group = context.group;
    const int rows = group.rows(), dim = context.cache.head_dim, base = chunk * kChunkSize;
    const int filled = std::min(context.length() - base, kChunkSize);

    for (int start = 0; start < filled; start += kPageSize) {
        const HeadPage<T> page = context.page_at(base + start);
        const int slots = std::min(filled - start, kPageSize);
        const ptrdiff_t ahead = bytes_between(page.keys, page.values);
        if constexpr (kHasScales<T>) {
            for (size_t line = 0; line < context.cache.scale_bytes(); line += kCacheLine)
                prefetch(page.key_scales, line);
        }
        for (int slot = 0; slot < slots; slot += kStrip) {
            multiply_strip<T>({page.keys + slot * dim, dim, ahead}, {queries}, rows,
                              scores.from(0, start + slot), false);
        }
        if constexpr (kHasScales<T>)
            scale_columns(scores.from(0, start), rows, page.key_scales, slots);
    }

    const int count = round_up(filled, kWeighedScores);
    for (int token = 0, row = 0; token < group.tokens; ++token) {
        const int position = group.position + token;
        const int first = context.layer.first_visible(position) - base;
        const int end = position + 1 - base;
        for (int head = 0; head < group.heads; ++head, ++row) {
            if (context.layer.soft_cap > 0) soft_cap(scores[row], count, context.layer.soft_cap);
            result.peak(row) = mask_scores(scores[row], count, first, end);
        }
    }
    for (int row = 0; row < rows; ++row)
        result.total(row) = weigh(scores[row], count, result.peak(row));

    for (int start = 0; start < filled; start += kPageSize) {
        const HeadPage<T> page = context.page_at(base + start);
        const int slots = std::min(filled - start, kPageSize);
        const ptrdiff_t ahead =
            bytes_between(page.values, context.page_at(base + start + kChunkSize).keys);
        if constexpr (kHasScales<T>)
            scale_columns(scores.from(0, start), rows, page.value_scales, slots);
        for (int i = 0; i < dim; i += kStrip) {
            multiply_strip<T>({page.values + i * kPageSize, slots, ahead}, {scores.from(0, start)},
                              rows, result.mixed.from(0, i), start > 0);
        }
    }
}

void attend(const Cache& cache, const AttentionLayer& layer, const QueryGroup& group,
            int first_chunk, int end_chunk, Rows queries, float* parts, Rows output,
            float* scratch) {
    const int rows = group.rows(), dim = cache.head_dim;
    const Softmax whole = softmax_at(cache, scratch, rows, 0);
    const Softmax latest = softmax_at(cache, scratch, rows, 1);
    const Rows scaled = softmax_at(cache, scratch, rows, 2).mixed;
    const Rows scores{scaled[rows], padded_stride(kChunkSize)};
    const float scale = layer.scale;
    for (int row = 0; row < rows; ++row) {
        const float* query = head_in(queries, group, row, dim);
        for (int i = 0; i < dim; ++i) scaled[row][i] = query[i] * scale;
    }

    if (!parts) clear(whole, rows);
    for (int chunk = first_chunk; chunk < end_chunk; ++chunk) {
        const Softmax part = parts ? softmax_at(cache, parts, rows, chunk - first_chunk) : latest;
        if (cache.bits == 8) {
            attend_chunk<int8_t>({cache, layer, group}, chunk, scaled, scores, part);
        } else {
            attend_chunk<Half>({cache, layer, group}, chunk, scaled, scores, part);
        }
        if (!parts) merge(whole, part, rows);
    }
    if (!parts) write_output(whole, group, dim, output);
}

void merge_parts(const Cache& cache, const QueryGroup& group, float* parts, int chunks, Rows output,
                 float* scratch) {
    const int rows = group.rows();
    const Softmax whole = softmax_at(cache, scratch, rows, 0);
    clear(whole, rows);
    for (int chunk = 0; chunk < chunks; ++chunk)
        merge(whole, softmax_at(cache, parts, rows, chunk), rows);
    write_output(whole, group, cache.head_dim, output);
}

}  // namespace
}  // namespace exlkit
