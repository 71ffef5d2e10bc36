// Reads the codes and the headers of a quantised strip into vectors.
#pragma once

namespace exlkit {
namespace {

constexpr int kPlaneBytes = sizeof(Bytes);

// Where a header or a block starts, in each half of a strip.
using Halves = std::array<const uint8_t*, 2>;

// What must be added to an unpacked code to give the stored one.
template <int Bits>
constexpr int kCodeBias = kSignedCodes && Bits == 8 ? 128 : 0;

// Keeps the compiler from making a later step's loads early, when no register is free for them. It
// costs no instruction.
EXLKIT_INLINE void hold_back_loads() { std::atomic_signal_fence(std::memory_order_seq_cst); }

// A block of codes as planes.h stores it.
template <int Bits>
struct PackedCodes {
    static constexpr int kMask = (1 << Bits) - 1;
    Halves planes;

    template <int Quad>
    EXLKIT_INLINE Bytes get(int half, int digit) const {
        if constexpr (is_split_quad(Bits, Quad)) {
            // Five or six planes would spill if they were kept in registers until now.
            if (Bits > 4 && half == 0) hold_back_loads();
            return field<0, kMask>(join_pieces<Quad, 0>(half));
        } else {
            return get_whole<Quad>(half, digit);
        }
    }

    template <int Quad>
    EXLKIT_INLINE Bytes get_whole(int half, int digit) const {
        constexpr QuadPiece piece = piece_of_quad(Bits, Quad, 0);
        const uint8_t* plane = planes[half] + piece.plane * kPlaneBytes;
        const Bytes bytes = load_bytes(plane);
        // Each cache line fetches ahead when it is first read. A burst of prefetches would stall.
        const bool opens_plane = piece.shift == 0 && digit == 0;
        const bool starts_line = piece.plane * kPlaneBytes % kCacheLine == 0;
        if (opens_plane && starts_line) fetch_ahead_in_bank(plane);
        if (opens_plane && piece.plane == 0) open_next_page(plane);
        if constexpr (DotsFor<Bits>::kDigits == 2) {
            return digit == 0 ? field<0, 15>(bytes) : field<4, 15>(bytes);
        } else if constexpr (Bits == 8) {
            return bit_xor(bytes, splat_bytes(kCodeBias<Bits>));
        } else {
            return field<piece.shift, kMask>(bytes);
        }
    }

    // The XOR of a split quad's shifted words, from the piece that starts at FirstBit to the last.
    template <int Quad, int FirstBit>
    EXLKIT_INLINE Bytes join_pieces(int half) const {
        constexpr QuadPiece piece = piece_of_quad(Bits, Quad, FirstBit);
        const Bytes words = load_bytes(planes[half] + piece.plane * kPlaneBytes);
        const Bytes shifted = shift_words<piece.shift>(words);
        if constexpr (FirstBit + piece.bits == Bits) {
            return shifted;
        } else {
            return bit_xor(shifted, join_pieces<Quad, FirstBit + piece.bits>(half));
        }
    }
};

// A block of codes at one byte each: [quad][digit][half].
template <int Digits>
struct UnpackedCodes {
    static constexpr int kVectors = kQuadsPerBlock * Digits * 2;
    Bytes* vectors;

    template <int Quad>
    EXLKIT_INLINE Bytes& get(int half, int digit) const {
        return vectors[(Quad * Digits + digit) * 2 + half];
    }
};

// A block of packed codes that leaves each vector in `to` as it is unpacked.
template <int Bits>
struct UnpackingCodes {
    PackedCodes<Bits> from;
    UnpackedCodes<DotsFor<Bits>::kDigits> to;

    template <int Quad>
    EXLKIT_INLINE Bytes get(int half, int digit) const {
        return to.template get<Quad>(half, digit) = from.template get<Quad>(half, digit);
    }
};

// One strip of a quantised matrix.
struct Strip {
    const uint8_t* data;
    size_t half_distance;
    int index;
    HeaderKind header_kind;

    EXLKIT_INLINE Halves at(Place place) const {
        const uint8_t* first = data + place.in_strip(index);
        return {first, first + half_distance};
    }
};

// These three go through consecutive blocks, in each of the forms above.
template <int Bits>
struct PackedCursor {
    Strip strip;
    const Place* place;

    EXLKIT_INLINE PackedCodes<Bits> next() { return {strip.at(*place++)}; }
};

template <int Digits>
struct UnpackedCursor {
    Bytes* vectors;

    EXLKIT_INLINE UnpackedCodes<Digits> next() {
        const UnpackedCodes<Digits> block{vectors};
        vectors += block.kVectors;
        return block;
    }
};

template <int Bits>
struct UnpackingCursor {
    PackedCursor<Bits> from;
    UnpackedCursor<DotsFor<Bits>::kDigits> to;

    EXLKIT_INLINE UnpackingCodes<Bits> next() { return {from.next(), to.next()}; }
};

// For both halves of a strip, weight = scale * (unpacked code - zero * middle code).
struct Header {
    Floats scale[2], zero[2];
    bool is_centered;  // every zero is known to be 1
};

template <int Bits>
EXLKIT_INLINE Header read_header(const Strip& strip, const Segment& segment) {
    constexpr float kMiddle = middle_code(Bits);
    const Halves stored = strip.at(segment.header);
    Header header;
    if (strip.header_kind == HeaderKind::kScaleCodes) {
        look_up_scales(segment.scale_table, stored[0], stored[1], header.scale);
    } else {
        header.scale[0] = load(reinterpret_cast<const Half*>(stored[0]));
        header.scale[1] = load(reinterpret_cast<const Half*>(stored[1]));
    }
    const bool symmetric = strip.header_kind != HeaderKind::kScalesAndZeros;
    header.is_centered = symmetric && kCodeBias<Bits> == 0;
    EXLKIT_UNROLL
    for (int half = 0; half < 2; ++half) {
        // Groups share a line of headers, and fetching ahead of it again for each slows Zen 5.
        if (!kPrefetchesPastCaches) fetch_ahead_in_bank(stored[half]);
        const uint8_t* zeros = stored[half] + kLanes * sizeof(Half);
        const Floats zero = symmetric ? splat(kMiddle) : load(zeros);
        header.zero[half] = mul(subtract(zero, splat(kCodeBias<Bits>)), splat(1 / kMiddle));
    }
    return header;
}

}  // namespace
}  // namespace exlkit
