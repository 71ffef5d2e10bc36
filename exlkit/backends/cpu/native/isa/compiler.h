// What compilers spell differently.
#pragma once

#if defined(EXLKIT_EMULATED) || defined(__SANITIZE_ADDRESS__)
// Emulated or instrumented kernels would take minutes to compile if all were inlined and unrolled.
#define EXLKIT_INLINE inline
#define EXLKIT_NOINLINE
#define EXLKIT_UNROLL
#elif defined(_MSC_VER)
#define EXLKIT_INLINE __forceinline
#define EXLKIT_NOINLINE __declspec(noinline)
#define EXLKIT_UNROLL
#else
#define EXLKIT_INLINE inline __attribute__((always_inline))
#ifdef __clang__
#define EXLKIT_NOINLINE __attribute__((noinline))
#else
#define EXLKIT_NOINLINE __attribute__((noinline, noclone))
#endif
#define EXLKIT_UNROLL _Pragma("GCC unroll 16")
#endif

// GCC vectorises a short loop more surely if it has not unrolled it first.
#if defined(__GNUC__) && !defined(__clang__)
#define EXLKIT_KEEP_LOOP _Pragma("GCC unroll 1")
#else
#define EXLKIT_KEEP_LOOP
#endif

#ifdef _MSC_VER
#include <intrin.h>
#endif

// The index of the lowest bit that is set. There must be one.
EXLKIT_INLINE int lowest_bit(unsigned long long bits) {
#ifdef _MSC_VER
    unsigned long index;
    _BitScanForward64(&index, bits);
    return int(index);
#else
    return __builtin_ctzll(bits);
#endif
}

// The functions between these two may use instructions that the rest of the build may not.
// EXLKIT_EMULATED is for tests, which supply the intrinsics as plain C++.
#define EXLKIT_PRAGMA(text) _Pragma(#text)
#if defined(EXLKIT_EMULATED) || !(defined(__GNUC__) || defined(__clang__))
#define EXLKIT_BEGIN_TARGET(features)
#define EXLKIT_END_TARGET
#elif defined(__clang__)
#define EXLKIT_BEGIN_TARGET(features) \
    EXLKIT_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define EXLKIT_END_TARGET EXLKIT_PRAGMA(clang attribute pop)
#else
#define EXLKIT_BEGIN_TARGET(features) \
    EXLKIT_PRAGMA(GCC push_options) EXLKIT_PRAGMA(GCC target(features))
#define EXLKIT_END_TARGET EXLKIT_PRAGMA(GCC pop_options)
#endif
