// The passes over a whole row are plain loops over fixed blocks, which compilers vectorise. Their
// order of additions is written out, so every instruction set gives the same token.
#include "sampler.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <limits>
#include <memory>
#include <new>
#include <numeric>
#include <vector>

namespace exlkit {
namespace {

// A block of logits is eight vectors of eight lanes.
constexpr int kLanes = 8, kBlock = 8 * kLanes;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// A token's score is (logit - largest logit) / temperature, and its weight is exp(score). Below
// this score the weight would not be a normal float, and counts as 0.
constexpr float kLowestScore = -87;
// Top-p may miscount the total weight by at most this share of what it cuts off anyway.
constexpr double kNegligible = 0.002;
// The largest relative error of rough_exp.
constexpr double kRoughError = 0.04;

// A block is in band n if its largest score is at most -n, and above -n - 1.
constexpr int kBands = 1 - int(kLowestScore);
using BandWeights = std::array<float, kBands>;

template <class To, class From>
To bit_cast(From value) {
    To result;
    std::memcpy(&result, &value, sizeof result);
    return result;
}

// Maps a float's bits to an integer that sorts as the float does, and back again.
int32_t flip_if_negative(int32_t bits) { return bits ^ ((bits >> 31) & 0x7fffffff); }

float larger(float a, float b) { return a > b ? a : b; }

// Returns the largest logit of a block, and marks in `has_nan` each lane that holds a NaN.
float largest_in_block(const float* logits, uint32_t* has_nan) {
    float lanes[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) {
        const auto larger_of_pair = [&](int vector) {
            const float first = logits[vector * kLanes + lane];
            const float second = logits[(vector + 1) * kLanes + lane];
            has_nan[lane] |= std::isunordered(first, second) ? ~0u : 0u;
            return larger(first, second);
        };
        lanes[lane] = larger(larger(larger_of_pair(0), larger_of_pair(2)),
                             larger(larger_of_pair(4), larger_of_pair(6)));
    }
    // Compilers vectorise a maximum across lanes only for integers.
    int32_t key = std::numeric_limits<int32_t>::min();
    for (const float lane : lanes) key = std::max(key, flip_if_negative(bit_cast<int32_t>(lane)));
    return bit_cast<float>(flip_if_negative(key));
}

// Replaces a block of scores by exp(score), to about one part in a million, or by 0 where the score
// is below kLowestScore. exp(0) is exactly 1. The work is cut into short loops, since a processor
// overlaps those far better than one long chain of dependent steps.
void exponentiate(float* values) {
    // Adding 1.5 * 2^23 rounds to a whole number, and leaves that number in the low bits.
    constexpr float kRounder = 12582912.0f;
    float fractions[kBlock], powers_of_two[kBlock];
    for (int i = 0; i < kBlock; ++i) {
        const uint32_t mask = values[i] >= kLowestScore ? ~0u : 0u;
        const float exponent = values[i] * 1.44269504f;
        const float rounded = exponent + kRounder;
        fractions[i] = bit_cast<float>(bit_cast<uint32_t>(exponent - (rounded - kRounder)) & mask);
        powers_of_two[i] = bit_cast<float>(((bit_cast<uint32_t>(rounded) + 127) << 23) & mask);
    }
    for (int i = 0; i < kBlock; ++i) {
        // A least-squares fit of 2^x between -0.5 and 0.5.
        const float x = fractions[i], square = x * x;
        const float high =
            (0.24022237f + 0.05550893f * x) + square * (0.00967174f + 0.00132187f * x);
        values[i] = ((1 + 0.69314686f * x) + square * high) * powers_of_two[i];
    }
}

// exp(value * scale) within kRoughError, and right on average, in a quarter of the time. A float's
// bits are nearly linear in its logarithm.
float rough_exp(float value, float scale) {
    constexpr float kOne = 1 << 23;
    const float bits = value * (scale * (1.44269504f * kOne)) + (127 - 0.0575f) * kOne;
    // As integers these compare alike, and GCC makes one instruction of it in place of a blend.
    const int32_t at_least_one = std::max(bit_cast<int32_t>(bits), bit_cast<int32_t>(kOne));
    return bit_cast<float>(int32_t(bit_cast<float>(at_least_one)));
}

// Returns the sum of term(i) over the positions i of a block that lie in one lane.
template <class Term>
float sum_lane(int lane, const Term& term) {
    const auto pair = [&](int vector) {
        return term(vector * kLanes + lane) + term((vector + 4) * kLanes + lane);
    };
    return (pair(0) + pair(1)) + (pair(2) + pair(3));
}

float sum_block(const float* values) {
    float sums[kLanes];
    for (int lane = 0; lane < kLanes; ++lane)
        sums[lane] = sum_lane(lane, [&](int i) { return values[i]; });
    return ((sums[0] + sums[4]) + (sums[2] + sums[6])) +
           ((sums[1] + sums[5]) + (sums[3] + sums[7]));
}

// The index of the weight in which `point` falls, counting from the first. `point` becomes the
// distance into that weight. Rounding can never select a weight of 0.
int locate(const float* weights, int count, double& point) {
    int last = 0;
    for (int index = 0; index < count; ++index) {
        if (weights[index] >= point && weights[index] > 0) return index;
        point -= weights[index];
        last = weights[index] > 0 ? index : last;
    }
    point = weights[last];
    return last;
}

double sum_of(const float* weights, int count) {
    return std::accumulate(weights, weights + count, 0.0);
}

// Holds working memory, which is kept from one row to the next.
class RowSampler {
public:
    int sample(const SamplingRow& row) {
        if (!scan(row)) return kNoToken;
        if (row.temperature == 0) return first_largest();
        inverse_temperature_ = float(1 / row.temperature);

        if (row.top_k > 0 && row.top_k < row.size) {
            gather_top_k(row.top_k);
            if (row.top_p < 1) keep_nucleus(row.top_p * gathered_weight());
        } else if (row.top_p < 1) {
            gather_nucleus(row.top_p);
        } else if (row.min_p > 0) {
            gather(float(std::log(row.min_p)) - 0.001f);  // the exact test follows
        } else {
            return draw_from_all(row.quantile);
        }
        const float min_p = float(row.min_p);
        for (int index = 0; index < count_; ++index)
            weights_[index] = weights_[index] >= min_p ? weights_[index] : 0;
        double point = row.quantile * gathered_weight();
        return ids_[locate(weights_.data(), count_, point)];
    }

private:
    const float* block(int index) const {
        return index + 1 < blocks_ ? logits_ + index * kBlock : last_block_;
    }
    float score_of(float logit) const { return (logit - largest_) * inverse_temperature_; }
    bool reaches(int index, float floor) const { return score_of(block_largest_[index]) >= floor; }
    double gathered_weight() const { return sum_of(weights_.data(), count_); }

