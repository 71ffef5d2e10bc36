// Draws a token from a row of logits, without sorting the vocabulary or storing its weights.
//
// generation/candidates.py does the same in NumPy. Both lay the surviving tokens out in the same
// order and spend one random number, so that a seed gives the same tokens with either.
#pragma once

#include "kernel_table.h"

namespace exlkit {

struct SamplingRow {
    const float* logits;
    int size;
    double temperature;  // 0 takes the largest logit
    int top_k;           // 0 keeps every token
    double top_p;
    double min_p;
    double quantile;  // the random number, above 0 and at most 1
};

// Returned for a row that holds NaN or +infinity, or nothing but -infinity, and if memory runs out.
// A row whose sum overflows may get it too.
constexpr int kNoToken = -1;

// Applies temperature, top-k, top-p and min-p, in that order. Any thread may call it. It does not
// throw.
int sample_token(const KernelTable&, const SamplingRow& row);

}  // namespace exlkit
