// AVX2, whose byte products are summed in pairs as int16.
#include "x86.h"

#ifdef EXLKIT_X86

EXLKIT_BEGIN_TARGET("avx2,fma,f16c")

#include "x86_256.h"

namespace exlkit {
namespace {

constexpr const char* kName = "avx2";
constexpr int kIntegerTileRows = 4;
// A prefetch from far ahead slows Zen 3 down.
constexpr bool kPrefetchesThroughL2 = false;
constexpr bool kPrefetchesPastCaches = false;
using Partial = __m256i;

template <int Quad>
EXLKIT_INLINE Partial products(Bytes codes, const int8_t* activations) {
    Partial sums = _mm256_maddubs_epi16(codes, repeat_quad<Quad>(activations));
    EXLKIT_PIN(sums);
    return sums;
}

EXLKIT_INLINE Partial add_partials(Partial a, Partial b) {
    Partial sums = _mm256_add_epi16(a, b);
    EXLKIT_PIN(sums);
    return sums;
}

template <int Shift>
EXLKIT_INLINE Ints widen(Partial sums, int32_t multiple) {
    Partial factors = _mm256_set1_epi32(multiple);
    if constexpr (Shift > 0) factors = _mm256_slli_epi16(factors, Shift);
    return _mm256_madd_epi16(sums, factors);
}

EXLKIT_INLINE Ints add_ints(Ints a, Ints b) { return _mm256_add_epi32(a, b); }

EXLKIT_INLINE PairSums add_pair_products(PairSums sums, Pairs codes, const Multiplier* pair) {
    return PairSums(add_ints(Ints(sums), _mm256_madd_epi16(codes, repeat_pair(pair))));
}

}  // namespace
}  // namespace exlkit

#include "../kernels/narrow_dots.h"

#include "../kernels/table.h"

EXLKIT_END_TARGET

const exlkit::KernelTable* exlkit::avx2_kernels() {
    return x86_features().avx2 ? &kTable : nullptr;
}

#else

const exlkit::KernelTable* exlkit::avx2_kernels() { return nullptr; }

#endif
