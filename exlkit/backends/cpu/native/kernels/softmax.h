// The softmax of one chunk of the context, and the merging of those of several.
//
// Scores come multiplied by log2(e), so that a weight is a power of 2, which is quicker to compute.
#pragma once

namespace exlkit {
namespace {

constexpr float kMasked = -std::numeric_limits<float>::infinity();

// Replaces each x, which is at most 0, with 2^max(x, lowest). `terms` is a polynomial for 2^x from
// -0.5 to 0.5, with its highest term first. Each step waits for the last, so several vectors go
// side by side.
template <int Count, int Terms>
EXLKIT_INLINE void raise_two_to(Floats (&x)[Count], const float (&terms)[Terms], float lowest) {
    Floats powers[Count], series[Count];
    EXLKIT_UNROLL
    for (int i = 0; i < Count; ++i) {
        x[i] = larger(splat(lowest), x[i]);
        powers[i] = power_of_two(x[i]);
        const Floats whole = subtract(add(x[i], splat(kExponentBias)), splat(kExponentBias));
        x[i] = subtract(x[i], whole);
        series[i] = splat(terms[0]);
    }
    EXLKIT_UNROLL
    for (int term = 1; term < Terms; ++term) {
        EXLKIT_UNROLL
        for (int i = 0; i < Count; ++i) series[i] = mul_add(series[i], x[i], splat(terms[term]));
    }
    EXLKIT_UNROLL
    for (int i = 0; i < Count; ++i) x[i] = mul(series[i], powers[i]);
}

// The form for attention. Its error of 3e-6 is far below the rounding of the weights. The result is
// exactly 1 at 0, and exactly 0 at -127 and below, which masking uses.
template <int Count>
EXLKIT_INLINE void raise_two_to(Floats (&x)[Count]) {
    // Of the quartics that are 1 at 0, this has the least relative error from -0.5 to 0.5.
    constexpr float kTerms[] = {0.0095828635f, 0.055906458f, 0.24024099f, 0.69312419f, 1};
    raise_two_to(x, kTerms, -127);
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
        Floats shares[] = {splat(whole.peak(row) - peak), splat(part.peak(row) - peak)};
        raise_two_to(shares);
        const Floats whole_share = shares[0], part_share = shares[1];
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
        raise_two_to(weights);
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
