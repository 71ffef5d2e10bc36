// Causal attention over cache pages, one chunk of the context at a time.
//
// The query heads that share a kv head are the rows of one small matrix product, so a page is read
// once for all of them. Masked positions get a weight of exactly 0, which leaves a row's sums as
// they would be if it ran alone.
#pragma once

namespace exlkit {
namespace {

// Where a query row of the group lies in the output.
EXLKIT_INLINE float* head_in(Rows output, const QueryGroup& group, int row, int dim) {
    return output[group.row + row / group.heads] + (group.first_head + row % group.heads) * dim;
}

void write_output(Softmax softmax, const QueryGroup& group, int dim, Rows output) {
    for (int row = 0; row < group.rows(); ++row) {
        float* result = head_in(output, group, row, dim);
        const float inverse = 1 / softmax.total(row);
        for (int i = 0; i < dim; ++i) result[i] = softmax.mixed[row][i] * inverse;
    }
}

// A thread's working memory for one query group, which attention_scratch sizes.
struct Workspace {
    Softmax latest;
    Rows scores;
    RoundedRows queries, weights;
};

EXLKIT_INLINE Workspace lay_out(const Cache& cache, int rows, float* scratch) {
    const Softmax latest = softmax_at(cache, scratch, rows, 0);
    const Rows queries = latest.mixed.from(rows);
    const Rows scores{queries[rows], padded_stride(kChunkSize)};
    const Rows weights = scores.from(rows);
    float* steps = weights[rows];
    return {latest,
            scores,
            {reinterpret_cast<Multiplier*>(queries.data), queries.stride, steps},
            {reinterpret_cast<Multiplier*>(weights.data), weights.stride, steps + rows}};
}

// One chunk of a sequence's context, for one layer and kv head.
template <class T>
struct Chunk {
    const Cache& cache;
    const AttentionLayer& layer;
    const QueryGroup& group;
    int first_position;

