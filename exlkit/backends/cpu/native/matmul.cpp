#include "matmul.h"

#include "runtime.h"

namespace exlkit {
namespace {

// Neighbouring rows share cache lines once they are quantised, so a task takes several if it can.
constexpr int kMaxQuantizeRows = 8;
// What a waiting thread prefetches must stay in its L2 cache, of which this is half on Zen 3.
constexpr size_t kMaxReadAhead = 256 << 10;

// Asks for the lines that some results will go to. Another core has usually read them last, and
// without this each store would wait in turn for its line.
void prefetch_for_writing(Rows output, int rows, int columns) {
    for (int row = 0; row < rows; ++row) {
        for (int column = 0; column < columns; column += kCacheLine / sizeof(float)) {
#if defined(__GNUC__) && defined(__x86_64__)
            // The builtin would be a plain prefetch, unless the whole build required PREFETCHW.
            // Intel's cores before Broadwell do not advertise it, and ignore it.
            __asm__ volatile("prefetchw %0" : : "m"(output[row][column]));
#elif defined(__GNUC__)
            __builtin_prefetch(output[row] + column, 1);
#endif
        }
    }
}

const LowRankUpdate* update_for(const Matrix& matrix, int adapter) {
    if (adapter < 0 || size_t(adapter) >= matrix.updates.size()) return nullptr;
    const LowRankUpdate& update = matrix.updates[adapter];
    return update.down ? &update : nullptr;
}

StripTasks tasks_of(const Product& product, int rows) {
    const size_t gate_bytes = product.gate ? product.gate->strip_bytes : 0;
    return {product.matrix->strips(), product.matrix->strip_bytes + gate_bytes, rows};
}

// The start of each bank's part of these strips. Float weights are a single place.
Reads start_of_strips(const Matrix& matrix, int first, int end) {
    Reads reads;
    size_t stride = matrix.strip_bytes;
    if (matrix.storage == Storage::kQuantized) {
        stride = matrix.blocks[0].stride;
        // The first blocks were dealt one to each bank.
        for (int bank = 0; bank < matrix.banks_per_half && reads.count < Reads::kMaxCount; ++bank) {
            const uint8_t* first_half = matrix.data.get() + matrix.blocks[bank].in_strip(first);
            reads.starts[reads.count++] = first_half;
            reads.starts[reads.count++] = first_half + matrix.half_distance;
        }
    } else {
        reads.starts[reads.count++] = matrix.float_strip(first);
    }
    reads.bytes_each = std::min((end - first) * stride, kMaxReadAhead / reads.count);
    return reads;
}

}  // namespace

std::vector<Reads> first_reads(const std::vector<Product>& products, int threads) {
    int tasks = 0;
    for (const Product& product : products) tasks += tasks_of(product, 1).count();
    std::vector<Reads> reads(threads);
    for (int thread = 0; thread < threads; ++thread) {
        auto [first, end] = ThreadPool::share_of(tasks, thread, threads);
        for (const Product& product : products) {
            const StripTasks own = tasks_of(product, 1);
            if (first < own.count()) {
                const StripTasks::Run run = own.run_from(first, end);
                reads[thread] = start_of_strips(*product.matrix, run.first_strip, run.end_strip);
                break;
            }
            first -= own.count();
            end -= own.count();
        }
    }
    return reads;
}

bool Matmul::Activations::holds(const InputLayout& wanted, const Product& product) const {
    if (layout != &wanted || rows != product.rows || input[0] != product.input[0]) return false;
    return rows == 1 || input.picked == product.input.picked;
}

void Matmul::Activations::resize(const InputLayout& wanted, const Product& product) {
    layout = &wanted;
    input = product.input;
    rows = product.rows;
    grow(blocks, size_t(rows) * wanted.blocks());
    grow(residues, size_t(rows) * max_residues(wanted.blocks()));
    grow(residue_counts, rows);
}

ActivationBatch Matmul::Activations::batch(int first_row) {
    return {std::min(kBatchRows, rows - first_row), &blocks[size_t(first_row) * layout->blocks()],
            &residues[size_t(first_row) * max_residues(layout->blocks())],
            &residue_counts[first_row]};
}

void Matmul::run(Runtime& runtime, const std::vector<Product>& products, const Reads* next_reads) {
    plans_.clear();
    adapted_.clear();
    quantize_tasks_.clear();
    down_tasks_.clear();
    activations_used_ = 0;
    low_rank_used_ = 0;
    int first_task = 0;
    for (const Product& product : products) {
        const Operand matrix = plan_operand(runtime, product, product.matrix);
        const Operand gate = plan_operand(runtime, product, product.gate);
        plans_.push_back({matrix, gate, tasks_of(product, product.rows), first_task});
        first_task += plans_.back().tasks.count();
    }
    grow(low_rank_, low_rank_used_);
    prepare_inputs(runtime);
    multiply(runtime, products, next_reads);
}

Matmul::Operand Matmul::plan_operand(Runtime& runtime, const Product& product,
                                     const Matrix* matrix) {
    Operand operand;
    if (!matrix || product.rows == 0) return operand;
    operand.matrix = matrix;
    if (matrix->storage == Storage::kQuantized)
        operand.activations = plan_activations(runtime, product, *matrix->layout);
    operand.first_adapted = int(adapted_.size());
    if (product.adapters) plan_adapters(product, *matrix);
    operand.end_adapted = int(adapted_.size());
    return operand;
}

int Matmul::plan_activations(Runtime& runtime, const Product& product, const InputLayout& layout) {
    for (int index = activations_used_ - 1; index >= 0; --index) {
        if (activations_[index].holds(layout, product)) return index;
    }
    const int index = activations_used_++;
    grow(activations_, activations_used_);
    activations_[index].resize(layout, product);
    runtime.reserve_scratch(quantize_scratch(layout));
    const int step = std::clamp(product.rows / runtime.pool.size(), 1, kMaxQuantizeRows);
    for (int row = 0; row < product.rows; row += step) {
        quantize_tasks_.push_back({index, row, std::min(row + step, product.rows)});
    }
    return index;
}

void Matmul::plan_adapters(const Product& product, const Matrix& matrix) {
    for (int row = 0, end; row < product.rows; row = end) {
        const int adapter = product.adapters[row];
        end = row + 1;
        while (end < product.rows && end % kBatchRows != 0 && product.adapters[end] == adapter)
            ++end;
        const LowRankUpdate* update = update_for(matrix, adapter);
        if (!update) continue;
        for (int strip = 0; strip < update->down->strips(); ++strip)
            down_tasks_.push_back({int(adapted_.size()), strip});
        adapted_.push_back({update, product.input.from(row), row, end - row, low_rank_used_});
        low_rank_used_ += (end - row) * padded_stride(update->down->outputs);
    }
}

Rows Matmul::low_rank(const AdaptedRows& adapted) {
    return {&low_rank_[adapted.offset], padded_stride(adapted.update->down->outputs)};
}

void Matmul::prepare_inputs(Runtime& runtime) {
    const KernelTable& kernels = runtime.kernels;
    size_t least_bytes = SIZE_MAX;
    for (const DownTask& task : down_tasks_) {
        least_bytes = std::min(least_bytes, adapted_[task.adapted].update->down->strip_bytes);
    }
    for (const QuantizeTask& task : quantize_tasks_) {
        const size_t row_bytes =
            sizeof(float) * kBlock * activations_[task.activations].layout->blocks();
        least_bytes = std::min(least_bytes, row_bytes * (task.end_row - task.first_row));
    }
    const int downs = int(down_tasks_.size());
    runtime.run(
        {"prepare", downs + int(quantize_tasks_.size()), least_bytes}, [&](int index, int thread) {
            if (index < downs) {
                const DownTask task = down_tasks_[index];
                const AdaptedRows& adapted = adapted_[task.adapted];
                const Rows output = low_rank(adapted).from(0, task.strip * kernels.strip_width);
                alignas(kCacheLine) float sums[kBatchRows * kMaxStrip];
                std::fill_n(sums, adapted.rows * kernels.strip_width, 0.0f);
                kernels.add_float_strip(*adapted.update->down, task.strip, adapted.input,
                                        adapted.rows, sums);
                kernels.write_strip(sums, adapted.rows, adapted.update->scale, false, output);
                return;
            }
            const QuantizeTask task = quantize_tasks_[index - downs];
            Activations& target = activations_[task.activations];
            for (int row = task.first_row; row < task.end_row; ++row) {
                const int within = row % kBatchRows;
                kernels.quantize_row(*target.layout, target.input[row], target.batch(row - within),
                                     within, runtime.scratch(thread));
            }
        });
}

// Fills `sums` with some strips of the operand times the batch of rows that starts at `first_row`.
// It is [strip][row][strip_width].
void Matmul::sum_strips(const KernelTable& kernels, const Product& product, const Operand& operand,
                        int first_row, int first_strip, int strips, float* sums) {
    const Matrix& matrix = *operand.matrix;
    const int rows = std::min(kBatchRows, product.rows - first_row), width = kernels.strip_width;
    const auto sums_of = [&](int i, int row) { return sums + (i * rows + row) * width; };
    if (matrix.bias.empty()) {
        std::fill_n(sums, strips * rows * width, 0.0f);
    } else {
        for (int i = 0; i < strips; ++i) {
            for (int row = 0; row < rows; ++row)
                std::copy_n(&matrix.bias[(first_strip + i) * width], width, sums_of(i, row));
        }
    }
    if (matrix.storage == Storage::kQuantized) {
        const ActivationBatch batch = activations_[operand.activations].batch(first_row);
        kernels.add_quantized_strips(matrix, first_strip, strips, batch, sums);
    } else {
        const InputRows input = product.input.from(first_row);
        for (int i = 0; i < strips; ++i)
            kernels.add_float_strip(matrix, first_strip + i, input, rows, sums_of(i, 0));
    }
    for (int index = operand.first_adapted; index < operand.end_adapted; ++index) {
        const AdaptedRows& adapted = adapted_[index];
        const int within = adapted.first_row - first_row;
        if (within < 0 || within >= rows) continue;
        for (int i = 0; i < strips; ++i) {
            kernels.add_float_strip(*adapted.update->up, first_strip + i, {low_rank(adapted)},
                                    adapted.rows, sums_of(i, within));
        }
    }
}

void Matmul::multiply(Runtime& runtime, const std::vector<Product>& products,
                      const Reads* next_reads) {
    int tasks = 0;
    size_t least_bytes = SIZE_MAX;
    for (const Plan& plan : plans_) {
        tasks += plan.tasks.count();
        least_bytes = std::min(least_bytes, plan.tasks.task_bytes());
    }

    runtime.run_ranges({"matmul", tasks, least_bytes}, [&](int task, int end_task, int thread) {
        runtime.pool.read_ahead(thread, next_reads ? next_reads[thread] : Reads{});
        const auto starts_after = [](int number, const Plan& plan) {
            return number < plan.first_task;
        };
        while (task < end_task) {
            const auto plan =
                std::upper_bound(plans_.begin(), plans_.end(), task, starts_after) - 1;
            const Product& product = products[plan - plans_.begin()];
            const StripTasks::Run run =
                plan->tasks.run_from(task - plan->first_task, end_task - plan->first_task);
            run_strips(runtime.kernels, product, *plan, run.first_row, run.first_strip,
                       run.end_strip);
            task += run.tasks;
        }
    });
}

// Computes some strips of a product, for the batch of rows that starts at `first_row`.
void Matmul::run_strips(const KernelTable& kernels, const Product& product, const Plan& plan,
                        int first_row, int first_strip, int end_strip) {
    const int rows = std::min(kBatchRows, product.rows - first_row);
    const int sums_per_strip = rows * kernels.strip_width;
    alignas(kCacheLine) float sums[kBatchRows * kMaxStrip], gate_sums[kBatchRows * kMaxStrip];
    // With few rows the sums of many strips fit at once. But a quantised gate's strips alternate
    // in memory with the other matrix's, and are read in that order.
    const int step = product.gate ? 1 : kBatchRows / rows;
    for (int first = first_strip; first < end_strip; first += step) {
        const int strips = std::min(step, end_strip - first);
        const Rows output = product.output.from(first_row, first * kernels.strip_width);
        prefetch_for_writing(output, rows, strips * kernels.strip_width);
        sum_strips(kernels, product, plan.matrix, first_row, first, strips, sums);
        const float* results = sums;
        if (product.gate) {
            sum_strips(kernels, product, plan.gate, first_row, first, strips, gate_sums);
            kernels.activate(product.activation, gate_sums, sums, strips * sums_per_strip);
            results = gate_sums;
        } else if (product.activation != Activation::kNone) {
            kernels.activate(product.activation, sums, nullptr, strips * sums_per_strip);
        }
        for (int i = 0; i < strips; ++i) {
            kernels.write_strip(results + i * sums_per_strip, rows, product.scale,
                                product.accumulate, output.from(0, i * kernels.strip_width));
        }
    }
}

}  // namespace exlkit
