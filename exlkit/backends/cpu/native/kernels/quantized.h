// A strip of quantised weights times a batch of int8 activations.
//
// For each segment, output and row, every instruction set computes
//
//   sum += scale * (-zero * (sum of the activations) + sum over blocks of x.scale * dot(codes, x))
//
// where the dot product is an exact integer, which wide_dots.h or narrow_dots.h computes. The rows
// are taken in register tiles. The first tile unpacks the codes as it uses them, and leaves them in
// the L1 cache if other tiles follow.
#pragma once

namespace exlkit {
namespace {

constexpr int kPlaneBytes = 4 * kStrip;

// Keeps the compiler from making a later step's loads early, when no register is free for them. It
// costs no instruction.
EXLKIT_INLINE void hold_back_loads() { std::atomic_signal_fence(std::memory_order_seq_cst); }

// The rows of a tile that is one of several. A taller one spills some sums, which pays only if no
// other tile is then needed.
constexpr int kTileRows = std::min(kIntegerTileRows, 4);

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
        if constexpr (DotsFor<Bits>::kDigits == 2) {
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
};

// A block of packed codes that leaves each vector in `to` as it is unpacked.
template <int Bits>
struct UnpackingCodes {
    PackedCodes<Bits> from;
    UnpackedCodes<DotsFor<Bits>::kDigits> to;

    template <int Quad>
    EXLKIT_INLINE Bytes get(int half, int digit) const {
        return to.template get<Quad>(half, digit) = from.template get<Quad>(half, digit);
    }
};

// These three go through consecutive blocks, in each of the forms above.
template <int Bits>
struct PackedCursor {
    const uint8_t* data;
    int strip;
    const Place* place;

    EXLKIT_INLINE PackedCodes<Bits> next() { return {data + place++->in_strip(strip)}; }
};

template <int Digits>
struct UnpackedCursor {
    Bytes* vectors;

    EXLKIT_INLINE UnpackedCodes<Digits> next() {
        const UnpackedCodes<Digits> block{vectors};
        vectors += block.kVectors;
        return block;
    }
};

template <int Bits>
struct UnpackingCursor {
    PackedCursor<Bits> from;
    UnpackedCursor<DotsFor<Bits>::kDigits> to;

    EXLKIT_INLINE UnpackingCodes<Bits> next() { return {from.next(), to.next()}; }
};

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

// Adds a segment's products to the sums of a tile. `x` is [block][stride rows].
template <class Dots, int Height, class Cursor>
EXLKIT_INLINE void add_tile(Cursor codes, int blocks, const Header& header,
                            const ActivationBlock* x, size_t stride, float* sums) {
    using Steps = std::make_integer_sequence<int, kQuadsPerBlock * Dots::kDigits>;
    Dots dots[Height] = {};
    const ActivationBlock* block = x;
    do {
        add_block(dots, codes.next(), block, Steps());
        block += stride;
    } while (--blocks > 0);
    hold_back_loads();
    EXLKIT_UNROLL
    for (int row = 0; row < Height; ++row) {
        const Floats unscaled[2] = {dots[row].result(0, header.offset[0], x[row]),
                                    dots[row].result(1, header.offset[1], x[row])};
        EXLKIT_UNROLL
        for (int half = 0; half < 2; ++half) {
            float* sum = sums + row * kStrip + half * kLanes;
            store(sum, mul_add(unscaled[half], header.scale[half], load(sum)));
        }
    }
}

// Takes as many tiles of this height as fit in `rows`, and leaves the rest to lower tiles.
template <class Dots, int Height>
EXLKIT_INLINE void add_tiles(Bytes* unpacked, int blocks, const Header& header,
                             const ActivationBlock* x, size_t stride, int rows, float* sums) {
    for (; rows >= Height; rows -= Height, x += Height, sums += Height * kStrip) {
        add_tile<Dots, Height>(UnpackedCursor<Dots::kDigits>{unpacked}, blocks, header, x, stride,
                               sums);
    }
    if constexpr (Height > 1)
        add_tiles<Dots, Height / 2>(unpacked, blocks, header, x, stride, rows, sums);
}

// Adds the rows that do not fill a tile. Widths that are summed alike share this function.
template <class Dots>
EXLKIT_NOINLINE void add_last_rows(Bytes* unpacked, int blocks, const Header& header,
                                   const ActivationBlock* x, size_t stride, int rows, float* sums) {
    add_tiles<Dots, ceil_div(kTileRows, 2)>(unpacked, blocks, header, x, stride, rows, sums);
}

// A run of segments within one strip. It is passed by reference, since a copy on the stack stalls.
struct StripRun {
    const uint8_t* data;
    int strip;
    const Segment *first, *end;
    const Place* blocks;
    bool symmetric;
    // Room for one segment's codes. Were it a kernel's own, GCC would try to hold it in registers.
    Bytes* unpacked;

