// The vector primitives in plain C++: the fallback, and the definition that the others must match.
#include "kernel_table.h"

namespace exlkit {
namespace {

constexpr const char* kName = "portable";

struct Floats { float lane[kLanes]; };
struct Bytes { uint8_t lane[kPlaneBytes]; };
// Half a block, unpacked: quad q holds inputs 4q to 4q + 3 for each of 8 outputs.
struct Codes { Bytes quad[8]; };

template <class Lane>
EXLKIT_INLINE Floats each(Lane lane) {
    Floats result;
    for (int i = 0; i < kLanes; ++i) result.lane[i] = lane(i);
    return result;
}

template <class T>
EXLKIT_INLINE Floats load(const T* from) { return each([&](int i) { return to_float(from[i]); }); }
EXLKIT_INLINE void store(float* to, Floats x) { std::memcpy(to, x.lane, sizeof x); }
EXLKIT_INLINE void store(Half* to, Floats x) { for (int i = 0; i < kLanes; ++i) to[i] = to_half(x.lane[i]); }
EXLKIT_INLINE Floats splat(float x) { return each([&](int) { return x; }); }
EXLKIT_INLINE Floats add(Floats a, Floats b) { return each([&](int i) { return a.lane[i] + b.lane[i]; }); }
EXLKIT_INLINE Floats subtract(Floats a, Floats b) { return each([&](int i) { return a.lane[i] - b.lane[i]; }); }
EXLKIT_INLINE Floats mul(Floats a, Floats b) { return each([&](int i) { return a.lane[i] * b.lane[i]; }); }
EXLKIT_INLINE Floats divide(Floats a, Floats b) { return each([&](int i) { return a.lane[i] / b.lane[i]; }); }
EXLKIT_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return add(mul(a, b), c); }
EXLKIT_INLINE Floats larger(Floats a, Floats b) { return each([&](int i) { return std::max(a.lane[i], b.lane[i]); }); }
EXLKIT_INLINE Floats magnitude(Floats x) { return each([&](int i) { return std::fabs(x.lane[i]); }); }
EXLKIT_INLINE Floats round_even(Floats x) { return each([&](int i) { return nearest(x.lane[i]); }); }

// NaN stays NaN.
EXLKIT_INLINE Floats clamp(Floats x, float low, float high) {
    return each([&](int i) { return std::min(std::max(x.lane[i], low), high); });
}

// 2^n for whole n from -126 to 127, and 0 for -127.
EXLKIT_INLINE Floats power_of_two(Floats n) {
    return each([&](int i) { return reinterpret<float>(reinterpret<uint32_t>(n.lane[i] + (0x1p23f + 127)) << 23); });
}

EXLKIT_INLINE float sum_lanes(Floats x) {
    const float* v = x.lane;
    return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7]));
}

EXLKIT_INLINE float max_lane(Floats x) { return *std::max_element(x.lane, x.lane + kLanes); }

// The values are whole and within ±127.
EXLKIT_INLINE void store_codes(int8_t* to, const Floats (&values)[4]) {
    for (int i = 0; i < kBlock; ++i) to[i] = int8_t(values[i / kLanes].lane[i % kLanes]);
}

// A hint. The address may lie outside any allocation.
EXLKIT_INLINE void prefetch(const void*, ptrdiff_t) {}

EXLKIT_INLINE Bytes load_bytes(const uint8_t* from) {
    Bytes result;
    std::memcpy(result.lane, from, sizeof result);
    return result;
}

// Each byte shifted right (left if negative) and masked. The mask never keeps a shifted-in bit.
template <int Shift, int Mask>
EXLKIT_INLINE Bytes field(Bytes x) {
    for (uint8_t& byte : x.lane) byte = uint8_t(((byte << 8) >> (Shift + 8)) & Mask);
    return x;
}

EXLKIT_INLINE Bytes either(Bytes a, Bytes b) {
    for (int i = 0; i < kPlaneBytes; ++i) a.lane[i] |= b.lane[i];
    return a;
}

// For each output, the exact sum of 32 codes times 32 activations.
template <int Bits>
EXLKIT_INLINE Floats dot(const Codes& codes, const int8_t* x) {
    int32_t sums[kPlaneBytes] = {};
    for (int quad = 0; quad < 8; ++quad) {
        int8_t repeated[kPlaneBytes];
        for (int i = 0; i < kPlaneBytes; i += 4) std::memcpy(repeated + i, x + 4 * quad, 4);
        for (int i = 0; i < kPlaneBytes; ++i) sums[i] += int16_t(int8_t(codes.quad[quad].lane[i]) * repeated[i]);
    }
    return each([&](int i) { return float(sums[4 * i] + sums[4 * i + 1] + sums[4 * i + 2] + sums[4 * i + 3]); });
}

}  // namespace
}  // namespace exlkit

#include "kernels/table.h"

const exlkit::KernelTable* exlkit::portable_kernels() { return &kTable; }
