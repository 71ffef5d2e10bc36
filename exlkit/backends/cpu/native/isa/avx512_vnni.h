// AVX-512 VNNI, whose byte products are summed as int32 in one instruction.
//
// Intel's cores and AMD's want different prefetches, which lie inside the innermost loops. So these
// kernels are compiled once for each, and the two give the same bits.
#pragma once

#include "x86_512.h"

namespace exlkit {
namespace {

constexpr const char* kName = "avx512-vnni";
using Partial = Ints;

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
