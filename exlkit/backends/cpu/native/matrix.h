// How weights and activations lie in memory.
//
// A matrix is cut into strips of outputs. A strip has two halves, each as wide as a vector. That is
// L = 8 or 16 outputs, depending on the instruction set.
//
//   float strip     [input][2 L outputs], in the checkpoint's own type
//   quantised half  for each group, a header and its blocks of 32 inputs
//   header          the group's scales for L outputs, and any zero points; see HeaderKind
//   block           [`bits` planes][L outputs][4 bytes], as planes.h describes
//
// Some processors read memory much faster from several places at once. The first halves of all
// quantised strips are therefore stored together, and the second halves in the same way after them.
// Each of the two is one or more banks, to which the blocks are dealt in turn. A bank holds its
// share of the first strip, then of the second, and so on. Going through the strips in order thus
// reads all banks side by side, and each sequentially.
//
// Headers are dealt out in sets that are as long as whole planes, so that no plane lies across two
// cache lines. A set comes before the blocks of its groups.
//
// An MLP's up and gate matrices share their banks, which hold a strip of each in turn. Their
// product is then one sequential read too.
#pragma once

#include <cstdint>
#include <tuple>
#include <vector>

#include "memory.h"
#include "numbers.h"

namespace exlkit {

constexpr int kMaxStrip = 32;
constexpr int kBlock = 32;
constexpr int kQuadsPerBlock = kBlock / 4;
constexpr int kMaxSegmentBlocks = 4;
// Rows multiplied for one unpacking of the weights. Their activations should stay in the L2 cache.
constexpr int kBatchRows = 32;

enum class Storage { kFloat, kHalf, kBFloat, kQuantized };

// What a header holds for its L outputs. A matrix without zero points is called symmetric.
enum class HeaderKind {
    kScales,          // L float16 scales
    kScalesAndZeros,  // the same, and then L bytes of zero points
    kScaleCodes,      // L / 2 bytes, whose low nibbles and then high nibbles index a ScaleTable
};

// The float16 scales from which an EXL2 group's outputs choose. Their two bytes are kept apart, so
// that a byte shuffle can look each up.
struct ScaleTable {
    static constexpr int kSize = 16;
    uint8_t low_bytes[kSize], high_bytes[kSize];
};

// The zero point of every group of a symmetric matrix.
constexpr int middle_code(int bits) { return 1 << (bits - 1); }

// How a quantised matrix wants its inputs: their order, and their segments. Matrices with equal
// layouts share one quantisation of the activations.
struct InputLayout {
    std::vector<int32_t> sources;       // the input at each position; empty if they are in order
    std::vector<int32_t> padding;       // the positions that only fill up a block, and hold 0
    std::vector<int32_t> segment_ends;  // in blocks
    std::vector<int32_t> middle_codes;  // of each segment's width

    int blocks() const { return segment_ends.back(); }
    bool operator<(const InputLayout& other) const {
        return std::tie(segment_ends, middle_codes, padding, sources) <
               std::tie(other.segment_ends, other.middle_codes, other.padding, other.sources);
    }
};

// Where something of every strip's first half lies in a matrix's data.
struct Place {
    uint32_t offset, stride;  // in bytes: in the first strip, and from each strip to the next

    size_t in_strip(int strip) const { return offset + size_t(strip) * stride; }
};

// A group, or a part of a long one: the blocks that are unpacked and scaled together.
struct Segment {
    int bits, blocks;
    Place header;
    ScaleTable scale_table;  // only for headers of scale codes
};

// Consecutive segments of one width, which are all single blocks or all longer.
struct SegmentRun {
    int bits, first_segment, end_segment, first_block;
};

struct Matrix;

// A LoRA adapter's change to one matrix: scale * up * down * input. Both matrices are floats.
struct LowRankUpdate {
    std::shared_ptr<const Matrix> down, up;
    float scale = 0;
};

struct Matrix {
    Storage storage = Storage::kQuantized;
    int inputs = 0, outputs = 0;
    int strip_width = 0;
    size_t strip_bytes = 0;
    Memory data;
    std::vector<float> bias;             // padded to whole strips, or empty
    std::vector<LowRankUpdate> updates;  // by adapter; null matrices where it changes nothing

    HeaderKind header_kind = HeaderKind::kScales;
    int banks_per_half = 0;    // not counting empty ones
    size_t half_distance = 0;  // in bytes, from the first half of a strip to the second
    std::shared_ptr<const InputLayout> layout;
    std::vector<Place> blocks;
    std::vector<Segment> segments;
    std::vector<SegmentRun> runs;

    int strips() const { return ceil_div(outputs, strip_width); }
    uint8_t* float_strip(int index) const { return data.get() + index * strip_bytes; }
    int half_width() const { return strip_width / 2; }
    int plane_bytes() const { return 4 * half_width(); }
    int header_bytes() const {
        if (header_kind == HeaderKind::kScaleCodes) return half_width() / 2;
        return half_width() * (header_kind == HeaderKind::kScales ? 2 : 3);
    }
};

constexpr int kMaxMultiple = 512;

// 32 activations as int8. The scales of a segment's blocks are whole multiples of one unit, so that
// their products can be added as integers.
struct ActivationBlock {
    int8_t codes[kBlock];
    float scale;       // unit * multiple, stored so that wide_dots.h need not compute it
    int32_t multiple;  // from 1 to kMaxMultiple, in each of the two int16
    float unit;
    // The sum of the whole segment's rounded values, times minus the middle code. Adding it to a
    // dot product centres the codes on that. Only a segment's first block holds it.
    float centering;
};

// A second int8 pass over what rounding left of a block with an outlier in it.
struct Residue {
    ActivationBlock values;
    int segment, block;
};

// At most this many of a row's blocks are given a residue.
constexpr int max_residues(int blocks) { return blocks / 2 + 1; }

// Up to kBatchRows quantised rows.
struct ActivationBatch {
    int rows;
    ActivationBlock* blocks;  // [block][row]
    Residue* residues;        // [row][max_residues]
    int* residue_counts;      // [row]
};

// Float rows. The stride leaves room for whole strips.
struct Rows {
    float* data;
    size_t stride;

    float* operator[](int row) const { return data + row * stride; }
    Rows from(int row, int column = 0) const { return {(*this)[row] + column, stride}; }
};

// Float rows to read, which may be picked from among others.
struct InputRows {
    Rows all;
    const int* picked = nullptr;  // null to take them as they come

    const float* operator[](int row) const { return all[picked ? picked[row] : row]; }
    InputRows from(int row) const {
        return picked ? InputRows{all, picked + row} : InputRows{all.from(row)};
    }
};

// The stride for rows of this width. The extra cache line keeps rows whose width is a power of two
// out of each other's cache sets.
constexpr size_t padded_stride(int width) { return round_up(width, kMaxStrip) + kMaxStrip / 2; }

}  // namespace exlkit
