// A row's dot products with a segment, where one instruction sums byte products as int32.
// narrow_dots.h has the same interface for the other instruction sets.
#pragma once

namespace exlkit {
namespace {

// The dot products of one row with both halves of a strip, held in registers.
struct WideDots {
    // The number of parts in which a code is multiplied.
    static constexpr int kDigits = 1;

    Partial partials[2];
    Floats totals[2];

    // Begins a segment, whose first block this is.
    EXLKIT_INLINE void start(const ActivationBlock& first) {
        totals[0] = totals[1] = splat(first.centering);
    }

    // Adds a quad of the block `x`. Each digit's quads must come in order.
    template <int Quad, int Digit>
    EXLKIT_INLINE void add_quad(const Bytes (&codes)[2], const ActivationBlock& x) {
        EXLKIT_UNROLL
        for (int half = 0; half < 2; ++half) {
            if constexpr (Quad == 0) partials[half] = Partial{};
            partials[half] = add_products<Quad>(partials[half], codes[half], x.codes);
        }
    }

    // Follows the same call of add_quad for every row of the tile.
    template <int Quad, int Digit>
    EXLKIT_INLINE void end_quad(const ActivationBlock& x) {
        if constexpr (Quad + 1 == kQuadsPerBlock) {
            EXLKIT_UNROLL
            for (int half = 0; half < 2; ++half)
                totals[half] = mul_add(to_floats(partials[half]), splat(x.scale), totals[half]);
        }
    }

    // The sum over the segment of (code - zero * middle code) * activation, where `first` is its
    // first block. Centered promises that `zero` is 1.
    template <bool Centered>
    EXLKIT_INLINE Floats result(int half, Floats zero, const ActivationBlock& first) const {
        if constexpr (Centered) return totals[half];
        return mul_add(subtract(zero, splat(1)), splat(first.centering), totals[half]);
    }
};

template <int Bits>
using DotsFor = WideDots;

}  // namespace
}  // namespace exlkit
