// The vector primitives in plain C++: the fallback, and the definition that the others must match.
#include "../kernel_table.h"
#include "compiler.h"

namespace exlkit {
namespace {

constexpr const char* kName = "portable";
constexpr int kLanes = 8;
// The most rows of a register tile: for float weights, for the cache and for quantised weights. A
// tile is two vectors wide.
constexpr int kFloatTileRows = 4;
constexpr int kPairTileRows = 4;
constexpr int kIntegerTileRows = 1;
// Whether to use tiles of kIntegerTileRows even where several are needed. See quantized.h.
constexpr bool kPrefersTallTiles = false;
// How many bytes ahead each bank of a quantised matrix is prefetched.
constexpr int kBankPrefetchDistance = 1024;
// Whether weights are prefetched into the L2 cache as well as into L1. See streaming.h.
constexpr bool kPrefetchesThroughL2 = false;
// Whether codes are prefetched as non-temporal, and headers not at all.
constexpr bool kPrefetchesPastCaches = false;
// Whether `products` reads the codes as signed bytes. The activations are always signed.
constexpr bool kSignedCodes = true;

// The banks for each half of a quantised matrix, which a product reads side by side. See matrix.h.
constexpr int banks() { return 1; }

struct Floats {
    float lane[kLanes];
};
// Four bytes for each lane.
struct Bytes {
    uint8_t byte[4 * kLanes];
};
// Products of bytes, not yet summed into one number a lane.
struct Partial {
    int32_t byte[4 * kLanes];
};
// Two of the cache's codes for each lane.
struct Pairs {
    int16_t code[2 * kLanes];
};
// Products of such codes, not yet summed into one number a lane.
struct PairSums {
    int32_t code[2 * kLanes];
};
// What the cache's codes are multiplied by. Its values are whole, and within the range of int16.
using Multiplier = int16_t;

template <class Lane>
EXLKIT_INLINE Floats each(Lane lane) {
    Floats result;
    EXLKIT_KEEP_LOOP
    for (int i = 0; i < kLanes; ++i) result.lane[i] = lane(i);
    return result;
}

template <class T>
EXLKIT_INLINE Floats load(const T* from) {
    return each([&](int i) { return to_float(from[i]); });
}
EXLKIT_INLINE void store(float* to, Floats x) { std::memcpy(to, x.lane, sizeof x); }
// Stores int8 or int16. The values are whole and fit. Anything else, such as NaN, may store any
// number.
template <class T>
EXLKIT_INLINE void store(T* to, Floats x) {
    for (int i = 0; i < kLanes; ++i) to[i] = T(reinterpret<uint32_t>(x.lane[i] + 0x1.8p23f));
}
EXLKIT_INLINE Floats splat(float x) {
    return each([&](int) { return x; });
}
EXLKIT_INLINE Floats add(Floats a, Floats b) {
    return each([&](int i) { return a.lane[i] + b.lane[i]; });
}
EXLKIT_INLINE Floats subtract(Floats a, Floats b) {
    return each([&](int i) { return a.lane[i] - b.lane[i]; });
}
EXLKIT_INLINE Floats mul(Floats a, Floats b) {
    return each([&](int i) { return a.lane[i] * b.lane[i]; });
}
EXLKIT_INLINE Floats divide(Floats a, Floats b) {
    return each([&](int i) { return a.lane[i] / b.lane[i]; });
}
EXLKIT_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return add(mul(a, b), c); }
// A NaN in `b` stays NaN.
EXLKIT_INLINE Floats larger(Floats a, Floats b) {
    return each([&](int i) { return a.lane[i] > b.lane[i] ? a.lane[i] : b.lane[i]; });
}
EXLKIT_INLINE Floats magnitude(Floats x) {
    return each([&](int i) { return std::fabs(x.lane[i]); });
}
EXLKIT_INLINE Floats round_even(Floats x) {
    return each([&](int i) { return nearest(x.lane[i]); });
}

// NaN stays NaN.
EXLKIT_INLINE Floats clamp(Floats x, float low, float high) {
    return each([&](int i) { return std::min(std::max(x.lane[i], low), high); });
}

// Shifts each lane's 32 bits to the left.
template <int Shift>
EXLKIT_INLINE Floats shift_bits(Floats x) {
    return each(
        [&](int i) { return reinterpret<float>(reinterpret<uint32_t>(x.lane[i]) << Shift); });
}

// Bit i is set if lane i of `x` is at least that of `floor`.
EXLKIT_INLINE uint32_t lanes_reaching(Floats x, Floats floor) {
    uint32_t bits = 0;
    for (int i = 0; i < kLanes; ++i) bits |= uint32_t(x.lane[i] >= floor.lane[i]) << i;
    return bits;
}

EXLKIT_INLINE float sum_lanes(Floats x) {
    const float* v = x.lane;
    return ((v[0] + v[4]) + (v[2] + v[6])) + ((v[1] + v[5]) + (v[3] + v[7]));
}

EXLKIT_INLINE float max_lane(Floats x) { return *std::max_element(x.lane, x.lane + kLanes); }

// Gives the scales of both halves of a strip, from their headers of scale codes.
EXLKIT_INLINE void look_up_scales(const ScaleTable& table, const uint8_t* first,
                                  const uint8_t* second, Floats (&scales)[2]) {
    constexpr int kBytes = kLanes / 2;
    const uint8_t* const headers[2] = {first, second};
    for (int half = 0; half < 2; ++half) {
        Half found[kLanes];
        for (int i = 0; i < kLanes; ++i) {
            const int byte = headers[half][i % kBytes];
            const int code = i < kBytes ? byte & 15 : byte >> 4;
            found[i].bits = uint16_t(table.high_bytes[code] << 8 | table.low_bytes[code]);
        }
        scales[half] = load(found);
    }
}

// A hint to fetch a line into the cache of this level, which is 1, 2 or kNonTemporal. The address
// may lie outside any allocation.
template <int Level = 1>
EXLKIT_INLINE void prefetch(const void*, ptrdiff_t) {}

EXLKIT_INLINE Bytes load_bytes(const uint8_t* from) {
    Bytes result;
    std::memcpy(result.byte, from, sizeof result);
    return result;
}

// Each byte shifted right and masked. The mask never keeps a shifted-in bit.
template <int Shift, int Mask>
EXLKIT_INLINE Bytes field(Bytes x) {
    for (uint8_t& byte : x.byte) byte = uint8_t((byte >> Shift) & Mask);
    return x;
}

// Each lane's four bytes shifted right, as one little-endian word.
template <int Shift>
EXLKIT_INLINE Bytes shift_words(Bytes x) {
    auto words = reinterpret<std::array<uint32_t, kLanes>>(x);
    for (uint32_t& word : words) word >>= Shift;
    return reinterpret<Bytes>(words);
}

EXLKIT_INLINE Bytes splat_bytes(uint8_t x) {
    Bytes result;
    std::memset(result.byte, x, sizeof result);
    return result;
}

EXLKIT_INLINE Bytes bit_xor(Bytes a, Bytes b) {
    for (int i = 0; i < 4 * kLanes; ++i) a.byte[i] ^= b.byte[i];
    return a;
}

// Adds each lane's four codes times the block's activations 4 * Quad to 4 * Quad + 3.
template <int Quad>
EXLKIT_INLINE Partial add_products(Partial sums, Bytes codes, const int8_t* activations) {
    int8_t repeated[4 * kLanes];
    for (int i = 0; i < kLanes; ++i) std::memcpy(repeated + 4 * i, activations + 4 * Quad, 4);
    for (int i = 0; i < 4 * kLanes; ++i)
        sums.byte[i] += int16_t(int8_t(codes.byte[i]) * repeated[i]);
    return sums;
}

// Each lane's exact sum.
EXLKIT_INLINE Floats to_floats(Partial sums) {
    return each([&](int i) {
        const int32_t* four = sums.byte + 4 * i;
        return float(four[0] + four[1] + four[2] + four[3]);
    });
}

template <class T>
EXLKIT_INLINE Pairs load_pairs(const T* from) {
    Pairs result;
    std::copy_n(from, 2 * kLanes, result.code);
    return result;
}

// Adds each lane's two codes times the two multipliers.
EXLKIT_INLINE PairSums add_pair_products(PairSums sums, Pairs codes, const Multiplier* pair) {
    Multiplier repeated[2 * kLanes];
    for (int i = 0; i < kLanes; ++i) std::memcpy(repeated + 2 * i, pair, 2 * sizeof *pair);
    for (int i = 0; i < 2 * kLanes; ++i) sums.code[i] += codes.code[i] * repeated[i];
    return sums;
}

// Each lane's sum.
EXLKIT_INLINE Floats total_of(PairSums sums) {
    return each([&](int i) { return float(sums.code[2 * i] + sums.code[2 * i + 1]); });
}

}  // namespace
}  // namespace exlkit

// These primitives are loops, so kernels that were all inlined would be slow to compile.
#undef EXLKIT_INLINE
#define EXLKIT_INLINE inline
#include "../kernels/wide_dots.h"

#include "../kernels/table.h"

const exlkit::KernelTable* exlkit::portable_kernels() { return &kTable; }
