// Chooses between the two builds of avx512_vnni.h.
#include "x86.h"

const exlkit::KernelTable* exlkit::avx512_vnni_kernels() {
#ifdef EXLKIT_X86
    if (x86_features().is_intel) return avx512_vnni_intel_kernels();
#endif
    return avx512_vnni_amd_kernels();
}