    // Finds each block's largest logit, by which later passes skip most blocks. Returns whether the
    // row can be sampled.
    bool scan(const SamplingRow& row) {
        logits_ = row.logits;
        size_ = row.size;
        blocks_ = (size_ + kBlock - 1) / kBlock;
        block_largest_.resize(blocks_);
        block_weights_.resize(blocks_);
        ids_.resize(size_t(blocks_) * kBlock);
        weights_.resize(ids_.size());
        std::fill_n(last_block_, kBlock, -kInfinity);
        std::copy(logits_ + (blocks_ - 1) * kBlock, logits_ + size_, last_block_);

        uint32_t has_nan[kLanes] = {};
        largest_ = -kInfinity;
        for (int index = 0; index < blocks_; ++index) {
            block_largest_[index] = largest_in_block(block(index), has_nan);
            largest_ = larger(largest_, block_largest_[index]);
        }
        return std::isfinite(largest_) && std::count(has_nan, has_nan + kLanes, 0u) == kLanes;
    }

    // Lists the blocks that reach a score, until the next call. A loop over the list has no branch
    // to mispredict, so its reads overlap.
    const std::vector<int>& blocks_reaching(float floor) {
        listed_blocks_.resize(blocks_);
        int count = 0;
        for (int index = 0, end = blocks_; index < end; ++index) {
            listed_blocks_[count] = index;
            count += reaches(index, floor) ? 1 : 0;
        }
        listed_blocks_.resize(count);
        return listed_blocks_;
    }

    int first_largest() const {
        const auto index = std::find(block_largest_.begin(), block_largest_.end(), largest_) -
                           block_largest_.begin();
        return int(std::find(logits_ + index * kBlock, logits_ + size_, largest_) - logits_);
    }

