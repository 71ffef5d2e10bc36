// kernels/logits.h makes the passes over a whole row. The rest works on the few likely tokens.
#include "sampler.h"

#include <functional>
#include <memory>
#include <new>
#include <numeric>
#include <vector>

namespace exlkit {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Below this score a token's weight would not be a normal float, and counts as 0.
constexpr double kLowestScore = -87;
// Top-p leaves a far tail out of the total weight: at most this share of what it cuts off anyway.
constexpr double kNegligible = 0.0002;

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
    // One running sum would wait for each addition.
    constexpr int kWays = 8;
    double sums[kWays] = {};
    int index = 0;
    for (; index + kWays <= count; index += kWays) {
        for (int way = 0; way < kWays; ++way) sums[way] += weights[index + way];
    }
    return std::accumulate(weights + index, weights + count,
                           std::accumulate(sums, sums + kWays, 0.0));
}

// Holds working memory, which is kept from one row to the next.
class RowSampler {
public:
    int sample(const KernelTable& kernels, const SamplingRow& row) {
        kernels_ = &kernels;
        if (!scan(row)) return kNoToken;
        if (row.temperature == 0) return first_largest();
        scale_.inverse_temperature = float(1 / row.temperature);

        if (row.top_k > 0 && row.top_k < row.size) {
            gather_top_k(row.top_k);
            if (row.top_p < 1) keep_nucleus(row.top_p * gathered_weight());
        } else if (row.top_p < 1) {
            gather_nucleus(row.top_p);
        } else if (row.min_p > 0) {
            gather(logit_at(std::log(row.min_p) - 0.001));  // the exact test follows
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
        return index + 1 < blocks_ ? logits_ + index * kLogitBlock : last_block_;
    }
    // The logit that has this score, or kLowestScore if that is higher. A masked one is below it.
    float logit_at(double score) const {
        const double logit =
            scale_.peak + std::max(score, kLowestScore) / scale_.inverse_temperature;
        return float(std::max<double>(logit, std::numeric_limits<float>::lowest()));
    }
    double gathered_weight() const { return sum_of(weights_.data(), count_); }

    // Finds each block's largest logit, by which later passes skip most blocks. Returns whether the
    // row can be sampled.
    bool scan(const SamplingRow& row) {
        logits_ = row.logits;
        size_ = row.size;
        blocks_ = ceil_div(size_, kLogitBlock);
        block_peaks_.resize(blocks_);
        block_weights_.resize(blocks_);
        ids_.resize(size_t(blocks_) * kLogitBlock);
        weights_.resize(ids_.size());
        const int last = blocks_ - 1;
        std::fill_n(last_block_, kLogitBlock, -kInfinity);
        std::copy(logits_ + last * kLogitBlock, logits_ + size_, last_block_);

        const float peak = kernels_->find_block_peaks(logits_, last, block_peaks_.data());
        const float last_peak = kernels_->find_block_peaks(last_block_, 1, &block_peaks_[last]);
        if (std::isnan(peak) || std::isnan(last_peak)) return false;
        scale_.peak = std::max(peak, last_peak);
        return std::isfinite(scale_.peak);
    }

    int first_largest() const {
        const auto block = std::find(block_peaks_.begin(), block_peaks_.end(), scale_.peak);
        const float* first = logits_ + (block - block_peaks_.begin()) * kLogitBlock;
        return int(std::find(first, logits_ + size_, scale_.peak) - logits_);
    }

    // Notes the weight of each block that reaches `floor`, and returns their total.
    double weigh_blocks(float floor) {
        const int last = blocks_ - 1;
        const float* peaks = block_peaks_.data();
        float* totals = block_weights_.data();
        kernels_->weigh_blocks(logits_, peaks, last, scale_, floor, totals);
        kernels_->weigh_blocks(last_block_, peaks + last, 1, scale_, floor, totals + last);
        return sum_of(totals, blocks_);
    }

    // Makes candidates of the tokens whose logits reach `floor`, in the order of their ids.
    void gather(float floor) {
        const float* peaks = block_peaks_.data();
        count_ = 0;
        for (int index = 0, end = blocks_; index < end; ++index) {
            if (peaks[index] >= floor) gather_block(index, floor);
        }
        weigh_candidates();
    }

    // Adds a block's tokens whose logits reach `floor` to the candidates.
    void gather_block(int index, float floor) {
        const float* logits = block(index);
        uint8_t passes[kLogitBlock];
        for (int i = 0; i < kLogitBlock; ++i) passes[i] = logits[i] >= floor ? 1 : 0;
        int* ids = ids_.data();
        int count = count_;
        for (int first = 0; first < kLogitBlock; first += 8) {
            uint64_t any_passes;
            std::memcpy(&any_passes, passes + first, sizeof any_passes);
            if (!any_passes) continue;
            // Every id is written, and only one that passes is kept: a branch would mispredict.
            for (int i = first; i < first + 8; ++i) {
                ids[count] = index * kLogitBlock + i;
                count += passes[i];
            }
        }
        count_ = count;
    }

    void weigh_candidates() {
        for (int index = 0; index < count_; ++index) weights_[index] = logits_[ids_[index]];
        kernels_->weigh_logits(weights_.data(), count_, scale_);
    }

    // Makes candidates of the k largest logits, largest first. Of equal ones the lower ids stay.
    void gather_top_k(int k) {
        float floor = logit_at(kLowestScore);
        if (k <= blocks_) {
            // At least k tokens reach the k-th largest of the blocks' largest logits.
            sorted_.resize(k);
            std::partial_sort_copy(block_peaks_.begin(), block_peaks_.end(), sorted_.begin(),
                                   sorted_.end(), std::greater<>());
            floor = std::max(floor, sorted_.back());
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

    void gather_nucleus(double top_p) {
        const float tail = logit_at(std::log(kNegligible * (1 - top_p) / size_));
        const double needed = top_p * weigh_blocks(tail);
        for (const double score : {-7.0, -10.0, -13.0, kLowestScore}) {
            const float floor = logit_at(score);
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
            return int((reinterpret<uint32_t>(1.0f) - reinterpret<uint32_t>(weight)) >> 20);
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
                weights[index] = reinterpret<float>(reinterpret<uint32_t>(weights[index]) & mask);
        }
    }

    // Draws a block, and then a token within it.
    int draw_from_all(double quantile) {
        const float floor = logit_at(kLowestScore);
        double point = quantile * weigh_blocks(floor);
        count_ = 0;
        gather_block(locate(block_weights_.data(), blocks_, point), floor);
        weigh_candidates();
        return ids_[locate(weights_.data(), count_, point)];
    }

    const KernelTable* kernels_ = nullptr;
    const float* logits_ = nullptr;
    int size_ = 0;
    int blocks_ = 0;
    LogitScale scale_ = {};
    float last_block_[kLogitBlock] = {};  // a copy, padded with -infinity
    std::vector<float> block_peaks_;
    std::vector<float> block_weights_;

    // The candidates are the first count_ ids and weights.
    int count_ = 0;
    std::vector<int> ids_;
    std::vector<float> weights_;
    std::vector<float> sorted_;
};

}  // namespace

int sample_token(const KernelTable& kernels, const SamplingRow& row) {
    try {
        // Were the sampler itself thread-local, GCC would look its address up within the loops.
        static thread_local const auto sampler = std::make_unique<RowSampler>();
        return sampler->sample(kernels, row);
    } catch (const std::bad_alloc&) {
        return kNoToken;
    }
}

}  // namespace exlkit
