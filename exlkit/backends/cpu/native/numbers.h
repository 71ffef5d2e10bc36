// The two 16-bit float formats, converted without special instructions.
#pragma once

#include <cstdint>
#include <cstring>

namespace exlkit {

struct Half {
    uint16_t bits;
};
struct BFloat {
    uint16_t bits;
};

template <class To, class From>
inline To reinterpret(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

constexpr int ceil_div(int value, int unit) { return (value + unit - 1) / unit; }
constexpr int round_up(int value, int unit) { return ceil_div(value, unit) * unit; }

inline float to_float(float value) { return value; }
inline float to_float(uint8_t value) { return value; }
inline float to_float(int8_t value) { return value; }
inline float to_float(BFloat value) { return reinterpret<float>(uint32_t(value.bits) << 16); }

// Written with masks, not branches, so that loops over it vectorise.
inline float to_float(Half value) {
    const uint32_t magnitude = value.bits & 0x7fffu;
    const uint32_t subnormal = 0u - (magnitude < 0x0400u);
    const uint32_t not_finite = 0u - (magnitude >= 0x7c00u);
    const uint32_t rebiased = ((magnitude << 13) + (112u << 23)) | (not_finite & 0x7f800000u);
    const uint32_t small = reinterpret<uint32_t>(float(int32_t(magnitude)) * 0x1p-24f);
    const uint32_t sign = uint32_t(value.bits & 0x8000u) << 16;
    return reinterpret<float>(sign | (small & subnormal) | (rebiased & ~subnormal));
}

// Rounds to nearest, ties to even, as the hardware conversions do.
inline Half to_half(float value) {
    const uint32_t bits = reinterpret<uint32_t>(value);
    const uint32_t magnitude = bits & 0x7fffffffu;
    uint32_t result;
    if (magnitude > 0x7f800000u) {
        result = 0x7e00;
    } else if (magnitude >= (143u << 23)) {
        result = 0x7c00;
    } else if (magnitude < (113u << 23)) {
        // Floats in [0.5, 1) are 2^-24 apart, which is the step of a subnormal half.
        result = reinterpret<uint32_t>(reinterpret<float>(magnitude) + 0.5f) - 0x3f000000u;
    } else {
        result = (magnitude - (112u << 23) + 0x0fffu + ((magnitude >> 13) & 1u)) >> 13;
    }
    return Half{uint16_t(result | ((bits >> 16) & 0x8000u))};
}

// Nearest integer, ties to even, for magnitudes below 2^22.
inline float nearest(float value) { return (value + 0x1.8p23f) - 0x1.8p23f; }

}  // namespace exlkit