    void weigh_block(int index, float* weights) const {
        const float* logits = block(index);
        const float largest = largest_, scale = inverse_temperature_;
        for (int i = 0; i < kBlock; ++i) weights[i] = (logits[i] - largest) * scale;
        exponentiate(weights);
    }

    // Returns the row's total weight, and notes each block's.
    double weigh_all() {
        double total = 0;
        for (int index = 0; index < blocks_; ++index) {
            block_weights_[index] = 0;
            if (!reaches(index, kLowestScore)) continue;
            float weights[kBlock];
            weigh_block(index, weights);
            block_weights_[index] = sum_block(weights);
            total += block_weights_[index];
        }
        return total;
    }

    // Makes candidates of the tokens that score at least `floor`, in the order of their ids.
    void gather(float floor) {
        floor = floor > kLowestScore ? floor : kLowestScore;
        int* ids = ids_.data();
        int count = 0;
        for (const int index : blocks_reaching(floor)) {
            const float* logits = block(index);
            uint8_t passes[kBlock];
            for (int i = 0; i < kBlock; ++i) passes[i] = score_of(logits[i]) >= floor ? 1 : 0;
            for (int first = 0; first < kBlock; first += 8) {
                uint64_t any_passes;
                std::memcpy(&any_passes, passes + first, sizeof any_passes);
                if (!any_passes) continue;
                // Every id is written, and only one that passes is kept: a branch would mispredict.
                for (int i = first; i < first + 8; ++i) {
                    ids[count] = index * kBlock + i;
                    count += passes[i];
                }
            }
        }
        count_ = count;
        weigh_candidates();
    }

    void weigh_candidates() {
        float* weights = weights_.data();
        for (int index = 0; index < count_; ++index)
            weights[index] = score_of(logits_[ids_[index]]);
        for (int first = 0; first < count_; first += kBlock) exponentiate(weights + first);
    }

    // Makes candidates of the k largest logits, largest first. Of equal ones the lower ids stay.
    void gather_top_k(int k) {
        float floor = kLowestScore;
        if (k <= blocks_) {
            // At least k tokens reach the k-th largest of the blocks' largest logits.
            sorted_.resize(k);
            std::partial_sort_copy(block_largest_.begin(), block_largest_.end(), sorted_.begin(),
                                   sorted_.end(), std::greater<>());
            floor = score_of(sorted_.back());
        }
        gather(floor);
        const auto comes_first = [&](int a, int b) {
            return logits_[a] > logits_[b] || (logits_[a] == logits_[b] && a < b);
        };
        const int kept = std::min(k, count_);
        std::partial_sort(ids_.begin(), ids_.begin() + kept, ids_.begin() + count_, comes_first);
        count_ = kept;
        weigh_candidates();
    }

    // Returns the row's total weight, as exactly as top-p needs it. All blocks are weighed roughly,
    // and then the likeliest exactly, until the error of the rest is within the tolerance.
    double total_weight(double top_p) {
        const double tolerance = kNegligible * (1 - top_p);
        // A tenth of the tolerance goes to leaving the far tail out.
        const float tail = std::max(float(std::log(0.1 * tolerance / size_)), kLowestScore);
        const BandWeights rough = weigh_bands_roughly(tail);
        const double least_total = sum_of(rough.data(), kBands) / (1 + kRoughError);
        const double rough_limit = 0.9 * tolerance * least_total / kRoughError;

        double rough_weight = 0;
        int exact_bands = kBands;
        while (exact_bands > 1 && rough_weight + rough[exact_bands - 1] <= rough_limit)
            rough_weight += rough[--exact_bands];
        return rough_weight + weigh_bands_exactly(exact_bands);
    }

    // Returns each band's rough weight, counting only the blocks that reach `floor`.
    BandWeights weigh_bands_roughly(float floor) {
        float lanes[kBands][kLanes] = {};
        const float largest = largest_, scale = inverse_temperature_;
        for (const int index : blocks_reaching(floor)) {
            const float* logits = block(index);
            const auto weight = [&](int i) { return rough_exp(logits[i] - largest, scale); };
            float* sums = lanes[int(-score_of(block_largest_[index]))];
            for (int lane = 0; lane < kLanes; ++lane) sums[lane] += sum_lane(lane, weight);
        }
        BandWeights bands;
        for (int band = 0; band < kBands; ++band) bands[band] = float(sum_of(lanes[band], kLanes));
        return bands;
    }

