// Matrix products, shared among the threads.
#pragma once

#include "kernel_table.h"
#include "strip_tasks.h"
#include "thread_pool.h"

namespace exlkit {

class Runtime;

// Some rows times a matrix. With an activation, the result is activation(gate x) * (matrix x), or
// activation(matrix x) where there is no gate. It is scaled, and then written or added.
struct Product {
    InputRows input;
    int rows;
    const int* adapters;  // each row's, or -1 for none; null if no row has one
    const Matrix* matrix;
    Rows output;
    float scale = 1;
    bool accumulate = false;
    Activation activation = Activation::kNone;
    const Matrix* gate = nullptr;
};

// For each thread, some of the weights that it reads first in a decode step of these products.
std::vector<Reads> first_reads(const std::vector<Product>& products, int threads);

// Runs any number of products in two stages. The first prepares the inputs: it quantises them and
// takes them through the adapters' down matrices. The second runs over the strips of all matrices.
// The members are working memory, kept so that a decode step allocates nothing.
class Matmul {
public:
    // `next_reads` is null, or the first_reads of the products that will follow. Threads prefetch
    // those while they wait.
    void run(Runtime&, const std::vector<Product>& products, const Reads* next_reads);

private:
    // Input rows, quantised for one layout.
    struct Activations {
        const InputLayout* layout = nullptr;
        InputRows input = {};
        int rows = 0;
        std::vector<ActivationBlock> blocks;
        std::vector<Residue> residues;
        std::vector<int> residue_counts;

        bool holds(const InputLayout& wanted, const Product& product) const;
        void resize(const InputLayout& wanted, const Product& product);
        ActivationBatch batch(int first_row);
    };

    // Consecutive rows of one batch that have the same adapter.
    struct AdaptedRows {
        const LowRankUpdate* update;
        InputRows input;
        int first_row, rows;
        size_t offset;  // of their product with the down matrix, in `low_rank_`
    };

    // One matrix of a product, and its prepared inputs.
    struct Operand {
        const Matrix* matrix = nullptr;
        int activations = -1;
        int first_adapted = 0, end_adapted = 0;
    };

    struct Plan {
        Operand matrix, gate;
        StripTasks tasks;
        int first_task;
    };

    struct QuantizeTask {
        int activations, first_row, end_row;
    };

    struct DownTask {
        int adapted, strip;
    };

    Operand plan_operand(Runtime&, const Product&, const Matrix* matrix);
    int plan_activations(Runtime&, const Product&, const InputLayout& layout);
    void plan_adapters(const Product&, const Matrix& matrix);
    void prepare_inputs(Runtime&);
    void multiply(Runtime&, const std::vector<Product>& products, const Reads* next_reads);
    void sum_strips(const KernelTable&, const Product&, const Operand&, int first_row,
                    int first_strip, int strips, float* sums);
    void run_strips(const KernelTable&, const Product&, const Plan&, int first_row, int first_strip,
                    int end_strip);
    Rows low_rank(const AdaptedRows& adapted);

    std::vector<Plan> plans_;
    std::vector<Activations> activations_;
    int activations_used_ = 0;
    std::vector<AdaptedRows> adapted_;
    std::vector<float> low_rank_;
    size_t low_rank_used_ = 0;
    std::vector<QuantizeTask> quantize_tasks_;
    std::vector<DownTask> down_tasks_;
};

}  // namespace exlkit
