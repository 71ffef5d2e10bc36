#include "attention.h"

#include "require.h"

namespace exlkit {
namespace {

constexpr int kMaxPosition = 1 << 28;
// A context is split until each thread has about this many tasks, so that stealing can even them
// out.
constexpr int kTasksPerThread = 8;
// Past this many floats of chunk results, only groups that exceed a thread's share are still split.
// There are fewer of those than threads.
constexpr size_t kMaxPartFloats = 16 << 20;

// One pass of a Hadamard transform. Putting the sums and the differences into separate halves makes
// neighbours of the next pass's partners, so every pass is this one loop, which compilers
// vectorise.
void combine_neighbours(const float* __restrict from, float* __restrict to, size_t half) {
    for (size_t i = 0; i < half; ++i) {
        to[i] = from[2 * i] + from[2 * i + 1];
        to[half + i] = from[2 * i] - from[2 * i + 1];
    }
}

// Multiplies a head by a Hadamard matrix, in pieces of `size`, which is a power of two. Doing so to
// both a query and a key multiplies their product by `size` and changes nothing else, but it
// spreads the few huge values of a key over all of it, so that 8 bits lose less.
void spread(float* head, int dim, int size, float factor) {
    float spare[kMaxHeadDim];
    float *from = head, *to = spare;
    for (int done = 1; done < size; done *= 2, std::swap(from, to)) {
        for (int first = 0; first < dim; first += size)
            combine_neighbours(from + first, to + first, size / 2);
    }
    for (int i = 0; i < dim; ++i) head[i] = from[i] * factor;
}

}  // namespace

Attention::Attention(Runtime& runtime, Shape shape)
    : runtime_(runtime), heads_(shape.heads), cache_{shape.pages,      shape.layers,
                                                     shape.kv_heads,   shape.head_dim,
                                                     shape.cache_bits, runtime.kernels.strip_width,
                                                     nullptr} {
    require(shape.pages > 0 && shape.pages <= kMaxPosition / kPageSize,
            "the page count is out of range");
    require(shape.layers > 0 && shape.layers <= 1024, "there must be from 1 to 1024 layers");
    require(shape.kv_heads > 0 && shape.heads > 0 && shape.heads <= 1024 &&
                shape.heads % shape.kv_heads == 0,
            "there must be at most 1024 heads, and a whole number for each kv head");
    require(shape.head_dim > 0 && shape.head_dim <= kMaxHeadDim, "head_dim must be from 1 to 1024");
    require(shape.cache_bits == 16 || shape.cache_bits == 8, "the cache must have 16 or 8 bits");
    cache_.data = allocate(cache_.bytes());
    rounded_.resize(runtime.pool.size());
}

int Attention::add_rope(std::vector<double> inverse_frequencies, double factor, bool interleaved) {
    require(2 * inverse_frequencies.size() <= size_t(cache_.head_dim),
            "more dimensions rotate than a head has");
    ropes_.push_back({std::move(inverse_frequencies), factor, interleaved, {}});
    return int(ropes_.size()) - 1;
}

void Attention::check(const AttentionLayer& layer) const {
    require(layer.index >= 0 && layer.index < cache_.layers, "the layer is out of range");
    require(layer.window >= 0 && layer.soft_cap >= 0, "a window or a cap is negative");
    require(layer.rope >= -1 && layer.rope < int(ropes_.size()), "there is no such RoPE table");
}

void Attention::begin(const std::vector<Span>& spans, Positions positions) {
    slots_.clear();
    for (const Span& span : spans) {
        require(span.start >= 0 && span.start <= kMaxPosition, "a span's start is out of range");
        require(size_t(span.start) + span.tokens <= span.pages.size() * kPageSize,
                "a span runs past its pages");
        for (const int page : span.pages)
            require(page >= 0 && page < cache_.pages, "a page is out of range");
        for (int position = span.start; position < span.start + span.tokens; ++position) {
            slots_.push_back({position, span.pages[position / kPageSize]});
        }
    }
    for (Rope& rope : ropes_) fill_turns(rope, positions);
    plan_groups(spans);
}

void Attention::fill_turns(Rope& rope, Positions positions) {
    const size_t pairs = rope.pairs();
    require(!positions.values || positions.pairs == rope.pairs(),
            "positions need one column for each pair");
    rope.turns.resize(slots_.size() * 2 * pairs);
    for (size_t row = 0; row < slots_.size(); ++row) {
        float* turns = rope.turns.data() + row * 2 * pairs;
        for (size_t pair = 0; pair < pairs; ++pair) {
            const int position =
                positions.values ? positions.values[row * pairs + pair] : slots_[row].position;
            const double angle = position * rope.inverse_frequencies[pair];
            turns[pair] = float(rope.factor * std::cos(angle));
            turns[pairs + pair] = float(rope.factor * std::sin(angle));
        }
    }
}

void Attention::plan_groups(const std::vector<Span>& spans) {
    const int sharing = heads_ / cache_.kv_heads;
    const int heads_per_group = std::min(sharing, kAttentionRows);
    const int tokens_per_group = kAttentionRows / heads_per_group;
    groups_.clear();
    for (int kv_head = 0; kv_head < cache_.kv_heads; ++kv_head) {
        int row = 0;
        for (const Span& span : spans) {
            for (int token = 0; token < span.tokens; token += tokens_per_group) {
                const int tokens = std::min(tokens_per_group, span.tokens - token);
                for (int head = 0; head < sharing; head += heads_per_group) {
                    const int heads = std::min(heads_per_group, sharing - head);
                    groups_.emplace_back().queries = {
                        row + token, span.start + token, tokens, kv_head, kv_head * sharing + head,
                        heads,       span.pages.data()};
                }
            }
            row += span.tokens;
        }
    }
    const bool has_single_tokens = slots_.size() == spans.size();
    tasks_store_ = has_single_tokens && heads_per_group == sharing;
    if (progress_.size() < groups_.size()) progress_ = std::vector<Progress>(groups_.size());
}

// Cuts the context of any group that would be too large a share of the work for one task.
void Attention::plan_tasks(const AttentionLayer& layer) {
    int64_t work = 0;
    for (Group& group : groups_) {
        const QueryGroup& queries = group.queries;
        group.first_chunk = layer.first_visible(queries.position) / kChunkSize;
        group.end_chunk = ceil_div(queries.position + queries.tokens, kChunkSize);
        work += group.work();
    }
    const int threads = runtime_.pool.size();
    const int64_t work_per_task = threads == 1 ? work : work / (threads * kTasksPerThread);

    tasks_.clear();
    size_t part_floats = 0;
    for (int index = 0; index < int(groups_.size()); ++index) {
        Group& group = groups_[index];
        const size_t floats = softmax_stride(cache_) * group.queries.rows() * group.chunks();
        int step =
            int(std::clamp<int64_t>(work_per_task / group.queries.rows(), 1, group.chunks()));
        const bool fits_one_share = group.work() * threads <= work;
        if (fits_one_share && part_floats + floats > kMaxPartFloats) step = group.chunks();
        group.tasks = ceil_div(group.chunks(), step);
        group.parts_offset = part_floats;
        if (group.tasks > 1) {
            part_floats += floats;
            progress_[index].tasks_done.store(0, std::memory_order_relaxed);
            progress_[index].merged_end.store(group.first_chunk, std::memory_order_relaxed);
        }
        for (int chunk = group.first_chunk; chunk < group.end_chunk; chunk += step) {
            tasks_.push_back({index, chunk, std::min(chunk + step, group.end_chunk)});
        }
    }
    grow(parts_, part_floats);
}

// Rotates a query or a key by its row's position. For an 8-bit cache it then spreads the head, and
// `is_query` takes the transform's factor out of the scores again.
void Attention::transform(const AttentionLayer& layer, int row, float* head, bool is_query) const {
    if (layer.rope >= 0) {
        const Rope& rope = ropes_[layer.rope];
        const float* turns = rope.turns.data() + size_t(row) * 2 * rope.pairs();
        runtime_.kernels.rotate(head, turns, rope.pairs(), rope.interleaved);
    }
    if (cache_.bits == 8) {
        const int dim = cache_.head_dim;
        const int size = dim & -dim;  // the largest power of two that divides it
        spread(head, dim, size, is_query ? 1.0f / float(size) : 1);
    }
}

// Puts one row's key and value for one kv head into the cache.
void Attention::store(const AttentionLayer& layer, const Buffers& buffers, int row, int kv_head) {
    const int dim = cache_.head_dim;
    float key[kMaxHeadDim];
    std::copy_n(buffers.keys[row] + kv_head * dim, dim, key);
    transform(layer, row, key, false);
    const Slot slot = slots_[row];
    runtime_.kernels.store_position(cache_, slot.page, layer.index, kv_head,
                                    slot.position % kPageSize, key,
                                    buffers.values[row] + kv_head * dim);
}

void Attention::store_all(const AttentionLayer& layer, const Buffers& buffers) {
    const int rows = int(slots_.size());
    // A key is a column of its strip, so storing it touches as much memory as the whole strip.
    const size_t item_bytes =
        cache_.head_dim * (2 * sizeof(float) + cache_.strip_width * cache_.bits / 8);
    // Items go by kv head first, because neighbouring rows write to the same cache lines.
    runtime_.for_each("store", cache_.kv_heads * rows, item_bytes,
                      [&](int item) { store(layer, buffers, item % rows, item / rows); });
}

// Fills `transformed`, which is [token][head][dim], with a group's queries.
void Attention::gather_queries(const AttentionLayer& layer, const QueryGroup& group, Rows queries,
                               float* transformed) const {
    const int dim = cache_.head_dim;
    for (int row = group.row; row < group.row + group.tokens; ++row) {
        std::copy_n(queries[row] + group.first_head * dim, group.heads * dim, transformed);
        for (int head = 0; head < group.heads; ++head, transformed += dim)
            transform(layer, row, transformed, true);
    }
}

void Attention::run_task(const AttentionLayer& layer, const Buffers& buffers, Task task,
                         int thread) {
    const KernelTable& kernels = runtime_.kernels;
    const Group& group = groups_[task.group];
    if (tasks_store_ && task.end_chunk == group.end_chunk)
        store(layer, buffers, group.queries.row, group.queries.kv_head);
    float* scratch = runtime_.scratch(thread);
    // This holds the queries until they are rounded, and then a whole group's merged softmax.
    float* spare = scratch + attention_scratch(cache_);
    RoundedGroup& rounded = rounded_[thread];
    if (rounded.run != runs_ || rounded.group != task.group) {
        gather_queries(layer, group.queries, buffers.queries, spare);
        kernels.round_queries(cache_, layer, group.queries, spare, scratch);
        rounded = {runs_, task.group};
    }

    if (group.tasks > 1) return attend_to_part(layer, task, buffers.output, scratch);
    kernels.attend(cache_, layer, group.queries, task.first_chunk, task.end_chunk,
                   ChunkResults::kBegin, spare, scratch);
    kernels.finish_attention(cache_, group.queries, spare, nullptr, 0, buffers.output);
}

// Runs one task of a split group. If all the chunks before its own are merged, it merges those too.
// So a thread that goes through a context in order leaves no parts for the end.
void Attention::attend_to_part(const AttentionLayer& layer, Task task, Rows output,
                               float* scratch) {
    const KernelTable& kernels = runtime_.kernels;
    const Group& group = groups_[task.group];
    Progress& progress = progress_[task.group];
    float* merged = parts_.data() + group.parts_offset;
    const auto part_of = [&](int chunk) {
        return merged + softmax_stride(cache_) * group.queries.rows() * (chunk - group.first_chunk);
    };
    const auto attend = [&](ChunkResults results, float* softmaxes) {
        kernels.attend(cache_, layer, group.queries, task.first_chunk, task.end_chunk, results,
                       softmaxes, scratch);
    };

    if (progress.merged_end == task.first_chunk) {
        const bool is_first = task.first_chunk == group.first_chunk;
        attend(is_first ? ChunkResults::kBegin : ChunkResults::kExtend, merged);
        progress.merged_end = task.end_chunk;
    } else {
        attend(ChunkResults::kApart, part_of(task.first_chunk));
    }
    // Whichever thread finishes a group's last task merges the rest, which saves a barrier.
    if (++progress.tasks_done == group.tasks) {
        const int first_left = progress.merged_end;
        kernels.finish_attention(cache_, group.queries, merged, part_of(first_left),
                                 group.end_chunk - first_left, output);
    }
}

void Attention::run(const AttentionLayer& layer, const Buffers& buffers) {
    if (!tasks_store_) store_all(layer, buffers);
    plan_tasks(layer);
    int least_chunks = std::numeric_limits<int>::max();
    for (const Group& group : groups_)
        least_chunks = std::min(least_chunks, ceil_div(group.chunks(), group.tasks));
    const size_t least_bytes = cache_.head_bytes() * (kChunkSize / kPageSize) * least_chunks;

    runtime_.reserve_scratch(attention_scratch(cache_) + kAttentionRows * softmax_stride(cache_));
    ++runs_;
    runtime_.run({"attend", int(tasks_.size()), least_bytes},
                 [&](int index, int thread) { run_task(layer, buffers, tasks_[index], thread); });
}

void Attention::copy(int source, int target) {
    require(source >= 0 && source < cache_.pages && target >= 0 && target < cache_.pages,
            "a page is out of range");
    if (source == target) return;
    uint8_t* pages = cache_.data.get();
    const size_t bytes = cache_.page_bytes();
    std::copy_n(pages + source * bytes, bytes, pages + target * bytes);
}

}  // namespace exlkit
