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

// Finds the largest logit of each block that it is shown, and of them all.
struct PeakFinder {
    Floats sum;  // a maximum may lose a NaN, but a sum keeps it
    float highest;

    EXLKIT_INLINE float peak_of(const float* block) {
        Floats vectors[kLogitVectors];
        EXLKIT_UNROLL
        for (int i = 0; i < kLogitVectors; ++i) vectors[i] = load(block + i * kLanes);
        sum = add(sum, fold<kLogitVectors, add>(vectors));
        const float peak = max_lane(fold<kLogitVectors, larger>(vectors));
        highest = std::max(highest, peak);
        return peak;
    }

    EXLKIT_INLINE float result() const { return std::isnan(sum_lanes(sum)) ? NAN : highest; }
};

float find_block_peaks(const float* logits, int blocks, float* peaks) {
    PeakFinder finder{splat(0), kMasked};
    for (int block = 0; block < blocks; ++block)
        peaks[block] = finder.peak_of(logits + block * kLogitBlock);
    return finder.result();
}

// Lower powers of 2 would be denormal floats, which take Intel's cores a hundred times as long.
constexpr float kLowestPower = -125;

// Writing x + 127 across a float's exponent and fraction gives 2^x where x is whole, and a straight
// line between such points. That line lies at most 6.15% above the curve.
EXLKIT_INLINE float estimate_block(const float* logits, LogitScale scale) {
    // Between 512 and 768 a float's fraction is a 0, eight whole bits and then fractional ones.
    constexpr float kBias = 512 + 127;
    Floats weights[kLogitVectors];
    EXLKIT_UNROLL
    for (int i = 0; i < kLogitVectors; ++i) {
        const Floats below_peak = subtract(load(logits + i * kLanes), splat(scale.peak));
        const Floats biased =
            mul_add(below_peak, splat(kLog2E * scale.inverse_temperature), splat(kBias));
        weights[i] = shift_bits<9>(larger(splat(kBias + kLowestPower), biased));
    }
    return sum_lanes(fold<kLogitVectors, add>(weights));
}

float estimate_blocks(const float* logits, int blocks, float inverse_temperature, float* peaks,
                      float* totals) {
    // Peaks are found this many blocks ahead, so that no estimate has to wait for one.
    constexpr int kLead = 4;
    PeakFinder finder{splat(0), kMasked};
    for (int ahead = 0; ahead < blocks + kLead; ++ahead) {
        if (ahead < blocks) peaks[ahead] = finder.peak_of(logits + ahead * kLogitBlock);
        const int block = ahead - kLead;
        if (block < 0) continue;
        const LogitScale scale{peaks[block], inverse_temperature};
        totals[block] =
            scale.peak == kMasked ? 0 : estimate_block(logits + block * kLogitBlock, scale);
    }
    return finder.result();
}

// Gives the weights of some vectors of logits, to about one part in a million.
template <int Count>
EXLKIT_INLINE void weigh_vectors(const float* logits, LogitScale scale, Floats (&weights)[Count]) {
    // A least-squares fit of 2^x between -0.5 and 0.5.
    constexpr float kTerms[] = {0.00132187f, 0.00967174f, 0.05550893f, 0.24022237f, 0.69314686f, 1};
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

float weigh_block(const float* logits, LogitScale scale) {
    // The instruction sets with wider vectors also have the registers for more of them.
    constexpr int kPartVectors = kLanes / 2;
    constexpr int kParts = kLogitVectors / kPartVectors;
    Floats parts[kParts];
    EXLKIT_UNROLL
    for (int part = 0; part < kParts; ++part) {
        Floats weights[kPartVectors];
        weigh_vectors(logits + part * kPartVectors * kLanes, scale, weights);
        parts[part] = fold<kPartVectors, add>(weights);
    }
    return sum_lanes(fold<kParts, add>(parts));
}

int select_logits(const float* logits, int count, float floor, int first_id, int* ids) {
    constexpr int kWordBits = 64;
    static_assert(kLogitBlock % kWordBits == 0);
    int selected = 0;
    for (int first = 0; first < count; first += kWordBits) {
        uint64_t bits = 0;
        EXLKIT_UNROLL
        for (int i = 0; i < kWordBits; i += kLanes)
            bits |= uint64_t(lanes_reaching(load(logits + first + i), splat(floor))) << i;
        for (; bits != 0; bits &= bits - 1) ids[selected++] = first_id + first + lowest_bit(bits);
    }
    return selected;
}

}  // namespace
}  // namespace exlkit
