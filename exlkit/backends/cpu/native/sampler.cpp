// LogitRow runs the passes over a whole row. This file works on the few likely tokens.
#include "sampler.h"

#include <functional>
#include <memory>
#include <new>
#include <vector>

#include "logit_row.h"

namespace exlkit {
namespace {

// Top-p leaves a far tail out of the total weight: at most this share of what it cuts off anyway.
constexpr double kNegligible = 0.0002;
// At first, top-p only estimates the weight of the blocks in which no token reaches this score.
constexpr double kEstimatedBelow = -8;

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

// Holds working memory, which is kept from one row to the next.
class RowSampler {
public:
    int sample(const KernelTable& kernels, const SamplingRow& row) {
        const bool has_top_k = row.top_k > 0 && row.top_k < row.size;
        const bool estimates_weights = row.temperature > 0 && !has_top_k && row.top_p < 1;
        if (!logits_.scan(kernels, row.logits, row.size, row.temperature, estimates_weights))
            return kNoToken;
        if (row.temperature == 0) return logits_.first_largest();
        ids_.resize(logits_.padded_size());
        weights_.resize(logits_.padded_size());

        if (has_top_k) {
            gather_top_k(row.top_k);
            if (row.top_p < 1) keep_nucleus(row.top_p * gathered_weight());
        } else if (row.top_p < 1) {
            const int token = draw_by_estimate(row);
            if (token != kNoToken) return token;
            const double tail = std::log(kNegligible * (1 - row.top_p) / row.size);
            gather_nucleus(row.top_p * logits_.weigh_blocks(logits_.logit_at(tail)));
        } else if (row.min_p > 0) {
            gather(logits_.logit_at(std::log(row.min_p) - 0.001));  // the exact test follows
        } else {
            return draw_from_all(row.quantile);
        }
        keep_min_p(float(row.min_p));
        double point = row.quantile * gathered_weight();
        return ids_[locate(weights_.data(), count_, point)];
    }

private:
    double gathered_weight() const { return sum_of(weights_.data(), count_); }
    void weigh_candidates() { logits_.weigh_tokens(ids_.data(), count_, weights_.data()); }

    // Makes candidates of the tokens whose logits reach `floor`, in the order of their ids.
    void gather(float floor) {
        count_ = logits_.select(floor, ids_.data());
        weigh_candidates();
    }

    // Makes candidates of the k largest logits, largest first. Of equal ones the lower ids stay.
    void gather_top_k(int k) {
        const int selected = logits_.select(logits_.floor_of_largest(k), ids_.data());
        const auto comes_first = [&](int a, int b) {
            return logits_[a] > logits_[b] || (logits_[a] == logits_[b] && a < b);
        };
        count_ = std::min(k, selected);
        std::partial_sort(ids_.begin(), ids_.begin() + count_, ids_.begin() + selected,
                          comes_first);
        weigh_candidates();
    }

    // Draws with top-p from bounds on the row's total weight. Returns kNoToken unless they prove
    // which token the exact total would give.
    int draw_by_estimate(const SamplingRow& row) {
        const float floor = logits_.logit_at(kEstimatedBelow);
        const double estimated = logits_.estimate_below(floor);
        const double exact = logits_.weigh_blocks(floor);
        // The bounds must also hold the total that leaves the negligible tail out.
        const double least_rest = kLeastOfEstimate * estimated - kNegligible * (1 - row.top_p);
        const double least_needed = row.top_p * (exact + std::max(least_rest, 0.0));
        const double most_needed = row.top_p * (exact + kMostOfEstimate * estimated);

        // These tokens are in the nucleus for certain. Any others weigh at most `doubt` together,
        // since the last of them overshoots by less than the smallest weight so far.
        const float smallest = gather_nucleus(least_needed);
        const double certain = gathered_weight();
        const double doubt = certain >= most_needed ? 0 : most_needed + smallest - certain;

        // The point moves furthest back among the certain tokens if all the others come before it,
        // and it is `doubt` further on if they all come after.
        keep_min_p(float(row.min_p));
        double point = row.quantile * gathered_weight() - (1 - row.quantile) * doubt;
        if (point <= 0) return kNoToken;
        const int index = locate(weights_.data(), count_, point);
        return point + doubt <= weights_[index] ? ids_[index] : kNoToken;
    }

    // Makes candidates of the nucleus, and returns what keep_nucleus returns.
    float gather_nucleus(double needed) {
        for (const double score : {-7.0, -10.0, -13.0, kLowestScore}) {
            gather(logits_.logit_at(score));
            if (gathered_weight() >= needed) break;
        }
        return keep_nucleus(needed);
    }

    void keep_min_p(float min_p) {
        for (int index = 0; index < count_; ++index)
            weights_[index] = weights_[index] >= min_p ? weights_[index] : 0;
    }

    // Zeroes all but the fewest largest candidates that weigh `needed`. Of equal ones the first
    // stay. Returns the smallest weight that is left, or 0 if all together weigh too little.
    float keep_nucleus(double needed) {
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
        if (bucket == kBuckets) return 0;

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
        return smallest;
    }

    // Draws a block, and then a token within it.
    int draw_from_all(double quantile) {
        const float floor = logits_.logit_at(kLowestScore);
        double point = quantile * logits_.weigh_blocks(floor);
        const int block = locate(logits_.block_weights(), logits_.blocks(), point);
        count_ = logits_.select_in_block(block, floor, ids_.data());
        weigh_candidates();
        return ids_[locate(weights_.data(), count_, point)];
    }

    LogitRow logits_;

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
