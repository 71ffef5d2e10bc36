// Rounds heads to integers, and puts keys and values into the cache.
#pragma once

namespace exlkit {
namespace {

// Sums of squares start from this. It keeps steps above 0, and the sums from being subnormal, which
// some processors handle slowly.
constexpr float kLeastSquares = 1e-28f;

// A copy of a head that is padded with zeros to whole strips.
struct PaddedHead {
    int count;
    float values[kMaxHeadDim];

    EXLKIT_INLINE PaddedHead(const Cache& cache, const float* head) : count(cache.padded_dim()) {
        std::memcpy(values, head, sizeof(float) * cache.head_dim);
        for (int i = cache.head_dim; i < count; ++i) values[i] = 0;
    }
};

// The step at which values whose squares add up to this have codes of length kCodeLength. It is not
// finite unless they all are, so such a fault reaches the logits and is reported.
EXLKIT_INLINE float step_for_squares(Floats squares) {
    return std::sqrt(sum_lanes(squares)) * (1.0f / kCodeLength);
}

// `count` is whole vectors.
template <class T>
EXLKIT_INLINE void round_to_step(const float* values, int count, float step, T* codes) {
    const Floats inverse = splat(1 / step);
    for (int i = 0; i < count; i += kLanes)
        store(codes + i, round_even(mul(load(values + i), inverse)));
}

// Rounds a head as finely as kCodeLength and `max_code` allow, and returns the step.
template <class T>
EXLKIT_INLINE float round_head(const PaddedHead& head, int max_code, T* codes) {
    Floats squares = splat(kLeastSquares);
    for (int i = 0; i < head.count; i += kLanes)
        squares = mul_add(load(head.values + i), load(head.values + i), squares);
    const float step =
        std::max(step_for_squares(squares), peak_of(head.values, head.count) / float(max_code));
    round_to_step(head.values, head.count, step, codes);
    return step;
}

template <class T>
EXLKIT_INLINE void store_in_page(const Cache& cache, HeadPage<T> page, int slot, const float* key,
                                 const float* value) {
    constexpr int kMaxCode = std::numeric_limits<T>::max();
    T codes[kMaxHeadDim];
    page.key_steps[slot] = round_head({cache, key}, kMaxCode, codes);
    T* column = page.keys + (slot / kStrip * cache.pairs() * kStrip + slot % kStrip) * 2;
    for (int pair = 0; pair < cache.pairs(); ++pair)
        std::memcpy(column + pair * kStrip * 2, codes + 2 * pair, 2 * sizeof(T));

    page.value_steps[slot] = round_head({cache, value}, std::min(kMaxCode, kMaxValueCode), codes);
    for (int first = 0; first < cache.head_dim; first += kStrip) {
        T* row = page.values + first * kPageSize + slot / 2 * kStrip * 2 + slot % 2;
        for (int i = 0; i < kStrip; ++i) row[2 * i] = codes[first + i];
    }
}

void store_position(const Cache& cache, int page, int layer, int kv_head, int slot,
                    const float* key, const float* value) {
    if (cache.bits == 8) {
        store_in_page<int8_t>(cache, {cache, page, layer, kv_head}, slot, key, value);
    } else {
        store_in_page<int16_t>(cache, {cache, page, layer, kv_head}, slot, key, value);
    }
}

}  // namespace
}  // namespace exlkit
