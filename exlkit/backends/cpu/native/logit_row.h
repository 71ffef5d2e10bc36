// One row of logits, cut into blocks of kLogitBlock. One pass finds each block's largest logit, by
// which the later passes skip most blocks. kernels/logits.h holds their loops.
#pragma once

#include <vector>

#include "kernel_table.h"

namespace exlkit {

// Below this score a token's weight would not be a normal float, and counts as 0.
constexpr double kLowestScore = -87;

double sum_of(const float* weights, int count);

// It holds working memory, which is kept from one row to the next.
class LogitRow {
public:
    // Starts on a row, and returns whether it can be sampled. The logits must outlive their use.
    bool scan(const KernelTable&, const float* logits, int size, double temperature,
              bool estimates_weights);

    float operator[](int id) const { return logits_[id]; }
    int blocks() const { return blocks_; }
    // Arrays that this class fills need room for this many.
    size_t padded_size() const { return size_t(blocks_) * kLogitBlock; }

    int first_largest() const;
    // The logit whose score is max(score, kLowestScore). It is finite, so no masked one reaches it.
    float logit_at(double score) const;
    // A logit that at least k tokens reach, or else the one at kLowestScore.
    float floor_of_largest(int k);

    // The estimated weight of the blocks that do not reach `floor`. The scan must have estimated
    // the weights, and weigh_blocks not have replaced them.
    double estimate_below(float floor);
    // Finds the weight of each block that reaches `floor`, and returns their total. The others get
    // 0.
    double weigh_blocks(float floor);
    const float* block_weights() const { return block_weights_.data(); }

    // These list in order the tokens whose logits reach `floor`, and return how many there are.
    int select(float floor, int* ids);
    int select_in_block(int block, float floor, int* ids) const;
    void weigh_tokens(const int* ids, int count, float* weights) const;

private:
    const float* block_at(int block) const;
    int select_blocks(float floor);

    const KernelTable* kernels_ = nullptr;
    const float* logits_ = nullptr;
    int size_ = 0;
    int blocks_ = 0;
    LogitScale scale_ = {};
    float last_block_[kLogitBlock] = {};  // a copy, padded with -infinity

    // These have an entry for each block, and are padded as the logits are.
    std::vector<float> block_peaks_;
    std::vector<float> block_weights_;
    std::vector<float> scratch_;
    std::vector<int> selected_blocks_;
};

}  // namespace exlkit
