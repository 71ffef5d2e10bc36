#include "runtime.h"

#include <chrono>

#include "require.h"

namespace exlkit {
namespace {

// Weights read by one task: enough to hide the cost of claiming it, few enough to balance threads.
constexpr size_t kTaskBytes = 24 << 10;

const KernelTable& find_kernels(const std::string& isa) {
    for (const KernelTable* table : available_kernels()) {
        if (isa == table->name) return *table;
    }
    throw std::invalid_argument("this processor has no " + isa + " kernels");
}

int checked_threads(int threads) {
    require(threads >= 1 && threads <= 1024, "threads must be from 1 to 1024");
    return threads;
}

template <class T>
void grow(std::vector<T>& values, size_t size) {
    if (values.size() < size) values.resize(size);
}

void write_strip(float* sums, const Matrix& matrix, int strip, int rows, Rows output, bool accumulate) {
    for (int row = 0; row < rows; ++row, sums += kStrip) {
        float* result = output[row] + strip * kStrip;
        if (!matrix.bias.empty()) for (int i = 0; i < kStrip; ++i) sums[i] += matrix.bias[strip * kStrip + i];
        if (accumulate) for (int i = 0; i < kStrip; ++i) sums[i] += result[i];
        std::memcpy(result, sums, sizeof(float) * kStrip);
    }
}

}  // namespace

std::vector<const KernelTable*> available_kernels() {
    std::vector<const KernelTable*> tables;
    for (const KernelTable* table : {avx2_kernels(), neon_kernels(), portable_kernels()}) {
        if (table) tables.push_back(table);
    }
    return tables;
}

Runtime::Runtime(int threads, const std::string& isa)
    : kernels(find_kernels(isa)), pool(checked_threads(threads)), scratch_(threads) {}

void Runtime::reserve_scratch(size_t floats) {
    for (std::vector<float>& one : scratch_) grow(one, floats);
}

void Runtime::Activations::resize(const InputLayout& wanted, int row_count) {
    layout = &wanted;
    rows = row_count;
    grow(blocks, size_t(rows) * wanted.blocks());
    grow(residues, size_t(rows) * max_residues(wanted.blocks()));
    grow(residue_counts, rows);
}

ActivationTile Runtime::Activations::tile(int first_row) {
    return {std::min(kTileRows, rows - first_row), &blocks[size_t(first_row) * layout->blocks()],
            &residues[size_t(first_row) * max_residues(layout->blocks())], &residue_counts[first_row]};
}

void Runtime::quantize(Rows input, int rows, const std::vector<Product>& products) {
    grow(activations_, products.size());
    activations_of_.clear();
    int used = 0;
    for (const Product& product : products) {
        int index = 0;
        if (product.matrix->storage == Storage::kQuantized) {
            const InputLayout& layout = product.matrix->layout;
            while (index < used && !(*activations_[index].layout == layout)) ++index;
            if (index == used) activations_[used++].resize(layout, rows);
            reserve_scratch(size_t(layout.blocks()) * (kBlock + 2));
        }
        activations_of_.push_back(index);
    }
    for_rows(used * rows, [&](int item, int thread) {
        Activations& target = activations_[item / rows];
        const int row = item % rows, within = row % kTileRows;
        kernels.quantize_row(*target.layout, input[row], target.tile(row - within), within, scratch(thread));
    });
}

void Runtime::multiply(Rows input, int rows, const std::vector<Product>& products, bool accumulate) {
    quantize(input, rows, products);
    tasks_.clear();
    for (int first_row = 0; first_row < rows; first_row += kTileRows) {
        for (int index = 0; index < int(products.size()); ++index) {
            const Matrix& matrix = *products[index].matrix;
            const int step = int(std::max<size_t>(1, kTaskBytes / matrix.strip_bytes));
            for (int strip = 0; strip < matrix.strips(); strip += step) {
                tasks_.push_back({index, first_row, strip, std::min(strip + step, matrix.strips())});
            }
        }
    }
    pool.run(int(tasks_.size()), [&](int index, int) {
        const Task task = tasks_[index];
        const Matrix& matrix = *products[task.product].matrix;
        const int count = std::min(kTileRows, rows - task.first_row);
        alignas(kCacheLine) float sums[kTileRows * kStrip];
        for (int strip = task.first_strip; strip < task.end_strip; ++strip) {
            if (matrix.storage == Storage::kQuantized) {
                kernels.quantized_strip(matrix, strip, activations_[activations_of_[task.product]].tile(task.first_row), sums);
            } else {
                kernels.float_strip(matrix, strip, input.from(task.first_row), count, sums);
            }
            write_strip(sums, matrix, strip, count, products[task.product].output.from(task.first_row), accumulate);
        }
    });
}

std::vector<double> Runtime::measure_bandwidth(size_t size, int passes) {
    constexpr size_t kPiece = 1 << 20;
    require(size >= kPiece && size <= kPiece << 16, "the buffer must be from 1 MiB to 64 GiB");
    const int pieces = int(size / kPiece);
    const Memory buffer = allocate(pieces * kPiece);
    // Unwritten pages would all be one shared page of zeros, read from the cache.
    pool.run(pieces, [&](int piece, int) { std::memset(buffer.get() + piece * kPiece, piece | 1, kPiece); });
    std::atomic<uint32_t> seen{0};
    std::vector<double> rates;
    for (int pass = 0; pass < passes; ++pass) {
        const auto start = std::chrono::steady_clock::now();
        pool.run(pieces, [&](int piece, int) { seen |= kernels.read_through(buffer.get() + piece * kPiece, kPiece); });
        const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
        rates.push_back(double(pieces * kPiece) / seconds.count());
    }
    return rates;
}

}  // namespace exlkit
