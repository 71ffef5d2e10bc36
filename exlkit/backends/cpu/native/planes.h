// Where the codes of a block lie in its planes.
//
// An output has a little-endian word of four bytes in each of `bits` planes, so every width is
// stored at its own size. Its 32 codes are eight "quads" of four neighbouring inputs, which is what
// a byte dot-product instruction takes. A quad has one code in each byte of a word.
//
// The bytes of each plane start with as many whole codes as fit, and a shift and a mask give those
// quads. At 3, 5 and 6 bits, the other quads are split over the spare bits at the top of the bytes.
// This is one byte of each plane, from its highest bit down, with the quad that each bit is of:
//
//   3 bits  66111000 76333222 77555444
//   5 bits  55500000 65511111 66622222 77633333 77744444
//   6 bits  66000000 66111111 66222222 77333333 77444444 77555555
//
// To read a split quad, each piece's word is shifted into place, the words are XORed, and the
// result is masked once. That also mixes in some bits of whole codes, but never other spare bits.
// So a split quad is stored XORed with just those bits, which then cancel.
#pragma once

#include <algorithm>

namespace exlkit {

// Some bits of a quad's codes. Shifting its plane's word right by `shift` puts them in place.
struct QuadPiece {
    int plane, shift, bits;
};

constexpr bool is_split_quad(int bits, int quad) { return quad >= 8 / bits * bits; }

// The piece of a quad that starts at this bit of its codes.
constexpr QuadPiece piece_of_quad(int bits, int quad, int first_bit) {
    const int whole_codes = 8 / bits, spare_bits = 8 % bits;  // in a byte
    if (!is_split_quad(bits, quad)) return {quad / whole_codes, quad % whole_codes * bits, bits};
    const int spare_index = (quad - whole_codes * bits) * bits + first_bit;
    const int bit_in_byte = whole_codes * bits + spare_index % spare_bits;
    return {spare_index / spare_bits, bit_in_byte - first_bit,
            std::min(8 - bit_in_byte, bits - first_bit)};
}

}  // namespace exlkit
