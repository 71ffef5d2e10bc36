// AVX-512 VNNI, for Intel's processors. The constants were chosen on Sapphire Rapids.
#include "x86.h"

#ifdef EXLKIT_X86

EXLKIT_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512vnni")

namespace exlkit {
namespace {

constexpr int kBankPrefetchDistance = 1024;
constexpr bool kPrefetchesThroughL2 = true;
constexpr bool kPrefetchesPastCaches = false;
constexpr bool kPrefersTallTiles = true;

}  // namespace
}  // namespace exlkit

#include "avx512_vnni.h"

EXLKIT_END_TARGET

const exlkit::KernelTable* exlkit::avx512_vnni_intel_kernels() {
    return x86_features().avx512_vnni ? &kTable : nullptr;
}

#else

const exlkit::KernelTable* exlkit::avx512_vnni_intel_kernels() { return nullptr; }

#endif
