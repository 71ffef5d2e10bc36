// One segment of a strip times a few rows, whose sums are held in registers.
//
// For each output and row, every instruction set computes
//
//   sum += scale * (zero * x.centering + sum over blocks of x.scale * dot(codes, x))
//
// where the dot product is an exact integer, which wide_dots.h or narrow_dots.h computes. The
// zero point is in middle codes. In a symmetric matrix it is 1, and costs no arithmetic.
#pragma once

namespace exlkit {
namespace {

// Adds one quad of one digit to every row of a tile.
template <int Step, class Dots, int Height, class Codes>
EXLKIT_INLINE void add_step(Dots (&dots)[Height], Codes codes, const ActivationBlock* x) {
    // A tall tile has the registers for only one digit's sums, so it takes the digits in turn.
    constexpr bool in_turn = Height * Dots::kDigits > kIntegerTileRows;
    constexpr int quad = in_turn ? Step % kQuadsPerBlock : Step / Dots::kDigits;
    constexpr int digit = in_turn ? Step / kQuadsPerBlock : Step % Dots::kDigits;
    if constexpr (in_turn && quad == 0 && digit > 0) hold_back_loads();
    const Bytes weights[2] = {codes.template get<quad>(0, digit),
                              codes.template get<quad>(1, digit)};
    EXLKIT_UNROLL
    for (int row = 0; row < Height; ++row)
        dots[row].template add_quad<quad, digit>(weights, x[row]);
    EXLKIT_UNROLL
    for (int row = 0; row < Height; ++row) dots[row].template end_quad<quad, digit>(x[row]);
}

template <class Dots, int Height, class Codes, int... Step>
EXLKIT_INLINE void add_block(Dots (&dots)[Height], Codes codes, const ActivationBlock* x,
                             std::integer_sequence<int, Step...>) {
    (add_step<Step>(dots, codes, x), ...);
}

// Scales a segment's finished dot products, and adds them to the sums of a tile.
template <bool Centered, class Dots, int Height>
EXLKIT_INLINE void add_results(const Dots (&dots)[Height], const Header& header,
                               const ActivationBlock* x, float* sums) {
    EXLKIT_UNROLL
    for (int row = 0; row < Height; ++row) {
        const Floats unscaled[2] = {dots[row].template result<Centered>(0, header.zero[0], x[row]),
                                    dots[row].template result<Centered>(1, header.zero[1], x[row])};
        EXLKIT_UNROLL
        for (int half = 0; half < 2; ++half) {
            float* sum = sums + row * kStrip + half * kLanes;
            store(sum, mul_add(unscaled[half], header.scale[half], load(sum)));
        }
    }
}

// Adds a segment's products to the sums of a tile. `x` is [block][stride rows].
template <class Dots, int Height, class Cursor>
EXLKIT_INLINE void add_tile(Cursor codes, int blocks, const Header& header,
                            const ActivationBlock* x, size_t stride, float* sums) {
    using Steps = std::make_integer_sequence<int, kQuadsPerBlock * Dots::kDigits>;
    Dots dots[Height] = {};
    EXLKIT_UNROLL
    for (int row = 0; row < Height; ++row) dots[row].start(x[row]);
    const ActivationBlock* block = x;
    do {
        add_block(dots, codes.next(), block, Steps());
        block += stride;
    } while (--blocks > 0);
    hold_back_loads();
    if (header.is_centered) {
        add_results<true>(dots, header, x, sums);
    } else {
        add_results<false>(dots, header, x, sums);
    }
}

}  // namespace
}  // namespace exlkit
