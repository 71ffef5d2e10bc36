// The vector primitives for 64-bit Arm with dot products. portable.cpp says what each means.
#include "../kernel_table.h"
#include "compiler.h"

// Before version 16, clang declares the dot products only if the whole build may use them.
#if defined(__aarch64__) && \
    (defined(__ARM_FEATURE_DOTPROD) || !defined(__clang__) || __clang_major__ >= 16)

#include <arm_neon.h>
#ifdef __linux__
#include <sys/auxv.h>
#endif

// GCC's dot products need Armv8.2, and it inlines the headers' functions only into a target that
// has every feature of the build.
#ifndef __ARM_FEATURE_DOTPROD
#define EXLKIT_SWITCHED_TARGET
#if defined(__clang__)
EXLKIT_BEGIN_TARGET("dotprod")
#elif defined(__ARM_FEATURE_COMPLEX) || defined(__ARM_FEATURE_FP16_VECTOR_ARITHMETIC)
// Either feature shows that the build is for Armv8.2 or later already.
EXLKIT_BEGIN_TARGET("+dotprod")
#else
// Amazon Linux builds with crypto, which no kernel uses.
EXLKIT_BEGIN_TARGET("arch=armv8.2-a+crypto+dotprod")
#endif
#endif

namespace exlkit {
namespace {

constexpr const char* kName = "neon";
// A vector here is a pair of registers.
constexpr int kLanes = 8;
constexpr int kFloatTileRows = 6;
constexpr int kPairTileRows = 4;
constexpr int kIntegerTileRows = 4;
constexpr bool kPrefersTallTiles = false;
constexpr int kBankPrefetchDistance = 1024;
constexpr bool kPrefetchesThroughL2 = false;
constexpr bool kPrefetchesPastCaches = false;
constexpr bool kSignedCodes = true;

constexpr int banks() { return 1; }

struct Floats {
    float32x4_t low, high;
};
struct Bytes {
    uint8x16_t low, high;
};
struct Ints {
    int32x4_t low, high;
};
using Partial = Ints;
// NEON's widening products of int16 are no wider than its float ones, so the cache is multiplied as
// floats.
struct Pairs {
    Floats first, second;
};
using PairSums = Floats;
using Multiplier = float;

EXLKIT_INLINE uint16x8_t load_128(const void* from) {
    return vreinterpretq_u16_u8(vld1q_u8(static_cast<const uint8_t*>(from)));
}
EXLKIT_INLINE Floats load(const float* from) { return {vld1q_f32(from), vld1q_f32(from + 4)}; }
EXLKIT_INLINE Floats to_floats(float16x8_t x) {
    return {vcvt_f32_f16(vget_low_f16(x)), vcvt_high_f32_f16(x)};
}
EXLKIT_INLINE Floats load(const Half* from) {
    return to_floats(vreinterpretq_f16_u16(load_128(from)));
}
EXLKIT_INLINE Floats load(const BFloat* from) {
    const uint16x8_t bits = load_128(from);
    return {vreinterpretq_f32_u32(vshll_n_u16(vget_low_u16(bits), 16)),
            vreinterpretq_f32_u32(vshll_high_n_u16(bits, 16))};
}
EXLKIT_INLINE Floats load(const uint8_t* from) {
    const uint16x8_t wide = vmovl_u8(vld1_u8(from));
    return {vcvtq_f32_u32(vmovl_u16(vget_low_u16(wide))), vcvtq_f32_u32(vmovl_high_u16(wide))};
}
EXLKIT_INLINE Floats to_floats(Ints x) { return {vcvtq_f32_s32(x.low), vcvtq_f32_s32(x.high)}; }
EXLKIT_INLINE Floats to_floats(int16x8_t x) {
    return to_floats(Ints{vmovl_s16(vget_low_s16(x)), vmovl_high_s16(x)});
}
EXLKIT_INLINE Floats load(const int8_t* from) { return to_floats(vmovl_s8(vld1_s8(from))); }
EXLKIT_INLINE int16x8_t to_int16(Floats x) {
    return vmovn_high_s32(vmovn_s32(vcvtq_s32_f32(x.low)), vcvtq_s32_f32(x.high));
}
EXLKIT_INLINE void store(int16_t* to, Floats x) { vst1q_s16(to, to_int16(x)); }
EXLKIT_INLINE void store(int8_t* to, Floats x) { vst1_s8(to, vmovn_s16(to_int16(x))); }
EXLKIT_INLINE void store(float* to, Floats x) {
    vst1q_f32(to, x.low);
    vst1q_f32(to + 4, x.high);
}
EXLKIT_INLINE Floats splat(float x) { return {vdupq_n_f32(x), vdupq_n_f32(x)}; }
EXLKIT_INLINE Floats add(Floats a, Floats b) {
    return {vaddq_f32(a.low, b.low), vaddq_f32(a.high, b.high)};
}
EXLKIT_INLINE Floats subtract(Floats a, Floats b) {
    return {vsubq_f32(a.low, b.low), vsubq_f32(a.high, b.high)};
}
EXLKIT_INLINE Floats mul(Floats a, Floats b) {
    return {vmulq_f32(a.low, b.low), vmulq_f32(a.high, b.high)};
}
EXLKIT_INLINE Floats divide(Floats a, Floats b) {
    return {vdivq_f32(a.low, b.low), vdivq_f32(a.high, b.high)};
}
EXLKIT_INLINE Floats mul_add(Floats a, Floats b, Floats c) {
    return {vfmaq_f32(c.low, a.low, b.low), vfmaq_f32(c.high, a.high, b.high)};
}
EXLKIT_INLINE Floats larger(Floats a, Floats b) {
    return {vmaxq_f32(a.low, b.low), vmaxq_f32(a.high, b.high)};
}
EXLKIT_INLINE Floats magnitude(Floats x) { return {vabsq_f32(x.low), vabsq_f32(x.high)}; }
EXLKIT_INLINE Floats round_even(Floats x) { return {vrndnq_f32(x.low), vrndnq_f32(x.high)}; }

EXLKIT_INLINE Floats clamp(Floats x, float low, float high) {
    const Floats raised = larger(x, splat(low));
    return {vminq_f32(raised.low, vdupq_n_f32(high)), vminq_f32(raised.high, vdupq_n_f32(high))};
}

template <int Shift>
EXLKIT_INLINE Floats shift_bits(Floats x) {
    return {vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(x.low), Shift)),
            vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(x.high), Shift))};
}

