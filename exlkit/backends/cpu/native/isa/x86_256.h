// The 256-bit vector primitives, but for the byte products. portable.cpp says what each means.
#pragma once

namespace exlkit {
namespace {

constexpr int kLanes = 8;
constexpr int kFloatTileRows = 6;
constexpr int kPairTileRows = 6;
constexpr bool kSignedCodes = false;
constexpr int kBankPrefetchDistance = 1024;
constexpr bool kPrefersTallTiles = false;

using Floats = __m256;
using Ints = __m256i;
using Bytes = __m256i;
using Pairs = __m256i;
typedef EXLKIT_INT32_VECTOR(Ints) PairSums;
using Multiplier = int16_t;

EXLKIT_INLINE __m128i load_64(const void* from) {
    return _mm_loadl_epi64(static_cast<const __m128i*>(from));
}
EXLKIT_INLINE __m128i load_128(const void* from) {
    return _mm_loadu_si128(static_cast<const __m128i*>(from));
}

EXLKIT_INLINE Floats to_floats(Ints x) { return _mm256_cvtepi32_ps(x); }
EXLKIT_INLINE Floats load(const float* from) { return _mm256_loadu_ps(from); }
EXLKIT_INLINE Floats load(const Half* from) { return _mm256_cvtph_ps(load_128(from)); }
EXLKIT_INLINE Floats load(const BFloat* from) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_128(from)), 16));
}
EXLKIT_INLINE Floats load(const uint8_t* from) {
    return to_floats(_mm256_cvtepu8_epi32(load_64(from)));
}
EXLKIT_INLINE Floats load(const int8_t* from) {
    return to_floats(_mm256_cvtepi8_epi32(load_64(from)));
}
EXLKIT_INLINE void store(float* to, Floats x) { _mm256_storeu_ps(to, x); }
EXLKIT_INLINE __m128i to_int16(Floats x) {
    const __m256i whole = _mm256_cvtps_epi32(x);
    return _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
}
EXLKIT_INLINE void store(int16_t* to, Floats x) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), to_int16(x));
}
EXLKIT_INLINE void store(int8_t* to, Floats x) {
    const __m128i narrow = to_int16(x);
    _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm_packs_epi16(narrow, narrow));
}

EXLKIT_INLINE Floats splat(float x) { return _mm256_set1_ps(x); }
EXLKIT_INLINE Floats add(Floats a, Floats b) { return _mm256_add_ps(a, b); }
EXLKIT_INLINE Floats subtract(Floats a, Floats b) { return _mm256_sub_ps(a, b); }
EXLKIT_INLINE Floats mul(Floats a, Floats b) { return _mm256_mul_ps(a, b); }
EXLKIT_INLINE Floats divide(Floats a, Floats b) { return _mm256_div_ps(a, b); }
EXLKIT_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
EXLKIT_INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
EXLKIT_INLINE Floats magnitude(Floats x) { return _mm256_andnot_ps(splat(-0.0f), x); }
EXLKIT_INLINE Floats round_even(Floats x) {
    return _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
}

// Given a NaN, these instructions return their second operand.
EXLKIT_INLINE Floats clamp(Floats x, float low, float high) {
    return _mm256_min_ps(splat(high), _mm256_max_ps(splat(low), x));
}

template <int Shift>
EXLKIT_INLINE Floats shift_bits(Floats x) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(x), Shift));
}

EXLKIT_INLINE uint32_t lanes_reaching(Floats x, Floats floor) {
    return uint32_t(_mm256_movemask_ps(_mm256_cmp_ps(x, floor, _CMP_GE_OQ)));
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

EXLKIT_INLINE void look_up_scales(const ScaleTable& table, const uint8_t* first,
                                  const uint8_t* second, Floats (&scales)[2]) {
    // Each header is taken twice, for its low nibbles and for its high ones.
    const __m128i headers = _mm_blend_epi32(_mm_set1_epi32(read_word(first)),
                                            _mm_set1_epi32(read_word(second)), 0b1100);
    const __m128i shifted = _mm_srlv_epi32(headers, _mm_setr_epi32(0, 4, 0, 4));
    const __m128i codes = _mm_and_si128(shifted, _mm_set1_epi8(15));
    const __m128i low = _mm_shuffle_epi8(load_128(table.low_bytes), codes);
    const __m128i high = _mm_shuffle_epi8(load_128(table.high_bytes), codes);
    scales[0] = _mm256_cvtph_ps(_mm_unpacklo_epi8(low, high));
    scales[1] = _mm256_cvtph_ps(_mm_unpackhi_epi8(low, high));
}

EXLKIT_INLINE Bytes load_bytes(const uint8_t* from) {
    return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
}
EXLKIT_INLINE Bytes splat_bytes(uint8_t x) { return _mm256_set1_epi8(char(x)); }
EXLKIT_INLINE Bytes bit_xor(Bytes a, Bytes b) { return _mm256_xor_si256(a, b); }

template <int Shift, int Mask>
EXLKIT_INLINE Bytes field(Bytes x) {
    if constexpr (Shift > 0) x = _mm256_srli_epi16(x, Shift);
    return _mm256_and_si256(x, splat_bytes(Mask));
}

template <int Shift>
EXLKIT_INLINE Bytes shift_words(Bytes x) {
    return _mm256_srli_epi32(x, Shift);
}

template <int Quad>
EXLKIT_INLINE Bytes repeat_quad(const int8_t* activations) {
    return _mm256_set1_epi32(read_word(activations + 4 * Quad));
}

EXLKIT_INLINE Pairs load_pairs(const int16_t* from) {
    return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
}
EXLKIT_INLINE Pairs load_pairs(const int8_t* from) { return _mm256_cvtepi8_epi16(load_128(from)); }
EXLKIT_INLINE Pairs repeat_pair(const Multiplier* pair) {
    return _mm256_set1_epi32(read_word(pair));
}
EXLKIT_INLINE Floats total_of(PairSums sums) { return to_floats(Ints(sums)); }

}  // namespace
}  // namespace exlkit
