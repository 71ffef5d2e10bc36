// The 512-bit vector primitives, but for the byte products. portable.cpp says what each means.
#pragma once

// GCC 12 mistakes the undefined operand inside its own intrinsics for a fault.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

namespace exlkit {
namespace {

constexpr int kLanes = 16;
constexpr int kFloatTileRows = 8;
constexpr int kPairTileRows = 8;
constexpr int kIntegerTileRows = 8;
constexpr bool kSignedCodes = false;

using Floats = __m512;
using Ints = __m512i;
using Bytes = __m512i;
using Pairs = __m512i;
typedef EXLKIT_INT32_VECTOR(Ints) PairSums;
using Multiplier = int16_t;

EXLKIT_INLINE __m128i load_128(const void* from) {
    return _mm_loadu_si128(static_cast<const __m128i*>(from));
}
EXLKIT_INLINE __m256i load_256(const void* from) {
    return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}

EXLKIT_INLINE Floats to_floats(Ints x) { return _mm512_cvtepi32_ps(x); }
EXLKIT_INLINE Floats load(const float* from) { return _mm512_loadu_ps(from); }
EXLKIT_INLINE Floats load(const Half* from) { return _mm512_cvtph_ps(load_256(from)); }
EXLKIT_INLINE Floats load(const BFloat* from) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_256(from)), 16));
}
EXLKIT_INLINE Floats load(const uint8_t* from) {
    return to_floats(_mm512_cvtepu8_epi32(load_128(from)));
}
EXLKIT_INLINE Floats load(const int8_t* from) {
    return to_floats(_mm512_cvtepi8_epi32(load_128(from)));
}
EXLKIT_INLINE void store(float* to, Floats x) { _mm512_storeu_ps(to, x); }
EXLKIT_INLINE void store(int16_t* to, Floats x) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                        _mm512_cvtsepi32_epi16(_mm512_cvtps_epi32(x)));
}
EXLKIT_INLINE void store(int8_t* to, Floats x) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_cvtsepi32_epi8(_mm512_cvtps_epi32(x)));
}

EXLKIT_INLINE Floats splat(float x) { return _mm512_set1_ps(x); }
EXLKIT_INLINE Floats add(Floats a, Floats b) { return _mm512_add_ps(a, b); }
EXLKIT_INLINE Floats subtract(Floats a, Floats b) { return _mm512_sub_ps(a, b); }
EXLKIT_INLINE Floats mul(Floats a, Floats b) { return _mm512_mul_ps(a, b); }
EXLKIT_INLINE Floats divide(Floats a, Floats b) { return _mm512_div_ps(a, b); }
EXLKIT_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
EXLKIT_INLINE Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
EXLKIT_INLINE Floats magnitude(Floats x) { return _mm512_abs_ps(x); }
EXLKIT_INLINE Floats round_even(Floats x) {
    return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

// Given a NaN, these instructions return their second operand.
EXLKIT_INLINE Floats clamp(Floats x, float low, float high) {
    return _mm512_min_ps(splat(high), _mm512_max_ps(splat(low), x));
}

template <int Shift>
EXLKIT_INLINE Floats shift_bits(Floats x) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(x), Shift));
}

EXLKIT_INLINE uint32_t lanes_reaching(Floats x, Floats floor) {
    return _mm512_cmp_ps_mask(x, floor, _CMP_GE_OQ);
}

EXLKIT_INLINE float sum_lanes(Floats x) { return _mm512_reduce_add_ps(x); }
EXLKIT_INLINE float max_lane(Floats x) { return _mm512_reduce_max_ps(x); }

EXLKIT_INLINE void look_up_scales(const ScaleTable& table, const uint8_t* first,
                                  const uint8_t* second, Floats (&scales)[2]) {
    // Both 128-bit lanes take both headers, one for the low nibbles and one for the high ones.
    const __m256i headers =
        _mm256_blend_epi32(_mm256_set1_epi64x(read_word<int64_t>(first)),
                           _mm256_set1_epi64x(read_word<int64_t>(second)), 0b11001100);
    const __m256i shifted = _mm256_srlv_epi64(headers, _mm256_setr_epi64x(0, 0, 4, 4));
    const __m256i codes = _mm256_and_si256(shifted, _mm256_set1_epi8(15));
    const __m256i low_bytes = _mm256_broadcastsi128_si256(load_128(table.low_bytes));
    const __m256i high_bytes = _mm256_broadcastsi128_si256(load_128(table.high_bytes));
    const __m256i low = _mm256_shuffle_epi8(low_bytes, codes);
    const __m256i high = _mm256_shuffle_epi8(high_bytes, codes);
    scales[0] = _mm512_cvtph_ps(_mm256_unpacklo_epi8(low, high));
    scales[1] = _mm512_cvtph_ps(_mm256_unpackhi_epi8(low, high));
}

EXLKIT_INLINE Bytes load_bytes(const uint8_t* from) { return _mm512_loadu_si512(from); }
EXLKIT_INLINE Bytes splat_bytes(uint8_t x) { return _mm512_set1_epi8(char(x)); }
EXLKIT_INLINE Bytes bit_xor(Bytes a, Bytes b) { return _mm512_xor_si512(a, b); }

template <int Shift, int Mask>
EXLKIT_INLINE Bytes field(Bytes x) {
    if constexpr (Shift > 0) x = _mm512_srli_epi16(x, Shift);
    return _mm512_and_si512(x, splat_bytes(Mask));
}

template <int Shift>
EXLKIT_INLINE Bytes shift_words(Bytes x) {
    return _mm512_srli_epi32(x, Shift);
}

template <int Quad>
EXLKIT_INLINE Bytes repeat_quad(const int8_t* activations) {
    return _mm512_set1_epi32(read_word(activations + 4 * Quad));
}

EXLKIT_INLINE Pairs load_pairs(const int16_t* from) { return _mm512_loadu_si512(from); }
EXLKIT_INLINE Pairs load_pairs(const int8_t* from) { return _mm512_cvtepi8_epi16(load_256(from)); }
EXLKIT_INLINE Pairs repeat_pair(const Multiplier* pair) {
    return _mm512_set1_epi32(read_word(pair));
}
EXLKIT_INLINE Floats total_of(PairSums sums) { return to_floats(Ints(sums)); }

}  // namespace
}  // namespace exlkit
