// A row's dot products with a segment, where byte products are summed in pairs as int16.
// wide_dots.h explains the interface. The instruction set supplies these primitives:
//
//   products<Quad>(codes, activations)  the sums of neighbouring byte products, as int16
//   add_partials(a, b)                  their sum, as int16
//   widen<Shift>(sums, multiple)        each lane's two int16 added, times multiple << Shift
//   add_ints(a, b)                      their sum, as int32
//
// Widening is a multiplication in any case, so it also applies the block's multiple. The blocks of
// a segment then add up as integers, and are converted to floats only once.
#pragma once

namespace exlkit {
namespace {

static_assert(int64_t(255) * 127 * kBlock * kMaxSegmentBlocks * kMaxMultiple <= INT32_MAX,
              "a segment of 8-bit codes must fit in the totals");

typedef EXLKIT_INT32_VECTOR(Ints) Totals;

// A code is multiplied as `Digits` digits of 4 bits, or whole if that is 1. A partial sum is
// widened after every `Quads` quads.
template <int Digits, int Quads>
struct NarrowDots {
    static constexpr int kDigits = Digits;

    Partial partials[Digits][2];
    Totals totals[2];

    EXLKIT_INLINE void start(const ActivationBlock&) { totals[0] = totals[1] = Totals{}; }

    template <int Quad, int Digit>
    EXLKIT_INLINE void add_quad(const Bytes (&codes)[2], const ActivationBlock& x) {
        // Zen 3 spreads two products and two additions over its pipes better than one of each.
        const Partial more[2] = {products<Quad>(codes[0], x.codes),
                                 products<Quad>(codes[1], x.codes)};
        EXLKIT_UNROLL
        for (int half = 0; half < 2; ++half) {
            Partial& partial = partials[Digit][half];
            partial = Quad % Quads == 0 ? more[half] : add_partials(partial, more[half]);
        }
    }

    template <int Quad, int Digit>
    EXLKIT_INLINE void end_quad(const ActivationBlock& x) {
        if constexpr ((Quad + 1) % Quads == 0) {
            EXLKIT_UNROLL
            for (int half = 0; half < 2; ++half) {
                const Ints wide = widen<4 * Digit>(partials[Digit][half], x.multiple);
                totals[half] = Totals(add_ints(Ints(totals[half]), wide));
            }
        }
    }

    template <bool Centered>
    EXLKIT_INLINE Floats result(int half, Floats zero, const ActivationBlock& first) const {
        const Floats total = to_floats(Ints(totals[half]));
        const Floats centering = splat(first.centering);
        return mul_add(total, splat(first.unit), Centered ? centering : mul(zero, centering));
    }
};

// An int16 holds 8 quads of 4-bit codes, as 8 x 2 x 15 x 127 just fits, and half as many for each
// further bit. It cannot hold even one quad of 8-bit codes, which are therefore two digits.
template <int Bits>
using DotsFor =
    NarrowDots<Bits == 8 ? 2 : 1, Bits == 5 || Bits == 6 ? (128 >> Bits) : kQuadsPerBlock>;

}  // namespace
}  // namespace exlkit
