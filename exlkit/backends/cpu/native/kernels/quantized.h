// A strip of quantised weights times a tile of int8 activations.
//
// Half a block is unpacked into 8 registers and used for every row. Codes stay unsigned, and a
// group's zero point becomes one correction from the sum of its activations.
#pragma once

namespace exlkit {
namespace {

// Code `Index` of each byte's stream; see matrix.h.
template <int Bits, int Index>
EXLKIT_INLINE Bytes unpack_one(const uint8_t* planes) {
    constexpr int plane = Index * Bits / 8, shift = Index * Bits % 8;
    constexpr int mask = (1 << Bits) - 1, low_mask = mask & (0xff >> shift);
    const Bytes bytes = load_bytes(planes + plane * kPlaneBytes);
    if constexpr (Bits == 8) {
        return bytes;
    } else if constexpr (shift + Bits <= 8) {
        return field<shift, mask>(bytes);
    } else {
        const Bytes next = load_bytes(planes + (plane + 1) * kPlaneBytes);
        return either(field<shift, low_mask>(bytes), field<shift - 8, mask & ~low_mask>(next));
    }
}

template <int Bits, int... Index>
EXLKIT_INLINE Codes unpack(const uint8_t* planes, std::integer_sequence<int, Index...>) {
    return Codes{{unpack_one<Bits, Index>(planes)...}};
}

template <int Bits>
EXLKIT_INLINE Codes unpack(const uint8_t* planes) {
    return unpack<Bits>(planes, std::make_integer_sequence<int, 8>());
}

// For 8 outputs of a group, weight = scale * stored code + offset.
struct Affine {
    Floats scale, offset;
};

template <int Bits>
EXLKIT_INLINE Affine read_header(const uint8_t* header, bool symmetric, int half) {
    constexpr float stored_less = Bits == 8 ? 128 : 0;
    const Floats scale = load(reinterpret_cast<const Half*>(header) + half * kLanes);
    const Floats zero = symmetric ? splat(1 << (Bits - 1)) : load(header + 2 * kStrip + half * kLanes);
    return {scale, mul(scale, subtract(splat(stored_less), zero))};
}

template <int Bits, bool EndsGroup>
EXLKIT_INLINE void add_block(const uint8_t* planes, const Affine& affine, const ActivationBlock* x,
                             int rows, float* sums) {
    const Codes codes = unpack<Bits>(planes);
    for (int row = 0; row < rows; ++row, sums += kStrip) {
        const Floats scale = mul(affine.scale, splat(x[row].scale));
        Floats sum = mul_add(dot<Bits>(codes, x[row].codes), scale, load(sums));
        if constexpr (EndsGroup) sum = mul_add(affine.offset, splat(x[row].sum), sum);
        store(sums, sum);
    }
}

template <int Bits, bool EndsGroup>
EXLKIT_INLINE void add_both_halves(const uint8_t*& weights, const Affine (&affine)[2],
                                   const ActivationBlock*& x, int rows, float* sums) {
    EXLKIT_UNROLL
    for (int line = 0; line < Bits; ++line) prefetch(weights, kPrefetchDistance + line * kCacheLine);
    add_block<Bits, EndsGroup>(weights, affine[0], x, rows, sums);
    add_block<Bits, EndsGroup>(weights + Bits * kPlaneBytes, affine[1], x, rows, sums + kLanes);
    weights += 2 * Bits * kPlaneBytes;
    x += rows;
}

// OneRow changes no arithmetic. It lets the compiler drop the row loop and keep sums in registers.
template <int Bits, bool OneRow>
void add_run(const Matrix& matrix, GroupRun run, const uint8_t* weights, const ActivationBlock* x,
             int tile_rows, float* tile_sums) {
    const int rows = OneRow ? 1 : tile_rows, header_bytes = matrix.header_bytes();
    const bool symmetric = matrix.symmetric;
    float own_sums[kStrip];
    float* sums = OneRow ? own_sums : tile_sums;
    if (OneRow) for (int i = 0; i < kStrip; i += kLanes) store(sums + i, load(tile_sums + i));
    for (int group = 0; group < run.groups; ++group) {
        prefetch(weights, kPrefetchDistance);
        const Affine affine[2] = {read_header<Bits>(weights, symmetric, 0),
                                  read_header<Bits>(weights, symmetric, 1)};
        weights += header_bytes;
        for (int block = 1; block < run.blocks_per_group; ++block) {
            add_both_halves<Bits, false>(weights, affine, x, rows, sums);
        }
        add_both_halves<Bits, true>(weights, affine, x, rows, sums);
    }
    if (OneRow) for (int i = 0; i < kStrip; i += kLanes) store(tile_sums + i, load(sums + i));
}

template <int Bits>
void add_residue(const Matrix& matrix, const uint8_t* strip, const Residue& residue, float* sums) {
    const BlockPlace& place = matrix.places[residue.block];
    for (int half = 0; half < 2; ++half) {
        add_block<Bits, true>(strip + place.codes + half * Bits * kPlaneBytes,
                              read_header<Bits>(strip + place.header, matrix.symmetric, half),
                              &residue.values, 1, sums + half * kLanes);
    }
}

struct WidthKernels {
    decltype(&add_run<4, true>) one_row, many_rows;
    decltype(&add_residue<4>) residue;
};

template <int Bits>
constexpr WidthKernels kWidth = {add_run<Bits, true>, add_run<Bits, false>, add_residue<Bits>};
constexpr WidthKernels kByWidth[] = {{}, {}, kWidth<2>, kWidth<3>, kWidth<4>, kWidth<5>, kWidth<6>, {}, kWidth<8>};

void quantized_strip(const Matrix& matrix, int index, const ActivationTile& tile, float* sums) {
    const uint8_t* strip = matrix.strip(index);
    for (int i = 0; i < tile.rows * kStrip; i += kLanes) store(sums + i, splat(0));
    size_t block = 0;
    for (const GroupRun& run : matrix.runs) {
        const WidthKernels& kernels = kByWidth[run.bits];
        (tile.rows == 1 ? kernels.one_row : kernels.many_rows)(
            matrix, run, strip + matrix.places[block].header, tile.blocks + block * tile.rows, tile.rows, sums);
        block += run.groups * run.blocks_per_group;
    }
    for (int row = 0; row < tile.rows; ++row) {
        const Residue* residues = tile.residues + size_t(row) * max_residues(int(block));
        for (int i = 0; i < tile.residue_counts[row]; ++i) {
            kByWidth[matrix.places[residues[i].block].bits].residue(matrix, strip, residues[i], sums + row * kStrip);
        }
    }
}

}  // namespace
}  // namespace exlkit
