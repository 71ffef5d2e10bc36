// A strip of quantised weights times a batch of int8 activations.
//
// For each segment, output and row, every instruction set computes
//
//   sum += scale * (-zero * (sum of the activations) + sum over blocks of x.scale * dot(codes, x))
//
// where the dot product is an exact integer. The rows are taken in register tiles. The first tile
// unpacks the codes as it uses them, and leaves them in the L1 cache if other tiles follow.
#pragma once

namespace exlkit {
namespace {

constexpr int kPlaneBytes = 4 * kStrip;

// Makes the compiler read memory afresh. It would otherwise hold on to a whole block of codes,
// which is more than the registers can take. This costs no instruction.
EXLKIT_INLINE void forget_memory() { std::atomic_signal_fence(std::memory_order_seq_cst); }

// How the products of a block are summed without overflow. A code is multiplied as `Digits`
// separate parts, and a Partial is widened to int32 after every `Quads` quads.
template <int Digits, int Quads>
struct Summing {
    static constexpr int kDigits = Digits, kQuads = Quads;
    static constexpr int kMaxTileRows = kIntegerTileRows / Digits;
    // A tile of over four rows spills some sums, which pays only if no other tile is then needed.
    static constexpr int kTileRows = std::min(kMaxTileRows, 4);
};

// An int16 holds 8 quads of 4-bit codes, as 8 x 2 x 15 x 127 just fits, and half as many for each
// further bit. It cannot hold even one quad of 8-bit codes, which are therefore two 4-bit digits.
template <int Bits>
using SummingFor =
    Summing<kNarrowPartials && Bits == 8 ? 2 : 1,
            kNarrowPartials && (Bits == 5 || Bits == 6) ? (128 >> Bits) : kQuadsPerBlock>;

// What must be added to an unpacked code to give the stored one.
template <int Bits>
constexpr int kCodeBias = kSignedCodes && Bits == 8 ? 128 : 0;

// A block of codes as matrix.h stores it.
template <int Bits>
struct PackedCodes {
    const uint8_t* planes;

    template <int Quad>
    EXLKIT_INLINE Bytes get(int half, int digit) const {
        constexpr int plane = Quad * Bits / 8, shift = Quad * Bits % 8;
        constexpr int mask = (1 << Bits) - 1, low_mask = mask & (0xff >> shift);
        const uint8_t* first = planes + plane * kPlaneBytes + half * sizeof(Bytes);
        const Bytes bytes = load_bytes(first);
        // Each cache line prefetches one other when it is first read. A burst of them would stall.
        const bool opens_plane = shift < Bits && digit == 0;
        const bool starts_line = half * sizeof(Bytes) % kCacheLine == 0;
        if (opens_plane && starts_line) prefetch(first, kBankPrefetchDistance);
        if constexpr (SummingFor<Bits>::kDigits == 2) {
            return digit == 0 ? field<0, 15>(bytes) : field<4, 15>(bytes);
        } else if constexpr (Bits == 8) {
            return bit_xor(bytes, splat_bytes(kCodeBias<Bits>));
        } else if constexpr (shift + Bits <= 8) {
            return field<shift, mask>(bytes);
        } else {
            const Bytes next = load_bytes(first + kPlaneBytes);
            return bit_xor(field<shift, low_mask>(bytes), field<shift - 8, mask & ~low_mask>(next));
        }
    }
    EXLKIT_INLINE void advance() { planes += Bits * kPlaneBytes; }
};

// A block of codes at one byte each: [quad][digit][half].
template <int Digits>
struct UnpackedCodes {
    static constexpr int kVectors = kQuadsPerBlock * Digits * 2;
    Bytes* vectors;

    template <int Quad>
    EXLKIT_INLINE Bytes& get(int half, int digit) const {
        return vectors[(Quad * Digits + digit) * 2 + half];
    }
    EXLKIT_INLINE void advance() { vectors += kVectors; }
};

// A block of packed codes that leaves each vector in `to` as it is unpacked.
template <int Bits>
struct UnpackingCodes {
    PackedCodes<Bits> from;
    UnpackedCodes<SummingFor<Bits>::kDigits> to;

    template <int Quad>
    EXLKIT_INLINE Bytes get(int half, int digit) const {
        return to.template get<Quad>(half, digit) = from.template get<Quad>(half, digit);
    }
    EXLKIT_INLINE void advance() {
        from.advance();
        to.advance();
    }
};

using AllQuads = std::make_integer_sequence<int, kQuadsPerBlock>;

// For both halves of a strip, weight = scale * (unpacked code + offset).
struct Header {
    Floats scale[2], offset[2];
};

template <int Bits>
EXLKIT_INLINE Header read_header(const uint8_t* stored, bool symmetric) {
    Header header;
    EXLKIT_UNROLL
    for (int half = 0; half < 2; ++half) {
        const uint8_t* zeros = stored + kStrip * sizeof(Half) + half * kLanes;
        const Floats zero = symmetric ? splat(1 << (Bits - 1)) : load(zeros);
        header.scale[half] = load(reinterpret_cast<const Half*>(stored) + half * kLanes);
        header.offset[half] = subtract(splat(kCodeBias<Bits>), zero);
    }
    return header;
}

// The dot products of one block of a strip with some rows, held in registers.
template <class Sum, int TileRows>
struct BlockDots {
    Partial partials[TileRows][2][Sum::kDigits];
    Ints totals[TileRows][2];

