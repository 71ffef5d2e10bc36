// AVX-VNNI: 256-bit vectors, whose byte products are summed as int32 in one instruction.
#include "x86.h"

// Compilers know these instructions since GCC 11, clang 12 and Visual Studio 2022.
#if defined(EXLKIT_X86) && (__has_include(<avxvnniintrin.h>) || _MSC_VER >= 1930)

EXLKIT_BEGIN_TARGET("avx2,fma,f16c,avxvnni")

#include "x86_256.h"

namespace exlkit {
namespace {

constexpr const char* kName = "avx-vnni";
constexpr int kIntegerTileRows = 4;
constexpr bool kPrefetchesThroughL2 = true;
constexpr bool kPrefetchesPastCaches = false;
using Partial = Ints;

template <int Quad>
EXLKIT_INLINE Partial add_products(Partial sums, Bytes codes, const int8_t* activations) {
    sums = _mm256_dpbusd_avx_epi32(sums, codes, repeat_quad<Quad>(activations));
    EXLKIT_PIN(sums);
    return sums;
}

EXLKIT_INLINE PairSums add_pair_products(PairSums sums, Pairs codes, const Multiplier* pair) {
    return PairSums(_mm256_dpwssd_avx_epi32(Ints(sums), codes, repeat_pair(pair)));
}

}  // namespace
}  // namespace exlkit

#include "../kernels/wide_dots.h"

#include "../kernels/table.h"

EXLKIT_END_TARGET

const exlkit::KernelTable* exlkit::avx_vnni_kernels() {
    return x86_features().avx_vnni ? &kTable : nullptr;
}

#else

const exlkit::KernelTable* exlkit::avx_vnni_kernels() { return nullptr; }

#endif
