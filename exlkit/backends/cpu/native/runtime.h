#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "kernel_table.h"
#include "thread_pool.h"

namespace exlkit {

// The instruction sets that can run here, best first.
std::vector<const KernelTable*> available_kernels();

// One matrix of a multiplication, and where its result goes.
struct Product {
    const Matrix* matrix;
    Rows output;
};

// The threads, kernels and working memory that a model's operations share. One call at a time.
class Runtime {
public:
    Runtime(int threads, const std::string& isa);

    // Multiplies the same rows by several matrices in one parallel pass.
    void multiply(Rows input, int rows, const std::vector<Product>& products, bool accumulate);

    // Bytes a second, for each of `passes` reads of a buffer by all threads.
    std::vector<double> measure_bandwidth(size_t size, int passes);

    // Call before a parallel pass; scratch(thread) then holds at least this many floats.
    void reserve_scratch(size_t floats);
    float* scratch(int thread) { return scratch_[thread].data(); }

    // Calls body(row, thread). A few rows stay on this thread, which is cheaper than sharing them.
    template <class Body>
    void for_rows(int rows, const Body& body) {
        constexpr int kRowsPerTask = 4;
        pool.run(ceil_div(rows, kRowsPerTask), [&](int task, int thread) {
            const int end = std::min(rows, (task + 1) * kRowsPerTask);
            for (int row = task * kRowsPerTask; row < end; ++row) body(row, thread);
        });
    }

    const KernelTable& kernels;
    ThreadPool pool;
    Arena arena;
    std::mutex busy;

private:
    // The input rows, quantised for one layout.
    struct Activations {
        const InputLayout* layout = nullptr;
        int rows = 0;
        std::vector<ActivationBlock> blocks;
        std::vector<Residue> residues;
        std::vector<int> residue_counts;

        void resize(const InputLayout& wanted, int row_count);
        ActivationTile tile(int first_row);
    };

    // Some strips of one product, for one tile of rows.
    struct Task {
        int product, first_row, first_strip, end_strip;
    };

    void quantize(Rows input, int rows, const std::vector<Product>& products);

    std::vector<std::vector<float>> scratch_;
    std::vector<Activations> activations_;
    std::vector<int> activations_of_;  // for each product
    std::vector<Task> tasks_;
};

}  // namespace exlkit