    template <int Quad, class Codes>
    EXLKIT_INLINE void add_quad(Codes codes, const ActivationBlock* x) {
        Bytes weights[2][Sum::kDigits];
        EXLKIT_UNROLL
        for (int i = 0; i < 2 * Sum::kDigits; ++i) {
            weights[i % 2][i / 2] = codes.template get<Quad>(i % 2, i / 2);
        }
        EXLKIT_UNROLL
        for (int row = 0; row < TileRows; ++row) {
            EXLKIT_UNROLL
            for (int i = 0; i < 2 * Sum::kDigits; ++i) {
                Partial& partial = partials[row][i % 2][i / 2];
                if constexpr (Quad % Sum::kQuads == 0) {
                    partial = products<Quad>(weights[i % 2][i / 2], x[row].codes);
                } else {
                    partial = add_products<Quad>(partial, weights[i % 2][i / 2], x[row].codes);
                }
            }
        }
        if constexpr ((Quad + 1) % Sum::kQuads == 0) widen_partials<(Quad < Sum::kQuads)>();
    }

    template <bool IsFirst>
    EXLKIT_INLINE void widen_partials() {
        EXLKIT_UNROLL
        for (int i = 0; i < 2 * TileRows; ++i) {
            const auto& digits = partials[i / 2][i % 2];
            Ints wide = widen<1>(digits[0]);
            if constexpr (Sum::kDigits == 2)
                wide = add_ints(wide, widen<8 * Sum::kDigits>(digits[1]));
            Ints& total = totals[i / 2][i % 2];
            if constexpr (IsFirst) {
                total = wide;
            } else {
                total = add_ints(total, wide);
            }
        }
    }

    template <class Codes, int... Quad>
    EXLKIT_INLINE void compute(Codes codes, const ActivationBlock* x,
                               std::integer_sequence<int, Quad...>) {
        (add_quad<Quad>(codes, x), ...);
    }
};

// Adds a segment's products to the sums of a tile. `x` is [block][stride rows].
template <class Sum, int TileRows, class Codes>
EXLKIT_INLINE void add_tile(Codes codes, int blocks, const Header& header, const ActivationBlock* x,
                            size_t stride, float* sums) {
    Floats unscaled[TileRows][2];
    EXLKIT_UNROLL
    for (int i = 0; i < 2 * TileRows; ++i) {
        unscaled[i / 2][i % 2] = mul(header.offset[i % 2], splat(x[i / 2].sum));
    }
    do {
        BlockDots<Sum, TileRows> dots;
        dots.compute(codes, x, AllQuads());
        EXLKIT_UNROLL
        for (int i = 0; i < 2 * TileRows; ++i) {
            Floats& sum = unscaled[i / 2][i % 2];
            sum = mul_add(to_floats(dots.totals[i / 2][i % 2]), splat(x[i / 2].scale), sum);
        }
        codes.advance();
        x += stride;
    } while (--blocks > 0);
    EXLKIT_UNROLL
    for (int i = 0; i < 2 * TileRows; ++i) {
        float* sum = sums + i * kLanes;
        store(sum, mul_add(unscaled[i / 2][i % 2], header.scale[i % 2], load(sum)));
    }
}

// Takes as many tiles of this height as fit in `rows`, and leaves the rest to lower tiles.
template <class Sum, int TileRows>
EXLKIT_INLINE void add_tiles(Bytes* unpacked, int blocks, const Header& header,
                             const ActivationBlock* x, size_t stride, int rows, float* sums) {
    for (; rows >= TileRows; rows -= TileRows, x += TileRows, sums += TileRows * kStrip) {
        add_tile<Sum, TileRows>(UnpackedCodes<Sum::kDigits>{unpacked}, blocks, header, x, stride,
                                sums);
    }
    if constexpr (TileRows > 1)
        add_tiles<Sum, TileRows / 2>(unpacked, blocks, header, x, stride, rows, sums);
}

// Adds the rows that do not fill a tile. Widths that are summed alike share this function.
template <class Sum>
EXLKIT_NOINLINE void add_last_rows(Bytes* unpacked, int blocks, const Header& header,
                                   const ActivationBlock* x, size_t stride, int rows, float* sums) {
    add_tiles<Sum, std::max(Sum::kTileRows / 2, 1)>(unpacked, blocks, header, x, stride, rows,
                                                    sums);
}

// A run of segments within one strip. It is passed by reference, since a copy on the stack stalls.
struct StripRun {
    const uint8_t* data;
    int strip;
    const Segment *first, *end;
    bool symmetric;

