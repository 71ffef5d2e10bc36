// The softmax of one chunk of the context, and the merging of those of several.
#pragma once

namespace exlkit {
namespace {

constexpr float kMasked = -std::numeric_limits<float>::infinity();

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

// Turns a row's scores into weights, and returns their sum. Each weight is then multiplied by its
// value's step, and `step` is set to the one at which to round those products.
EXLKIT_INLINE float weigh(float* scores, int count, float peak, const float* value_steps,
                          float& step) {
    // A row that sees nothing has no peak, and must get weights of 0 and not NaN.
    const Floats highest = splat(peak == kMasked ? 0 : peak);
    Floats sum = splat(0), squares = splat(kLeastSquares);
    for (int first = 0; first < count; first += kWeighedScores) {
        Floats weights[kWeighedVectors];
        EXLKIT_UNROLL
        for (int i = 0; i < kWeighedVectors; ++i)
            weights[i] = subtract(load(scores + first + i * kLanes), highest);
        exponentiate(weights);
        EXLKIT_UNROLL
        for (int i = 0; i < kWeighedVectors; ++i) {
            const Floats scaled = mul(weights[i], load(value_steps + first + i * kLanes));
            store(scores + first + i * kLanes, scaled);
            sum = add(sum, weights[i]);
            squares = mul_add(scaled, scaled, squares);
        }
    }
    step = step_for_squares(squares);
    return sum_lanes(sum);
}

}  // namespace
}  // namespace exlkit
