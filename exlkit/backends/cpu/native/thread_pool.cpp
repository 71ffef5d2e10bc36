#include "thread_pool.h"

#include <algorithm>
#include <chrono>

#include "memory.h"

#if defined(__x86_64__) || defined(_M_X64)
#include <emmintrin.h>
#endif

namespace exlkit {
namespace {

// Long enough to span the Python between two tokens, short enough that an idle model costs nothing.
constexpr auto kSpinTime = std::chrono::microseconds(1000);
constexpr int kSpinsBeforeYield = 1000;
// A thread claims one part in this many of what is left of its share. Larger claims cost a little
// less, but the others might then have to wait for a slow core.
constexpr int kClaimDivisor = 8;
// A waiting thread looks for work after prefetching this many bytes of each place.
constexpr size_t kPrefetchStep = 2 * kCacheLine;

void prefetch_to_l2(const uint8_t* address) {
#if defined(__GNUC__)
    __builtin_prefetch(address, 0, 2);
#elif defined(_M_X64)
    _mm_prefetch(reinterpret_cast<const char*>(address), _MM_HINT_T1);
#endif
}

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

ThreadPool::TaskRange ThreadPool::share_of(int tasks, int thread, int threads) {
    const int first = int((int64_t(tasks) * thread + threads - 1) / threads);
    const int end = int((int64_t(tasks) * (thread + 1) + threads - 1) / threads);
    return {first, end};
}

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
    for (int thread = 0; thread < size(); ++thread)
        shares_[thread].left.store(share_of(tasks, thread, size()), std::memory_order_relaxed);
    ++epoch_;
    if (sleepers_ > 0) {
        std::lock_guard<std::mutex> lock(mutex_);
        wake_.notify_all();
    }
    drain(0);
    ++epoch_;
    for (const Share& share : shares_) {
        for (int spins = 0; share.is_inside; spins = std::min(spins + 1, kSpinsBeforeYield)) {
            if (!prefetch_some(0)) relax(spins);
        }
    }
}

void ThreadPool::drain(int thread) {
    do {
        run_share(thread);
    } while (steal(thread));
}

void ThreadPool::run_share(int thread) {
    std::atomic<TaskRange>& left = shares_[thread].left;
    TaskRange range = left.load(std::memory_order_relaxed);
    while (range.first < range.end) {
        const int end = range.first + std::max((range.end - range.first) / kClaimDivisor, 1);
        if (left.compare_exchange_weak(range, {end, range.end}, std::memory_order_relaxed)) {
            call_(body_, range.first, end, thread);
            range = left.load(std::memory_order_relaxed);
        }
    }
}

// Moves the far half of another thread's share into this one's, which is empty. Returns false if
// all the others were empty too.
bool ThreadPool::steal(int thread) {
    for (int offset = 1; offset < size(); ++offset) {
        std::atomic<TaskRange>& left = shares_[(thread + offset) % size()].left;
        TaskRange range = left.load(std::memory_order_relaxed);
        while (range.first < range.end) {
            const int middle = range.first + (range.end - range.first) / 2;
            if (left.compare_exchange_weak(range, {range.first, middle},
                                           std::memory_order_relaxed)) {
                shares_[thread].left.store({middle, range.end}, std::memory_order_relaxed);
                return true;
            }
        }
    }
    return false;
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
        await_change(thread, seen);
    }
}

// Prefetches a few more lines of what a thread wants later, and returns whether there were any.
bool ThreadPool::prefetch_some(int thread) {
    Share& share = shares_[thread];
    const Reads& reads = share.wanted_later;
    const size_t end = share.prefetched + kPrefetchStep;
    if (end > reads.bytes_each) return false;
    for (int place = 0; place < reads.count; ++place) {
        for (size_t offset = share.prefetched; offset < end; offset += kCacheLine)
            prefetch_to_l2(reads.starts[place] + offset);
    }
    share.prefetched = end;
    return true;
}

void ThreadPool::await_change(int thread, unsigned seen) {
    while (epoch_ == seen && prefetch_some(thread)) continue;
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