    EXLKIT_INLINE const uint8_t* at(Place place) const { return data + place.in_strip(strip); }
};

EXLKIT_INLINE void prefetch_header(const uint8_t* header) {
    for (int line = 0; line < 3 * kStrip; line += kCacheLine)
        prefetch(header, kBankPrefetchDistance + line);
}

// Adds the products of rows that make exactly one tile.
template <int Bits, int TileRows>
EXLKIT_NOINLINE void add_one_tile(const StripRun& run, const ActivationBlock* x, float* sums) {
    for (const Segment* segment = run.first; segment != run.end; ++segment) {
        prefetch_header(run.at(segment->header));
        const Header header = read_header<Bits>(run.at(segment->header), run.symmetric);
        const PackedCodes<Bits> codes{run.at(segment->codes)};
        add_tile<SummingFor<Bits>, TileRows>(codes, segment->blocks, header, x, TileRows, sums);
        x += segment->blocks * TileRows;
    }
}

// Adds the products of more rows than one tile holds. Segments of a single block have a copy of
// their own, in which a tile needs no loop and keeps nothing on the stack.
template <int Bits, bool SingleBlocks>
EXLKIT_NOINLINE void add_many_tiles(const StripRun& run, const ActivationBlock* x, int rows,
                                    float* sums) {
    using Sum = SummingFor<Bits>;
    constexpr int kTileRows = Sum::kTileRows;
    alignas(kCacheLine) Bytes unpacked[kMaxSegmentBlocks * UnpackedCodes<Sum::kDigits>::kVectors];
    for (const Segment* segment = run.first; segment != run.end; ++segment) {
        prefetch_header(run.at(segment->header));
        const Header header = read_header<Bits>(run.at(segment->header), run.symmetric);
        const int blocks = SingleBlocks ? 1 : segment->blocks;
        const UnpackingCodes<Bits> codes{{run.at(segment->codes)}, {unpacked}};
        add_tile<Sum, kTileRows>(codes, blocks, header, x, rows, sums);
        int row = kTileRows;
        for (; row + kTileRows <= rows; row += kTileRows) {
            forget_memory();
            add_tile<Sum, kTileRows>(codes.to, blocks, header, x + row, rows, sums + row * kStrip);
        }
        if (row < rows) {
            add_last_rows<Sum>(unpacked, blocks, header, x + row, rows, rows - row,
                               sums + row * kStrip);
        }
        x += blocks * rows;
    }
}

// Chooses the kernel for a number of rows, which is at least TileRows.
template <int Bits, int TileRows = 1>
void add_rows(const StripRun& run, const ActivationBlock* x, int rows, float* sums) {
    if (rows == TileRows) return add_one_tile<Bits, TileRows>(run, x, sums);
    if constexpr (TileRows < SummingFor<Bits>::kMaxTileRows) {
        add_rows<Bits, TileRows + 1>(run, x, rows, sums);
    } else if (run.first->blocks == 1) {
        add_many_tiles<Bits, true>(run, x, rows, sums);
    } else {
        add_many_tiles<Bits, false>(run, x, rows, sums);
    }
}

constexpr decltype(&add_rows<4>) kByWidth[] = {nullptr,     nullptr,     add_rows<2>,
                                               add_rows<3>, add_rows<4>, add_rows<5>,
                                               add_rows<6>, nullptr,     add_rows<8>};

// A residue is a segment of one block, for one row.
EXLKIT_INLINE void add_residue(const Matrix& matrix, int strip, const Residue& residue,
                               float* sums) {
    Segment segment = matrix.segments[residue.segment];
    segment.codes.offset += residue.block * segment.bits * kPlaneBytes;
    segment.blocks = 1;
    const StripRun run{matrix.data.get(), strip, &segment, &segment + 1, matrix.symmetric};
    kByWidth[segment.bits](run, &residue.values, 1, sums);
}

void add_quantized_strip(const Matrix& matrix, int strip, const ActivationBatch& batch,
                         float* sums) {
    const Segment* segments = matrix.segments.data();
    for (const SegmentRun& run : matrix.runs) {
        const StripRun part{matrix.data.get(), strip, segments + run.first_segment,
                            segments + run.end_segment, matrix.symmetric};
        const ActivationBlock* x = batch.blocks + size_t(run.first_block) * batch.rows;
        kByWidth[run.bits](part, x, batch.rows, sums);
    }
    const size_t residues_per_row = max_residues(matrix.layout->blocks());
    for (int row = 0; row < batch.rows; ++row) {
        const Residue* residues = batch.residues + row * residues_per_row;
        for (int i = 0; i < batch.residue_counts[row]; ++i) {
            add_residue(matrix, strip, residues[i], sums + row * kStrip);
        }
    }
}

}  // namespace
}  // namespace exlkit