    // Returns the total weight of the blocks in the first `bands` bands.
    double weigh_bands_exactly(int bands) {
        double lanes[kLanes] = {};
        const float floor = std::nextafter(-float(bands), 0.0f);
        for (const int index : blocks_reaching(floor)) {
            float weights[kBlock];
            weigh_block(index, weights);
            for (int lane = 0; lane < kLanes; ++lane)
                lanes[lane] += sum_lane(lane, [&](int i) { return weights[i]; });
        }
        return std::accumulate(lanes, lanes + kLanes, 0.0);
    }

    void gather_nucleus(double top_p) {
        const double needed = top_p * total_weight(top_p);
        for (const float floor : {-7.0f, -10.0f, -13.0f, kLowestScore}) {
            gather(floor);
            if (gathered_weight() >= needed) break;
        }
        keep_nucleus(needed);
    }

    // Zeroes all but the fewest largest candidates that weigh `needed`. Of equal ones the first
    // stay.
    void keep_nucleus(double needed) {
        // A histogram, with eight buckets for each halving of the weight, finds where the nucleus
        // ends. Only that bucket is then sorted.
        constexpr int kBuckets = 1024;
        const auto bucket_of = [](float weight) {
            return int((bit_cast<uint32_t>(1.0f) - bit_cast<uint32_t>(weight)) >> 20);
        };
        float* weights = weights_.data();
        double buckets[kBuckets] = {};
        for (int index = 0; index < count_; ++index)
            buckets[bucket_of(weights[index])] += weights[index];
        int bucket = 0;
        while (bucket < kBuckets && buckets[bucket] < needed) needed -= buckets[bucket++];
        if (bucket == kBuckets) return;

        sorted_.clear();
        for (int index = 0; index < count_; ++index) {
            if (bucket_of(weights[index]) == bucket) sorted_.push_back(weights[index]);
        }
        std::sort(sorted_.begin(), sorted_.end(), std::greater<>());
        const auto last = sorted_.begin() + locate(sorted_.data(), int(sorted_.size()), needed);
        const float smallest = *last;
        auto ties_left = std::count(sorted_.begin(), last + 1, smallest);
        for (int index = 0; index < count_; ++index) {
            const bool is_kept_tie = weights[index] == smallest && ties_left-- > 0;
            const uint32_t mask = weights[index] > smallest ? ~0u : 0u;
            if (!is_kept_tie)
                weights[index] = bit_cast<float>(bit_cast<uint32_t>(weights[index]) & mask);
        }
    }

    // Draws a block, and then a token within it.
    int draw_from_all(double quantile) {
        double point = quantile * weigh_all();
        const int index = locate(block_weights_.data(), blocks_, point);
        float weights[kBlock];
        weigh_block(index, weights);
        return index * kBlock + locate(weights, kBlock, point);
    }

    const float* logits_ = nullptr;
    int size_ = 0;
    int blocks_ = 0;
    float largest_ = 0;
    float inverse_temperature_ = 1;
    float last_block_[kBlock] = {};  // a copy, padded with -infinity
    std::vector<float> block_largest_;
    std::vector<float> block_weights_;
    std::vector<int> listed_blocks_;

    // The candidates are the first count_ ids and weights.
    int count_ = 0;
    std::vector<int> ids_;
    std::vector<float> weights_;
    std::vector<float> sorted_;
};

#if defined(__x86_64__) && defined(__GNUC__)
// The same code, inlined whole into a function that may use AVX2.
__attribute__((target("avx2"), flatten)) int sample_with_avx2(RowSampler& sampler,
                                                              const SamplingRow& row) {
    return sampler.sample(row);
}
#endif

}  // namespace

int sample_token(const SamplingRow& row) {
    try {
        // Were the sampler itself thread-local, GCC would look its address up within the loops.
        static thread_local const auto sampler = std::make_unique<RowSampler>();
#if defined(__x86_64__) && defined(__GNUC__)
        if (__builtin_cpu_supports("avx2")) return sample_with_avx2(*sampler, row);
#endif
        return sampler->sample(row);
    } catch (const std::bad_alloc&) {
        return kNoToken;
    }
}

}  // namespace exlkit
