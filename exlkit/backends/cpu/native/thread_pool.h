#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace exlkit {

// Places in memory that will be read side by side.
struct Reads {
    static constexpr int kMaxCount = 8;

    std::array<const uint8_t*, kMaxCount> starts = {};
    int count = 0;
    size_t bytes_each = 0;
};

// Runs numbered tasks on persistent threads, the caller among them.
//
// Each thread goes forward through its own contiguous share, which keeps its reads sequential. When
// that is empty, it takes the far half of another's as its new share. So fast cores do more of the
// work than slow ones. A thread claims an eighth of what is left of its share at a time, so runs
// are long at first and all threads end together. The caller waits for tasks, never for a thread to
// turn up, so a worker that the system has descheduled costs only the tasks in its hands.
class ThreadPool {
public:
    struct alignas(8) TaskRange {
        int first, end;
    };

    // The tasks on which a thread starts.
    static TaskRange share_of(int tasks, int thread, int threads);

    explicit ThreadPool(int threads);
    ~ThreadPool();

    int size() const { return int(shares_.size()); }

    // Calls body(first, end, thread) for runs of tasks that cover each task once. The body must not
    // throw.
    template <class Body>
    void run_ranges(int tasks, const Body& body) {
        if (tasks <= 1 || size() == 1) return body(0, tasks, 0);
        dispatch(tasks, &body, [](const void* erased, int first, int end, int thread) {
            (*static_cast<const Body*>(erased))(first, end, thread);
        });
    }

    // Calls body(task, thread) for each task.
    template <class Body>
    void run(int tasks, const Body& body) {
        run_ranges(tasks, [&](int first, int end, int thread) {
            for (int task = first; task < end; ++task) body(task, thread);
        });
    }

    // Names memory that a thread will want later, which it then prefetches whenever it waits. Only
    // that thread may call this. The memory may be freed at any time.
    void read_ahead(int thread, const Reads& reads) {
        shares_[thread].wanted_later = reads;
        shares_[thread].prefetched = 0;
    }

private:
    using Call = void (*)(const void* body, int first, int end, int thread);

    // A cache line for each thread, so that no counter is written by all of them.
    struct alignas(64) Share {
        std::atomic<TaskRange> left{TaskRange{0, 0}};
        std::atomic<bool> is_inside{false};
        alignas(64) Reads wanted_later;
        size_t prefetched = 0;  // bytes of each place
    };

    void dispatch(int tasks, const void* body, Call call);
    void drain(int thread);
    void run_share(int thread);
    bool steal(int thread);
    void work(int thread);
    void await_change(int thread, unsigned seen);
    bool prefetch_some(int thread);
    void stop();

    std::vector<Share> shares_;
    const void* body_ = nullptr;
    Call call_ = nullptr;
    // Odd while a job is open. The fields above change only when it is even and nobody is inside.
    alignas(64) std::atomic<unsigned> epoch_{0};
    alignas(64) std::atomic<int> sleepers_{0};
    std::atomic<bool> stopping_{false};
    std::mutex mutex_;
    std::condition_variable wake_;
    std::vector<std::thread> workers_;
};

}  // namespace exlkit
