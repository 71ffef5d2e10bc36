#include "thread_pool.h"

#include <algorithm>
#include <chrono>
#include <cstdint>

#if defined(__x86_64__) || defined(_M_X64)
#include <emmintrin.h>
#endif

namespace exlkit {
namespace {

// Long enough to span the Python between two tokens, short enough that an idle model costs nothing.
constexpr auto kSpinTime = std::chrono::microseconds(1000);
constexpr int kSpinsBeforeYield = 1000;

// Yielding lets the awaited thread run when it shares this core.
void relax(int spins) {
    if (spins >= kSpinsBeforeYield) return std::this_thread::yield();
#if defined(__x86_64__) || defined(_M_X64)
    _mm_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

}  // namespace

ThreadPool::ThreadPool(int threads) : shares_(threads) {
    try {
        for (int thread = 1; thread < threads; ++thread) {
            workers_.emplace_back([this, thread] { work(thread); });
        }
    } catch (...) {
        stop();
        throw;
    }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
    {
        std::lock_guard<std::mutex> lock(mutex_);
        stopping_ = true;
        epoch_ += 2;
    }
    wake_.notify_all();
    for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::dispatch(int tasks, const void* body, Call call) {
    body_ = body;
    call_ = call;
    for (int thread = 0; thread < size(); ++thread) {
        const int first = int((int64_t(tasks) * thread + size() - 1) / size());
        const int end = int((int64_t(tasks) * (thread + 1) + size() - 1) / size());
        shares_[thread].left.store({first, end}, std::memory_order_relaxed);
    }
    ++epoch_;
    if (sleepers_ > 0) {
        std::lock_guard<std::mutex> lock(mutex_);
        wake_.notify_all();
    }
    drain(0);
    ++epoch_;
    for (const Share& share : shares_) {
        for (int spins = 0; share.is_inside; spins = std::min(spins + 1, kSpinsBeforeYield))
            relax(spins);
    }
}

void ThreadPool::drain(int thread) {
    for (int offset = 0; offset < size(); ++offset) {
        std::atomic<TaskRange>& left = shares_[(thread + offset) % size()].left;
        const bool is_own = offset == 0;
        TaskRange range = left.load(std::memory_order_relaxed);
        while (range.first < range.end) {
            const int count = std::max((range.end - range.first) / 8, 1);
            const int first = is_own ? range.first : range.end - count;
            const TaskRange rest =
                is_own ? TaskRange{first + count, range.end} : TaskRange{range.first, first};
            if (left.compare_exchange_weak(range, rest, std::memory_order_relaxed)) {
                call_(body_, first, first + count, thread);
                range = left.load(std::memory_order_relaxed);
            }
        }
    }
}

void ThreadPool::work(int thread) {
    for (;;) {
        const unsigned seen = epoch_;
        if (stopping_) return;
        if (seen % 2 == 1) {
            shares_[thread].is_inside = true;
            if (epoch_ == seen) drain(thread);
            shares_[thread].is_inside = false;
        }
        await_change(seen);
    }
}

void ThreadPool::await_change(unsigned seen) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    for (int spins = 0; epoch_ == seen; ++spins) {
        relax(spins);
        if (spins >= kSpinsBeforeYield && std::chrono::steady_clock::now() > deadline) {
            std::unique_lock<std::mutex> lock(mutex_);
            ++sleepers_;
            wake_.wait(lock, [&] { return epoch_ != seen; });
            --sleepers_;
        }
    }
}

}  // namespace exlkit
