// The sampler's passes over a row of logits, which it cuts into blocks of kLogitBlock.
#pragma once

namespace exlkit {
namespace {

constexpr int kLogitVectors = kLogitBlock / kLanes;

// Combines vectors in pairs, so that the steps need not wait for each other.
template <int Count, Floats (*Combine)(Floats, Floats)>
EXLKIT_INLINE Floats fold(const Floats* vectors) {
    if constexpr (Count == 1) {
        return vectors[0];
    } else {
        constexpr int half = Count / 2;
        return Combine(fold<half, Combine>(vectors), fold<half, Combine>(vectors + half));
    }
}

float find_block_peaks(const float* logits, int blocks, float* peaks) {
    // A maximum may lose a NaN, but a sum keeps it.
    Floats sum = splat(0), row_peaks = splat(kMasked);
    for (int block = 0; block < blocks; ++block, logits += kLogitBlock) {
        Floats vectors[kLogitVectors];
        EXLKIT_UNROLL
        for (int i = 0; i < kLogitVectors; ++i) vectors[i] = load(logits + i * kLanes);
        sum = add(sum, fold<kLogitVectors, add>(vectors));
        const Floats block_peaks = fold<kLogitVectors, larger>(vectors);
        row_peaks = larger(row_peaks, block_peaks);
        peaks[block] = max_lane(block_peaks);
    }
    return std::isnan(sum_lanes(sum)) ? NAN : max_lane(row_peaks);
}

// Gives the weights of some vectors of logits, to about one part in a million.
template <int Count>
EXLKIT_INLINE void weigh_vectors(const float* logits, LogitScale scale, Floats (&weights)[Count]) {
    // A least-squares fit of 2^x between -0.5 and 0.5.
    constexpr float kTerms[] = {0.00132187f, 0.00967174f, 0.05550893f, 0.24022237f, 0.69314686f, 1};
    // Lower powers would give denormal floats, which take Intel's cores a hundred times as long.
    constexpr float kLowestPower = -125;
    EXLKIT_UNROLL
    for (int i = 0; i < Count; ++i) {
        const Floats below_peak = subtract(load(logits + i * kLanes), splat(scale.peak));
        weights[i] = mul(below_peak, splat(kLog2E * scale.inverse_temperature));
    }
    raise_two_to(weights, kTerms, kLowestPower);
}

void weigh_logits(float* logits, int count, LogitScale scale) {
    for (int first = 0; first < count; first += kLanes) {
        Floats weights[1];
        weigh_vectors(logits + first, scale, weights);
        store(logits + first, weights[0]);
    }
}

void weigh_blocks(const float* logits, const float* peaks, int blocks, LogitScale scale,
                  float floor, float* totals) {
    // The instruction sets with wider vectors also have the registers for more of them.
    constexpr int kPartVectors = kLanes / 2;
    constexpr int kParts = kLogitVectors / kPartVectors;
    for (int block = 0; block < blocks; ++block, logits += kLogitBlock) {
        totals[block] = 0;
        if (peaks[block] < floor) continue;
        Floats parts[kParts];
        EXLKIT_UNROLL
        for (int part = 0; part < kParts; ++part) {
            Floats weights[kPartVectors];
            weigh_vectors(logits + part * kPartVectors * kLanes, scale, weights);
            parts[part] = fold<kPartVectors, add>(weights);
        }
        totals[block] = sum_lanes(fold<kParts, add>(parts));
    }
}

}  // namespace
}  // namespace exlkit
