// Rounds a row of activations to int8, in the order that a matrix wants.
#pragma once

namespace exlkit {
namespace {

// A block whose peak is this many times the row's median peak gets a residue. In real models a few
// huge values would otherwise flatten the 31 inputs beside them.
constexpr float kOutlierRatio = 8;

// The largest magnitude in a block, or NaN if any value is not finite, so that the fault reaches
// the logits and is reported.
EXLKIT_INLINE float block_peak(const float* values) {
    Floats peak = splat(0), poison = splat(0);
    for (int i = 0; i < kBlock; i += kLanes) {
        peak = larger(peak, magnitude(load(values + i)));
        poison = mul_add(load(values + i), splat(0), poison);
    }
    return max_lane(peak) + sum_lanes(poison);
}

EXLKIT_INLINE void round_block(const float* values, float peak, ActivationBlock& block) {
    block.scale = peak * (1.0f / 127);
    if (!(peak > 1e-30f)) {
        std::memset(block.codes, 0, kBlock);
        block.sum = 0;
        return;
    }
    const Floats inverse = splat(127 / peak);
    Floats codes[kBlock / kLanes];
    for (int i = 0; i < kBlock / kLanes; ++i) codes[i] = round_even(mul(load(values + i * kLanes), inverse));
    store_codes(block.codes, codes);
    block.sum = block.scale * sum_lanes(add(add(codes[0], codes[1]), add(codes[2], codes[3])));
}

void quantize_row(const InputLayout& layout, const float* input, const ActivationTile& tile, int row,
                  float* scratch) {
    const int blocks = layout.blocks();
    float* peaks = scratch;
    float* ranked = peaks + blocks;
    if (!layout.sources.empty()) {
        float* gathered = ranked + blocks;
        const int32_t* sources = layout.sources.data();
        for (int i = 0; i < blocks * kBlock; ++i) gathered[i] = sources[i] < 0 ? 0 : input[sources[i]];
        input = gathered;
    }

    int block = 0;
    for (const int group_end : layout.group_ends) {
        for (float group_sum = 0; block < group_end; ++block) {
            const float peak = block_peak(input + block * kBlock);
            ActivationBlock& rounded = tile.blocks[size_t(block) * tile.rows + row];
            round_block(input + block * kBlock, peak, rounded);
            rounded.sum = group_sum += rounded.sum;
            ranked[block] = peaks[block] = peak > 0 ? peak : 0;  // NaN cannot be ranked
        }
    }

    std::nth_element(ranked, ranked + blocks / 2, ranked + blocks);
    const float outlier = kOutlierRatio * ranked[blocks / 2];
    Residue* residues = tile.residues + size_t(row) * max_residues(blocks);
    int count = 0;
    for (block = 0; block < blocks; ++block) {
        if (peaks[block] <= outlier) continue;
        const ActivationBlock& rounded = tile.blocks[size_t(block) * tile.rows + row];
        float left[kBlock];
        for (int i = 0; i < kBlock; ++i) left[i] = input[block * kBlock + i] - rounded.scale * rounded.codes[i];
        round_block(left, block_peak(left), residues[count].values);
        residues[count++].block = block;
    }
    tile.residue_counts[row] = count;
}

}  // namespace
}  // namespace exlkit
