// Reads memory from start to end, fetching ahead so that the loads need not wait.
#pragma once

namespace exlkit {
namespace {

// In bytes. Places that are read side by side share this distance.
constexpr ptrdiff_t kPrefetchDistance = 4096;
// A prefetch into the L1 cache holds one of a few buffers until its line arrives. On Emerald
// Rapids, a line that was sent to the L2 cache earlier frees that buffer sooner.
constexpr ptrdiff_t kL2PrefetchDistance = 3 * kPrefetchDistance;

// Call this once for each cache line that is read, in each of the places.
template <int Places>
EXLKIT_INLINE void fetch_ahead(const void* line) {
    prefetch(line, kPrefetchDistance / Places);
    if constexpr (kPrefetchesThroughL2) prefetch<2>(line, kL2PrefetchDistance / Places);
}

// Asks for a few KiB at once. Such small data would otherwise come line by line from memory, since
// the weights have pushed it out of the caches.
EXLKIT_INLINE void fetch_whole(const void* start, size_t size) {
    for (size_t offset = 0; offset < size; offset += kCacheLine) prefetch<2>(start, offset);
}

// Returns the XOR of all vectors, so that no load can be left out.
template <int Places>
EXLKIT_INLINE Bytes read_places(const uint8_t* data, size_t size, bool prefetches) {
    const size_t place_size = size / Places;
    Bytes seen = splat_bytes(0);
    for (size_t offset = 0; offset < place_size; offset += kCacheLine) {
        EXLKIT_UNROLL
        for (int place = 0; place < Places; ++place) {
            const uint8_t* line = data + place * place_size + offset;
            if (prefetches) fetch_ahead<Places>(line);
            for (size_t i = 0; i < kCacheLine; i += sizeof(Bytes))
                seen = bit_xor(seen, load_bytes(line + i));
        }
    }
    return seen;
}

uint32_t read_through(const uint8_t* data, size_t size, bool from_four_places, bool prefetches) {
    const Bytes seen = from_four_places ? read_places<4>(data, size, prefetches)
                                        : read_places<1>(data, size, prefetches);
    uint32_t words[kLanes], result = 0;
    std::memcpy(words, &seen, sizeof words);
    for (const uint32_t word : words) result |= word;
    return result;
}

}  // namespace
}  // namespace exlkit
