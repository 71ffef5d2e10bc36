// Reads memory from start to end, fetching ahead so that the loads need not wait.
#pragma once

namespace exlkit {
namespace {

// How many bytes ahead a single place is prefetched.
constexpr ptrdiff_t kPrefetchDistance = 4096;

// Call this once for each cache line of a single place that is read.
EXLKIT_INLINE void fetch_ahead(const void* line) {
    prefetch(line, kPrefetchDistance);
    // A prefetch into the L1 cache holds one of a few buffers until its line arrives. A line that
    // was sent to the L2 cache earlier frees that buffer sooner.
    if constexpr (kPrefetchesThroughL2) prefetch<2>(line, 3 * kPrefetchDistance);
}

// The same for one of several places. The processor's own prefetchers fill the L2 cache for those.
// On Zen 5 a non-temporal prefetch reads no faster, but speeds up the rest of a token, probably
// because more of its data stays in the caches.
EXLKIT_INLINE void fetch_ahead_in_bank(const void* line) {
    prefetch<kPrefetchesPastCaches ? kNonTemporal : 1>(line, kBankPrefetchDistance);
}

// Intel's prefetchers stop at the end of each page. Called every few lines, this fetches
// the first quarter of the next page while the reader goes through the present one.
EXLKIT_INLINE void open_next_page(const void* line) {
    constexpr ptrdiff_t kPageBytes = 4096;
    const ptrdiff_t offset = reinterpret_cast<uintptr_t>(line) % kPageBytes;
    if constexpr (kPrefetchesThroughL2) prefetch<2>(line, kPageBytes - offset + offset / 4);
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
            if (prefetches && Places == 1) fetch_ahead(line);
            if (prefetches && Places > 1) fetch_ahead_in_bank(line);
            if (prefetches && Places > 1 && offset % (4 * kCacheLine) == 0) open_next_page(line);
            for (size_t i = 0; i < kCacheLine; i += sizeof(Bytes))
                seen = bit_xor(seen, load_bytes(line + i));
        }
    }
    return seen;
}

uint32_t read_through(const uint8_t* data, size_t size, int places, bool prefetches) {
    const Bytes seen = places == 8   ? read_places<8>(data, size, prefetches)
                       : places == 4 ? read_places<4>(data, size, prefetches)
                       : places == 2 ? read_places<2>(data, size, prefetches)
                                     : read_places<1>(data, size, prefetches);
    uint32_t words[kLanes], result = 0;
    std::memcpy(words, &seen, sizeof words);
    for (const uint32_t word : words) result |= word;
    return result;
}

}  // namespace
}  // namespace exlkit
