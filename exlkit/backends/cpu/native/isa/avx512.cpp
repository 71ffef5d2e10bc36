// AVX-512 without VNNI, whose byte products are summed in pairs as int16.
#include "x86.h"

#ifdef EXLKIT_X86

EXLKIT_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw")

#include "x86_512.h"

namespace exlkit {
namespace {

constexpr const char* kName = "avx512";
constexpr bool kNarrowPartials = true;
using Partial = __m512i;

template <int Quad>
EXLKIT_INLINE Partial products(Bytes codes, const int8_t* activations) {
    Partial sums = _mm512_maddubs_epi16(codes, repeat_quad<Quad>(activations));
    EXLKIT_PIN(sums);
    return sums;
}

template <int Quad>
EXLKIT_INLINE Partial add_products(Partial sums, Bytes codes, const int8_t* activations) {
    sums = _mm512_add_epi16(sums, products<Quad>(codes, activations));
    EXLKIT_PIN(sums);
    return sums;
}

template <int Factor>
EXLKIT_INLINE Ints widen(Partial sums) {
    return _mm512_madd_epi16(sums, _mm512_set1_epi16(Factor));
}

}  // namespace
}  // namespace exlkit

#include "../kernels/table.h"

EXLKIT_END_TARGET

const exlkit::KernelTable* exlkit::avx512_kernels() {
    return x86_features().avx512 ? &kTable : nullptr;
}

#else

const exlkit::KernelTable* exlkit::avx512_kernels() { return nullptr; }

#endif