EXLKIT_INLINE uint32_t lanes_reaching(Floats x, Floats floor) {
    constexpr uint16_t kBits[kLanes] = {1, 2, 4, 8, 16, 32, 64, 128};
    const uint16x8_t masks =
        vmovn_high_u32(vmovn_u32(vcgeq_f32(x.low, floor.low)), vcgeq_f32(x.high, floor.high));
    return vaddvq_u16(vandq_u16(masks, vld1q_u16(kBits)));
}

EXLKIT_INLINE float sum_lanes(Floats x) { return vaddvq_f32(vaddq_f32(x.low, x.high)); }
EXLKIT_INLINE float max_lane(Floats x) { return vmaxvq_f32(vmaxq_f32(x.low, x.high)); }

template <int Level = 1>
EXLKIT_INLINE void prefetch(const void* base, ptrdiff_t ahead) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(base) + ahead;
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 4 - Level);
}

EXLKIT_INLINE void look_up_scales(const ScaleTable& table, const uint8_t* first,
                                  const uint8_t* second, Floats (&scales)[2]) {
    uint32_t words[2];
    std::memcpy(&words[0], first, sizeof(uint32_t));
    std::memcpy(&words[1], second, sizeof(uint32_t));
    // Each header is taken twice, for its low nibbles and for its high ones.
    constexpr int32_t kShifts[4] = {0, -4, 0, -4};
    const uint32x4_t headers = vcombine_u32(vdup_n_u32(words[0]), vdup_n_u32(words[1]));
    const uint32x4_t shifted = vshlq_u32(headers, vld1q_s32(kShifts));
    const uint8x16_t codes = vandq_u8(vreinterpretq_u8_u32(shifted), vdupq_n_u8(15));
    const uint8x16_t low = vqtbl1q_u8(vld1q_u8(table.low_bytes), codes);
    const uint8x16_t high = vqtbl1q_u8(vld1q_u8(table.high_bytes), codes);
    scales[0] = to_floats(vreinterpretq_f16_u8(vzip1q_u8(low, high)));
    scales[1] = to_floats(vreinterpretq_f16_u8(vzip2q_u8(low, high)));
}