    EXLKIT_INLINE int context_length() const { return group.position + group.tokens; }
    EXLKIT_INLINE int filled() const {
        return std::min(context_length() - first_position, kChunkSize);
    }
    EXLKIT_INLINE int slots_from(int offset) const {
        return std::min(filled() - offset, kPageSize);
    }
    // The page that holds the position at this offset. Past the end, it is the last page.
    EXLKIT_INLINE HeadPage<T> page_at(int offset) const {
        const int position = std::min(first_position + offset, context_length() - 1);
        return {cache, group.pages[position / kPageSize], layer.index, group.kv_head};
    }
};

// Memory would stand idle during a softmax, so about a sixth of the next chunk is fetched there.
// This is the number of each page's lines for one row, which is kept to a short burst.
EXLKIT_INLINE int lines_in_softmax(const Cache& cache, int rows) {
    constexpr int kMaxLines = 8;
    return std::min(int(cache.head_bytes() / kCacheLine) / (6 * rows), kMaxLines);
}

// The rest of the next chunk's two pages is fetched at the rate at which this one is multiplied.
template <class T>
EXLKIT_INLINE Prefetcher prefetcher_after(const Chunk<T>& chunk) {
    static_assert(kChunkSize == 2 * kPageSize);
    const Cache& cache = chunk.cache;
    const int strip_pairs = (cache.pairs() + cache.padded_dim() / 2) * (kChunkSize / kStrip);
    const int rows = chunk.group.rows();
    const int bytes = int(cache.head_bytes() - kCacheLine * rows * lines_in_softmax(cache, rows));
    return {{chunk.page_at(kChunkSize).keys, chunk.page_at(kChunkSize + kPageSize).keys},
            ceil_div(bytes, strip_pairs),
            rows};
}

template <class T>
EXLKIT_INLINE void score_keys(const Chunk<T>& chunk, const Workspace& work,
                              Prefetcher& prefetcher) {
    const int pairs = chunk.cache.pairs();
    for (int offset = 0; offset < chunk.filled(); offset += kPageSize) {
        const HeadPage<T> page = chunk.page_at(offset);
        const int strips = ceil_div(chunk.slots_from(offset), kStrip);
        const PairStrips<T> keys{page.keys, strips, pairs, pairs, page.key_steps};
        const PairProduct<T> product{keys, work.queries, work.scores.from(0, offset), false,
                                     prefetcher};
        multiply_in_tiles(product, chunk.group.rows());
    }
}

// Turns the scores into rounded weights, and notes each row's peak and total.
template <class T>
EXLKIT_INLINE void weigh_scores(const Chunk<T>& chunk, const Workspace& work, Softmax result,
                                Prefetcher& prefetcher) {
    const QueryGroup& group = chunk.group;
    const Rows scores = work.scores;
    const int count = round_up(chunk.filled(), kWeighedScores);
    for (int token = 0, row = 0; token < group.tokens; ++token) {
        const int position = group.position + token;
        const int first = chunk.layer.first_visible(position) - chunk.first_position;
        const int end = position + 1 - chunk.first_position;
        for (int head = 0; head < group.heads; ++head, ++row) {
            if (chunk.layer.soft_cap > 0)
                soft_cap(scores[row], count, kLog2E * chunk.layer.soft_cap);
            result.peak(row) = mask_scores(scores[row], count, first, end);
        }
    }

    float value_steps[kChunkSize];
    for (int offset = 0; offset < count; offset += kPageSize)
        std::copy_n(chunk.page_at(offset).value_steps, kPageSize, value_steps + offset);
    // An earlier sequence may have left a NaN in the slots past the end.
    for (int i = chunk.filled(); i < count; ++i) value_steps[i] = 0;

    // These are two loops, so that no row waits for the square root of its step.
    const int rows = group.rows();
    float* steps = work.weights.steps;
    const int lines = lines_in_softmax(chunk.cache, rows);
    for (int row = 0; row < rows; ++row) {
        prefetcher.fetch_lines(lines);
        result.total(row) = weigh(scores[row], count, result.peak(row), value_steps, steps[row]);
    }
    for (int row = 0; row < rows; ++row)
        round_to_step(scores[row], count, steps[row], work.weights[row]);
}

template <class T>
EXLKIT_INLINE void mix_values(const Chunk<T>& chunk, const Workspace& work, Rows mixed,
                              Prefetcher& prefetcher) {
    const int strips = chunk.cache.padded_dim() / kStrip;
    for (int offset = 0; offset < chunk.filled(); offset += kPageSize) {
        const int used_pairs = ceil_div(chunk.slots_from(offset), 2);
        const PairStrips<T> values{chunk.page_at(offset).values, strips, kPageSize / 2, used_pairs,
                                   nullptr};
        const PairProduct<T> product{values, work.weights.from(0, offset), mixed, offset > 0,
                                     prefetcher};
        multiply_in_tiles(product, chunk.group.rows());
    }
}

template <class T>
void attend_chunk(const Chunk<T>& chunk, const Workspace& work, Softmax result) {
    Prefetcher prefetcher = prefetcher_after(chunk);
    score_keys(chunk, work, prefetcher);
    weigh_scores(chunk, work, result, prefetcher);
    mix_values(chunk, work, result.mixed, prefetcher);
}

void round_queries(const Cache& cache, const AttentionLayer& layer, const QueryGroup& group,
                   const float* queries, float* scratch) {
    const Workspace work = lay_out(cache, group.rows(), scratch);
    for (int row = 0; row < group.rows(); ++row) {
        const PaddedHead query(cache, queries + row * cache.head_dim);
        work.queries.steps[row] =
            kLog2E * layer.scale * round_head(query, kCodeLength, work.queries[row]);
    }
}

void attend(const Cache& cache, const AttentionLayer& layer, const QueryGroup& group,
            int first_chunk, int end_chunk, ChunkResults results, float* softmaxes,
            float* scratch) {
    const int rows = group.rows();
    const Workspace work = lay_out(cache, rows, scratch);
    const Softmax merged = softmax_at(cache, softmaxes, rows, 0);
    const bool merges = results != ChunkResults::kApart;
    if (results == ChunkResults::kBegin) clear(merged, rows);
    for (int chunk = first_chunk; chunk < end_chunk; ++chunk) {
        const Softmax part =
            merges ? work.latest : softmax_at(cache, softmaxes, rows, chunk - first_chunk);
        if (cache.bits == 8) {
            attend_chunk<int8_t>({cache, layer, group, chunk * kChunkSize}, work, part);
        } else {
            attend_chunk<int16_t>({cache, layer, group, chunk * kChunkSize}, work, part);
        }
        if (merges) merge(merged, part, rows);
    }
}

void finish_attention(const Cache& cache, const QueryGroup& group, float* merged, float* parts,
                      int chunks, Rows output) {
    const int rows = group.rows();
    const Softmax whole = softmax_at(cache, merged, rows, 0);
    for (int chunk = 0; chunk < chunks; ++chunk)
        merge(whole, softmax_at(cache, parts, rows, chunk), rows);
    write_output(whole, group, cache.head_dim, output);
}

}  // namespace
}  // namespace exlkit
