// The keys or the values of a cache page, times rows that are rounded to 16 bits.
//
// x86 multiplies two pairs of int16 and adds the products in one instruction, which does twice the
// work of a float one. cache.h shows why the sums cannot overflow.
#pragma once

namespace exlkit {
namespace {

// Row r stands for steps[r] * (*this)[r][i].
struct RoundedRows {
    Multiplier* data;
    size_t stride;
    float* steps;

    EXLKIT_INLINE Multiplier* operator[](int row) const { return data + row * stride; }
    EXLKIT_INLINE RoundedRows from(int row, int column = 0) const {
        return {(*this)[row] + column, stride, steps + row};
    }
};

// The keys or the values of a page: [strip][pair][kStrip][2].
template <class T>
struct PairStrips {
    const T* codes;
    int strips, pairs;
    int used_pairs;             // the others are not read
    const float* column_steps;  // null if they are all 1
};

// Fetches two places side by side, a few bytes for each pair of a strip that is multiplied.
struct Prefetcher {
    const void* places[2];
    int bytes_per_pair;
    int rows;  // of the products; each tile fetches its own rows' share of those bytes
    ptrdiff_t fetched = 0;

    // Fetches the next lines of each place at once, for work between the products.
    EXLKIT_INLINE void fetch_lines(int lines) {
        for (int line = 0; line < lines; ++line, fetched += kCacheLine) {
            for (const void* place : places) prefetch(place, fetched);
        }
    }
};

// Writes or adds input x matrix to the output.
template <class T>
struct PairProduct {
    static constexpr int kMaxHeight = kPairTileRows;

    PairStrips<T> matrix;
    RoundedRows input;
    Rows output;
    bool accumulate;
    Prefetcher& prefetcher;

    template <int Height>
    EXLKIT_INLINE void multiply_tile(int first_row) const {
        const Multiplier* rows[Height];
        EXLKIT_UNROLL
        for (int row = 0; row < Height; ++row) rows[row] = input[first_row + row];
        Prefetcher ahead = prefetcher;
        const ptrdiff_t advance = ceil_div(ahead.bytes_per_pair * Height, ahead.rows);

        for (int strip = 0; strip < matrix.strips; ++strip) {
            PairSums low[Height] = {}, high[Height] = {};
            const T* codes = matrix.codes + strip * matrix.pairs * 2 * kStrip;
            ptrdiff_t pair = 0;
            do {
                for (const void* place : ahead.places) prefetch(place, ahead.fetched);
                ahead.fetched += advance;
                const Pairs low_codes = load_pairs(codes), high_codes = load_pairs(codes + kStrip);
                EXLKIT_UNROLL
                for (int row = 0; row < Height; ++row) {
                    low[row] = add_pair_products(low[row], low_codes, rows[row] + 2 * pair);
                    high[row] = add_pair_products(high[row], high_codes, rows[row] + 2 * pair);
                }
                codes += 2 * kStrip;
            } while (++pair < matrix.used_pairs);
            write(low, first_row, strip * kStrip);
            write(high, first_row, strip * kStrip + kLanes);
        }
        prefetcher.fetched = ahead.fetched;
    }

    // Scales one vector of columns for each of a tile's rows, and puts it into the output.
    template <int Height>
    EXLKIT_INLINE void write(const PairSums (&sums)[Height], int first_row, int column) const {
        const Floats steps = matrix.column_steps ? load(matrix.column_steps + column) : splat(1);
        const float* row_steps = input.steps + first_row;
        const Rows tile = output.from(first_row, column);
        const bool adds = accumulate;
        EXLKIT_UNROLL
        for (int row = 0; row < Height; ++row) {
            const Floats scale = mul(steps, splat(row_steps[row]));
            const Floats before = adds ? load(tile[row]) : splat(0);
            store(tile[row], mul_add(total_of(sums[row]), scale, before));
        }
    }
};

}  // namespace
}  // namespace exlkit