EXLKIT_INLINE Bytes load_bytes(const uint8_t* from) {
    return {vld1q_u8(from), vld1q_u8(from + 16)};
}
EXLKIT_INLINE Bytes splat_bytes(uint8_t x) { return {vdupq_n_u8(x), vdupq_n_u8(x)}; }
EXLKIT_INLINE Bytes bit_xor(Bytes a, Bytes b) {
    return {veorq_u8(a.low, b.low), veorq_u8(a.high, b.high)};
}

// Shifts here are by byte, so the compiler drops a mask that they make needless.
template <int Shift, int Mask>
EXLKIT_INLINE Bytes field(Bytes x) {
    if constexpr (Shift > 0) x = {vshrq_n_u8(x.low, Shift), vshrq_n_u8(x.high, Shift)};
    return {vandq_u8(x.low, vdupq_n_u8(Mask)), vandq_u8(x.high, vdupq_n_u8(Mask))};
}

template <int Shift>
EXLKIT_INLINE Bytes shift_words(Bytes x) {
    return {vreinterpretq_u8_u32(vshrq_n_u32(vreinterpretq_u32_u8(x.low), Shift)),
            vreinterpretq_u8_u32(vshrq_n_u32(vreinterpretq_u32_u8(x.high), Shift))};
}

// One load serves four quads, each as a lane of the instruction.
template <int Quad>
EXLKIT_INLINE Partial add_products(Partial sums, Bytes codes, const int8_t* activations) {
    const int8x16_t sixteen = vld1q_s8(activations + Quad / 4 * 16);
    return {vdotq_laneq_s32(sums.low, vreinterpretq_s8_u8(codes.low), sixteen, Quad % 4),
            vdotq_laneq_s32(sums.high, vreinterpretq_s8_u8(codes.high), sixteen, Quad % 4)};
}

EXLKIT_INLINE Pairs load_pairs(const int16_t* from) {
    const int16x8x2_t apart = vld2q_s16(from);
    return {to_floats(apart.val[0]), to_floats(apart.val[1])};
}
EXLKIT_INLINE Pairs load_pairs(const int8_t* from) {
    const int8x8x2_t apart = vld2_s8(from);
    return {to_floats(vmovl_s8(apart.val[0])), to_floats(vmovl_s8(apart.val[1]))};
}

EXLKIT_INLINE PairSums add_pair_products(PairSums sums, Pairs codes, const Multiplier* pair) {
    return mul_add(codes.second, splat(pair[1]), mul_add(codes.first, splat(pair[0]), sums));
}
EXLKIT_INLINE Floats total_of(PairSums sums) { return sums; }

}  // namespace
}  // namespace exlkit

#include "../kernels/wide_dots.h"

#include "../kernels/table.h"

#ifdef EXLKIT_SWITCHED_TARGET
EXLKIT_END_TARGET
#endif

const exlkit::KernelTable* exlkit::neon_kernels() {
#if defined(__linux__)
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? &kTable : nullptr;
#elif defined(__ARM_FEATURE_DOTPROD)
    return &kTable;
#else
    return nullptr;
#endif
}

#else

const exlkit::KernelTable* exlkit::neon_kernels() { return nullptr; }

#endif
