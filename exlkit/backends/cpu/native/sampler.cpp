// The passes over a whole row are plain loops over fixed blocks, which compilers vectorise. Their
// order of additions is written out, so every instruction set gives the same token.
#include "sampler.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <limits>
#include <numeric>
#include <vector>

namespace exlkit {
namespace {

constexpr int kBlock = 64;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// A token's score is (logit - largest logit) / temperature, and its weight is exp(score). Below
// this score the weight would not be a normal float, and counts as 0.
constexpr float kLowestScore = -87;
// Top-p may miscount the total weight by at most this share of what it cuts off anyway.
constexpr double kNegligible = 0.002;
// Blocks that score below this are first weighed roughly, with at most this relative error.
constexpr float kRoughBelow = -12;
constexpr double kRoughError = 0.04;

template <class To, class From>
To bit_cast(From value) {
    To result;
    std::memcpy(&result, &value, sizeof result);
    return result;
}

// Maps a float's bits to an integer that sorts as the float does, and back again.
int32_t flip_if_negative(int32_t bits) { return bits ^ ((bits >> 31) & 0x7fffffff); }

// Replaces a block of scores by exp(score), to about one part in a million, or by 0 where the score
// is below `floor`. exp(0) is exactly 1. The work is cut into short loops, since a processor
// overlaps those far better than one long chain of dependent steps.
void exponentiate(float* values, float floor) {
    // Adding 1.5 * 2^23 rounds to a whole number, and leaves that number in the low bits.
    constexpr float kRounder = 12582912.0f;
    float fractions[kBlock], powers_of_two[kBlock];
    for (int i = 0; i < kBlock; ++i) {
        const uint32_t mask = values[i] >= floor ? ~0u : 0u;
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

// exp(score) within kRoughError, and right on average, in a quarter of the time. A float's bits are
// nearly linear in its logarithm.
float rough_exp(float score) {
    constexpr float kOne = 1 << 23;
    const float bits = score * (1.44269504f * kOne) + (127 - 0.0575f) * kOne;
    return bit_cast<float>(int32_t(bits > kOne ? bits : kOne));
}

float sum_block(const float* values) {
    float halves[kBlock / 2], sums[8];
    for (int i = 0; i < kBlock / 2; ++i) halves[i] = values[i] + values[i + kBlock / 2];
    for (int i = 0; i < 8; ++i)
        sums[i] = (halves[i] + halves[i + 8]) + (halves[i + 16] + halves[i + 24]);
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

        // As an unsigned integer, only a negative NaN is above -infinity. A positive NaN sorts
        // above +infinity, and so becomes the largest logit.
        uint32_t highest_bits = 0;
        int32_t row_key = std::numeric_limits<int32_t>::min();
        for (int index = 0; index < blocks_; ++index) {
            const float* logits = block(index);
            int32_t key = std::numeric_limits<int32_t>::min();
            for (int i = 0; i < kBlock; ++i) {
                const int32_t bits = bit_cast<int32_t>(logits[i]);
                key = std::max(key, flip_if_negative(bits));
                highest_bits = std::max(highest_bits, uint32_t(bits));
            }
            block_largest_[index] = bit_cast<float>(flip_if_negative(key));
            row_key = std::max(row_key, key);
        }
        largest_ = bit_cast<float>(flip_if_negative(row_key));
        return std::isfinite(largest_) && highest_bits <= bit_cast<uint32_t>(-kInfinity);
    }

    int first_largest() const {
        const auto index = std::find(block_largest_.begin(), block_largest_.end(), largest_) -
                           block_largest_.begin();
        return int(std::find(logits_ + index * kBlock, logits_ + size_, largest_) - logits_);
    }

    void weigh_block(int index, float floor, float* weights) const {
        const float* logits = block(index);
        const float largest = largest_, scale = inverse_temperature_;
        for (int i = 0; i < kBlock; ++i) weights[i] = (logits[i] - largest) * scale;
        exponentiate(weights, floor);
    }

    // Returns the total weight of the tokens that score at least `floor`, and notes each block's.
    double weigh_all(float floor) {
        double total = 0;
        for (int index = 0; index < blocks_; ++index) {
            block_weights_[index] = 0;
            if (!reaches(index, floor)) continue;
            float weights[kBlock];
            weigh_block(index, floor, weights);
            block_weights_[index] = sum_block(weights);
            total += block_weights_[index];
        }
        return total;
    }

    bool fewer_reach(float floor, int limit) const {
        int count = 0;
        for (int index = 0; index < blocks_ && count < limit; ++index) {
            if (!reaches(index, floor)) continue;
            const float* logits = block(index);
            for (int i = 0; i < kBlock; ++i) count += score_of(logits[i]) >= floor ? 1 : 0;
        }
        return count < limit;
    }

    // Makes candidates of the tokens that score at least `floor`, in the order of their ids.
    void gather(float floor) {
        floor = floor > kLowestScore ? floor : kLowestScore;
        int* ids = ids_.data();
        int count = 0;
        for (int index = 0; index < blocks_; ++index) {
            if (!reaches(index, floor)) continue;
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
        for (int first = 0; first < count_; first += kBlock)
            exponentiate(weights + first, kLowestScore);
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

    // Returns the row's total weight, as exactly as top-p needs it.
    double total_weight(double top_p) {
        const double tolerance = kNegligible * (1 - top_p);
        // The far tail is left out where that saves most of the work.
        const float tail = std::max(float(std::log(tolerance / size_)), kLowestScore);
        if (fewer_reach(tail, size_ / 8)) return weigh_all(tail);

        double exact = 0;
        float rough[kBlock] = {};
        const float largest = largest_, scale = inverse_temperature_;
        for (int index = 0; index < blocks_; ++index) {
            if (reaches(index, kRoughBelow)) {
                float weights[kBlock];
                weigh_block(index, kLowestScore, weights);
                exact += sum_block(weights);
            } else {
                const float* logits = block(index);
                for (int i = 0; i < kBlock; ++i)
                    rough[i] += rough_exp((logits[i] - largest) * scale);
            }
        }
        const double estimate = sum_block(rough);
        return kRoughError * estimate <= tolerance * exact ? exact + estimate
                                                           : weigh_all(kLowestScore);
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
        double point = quantile * weigh_all(kLowestScore);
        const int index = locate(block_weights_.data(), blocks_, point);
        float weights[kBlock];
        weigh_block(index, kLowestScore, weights);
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
    static thread_local RowSampler sampler;
#if defined(__x86_64__) && defined(__GNUC__)
    if (__builtin_cpu_supports("avx2")) return sample_with_avx2(sampler, row);
#endif
    return sampler.sample(row);
}

}  // namespace exlkit
