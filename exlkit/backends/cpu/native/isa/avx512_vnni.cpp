// AVX-512 VNNI, whose byte products are summed as int32 in one instruction.
#include "x86.h"

#ifdef EXLKIT_X86

EXLKIT_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512vnni")

#include "x86_512.h"

namespace exlkit {
namespace {

constexpr const char* kName = "avx512-vnni";
constexpr bool kPrefetchesThroughL2 = true;
using Partial = Ints;

bool prefers_tall_tiles() {
    static const bool is_intel = x86_features().is_intel;
    return is_intel;
}

template <int Quad>
EXLKIT_INLINE Partial add_products(Partial sums, Bytes codes, const int8_t* activations) {
    sums = _mm512_dpbusd_epi32(sums, codes, repeat_quad<Quad>(activations));
    EXLKIT_PIN(sums);
    return sums;
}

EXLKIT_INLINE PairSums add_pair_products(PairSums sums, Pairs codes, const Multiplier* pair) {
    return PairSums(_mm512_dpwssd_epi32(Ints(sums), codes, repeat_pair(pair)));
}

}  // namespace
}  // namespace exlkit

#include "../kernels/wide_dots.h"

#include "../kernels/table.h"

EXLKIT_END_TARGET

const exlkit::KernelTable* exlkit::avx512_vnni_kernels() {
    return x86_features().avx512_vnni ? &kTable : nullptr;
}

#else

const exlkit::KernelTable* exlkit::avx512_vnni_kernels() { return nullptr; }

#endif
