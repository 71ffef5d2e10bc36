#include "logit_row.h"

#include <functional>
#include <numeric>

namespace exlkit {
namespace {

constexpr float kMasked = -std::numeric_limits<float>::infinity();

}  // namespace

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

bool LogitRow::scan(const KernelTable& kernels, const float* logits, int size, double temperature,
                    bool estimates_weights) {
    kernels_ = &kernels;
    logits_ = logits;
    size_ = size;
    blocks_ = ceil_div(size, kLogitBlock);
    scale_.inverse_temperature = temperature > 0 ? float(1 / temperature) : 1;

    const size_t padded_blocks = round_up(blocks_, kLogitBlock);
    block_peaks_.resize(padded_blocks);
    block_weights_.resize(padded_blocks);
    scratch_.resize(padded_blocks);
    selected_blocks_.resize(padded_blocks);
    std::fill(block_peaks_.begin() + blocks_, block_peaks_.end(), kMasked);
    const int last = blocks_ - 1;
    std::fill_n(last_block_, kLogitBlock, kMasked);
    std::copy(logits + last * kLogitBlock, logits + size, last_block_);

    const auto scan_blocks = [&](int first, int count) {
        float* peaks = &block_peaks_[first];
        if (!estimates_weights) return kernels.find_block_peaks(block_at(first), count, peaks);
        return kernels.estimate_blocks(block_at(first), count, scale_.inverse_temperature, peaks,
                                       &block_weights_[first]);
    };
    const float peak = scan_blocks(0, last), last_peak = scan_blocks(last, 1);
    if (std::isnan(peak) || std::isnan(last_peak)) return false;
    scale_.peak = std::max(peak, last_peak);
    return std::isfinite(scale_.peak);
}

int LogitRow::first_largest() const {
    const auto block = std::find(block_peaks_.begin(), block_peaks_.end(), scale_.peak);
    const float* first = logits_ + (block - block_peaks_.begin()) * kLogitBlock;
    return int(std::find(first, logits_ + size_, scale_.peak) - logits_);
}

float LogitRow::logit_at(double score) const {
    const double logit = scale_.peak + std::max(score, kLowestScore) / scale_.inverse_temperature;
    return float(std::max<double>(logit, std::numeric_limits<float>::lowest()));
}

float LogitRow::floor_of_largest(int k) {
    const float lowest = logit_at(kLowestScore);
    if (k > blocks_) return lowest;
    // At least k tokens reach the k-th largest of the blocks' largest logits.
    std::partial_sort_copy(block_peaks_.begin(), block_peaks_.end(), scratch_.begin(),
                           scratch_.begin() + k, std::greater<>());
    return std::max(lowest, scratch_[k - 1]);
}

double LogitRow::estimate_below(float floor) {
    // Each estimate counts its own block's peak as 1, and so it is scaled by that peak's weight.
    const float* peaks = block_peaks_.data();
    const float* estimates = block_weights_.data();
    float* weights = scratch_.data();
    std::copy_n(peaks, blocks_, weights);
    kernels_->weigh_logits(weights, blocks_, scale_);
    for (int block = 0, end = blocks_; block < end; ++block) weights[block] *= estimates[block];
    for (int index = 0, count = select_blocks(floor); index < count; ++index)
        weights[selected_blocks_[index]] = 0;
    return sum_of(weights, blocks_);
}

double LogitRow::weigh_blocks(float floor) {
    std::fill_n(block_weights_.begin(), blocks_, 0.0f);
    double total = 0;
    for (int index = 0, count = select_blocks(floor); index < count; ++index) {
        const int block = selected_blocks_[index];
        block_weights_[block] = kernels_->weigh_block(block_at(block), scale_);
        total += block_weights_[block];
    }
    return total;
}

int LogitRow::select(float floor, int* ids) {
    int selected = 0;
    for (int index = 0, count = select_blocks(floor); index < count; ++index)
        selected += select_in_block(selected_blocks_[index], floor, ids + selected);
    return selected;
}

int LogitRow::select_in_block(int block, float floor, int* ids) const {
    return kernels_->select_logits(block_at(block), kLogitBlock, floor, block * kLogitBlock, ids);
}

void LogitRow::weigh_tokens(const int* ids, int count, float* weights) const {
    for (int index = 0; index < count; ++index) weights[index] = logits_[ids[index]];
    kernels_->weigh_logits(weights, count, scale_);
}

const float* LogitRow::block_at(int block) const {
    return block + 1 < blocks_ ? logits_ + block * kLogitBlock : last_block_;
}

int LogitRow::select_blocks(float floor) {
    return kernels_->select_logits(block_peaks_.data(), blocks_, floor, 0, selected_blocks_.data());
}

}  // namespace exlkit
