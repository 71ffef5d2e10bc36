#include "runtime.h"

#include <chrono>

#include "require.h"

namespace exlkit {
namespace {

int checked_threads(int threads) {
    require(threads >= 1 && threads <= 1024, "threads must be from 1 to 1024");
    return threads;
}

}  // namespace

const std::vector<const KernelTable*>& available_kernels() {
    // Asking the processor is slow in a virtual machine, and so it is asked only once.
    static const std::vector<const KernelTable*> available = [] {
        std::vector<const KernelTable*> tables;
        for (const KernelTable* table :
             {avx512_vnni_kernels(), avx512_kernels(), avx_vnni_kernels(), avx2_kernels(),
              neon_kernels(), portable_kernels()}) {
            if (table) tables.push_back(table);
        }
        return tables;
    }();
    return available;
}

const KernelTable& find_kernels(const std::string& isa) {
    for (const KernelTable* table : available_kernels()) {
        if (isa == table->name) return *table;
    }
    throw std::invalid_argument("this processor has no " + isa + " kernels");
}

Runtime::Runtime(int threads, const KernelTable& table)
    : kernels(table), pool(checked_threads(threads)) {}

void Runtime::check(const Matrix* matrix, int inputs) const {
    require(matrix && matrix->inputs == inputs, "a matrix has the wrong number of inputs");
    require(matrix->strip_width == kernels.strip_width, "a matrix was packed for other kernels");
}

std::shared_ptr<const InputLayout> Runtime::share_layout(InputLayout layout) {
    return *layouts_.insert(std::make_shared<const InputLayout>(std::move(layout))).first;
}

void Runtime::reserve_scratch(size_t floats) {
    // Threads share no cache line. The gap keeps a core's prefetchers, which run past the end of
    // what it reads, from taking lines that the next thread is writing.
    constexpr size_t kGap = 4096 / sizeof(float);
    if (floats + kGap <= scratch_floats_) return;
    const size_t padded = round_up(int(floats), kCacheLine / sizeof(float)) + kGap;
    scratch_ = allocate(sizeof(float) * padded * pool.size());
    scratch_floats_ = padded;
}

std::vector<Stage> Runtime::stop_trace() {
    is_tracing_ = false;
    return std::exchange(trace_, {});
}

std::vector<double> Runtime::measure_bandwidth(const uint8_t* buffer, size_t size) {
    constexpr size_t kPiece = 1 << 20;
    require(size >= kPiece && size <= kPiece << 16, "the buffer must be from 1 MiB to 64 GiB");
    const int pieces = int(size / kPiece);
    std::atomic<uint32_t> seen{0};
    std::vector<double> rates;
    for (const int places : {1, 2, 4, 8}) {
        for (const bool prefetches : {false, true}) {
            const auto start = std::chrono::steady_clock::now();
            pool.run(pieces, [&](int piece, int) {
                seen |= kernels.read_through(buffer + piece * kPiece, kPiece, places, prefetches);
            });
            const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
            rates.push_back(double(pieces * kPiece) / seconds.count());
        }
    }
    return rates;
}

}  // namespace exlkit
