// The x86 intrinsics as plain C++, so that any processor can run the AVX-512 and VNNI kernels.
// SIMDe supplies most of them, and the byte products among them. Those that its release 0.7 lacks
// are defined here, lane by lane, as Intel's reference describes them.
#pragma once

#define EXLKIT_EMULATED
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "numbers.h"

namespace emulated {

// Reads 16 lanes of type From from the start of a vector, and makes a vector of their conversions.
template <class Result, class From, class Vector, class Convert>
Result convert(Vector vector, Convert convert_lane) {
    From lanes[16];
    decltype(convert_lane(lanes[0])) converted[16];
    static_assert(sizeof lanes == sizeof vector && sizeof converted == sizeof(Result));
    std::memcpy(lanes, &vector, sizeof lanes);
    std::transform(lanes, lanes + 16, converted, convert_lane);
    Result result;
    std::memcpy(&result, converted, sizeof result);
    return result;
}

template <class Combine>
float reduce(simde__m512 vector, Combine combine) {
    float lanes[16];
    std::memcpy(lanes, &vector, sizeof lanes);
    return std::accumulate(lanes + 1, lanes + 16, lanes[0], combine);
}

inline int32_t widened(int32_t lane) { return lane; }
inline float int_to_float(int32_t lane) { return float(lane); }
inline float half_to_float(exlkit::Half lane) { return exlkit::to_float(lane); }
inline float larger(float a, float b) { return std::max(a, b); }
inline int32_t rounded(float lane) {
    return std::fabs(lane) < 0x1p31f ? int32_t(std::nearbyint(lane)) : INT32_MIN;
}

}  // namespace emulated

#undef _mm256_dpbusd_avx_epi32
#undef _mm256_dpwssd_avx_epi32
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi32_ps
#undef _mm512_cvtps_epi32
#undef _mm512_cvtph_ps
#undef _mm512_reduce_add_ps
#undef _mm512_reduce_max_ps

// SIMDe has these two, but its aliases for them are wrong or missing.
#undef _mm512_madd_epi16
#undef _MM_FROUND_NO_EXC
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _MM_FROUND_NO_EXC SIMDE_MM_FROUND_NO_EXC

// AVX-VNNI's instructions are AVX-512 VNNI's, with another encoding.
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32
#define _mm512_cvtepi8_epi32(x) emulated::convert<simde__m512i, int8_t>(x, emulated::widened)
#define _mm512_cvtepu8_epi32(x) emulated::convert<simde__m512i, uint8_t>(x, emulated::widened)
#define _mm512_cvtepu16_epi32(x) emulated::convert<simde__m512i, uint16_t>(x, emulated::widened)
#define _mm512_cvtepi32_ps(x) emulated::convert<simde__m512, int32_t>(x, emulated::int_to_float)
#define _mm512_cvtps_epi32(x) emulated::convert<simde__m512i, float>(x, emulated::rounded)
#define _mm512_cvtph_ps(x) emulated::convert<simde__m512, exlkit::Half>(x, emulated::half_to_float)
#define _mm512_reduce_add_ps(x) emulated::reduce(x, std::plus<float>())
#define _mm512_reduce_max_ps(x) emulated::reduce(x, emulated::larger)
