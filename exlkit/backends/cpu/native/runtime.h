// The threads, kernels and working memory that a model's operations share.
#pragma once

#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "kernel_table.h"
#include "matmul.h"
#include "thread_pool.h"

namespace exlkit {

// The instruction sets that can run here, best first.
const std::vector<const KernelTable*>& available_kernels();
// Throws unless they are available.
const KernelTable& find_kernels(const std::string& isa);

// Working memory only ever grows, so that a steady decode allocates nothing.
template <class T>
void grow(std::vector<T>& values, size_t size) {
    if (values.size() < size) values.resize(size);
}

// Tasks that may run at once. A stage of several tasks ends in a barrier.
struct Stage {
    const char* name;
    int tasks;
    size_t
        least_bytes;  // read by its smallest task, not counting the remainder of an even division
};

// It serves one call at a time.
class Runtime {
public:
    Runtime(int threads, const KernelTable& table);
    Runtime(int threads, const std::string& isa) : Runtime(threads, find_kernels(isa)) {}

    // Throws unless the matrix was packed for these kernels and takes this many inputs.
    void check(const Matrix* matrix, int inputs) const;
    // Equal layouts become one object, which products then recognise by its address.
    std::shared_ptr<const InputLayout> share_layout(InputLayout layout);

    void multiply(const std::vector<Product>& products, const Reads* next_reads = nullptr) {
        matmul_.run(*this, products, next_reads);
    }

    // Calls body(task, thread) for each task of the stage.
    template <class Body>
    void run(Stage stage, const Body& body) {
        record(stage);
        pool.run(stage.tasks, body);
    }

    // Calls body(first, end, thread) for runs of the stage's tasks.
    template <class Body>
    void run_ranges(Stage stage, const Body& body) {
        record(stage);
        pool.run_ranges(stage.tasks, body);
    }

    // Calls body(item) for items that each read about `item_bytes`. Small items share a task, and
    // so a little work stays on this thread, which is cheaper than a barrier.
    template <class Body>
    void for_each(const char* name, int items, size_t item_bytes, const Body& body) {
        constexpr size_t kTaskBytes = 16 << 10;
        const int step = int(std::clamp<size_t>(kTaskBytes / item_bytes, 1, std::max(items, 1)));
        run({name, ceil_div(items, step), step * item_bytes}, [&](int task, int) {
            const int end = std::min(items, (task + 1) * step);
            for (int item = task * step; item < end; ++item) body(item);
        });
    }

    // Call before a stage; scratch(thread) then holds at least this many floats.
    void reserve_scratch(size_t floats);
    float* scratch(int thread) {
        return reinterpret_cast<float*>(scratch_.get()) + thread * scratch_floats_;
    }

    // Records the stages that run between the two calls, to show how a pass would scale.
    void start_trace() { is_tracing_ = true; }
    std::vector<Stage> stop_trace();

    // Bytes a second, for eight reads of a buffer by all threads: from 1, 2, 4 and 8 places at a
    // time, each without prefetches and with them. Which is the fastest depends on the processor.
    std::vector<double> measure_bandwidth(const uint8_t* buffer, size_t size);

    const KernelTable& kernels;
    ThreadPool pool;
    Arena arena;
    std::mutex busy;

private:
    using SharedLayout = std::shared_ptr<const InputLayout>;
    struct ByContent {
        bool operator()(const SharedLayout& a, const SharedLayout& b) const { return *a < *b; }
    };

    void record(Stage stage) {
        if (is_tracing_ && stage.tasks > 0) trace_.push_back(stage);
    }

    Matmul matmul_;
    std::set<SharedLayout, ByContent> layouts_;
    Memory scratch_;
    size_t scratch_floats_ = 0;  // for each thread
    bool is_tracing_ = false;
    std::vector<Stage> trace_;
};

}  // namespace exlkit
