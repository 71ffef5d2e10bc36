// Rounds a row of activations to int8, in the order that a matrix wants.
#pragma once

namespace exlkit {
namespace {

// A block whose peak is this many times the row's median peak gets a residue. In real models a few
// huge values would otherwise flatten the 31 inputs beside them.
constexpr float kOutlierRatio = 8;

// The largest magnitude among `count` values, which are whole vectors.
EXLKIT_INLINE float peak_of(const float* values, int count) {
    Floats peak = magnitude(load(values));
    for (int i = kLanes; i < count; i += kLanes) peak = larger(peak, magnitude(load(values + i)));
    return max_lane(peak);
}

// Rounds the values to multiples of peak / 127, and returns lanes that add up to the codes' sum.
// A value that is not finite makes that sum NaN, so the fault reaches the logits and is reported.
EXLKIT_INLINE Floats round_to_int8(const float* values, int count, float peak, int8_t* codes) {
    const Floats inverse = splat(127 / std::max(peak, 1e-30f));
    Floats sum = splat(0);
    for (int i = 0; i < count; i += kLanes) {
        const Floats rounded = round_even(mul(load(values + i), inverse));
        store(codes + i, rounded);
        sum = add(sum, rounded);
    }
    return sum;
}

// Fills all of a block but its centering, and returns lanes that add up to the rounded values' sum.
EXLKIT_INLINE Floats round_block(const float* values, float peak, float segment_peak,
                                 ActivationBlock& block) {
    const float step = segment_peak / kMaxMultiple;
    // The comparison also fails for the NaN that zeros and infinities make.
    const float steps = peak / step;
    const int multiple = steps < kMaxMultiple ? int(steps) + 1 : kMaxMultiple;
    block.multiple = multiple << 16 | multiple;
    block.unit = step * (1.0f / 127);
    block.scale = block.unit * float(multiple);
    const Floats sum = round_to_int8(values, kBlock, step * float(multiple), block.codes);
    return mul(sum, splat(block.scale));
}

// The median of values that are not negative, rounded up by at most 3%. It is found bit by bit,
// because counting has no branches to mispredict, unlike sorting.
EXLKIT_INLINE float rough_median(const float* values, int count) {
    constexpr int kIgnoredBits = 18;
    int32_t median = 0;
    for (int bit = 30; bit >= kIgnoredBits; --bit) {
        const int32_t candidate = median | 1 << bit;
        int below = 0;
        for (int i = 0; i < count; ++i) below += reinterpret<int32_t>(values[i]) < candidate;
        if (below <= count / 2) median = candidate;
    }
    return reinterpret<float>(median | ((1 << kIgnoredBits) - 1));
}

EXLKIT_INLINE void round_residue(const float* values, const ActivationBlock& rounded, float middle,
                                 ActivationBlock& residue) {
    float left[kBlock];
    for (int i = 0; i < kBlock; i += kLanes) {
        store(left + i, mul_add(load(rounded.codes + i), splat(-rounded.scale), load(values + i)));
    }
    const float peak = peak_of(left, kBlock);
    residue.centering = -middle * sum_lanes(round_block(left, peak, peak, residue));
}

// Copies the values at `count` indices, which are whole blocks. Memory accesses limit this, so a
// load takes two indices and a store takes eight values. Zen 3's gather instruction is slower.
EXLKIT_INLINE void gather(const float* values, const int32_t* indices, int count, float* output) {
    constexpr int kPerStore = 8;
    for (int first = 0; first < count; first += kPerStore) {
        float gathered[kPerStore];
        EXLKIT_UNROLL
        for (int i = 0; i < kPerStore; i += 2) {
            uint64_t pair;
            std::memcpy(&pair, indices + first + i, sizeof pair);
            gathered[i] = values[uint32_t(pair)];
            gathered[i + 1] = values[pair >> 32];
        }
        EXLKIT_UNROLL
        for (int i = 0; i < kPerStore; ++i) output[first + i] = gathered[i];
    }
}

void quantize_row(const InputLayout& layout, const float* input, const ActivationBatch& batch,
                  int row, float* scratch) {
    const int blocks = layout.blocks();
    float* peaks = scratch + blocks * kBlock;
    if (!layout.sources.empty()) {
        fetch_whole(layout.sources.data(), sizeof(int32_t) * layout.sources.size());
        fetch_whole(input, sizeof(float) * blocks * kBlock);
        gather(input, layout.sources.data(), blocks * kBlock, scratch);
        for (const int position : layout.padding) scratch[position] = 0;
        input = scratch;
    }
    for (int block = 0; block < blocks; ++block)
        peaks[block] = peak_of(input + block * kBlock, kBlock);
    const float outlier = kOutlierRatio * rough_median(peaks, blocks);

    ActivationBlock* rounded = batch.blocks + row;
    const size_t stride = batch.rows;
    Residue* residues = batch.residues + size_t(row) * max_residues(blocks);
    int residue_count = 0, first = 0;
    for (int segment = 0; first < blocks; ++segment) {
        const int end = layout.segment_ends[segment];
        const float middle = float(layout.middle_codes[segment]);
        const float segment_peak = *std::max_element(peaks + first, peaks + end);
        Floats sum = splat(0);
        for (int block = first; block < end; ++block) {
            const float* values = input + block * kBlock;
            sum =
                add(sum, round_block(values, peaks[block], segment_peak, rounded[block * stride]));
            if (peaks[block] > outlier) {
                Residue& residue = residues[residue_count++];
                round_residue(values, rounded[block * stride], middle, residue.values);
                residue.segment = segment;
                residue.block = block;
            }
        }
        rounded[first * stride].centering = -middle * sum_lanes(sum);
        first = end;
    }
    batch.residue_counts[row] = residue_count;
}

}  // namespace
}  // namespace exlkit
