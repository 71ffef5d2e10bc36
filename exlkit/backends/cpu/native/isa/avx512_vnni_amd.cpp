// AVX-512 VNNI, for AMD's processors. The constants were chosen on Zen 5.
#include "x86.h"

#ifdef EXLKIT_X86

EXLKIT_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512vnni")

namespace exlkit {
namespace {

constexpr int kBankPrefetchDistance = 4096;
constexpr bool kPrefetchesThroughL2 = false;
constexpr bool kPrefetchesPastCaches = true;
constexpr bool kPrefersTallTiles = false;

}  // namespace
}  // namespace exlkit

#include "avx512_vnni.h"

EXLKIT_END_TARGET

const exlkit::KernelTable* exlkit::avx512_vnni_amd_kernels() {
    return x86_features().avx512_vnni ? &kTable : nullptr;
}

#else

const exlkit::KernelTable* exlkit::avx512_vnni_amd_kernels() { return nullptr; }

#endif
