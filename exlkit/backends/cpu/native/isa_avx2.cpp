// The vector primitives for x86 with AVX2, FMA and F16C. isa_portable.cpp says what each means.
#include "kernel_table.h"

#if defined(__x86_64__) || defined(_M_X64)

#include <immintrin.h>
#ifdef _MSC_VER
#include <intrin.h>
#else
#include <cpuid.h>
#endif

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#elif defined(__GNUC__)
#pragma GCC push_options
#pragma GCC target("avx2,fma,f16c")
#endif

namespace exlkit {
namespace {

constexpr const char* kName = "avx2";

using Floats = __m256;
using Bytes = __m256i;
struct Codes { Bytes quad[8]; };

EXLKIT_INLINE __m128i load_128(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }
EXLKIT_INLINE Floats load(const float* from) { return _mm256_loadu_ps(from); }
EXLKIT_INLINE Floats load(const Half* from) { return _mm256_cvtph_ps(load_128(from)); }
EXLKIT_INLINE Floats load(const BFloat* from) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_128(from)), 16));
}
EXLKIT_INLINE Floats load(const uint8_t* from) {
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
}
EXLKIT_INLINE void store(float* to, Floats x) { _mm256_storeu_ps(to, x); }
EXLKIT_INLINE void store(Half* to, Floats x) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
EXLKIT_INLINE Floats splat(float x) { return _mm256_set1_ps(x); }
EXLKIT_INLINE Floats add(Floats a, Floats b) { return _mm256_add_ps(a, b); }
EXLKIT_INLINE Floats subtract(Floats a, Floats b) { return _mm256_sub_ps(a, b); }
EXLKIT_INLINE Floats mul(Floats a, Floats b) { return _mm256_mul_ps(a, b); }
EXLKIT_INLINE Floats divide(Floats a, Floats b) { return _mm256_div_ps(a, b); }
EXLKIT_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
EXLKIT_INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
EXLKIT_INLINE Floats magnitude(Floats x) { return _mm256_andnot_ps(splat(-0.0f), x); }
EXLKIT_INLINE Floats round_even(Floats x) { return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }

// Given a NaN, these instructions return their second operand.
EXLKIT_INLINE Floats clamp(Floats x, float low, float high) {
    return _mm256_min_ps(splat(high), _mm256_max_ps(splat(low), x));
}

EXLKIT_INLINE Floats power_of_two(Floats n) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(add(n, splat(0x1p23f + 127))), 23));
}

EXLKIT_INLINE float sum_lanes(Floats x) {
    __m128 part = _mm_add_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    part = _mm_add_ps(part, _mm_movehl_ps(part, part));
    return _mm_cvtss_f32(_mm_add_ss(part, _mm_movehdup_ps(part)));
}

EXLKIT_INLINE float max_lane(Floats x) {
    __m128 part = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    part = _mm_max_ps(part, _mm_movehl_ps(part, part));
    return _mm_cvtss_f32(_mm_max_ss(part, _mm_movehdup_ps(part)));
}

EXLKIT_INLINE void store_codes(int8_t* to, const Floats (&values)[4]) {
    const __m256i low = _mm256_packs_epi32(_mm256_cvtps_epi32(values[0]), _mm256_cvtps_epi32(values[1]));
    const __m256i high = _mm256_packs_epi32(_mm256_cvtps_epi32(values[2]), _mm256_cvtps_epi32(values[3]));
    // Packing works within 128-bit halves, which interleaves the quads.
    const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), order));
}

EXLKIT_INLINE void prefetch(const void* base, ptrdiff_t ahead) {
    _mm_prefetch(reinterpret_cast<const char*>(reinterpret_cast<uintptr_t>(base) + ahead), _MM_HINT_T0);
}

EXLKIT_INLINE Bytes load_bytes(const uint8_t* from) { return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)); }
EXLKIT_INLINE Bytes either(Bytes a, Bytes b) { return _mm256_or_si256(a, b); }

template <int Shift, int Mask>
EXLKIT_INLINE Bytes field(Bytes x) {
    if constexpr (Shift > 0) x = _mm256_srli_epi16(x, Shift);
    if constexpr (Shift < 0) x = _mm256_slli_epi16(x, -Shift);
    return _mm256_and_si256(x, _mm256_set1_epi8(Mask));
}

// Sums of two products, as int16. The instruction takes one unsigned operand, so a signed 8-bit
// code lends its sign to the activation.
template <int Bits>
EXLKIT_INLINE __m256i pair_products(Bytes codes, const int8_t* x) {
    int32_t four;
    std::memcpy(&four, x, sizeof four);
    const __m256i repeated = _mm256_set1_epi32(four);
    if constexpr (Bits == 8) return _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(repeated, codes));
    return _mm256_maddubs_epi16(codes, repeated);
}

template <int Bits>
EXLKIT_INLINE Floats dot(const Codes& codes, const int8_t* x) {
    // As many quads as int16 can hold are added before widening: 15 x 127 x 2 x 8 just fits.
    constexpr int together = Bits <= 4 ? 8 : Bits == 5 ? 4 : Bits == 6 ? 2 : 1;
    __m256i total = _mm256_setzero_si256();
    EXLKIT_UNROLL
    for (int first = 0; first < 8; first += together) {
        __m256i narrow = pair_products<Bits>(codes.quad[first], x + 4 * first);
        EXLKIT_UNROLL
        for (int quad = first + 1; quad < first + together; ++quad) {
            narrow = _mm256_add_epi16(narrow, pair_products<Bits>(codes.quad[quad], x + 4 * quad));
        }
        total = _mm256_add_epi32(total, _mm256_madd_epi16(narrow, _mm256_set1_epi16(1)));
    }
    return _mm256_cvtepi32_ps(total);
}

}  // namespace
}  // namespace exlkit

#include "kernels/table.h"

#if defined(__clang__)
#pragma clang attribute pop
#elif defined(__GNUC__)
#pragma GCC pop_options
#endif

const exlkit::KernelTable* exlkit::avx2_kernels() {
    constexpr unsigned kFmaAndF16c = 1u << 12 | 1u << 29;
#ifdef _MSC_VER
    int features[4], extended[4];
    __cpuid(features, 1);
    __cpuidex(extended, 7, 0);
    const bool registers_saved = (features[2] & 1 << 27) && (_xgetbv(0) & 6) == 6;
    const bool has_avx2 = registers_saved && (extended[1] & 1 << 5);
#else
    unsigned features[4];
    __cpuid(1, features[0], features[1], features[2], features[3]);
    const bool has_avx2 = __builtin_cpu_supports("avx2");
#endif
    return has_avx2 && (features[2] & kFmaAndF16c) == kFmaAndF16c ? &kTable : nullptr;
}

#else

const exlkit::KernelTable* exlkit::avx2_kernels() { return nullptr; }

#endif
