// Causal attention over cache pages, with an online softmax.
//
// The query heads that share a kv head are the rows of one small matrix product, so a page is read
// once for all of them. Masked positions get a weight of exactly 0, which leaves a row's sums as
// they would be if it ran alone.
#pragma once

namespace exlkit {
namespace {

constexpr float kMasked = -std::numeric_limits<float>::infinity();

// Turns one page of a row's scores into weights, of which slots [first, last] are visible.
// `totals` holds the softmax denominator so far, a part in each lane.
EXLKIT_INLINE void weigh_page(float* scores, int first, int last, float& peak, float* totals,
                              float* mixed, int padded_dim) {
    if (first > last) {
        std::memset(scores, 0, sizeof(float) * kPageSize);
        return;
    }
    for (int slot = 0; slot < first; ++slot) scores[slot] = kMasked;
    for (int slot = last + 1; slot < kPageSize; ++slot) scores[slot] = kMasked;
    Floats peaks = load(scores), total = load(totals);
    for (int slot = kLanes; slot < kPageSize; slot += kLanes) peaks = larger(peaks, load(scores + slot));
    const float page_peak = max_lane(peaks);
    if (page_peak > peak) {
        const Floats fade = exponential(splat(peak - page_peak));
        for (int i = 0; i < padded_dim; i += kLanes) store(mixed + i, mul(load(mixed + i), fade));
        total = mul(total, fade);
        peak = page_peak;
    }
    for (int slot = 0; slot < kPageSize; slot += kLanes) {
        const Floats weights = exponential(subtract(load(scores + slot), splat(peak)));
        store(scores + slot, weights);
        total = add(total, weights);
    }
    store(totals, total);
}

void attend(const Cache& cache, int layer, int window, const AttentionTask& task, Rows queries,
            Rows output, float* scratch) {
    const int dim = cache.head_dim, padded = cache.padded_dim(), rows = task.tokens * task.heads;
    const Rows scaled{scratch, size_t(padded)}, mixed{scaled[rows], size_t(padded)};
    const Rows totals{mixed[rows], kLanes}, scores{totals[rows], kPageSize};
    float peaks[kAttentionRows];
    const float factor = 1 / std::sqrt(float(dim));
    for (int row = 0; row < rows; ++row) {
        const float* query = queries[task.row + row / task.heads] + (task.first_head + row % task.heads) * dim;
        for (int i = 0; i < dim; ++i) scaled[row][i] = query[i] * factor;
        peaks[row] = kMasked;
    }
    std::memset(mixed.data, 0, sizeof(float) * rows * (padded + kLanes));

    const int reach = window > 0 ? window - 1 : task.position + task.tokens;
    const int last_page = (task.position + task.tokens - 1) / kPageSize;
    for (int index = std::max(task.position - reach, 0) / kPageSize; index <= last_page; ++index) {
        const int base = index * kPageSize, filled = std::min(task.position + task.tokens - base, kPageSize);
        const Half* keys = cache.keys(task.pages[index], layer, task.kv_head);
        const Half* values = cache.values(task.pages[index], layer, task.kv_head);
        const Half* next_keys = cache.keys(task.pages[std::min(index + 1, last_page)], layer, task.kv_head);

        // The values are fetched while the keys are multiplied, and the next keys during the values.
        std::memset(scores.data, 0, sizeof(float) * rows * kPageSize);
        for (int slot = 0; slot < filled; slot += kStrip) {
            add_product(keys + cache.key_index(slot, 0), dim, scaled, rows, scores.from(0, slot),
                        (values - keys) * ptrdiff_t(sizeof(Half)));
        }
        for (int token = 0, row = 0; token < task.tokens; ++token) {
            const int own = task.position + token - base;
            for (int head = 0; head < task.heads; ++head, ++row) {
                weigh_page(scores[row], own > reach ? own - reach : 0, std::min(own, kPageSize - 1),
                           peaks[row], totals[row], mixed[row], padded);
            }
        }
        for (int i = 0; i < padded; i += kStrip) {
            add_product(values + Cache::value_index(0, i), filled, scores, rows, mixed.from(0, i),
                        (next_keys - values) * ptrdiff_t(sizeof(Half)));
        }
    }

    for (int row = 0; row < rows; ++row) {
        float* result = output[task.row + row / task.heads] + (task.first_head + row % task.heads) * dim;
        const float inverse = 1 / sum_lanes(load(totals[row]));
        for (int i = 0; i < dim; ++i) result[i] = mixed[row][i] * inverse;
    }
}

}  // namespace
}  // namespace exlkit
