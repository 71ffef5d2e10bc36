// Large zeroed allocations. The system commits them page by page, as they are first written.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace exlkit {

using Memory = std::shared_ptr<uint8_t>;

constexpr size_t kCacheLine = 64;
// As the level of a prefetch, this asks for a line that the caches need not keep once it is read.
constexpr int kNonTemporal = 4;

inline Memory allocate(size_t size) {
    constexpr size_t kHugePage = size_t(2) << 20;
    const size_t alignment = size >= kHugePage ? kHugePage : kCacheLine;
    size_t space = size + alignment;
#ifdef __linux__
    // Mapped directly: malloc would keep a closed model's memory for its own later use.
    if (alignment == kHugePage) {
        // A cache may be larger than the memory, since few sequences ever fill it.
        constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        void* start = mmap(nullptr, space, PROT_READ | PROT_WRITE, kFlags, -1, 0);
        if (start == MAP_FAILED) throw std::bad_alloc();
        const std::shared_ptr<void> owner(start,
                                          [space](void* mapping) { munmap(mapping, space); });
        madvise(start, space, MADV_HUGEPAGE);
        return Memory(owner, static_cast<uint8_t*>(std::align(alignment, size, start, space)));
    }
#endif
    void* start = std::calloc(space, 1);
    if (!start) throw std::bad_alloc();
    const std::shared_ptr<void> owner(start, [](void* block) { std::free(block); });
    return Memory(owner, static_cast<uint8_t*>(std::align(alignment, size, start, space)));
}

// Lays matrices end to end, so that small ones get huge pages too.
class Arena {
public:
    Memory take(size_t size) {
#ifdef __SANITIZE_ADDRESS__
        // One exact block each, so that an overrun cannot hide in the next matrix.
        return Memory(new uint8_t[size](), std::default_delete<uint8_t[]>());
#endif
        size = (size + kCacheLine - 1) / kCacheLine * kCacheLine;
        if (size > kChunk / 8) return allocate(size);
        if (!chunk_ || used_ + size > kChunk) {
            chunk_ = allocate(kChunk);
            used_ = 0;
        }
        used_ += size;
        return Memory(chunk_, chunk_.get() + used_ - size);
    }

private:
    static constexpr size_t kChunk = size_t(256) << 20;
    Memory chunk_;
    size_t used_ = 0;
};

}  // namespace exlkit
