// AVX-512 without VNNI, whose byte products are summed in pairs as int16.
#include "x86.h"

#ifdef EXLKIT_X86

EXLKIT_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw")

#include "x86_512.h"

namespace exlkit {
namespace {

constexpr const char* kName = "avx512";
// The second prefetch slows Skylake down.
constexpr bool kPrefetchesThroughL2 = false;
constexpr bool kPrefetchesPastCaches = false;
constexpr int kBankPrefetchDistance = 1024;
constexpr bool kPrefersTallTiles = false;
using Partial = __m512i;

template <int Quad>
EXLKIT_INLINE Partial products(Bytes codes, const int8_t* activations) {
    Partial sums = _mm512_maddubs_epi16(codes, repeat_quad<Quad>(activations));
    EXLKIT_PIN(sums);
    return sums;
}

EXLKIT_INLINE Partial add_partials(Partial a, Partial b) {
    Partial sums = _mm512_add_epi16(a, b);
    EXLKIT_PIN(sums);
    return sums;
}

template <int Shift>
EXLKIT_INLINE Ints widen(Partial sums, int32_t multiple) {
    Partial factors = _mm512_set1_epi32(multiple);
    if constexpr (Shift > 0) factors = _mm512_slli_epi16(factors, Shift);
    return _mm512_madd_epi16(sums, factors);
}

EXLKIT_INLINE Ints add_ints(Ints a, Ints b) { return _mm512_add_epi32(a, b); }

EXLKIT_INLINE PairSums add_pair_products(PairSums sums, Pairs codes, const Multiplier* pair) {
    return PairSums(add_ints(Ints(sums), _mm512_madd_epi16(codes, repeat_pair(pair))));
}

}  // namespace
}  // namespace exlkit

#include "../kernels/narrow_dots.h"

#include "../kernels/table.h"

EXLKIT_END_TARGET

const exlkit::KernelTable* exlkit::avx512_kernels() {
    return x86_features().avx512 ? &kTable : nullptr;
}

#else

const exlkit::KernelTable* exlkit::avx512_kernels() { return nullptr; }

#endif
