// How weights and activations lie in memory.
//
// A matrix is cut into strips of 16 outputs, and a strip is one sequential read.
//
//   float strip      [input][16 outputs], in the checkpoint's own type
//   quantised strip  for each group: 16 half scales, 16 byte zero points (unless the matrix is
//                    symmetric), then its blocks of 32 inputs
//   block            [2 halves of 8 outputs][`bits` planes][8 outputs][4 bytes]
//
// Byte j of an output, read down the planes, is a little-endian stream of 8 codes: those of the
// block's inputs j, j + 4, ..., j + 28. So a shift and a mask of a plane give four neighbouring
// inputs for each of 8 outputs, which is what a byte dot-product instruction takes, and every
// width is stored at its own size. 8-bit codes are stored signed, less 128.
#pragma once

#include <cstdint>
#include <vector>

#include "memory.h"
#include "numbers.h"

namespace exlkit {

constexpr int kLanes = 8;
constexpr int kStrip = 2 * kLanes;
constexpr int kBlock = 32;
constexpr int kPlaneBytes = 4 * kLanes;
// Rows multiplied for one unpacking of the weights. Their activations should stay in the L2 cache.
constexpr int kTileRows = 32;

enum class Storage { kFloat, kHalf, kBFloat, kQuantized };

// The order in which a quantised matrix wants its inputs. Matrices with equal layouts share one
// quantisation of the activations.
struct InputLayout {
    std::vector<int32_t> sources;     // input at each position, -1 for padding; empty if in order
    std::vector<int32_t> group_ends;  // in blocks

    int blocks() const { return group_ends.back(); }
    bool operator==(const InputLayout& other) const {
        return group_ends == other.group_ends && sources == other.sources;
    }
};

// Consecutive groups of one width and size.
struct GroupRun {
    int bits, groups, blocks_per_group;
};

// Where a block is within any strip, for kernels that visit blocks out of order.
struct BlockPlace {
    int bits;
    uint32_t header, codes;
};

struct Matrix {
    Storage storage = Storage::kQuantized;
    int inputs = 0, outputs = 0;
    size_t strip_bytes = 0;
    Memory data;
    std::vector<float> bias;  // padded to whole strips, or empty

    bool symmetric = true;
    InputLayout layout;
    std::vector<GroupRun> runs;
    std::vector<BlockPlace> places;

    int strips() const { return ceil_div(outputs, kStrip); }
    uint8_t* strip(int index) const { return data.get() + index * strip_bytes; }
    int header_bytes() const { return kStrip * (symmetric ? 2 : 3); }
};

// 32 activations as int8.
struct ActivationBlock {
    int8_t codes[kBlock];
    float scale;
    float sum;  // of the rounded values, from the start of the group to the end of this block
};

// A second int8 pass over what rounding left of a block with an outlier in it.
struct Residue {
    ActivationBlock values;
    int block;
};

// At most this share of a row's blocks is given a residue.
constexpr int max_residues(int blocks) { return blocks / 2 + 1; }

// Up to kTileRows quantised rows.
struct ActivationTile {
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

}  // namespace exlkit
