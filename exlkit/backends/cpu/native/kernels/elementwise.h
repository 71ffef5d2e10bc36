// Kernels that pass once over a row. Counts are rounded up to whole vectors where a row's stride
// leaves room, and rms_norm, which also runs on single heads, keeps to its count.
#pragma once

namespace exlkit {
namespace {

// Within 3e-7 of exp(x) over the normal range, and exactly 0 at -88 and below, which masking uses.
EXLKIT_INLINE Floats exponential(Floats x) {
    x = clamp(x, -88.0f, 88.0f);
    const Floats n = round_even(mul(x, splat(1.44269504f)));
    // ln 2 in two parts, the first short enough that n times it is exact.
    const Floats r = mul_add(n, splat(2.12194440e-4f), mul_add(n, splat(-0.693359375f), x));
    Floats series = splat(1.0f / 720);
    for (const float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
        series = mul_add(series, r, splat(term));
    }
    return mul(series, power_of_two(n));
}

void gated_silu(float* gate, const float* up, int count) {
    for (int i = 0; i < count; i += kLanes) {
        const Floats x = load(gate + i);
        const Floats denominator = add(splat(1), exponential(mul(x, splat(-1))));
        store(gate + i, mul(divide(x, denominator), load(up + i)));
    }
}

void rms_norm(const float* input, const float* weight, float* output, int count, float epsilon) {
    const int whole = count / kLanes * kLanes;
    Floats squares = splat(0);
    for (int i = 0; i < whole; i += kLanes) squares = mul_add(load(input + i), load(input + i), squares);
    float total = sum_lanes(squares);
    for (int i = whole; i < count; ++i) total += input[i] * input[i];
    const float factor = 1 / std::sqrt(total / float(count) + epsilon);
    for (int i = 0; i < count; ++i) output[i] = input[i] * factor * weight[i];
}

void to_halves(const float* values, Half* halves, int count) {
    int i = 0;
    for (; i + kLanes <= count; i += kLanes) store(halves + i, load(values + i));
    for (; i < count; ++i) halves[i] = to_half(values[i]);
}

// The plainest read of memory that this instruction set allows, as the yardstick for decode speed.
uint32_t read_through(const uint8_t* data, size_t size) {
    Bytes seen = load_bytes(data);
    for (size_t i = 0; i + kCacheLine <= size; i += kCacheLine) {
        prefetch(data + i, kPrefetchDistance);
        seen = either(seen, either(load_bytes(data + i), load_bytes(data + i + kPlaneBytes)));
    }
    uint32_t words[kLanes], result = 0;
    std::memcpy(words, &seen, sizeof words);
    for (const uint32_t word : words) result |= word;
    return result;
}

}  // namespace
}  // namespace exlkit
