// What the x86 instruction sets share: the intrinsics, and asking the processor what it has.
#pragma once

#include "../kernel_table.h"
#include "compiler.h"

#if defined(__x86_64__) || defined(_M_X64)
#define EXLKIT_X86

#ifndef EXLKIT_EMULATED
#include <immintrin.h>
#ifdef _MSC_VER
#include <intrin.h>
#else
#include <cpuid.h>
#endif
#endif

// Makes a vector exist in a register at this point. Without it GCC and clang reorder a tile's
// integer additions so that all its products are live at once, and spill them.
#if defined(__GNUC__) && !defined(EXLKIT_EMULATED)
#define EXLKIT_PIN(vector) __asm__ volatile("" : "+v"(vector))
#else
#define EXLKIT_PIN(vector)
#endif

// The type of int32 sums that a loop carries. An __m256i is a vector of int64 to GCC, which would
// copy or spill it at every turn.
#ifdef __GNUC__
#define EXLKIT_INT32_VECTOR(Vector) int32_t __attribute__((vector_size(sizeof(Vector))))
#else
#define EXLKIT_INT32_VECTOR(Vector) Vector
#endif

namespace exlkit {

struct X86Features {
    bool avx2, avx_vnni, avx512, avx512_vnni;
    bool is_intel;
    bool avx512_vbmi2;  // not used by any kernel, but it tells Ice Lake from Cascade Lake
};

#ifdef EXLKIT_EMULATED

inline X86Features x86_features() { return {true, true, true, true, true, true}; }

#else

struct CpuidLeaf {
    unsigned eax, ebx, ecx, edx;
};

inline CpuidLeaf cpuid(unsigned leaf, unsigned subleaf) {
#ifdef _MSC_VER
    int registers[4];
    __cpuidex(registers, int(leaf), int(subleaf));
    return {unsigned(registers[0]), unsigned(registers[1]), unsigned(registers[2]),
            unsigned(registers[3])};
#else
    CpuidLeaf result;
    __cpuid_count(leaf, subleaf, result.eax, result.ebx, result.ecx, result.edx);
    return result;
#endif
}

// The register files that the operating system saves when it switches threads.
inline unsigned saved_registers() {
#ifdef _MSC_VER
    return unsigned(_xgetbv(0));
#else
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
#endif
}

inline X86Features x86_features() {
    const auto has = [](unsigned found, unsigned wanted) { return (found & wanted) == wanted; };
    constexpr unsigned kFma = 1u << 12, kOsXsave = 1u << 27, kAvx = 1u << 28, kF16c = 1u << 29;
    if (cpuid(0, 0).eax < 7 || !has(cpuid(1, 0).ecx, kFma | kOsXsave | kAvx | kF16c)) return {};

    constexpr unsigned kYmmState = 0x06, kZmmState = 0xe0;
    constexpr unsigned kAvx2 = 1u << 5, kAvx512F = 1u << 16, kAvx512Bw = 1u << 30;
    constexpr unsigned kAvx512Vbmi2 = 1u << 6, kAvx512Vnni = 1u << 11, kAvxVnni = 1u << 4;
    const unsigned saved = saved_registers();
    const CpuidLeaf extended = cpuid(7, 0);
    X86Features features;
    features.avx2 = has(saved, kYmmState) && has(extended.ebx, kAvx2);
    features.avx_vnni = features.avx2 && extended.eax >= 1 && has(cpuid(7, 1).eax, kAvxVnni);
    features.avx512 =
        features.avx2 && has(saved, kZmmState) && has(extended.ebx, kAvx512F | kAvx512Bw);
    features.avx512_vnni = features.avx512 && has(extended.ecx, kAvx512Vnni);
    features.avx512_vbmi2 = features.avx512 && has(extended.ecx, kAvx512Vbmi2);
    constexpr unsigned kGenuineIntel = 0x756e6547;  // the first four letters of the vendor's name
    features.is_intel = cpuid(0, 0).ebx == kGenuineIntel;
    return features;
}

#endif

namespace {

// Zen 5 reads fastest from two places at once, Xeons since Ice Lake from eight, and Skylake and
// Zen 3 from four. Zen 4 has been timed only with two. Core processors go with those Xeons only if
// they have AVX-512.
inline int banks() {
    static const X86Features features = x86_features();
    const bool is_zen_4_or_later = !features.is_intel && features.avx512_vnni;
    const bool is_ice_lake_or_later = features.is_intel && features.avx512_vbmi2;
    return is_zen_4_or_later ? 1 : is_ice_lake_or_later ? 4 : 2;
}

template <int Level = 1>
EXLKIT_INLINE void prefetch(const void* base, ptrdiff_t ahead) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(base) + ahead;
#ifdef _MSC_VER
    constexpr int kHint = Level == 1 ? _MM_HINT_T0 : Level == 2 ? _MM_HINT_T1 : _MM_HINT_NTA;
    _mm_prefetch(reinterpret_cast<const char*>(address), kHint);
#else
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 4 - Level);
#endif
}

template <class Word = int32_t>
EXLKIT_INLINE Word read_word(const void* from) {
    Word word;
    std::memcpy(&word, from, sizeof word);
    return word;
}

}  // namespace
}  // namespace exlkit

#endif
