// Kernels that pass once over a row.
#pragma once

namespace exlkit {
namespace {

// Adding this rounds a float to a whole number n, and leaves 2^n's exponent field in the low bits.
constexpr float kExponentBias = 0x1p23f + 127;

// 2^n for n from -126 to 127, and 0 for -127. It rounds n to a whole number.
EXLKIT_INLINE Floats power_of_two(Floats n) { return shift_bits<23>(add(n, splat(kExponentBias))); }

constexpr float kLog2E = 1.44269504f;

// exp(x), to within 3e-7 over the normal range. It is exactly 0 at -88 and below.
EXLKIT_INLINE Floats exponential(Floats x) {
    x = clamp(x, -88.0f, 88.0f);
    const Floats n = round_even(mul(x, splat(kLog2E)));
    // ln 2 in two parts, the first short enough that n times it is exact.
    x = mul_add(n, splat(2.12194440e-4f), mul_add(n, splat(-0.693359375f), x));
    constexpr float kTerms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
    Floats series = splat(1.0f / 720);
    EXLKIT_UNROLL
    for (const float term : kTerms) series = mul_add(series, x, splat(term));
    return mul(series, power_of_two(n));
}

// Both activations are x * sigmoid(f(x)), since (1 + tanh(y)) / 2 is sigmoid(2y).
void activate(Activation activation, float* values, const float* factors, int count) {
    constexpr float kGeluSlope = 1.5957691216f;  // 2 * sqrt(2 / pi)
    for (int i = 0; i < count; i += kLanes) {
        const Floats x = load(values + i);
        Floats slope = splat(-1);
        if (activation == Activation::kGeluTanh) {
            slope = mul_add(mul(x, x), splat(-0.044715f * kGeluSlope), splat(-kGeluSlope));
        }
        const Floats result = divide(x, add(splat(1), exponential(mul(x, slope))));
        store(values + i, factors ? mul(result, load(factors + i)) : result);
    }
}

// cap * tanh(x / cap)
void soft_cap(float* values, int count, float cap) {
    for (int i = 0; i < count; i += kLanes) {
        const Floats grown = exponential(mul(load(values + i), splat(2 / cap)));
        const Floats tanh = divide(subtract(grown, splat(1)), add(grown, splat(1)));
        store(values + i, mul(tanh, splat(cap)));
    }
}

void add_scaled(const float* values, float scale, float* sums, int count) {
    for (int i = 0; i < count; i += kLanes) {
        store(sums + i, mul_add(load(values + i), splat(scale), load(sums + i)));
    }
}

void write_strip(const float* sums, int rows, float scale, bool accumulate, Rows output) {
    for (int row = 0; row < rows; ++row, sums += kStrip) {
        for (int i = 0; i < kStrip; i += kLanes) {
            const Floats before = accumulate ? load(output[row] + i) : splat(0);
            store(output[row] + i, mul_add(load(sums + i), splat(scale), before));
        }
    }
}

// The mean of (x - center), or of its square.
template <bool Squared>
EXLKIT_INLINE float mean_deviation(const float* values, int count, float center) {
    Floats sums[2] = {splat(0), splat(0)};
    int i = 0;
    for (; i + kStrip <= count; i += kStrip) {
        for (int half = 0; half < 2; ++half) {
            const Floats x = subtract(load(values + i + half * kLanes), splat(center));
            sums[half] = Squared ? mul_add(x, x, sums[half]) : add(x, sums[half]);
        }
    }
    float total = sum_lanes(add(sums[0], sums[1]));
    for (; i < count; ++i) {
        const float x = values[i] - center;
        total += Squared ? x * x : x;
    }
    return total / float(count);
}

// This and `rotate` also run on single heads, so they keep to their count. The compiler vectorises
// their plain loops.
void normalize(const Norm& norm, const float* input, const float* gain, const float* bias,
               float* output) {
    const int count = norm.size;
    const bool accumulate = norm.accumulate;
    const float mean = norm.centered ? mean_deviation<false>(input, count, 0) : 0;
    const float factor = 1 / std::sqrt(mean_deviation<true>(input, count, mean) + norm.epsilon);
    for (int i = 0; i < count; ++i) {
        float result = (input[i] - mean) * factor * gain[i];
        if (bias) result += bias[i];
        if (accumulate) result += output[i];
        output[i] = result;
    }
}

EXLKIT_INLINE void rotate_pair(float& first, float& second, float cos, float sin) {
    const float x = first, y = second;
    first = x * cos - y * sin;
    second = y * cos + x * sin;
}

void rotate(float* head, const float* turns, int pairs, bool interleaved) {
    const float *cos = turns, *sin = turns + pairs;
    if (interleaved) {
        for (int i = 0; i < pairs; ++i) rotate_pair(head[2 * i], head[2 * i + 1], cos[i], sin[i]);
    } else {
        for (int i = 0; i < pairs; ++i) rotate_pair(head[i], head[i + pairs], cos[i], sin[i]);
    }
}

}  // namespace
}  // namespace exlkit