    EXLKIT_INLINE const uint8_t* at(Place place) const { return data + place.in_strip(strip); }
};

EXLKIT_INLINE void prefetch_header(const uint8_t* header) {
    for (int line = 0; line < 3 * kStrip; line += kCacheLine)
        prefetch(header, kBankPrefetchDistance + line);
}

// Adds the products of rows that make exactly one tile.
template <int Bits, bool SingleBlocks, int Height>
EXLKIT_NOINLINE void add_one_tile(const StripRun& run, const ActivationBlock* x, float* sums) {
    PackedCursor<Bits> codes{run.data, run.strip, run.blocks};
    for (const Segment* segment = run.first; segment != run.end; ++segment) {
        prefetch_header(run.at(segment->header));
        const Header header = read_header<Bits>(run.at(segment->header), run.symmetric);
        const int blocks = SingleBlocks ? 1 : segment->blocks;
        add_tile<DotsFor<Bits>, Height>(codes, blocks, header, x, Height, sums);
        codes.place += blocks;
        x += blocks * Height;
    }
}

// Adds the products of more rows than one tile holds.
template <int Bits, bool SingleBlocks>
EXLKIT_NOINLINE void add_many_tiles(const StripRun& run, const ActivationBlock* x, int rows,
                                    float* sums) {
    using Dots = DotsFor<Bits>;
    UnpackingCursor<Bits> codes{{run.data, run.strip, run.blocks}, {run.unpacked}};
    for (const Segment* segment = run.first; segment != run.end; ++segment) {
        prefetch_header(run.at(segment->header));
        const Header header = read_header<Bits>(run.at(segment->header), run.symmetric);
        const int blocks = SingleBlocks ? 1 : segment->blocks;
        add_tile<Dots, kTileRows>(codes, blocks, header, x, rows, sums);
        int row = kTileRows;
        for (; row + kTileRows <= rows; row += kTileRows) {
            add_tile<Dots, kTileRows>(codes.to, blocks, header, x + row, rows, sums + row * kStrip);
        }
        if (row < rows) {
            add_last_rows<Dots>(run.unpacked, blocks, header, x + row, rows, rows - row,
                                sums + row * kStrip);
        }
        codes.from.place += blocks;
        x += blocks * rows;
    }
}

// Chooses the kernel for a number of rows, which is at least Height.
template <int Bits, bool SingleBlocks, int Height = 1>
void add_rows(const StripRun& run, const ActivationBlock* x, int rows, float* sums) {
    if (rows == Height) return add_one_tile<Bits, SingleBlocks, Height>(run, x, sums);
    if constexpr (Height < kIntegerTileRows) {
        add_rows<Bits, SingleBlocks, Height + 1>(run, x, rows, sums);
    } else {
        add_many_tiles<Bits, SingleBlocks>(run, x, rows, sums);
    }
}

// Single blocks have kernels of their own, in which a tile has no loop and no totals to spill.
template <int Bits>
void add_run(const StripRun& run, const ActivationBlock* x, int rows, float* sums) {
    if (run.first->blocks == 1) {
        add_rows<Bits, true>(run, x, rows, sums);
    } else {
        add_rows<Bits, false>(run, x, rows, sums);
    }
}

constexpr decltype(&add_run<4>) kByWidth[] = {nullptr,    nullptr,    add_run<2>,
                                              add_run<3>, add_run<4>, add_run<5>,
                                              add_run<6>, nullptr,    add_run<8>};

// A residue is a segment of one block, for one row.
EXLKIT_INLINE void add_residue(const Matrix& matrix, int strip, const Residue& residue,
                               float* sums) {
    Segment segment = matrix.segments[residue.segment];
    segment.blocks = 1;
    const StripRun run{
        matrix.data.get(), strip,  &segment, &segment + 1, &matrix.blocks[residue.block],
        matrix.symmetric,  nullptr};
    kByWidth[segment.bits](run, &residue.values, 1, sums);
}

void add_quantized_strip(const Matrix& matrix, int strip, const ActivationBatch& batch,
                         float* sums) {
    alignas(kCacheLine)
        Bytes unpacked[kMaxSegmentBlocks * UnpackedCodes<DotsFor<8>::kDigits>::kVectors];
    const Segment* segments = matrix.segments.data();
    for (const SegmentRun& run : matrix.runs) {
        const StripRun part{matrix.data.get(),
                            strip,
                            segments + run.first_segment,
                            segments + run.end_segment,
                            &matrix.blocks[run.first_block],
                            matrix.symmetric,
                            unpacked};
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
