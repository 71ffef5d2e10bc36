// A strip of quantised weights times a batch of int8 activations.
//
// The rows are taken in register tiles. The first tile unpacks the codes as it uses them, and
// leaves them in the L1 cache if other tiles follow.
#pragma once

namespace exlkit {
namespace {

// The height of the tiles where the rows need several. A tile of more than 4 rows spills some sums,
// which then pays only on Intel with VNNI. The height changes no result.
constexpr int kManyTileRows = kPrefersTallTiles ? kIntegerTileRows : std::min(kIntegerTileRows, 4);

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
template <class Dots, int Height>
EXLKIT_NOINLINE void add_last_rows(Bytes* unpacked, int blocks, const Header& header,
                                   const ActivationBlock* x, size_t stride, int rows, float* sums) {
    add_tiles<Dots, ceil_div(Height, 2)>(unpacked, blocks, header, x, stride, rows, sums);
}

// A run of segments within one strip. It is passed by reference, since a copy on the stack stalls.
struct StripRun {
    Strip strip;
    const Segment *first, *end;
    const Place* blocks;
    // Room for one segment's codes. Were it a kernel's own, GCC would try to hold it in registers.
    Bytes* unpacked;
};

// Adds the products of rows that make exactly one tile.
template <int Bits, bool SingleBlocks, int Height>
EXLKIT_NOINLINE void add_one_tile(const StripRun& run, const ActivationBlock* x, float* sums) {
    PackedCursor<Bits> codes{run.strip, run.blocks};
    for (const Segment* segment = run.first; segment != run.end; ++segment) {
        const Header header = read_header<Bits>(run.strip, *segment);
        const int blocks = SingleBlocks ? 1 : segment->blocks;
        add_tile<DotsFor<Bits>, Height>(codes, blocks, header, x, Height, sums);
        codes.place += blocks;
        x += blocks * Height;
    }
}

// Adds the products of more rows than one tile holds.
template <int Bits, bool SingleBlocks, int Height>
EXLKIT_NOINLINE void add_many_tiles(const StripRun& run, const ActivationBlock* x, size_t rows,
                                    float* sums) {
    using Dots = DotsFor<Bits>;
    UnpackingCursor<Bits> codes{{run.strip, run.blocks}, {run.unpacked}};
    for (const Segment* segment = run.first; segment != run.end; ++segment) {
        const Header header = read_header<Bits>(run.strip, *segment);
        const int blocks = SingleBlocks ? 1 : segment->blocks;
        add_tile<Dots, Height>(codes, blocks, header, x, rows, sums);
        size_t row = Height;
        for (; row + Height <= rows; row += Height) {
            add_tile<Dots, Height>(codes.to, blocks, header, x + row, rows, sums + row * kStrip);
        }
        if (row < rows) {
            add_last_rows<Dots, Height>(run.unpacked, blocks, header, x + row, rows,
                                        int(rows - row), sums + row * kStrip);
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
        add_many_tiles<Bits, SingleBlocks, kManyTileRows>(run, x, rows, sums);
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
EXLKIT_INLINE void add_residue(const Matrix& matrix, const Strip& strip, const Residue& residue,
                               float* sums) {
    Segment segment = matrix.segments[residue.segment];
    segment.blocks = 1;
    const StripRun run{strip, &segment, &segment + 1, &matrix.blocks[residue.block], nullptr};
    kByWidth[segment.bits](run, &residue.values, 1, sums);
}

EXLKIT_INLINE void add_strip(const Matrix& matrix, int index, const ActivationBatch& batch,
                             float* sums) {
    using WidestCodes = UnpackedCodes<DotsFor<8>::kDigits>;
    alignas(kCacheLine) Bytes unpacked[kMaxSegmentBlocks * WidestCodes::kVectors];
    const Strip strip{matrix.data.get(), matrix.half_distance, index, matrix.header_kind};
    const Segment* segments = matrix.segments.data();
    for (const SegmentRun& run : matrix.runs) {
        const StripRun part{strip, segments + run.first_segment, segments + run.end_segment,
                            &matrix.blocks[run.first_block], unpacked};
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

void add_quantized_strips(const Matrix& matrix, int first_strip, int strips,
                          const ActivationBatch& batch, float* sums) {
    for (int i = 0; i < strips; ++i)
        add_strip(matrix, first_strip + i, batch, sums + i * batch.rows * kStrip);
}

}  // namespace
}  // namespace exlkit
