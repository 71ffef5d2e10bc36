// A strip of float weights times float rows. Each sum runs over the inputs in order.
#pragma once

namespace exlkit {
namespace {

// A strip of [depth][kStrip] values, which are converted to float as they are read.
template <class T>
struct FloatStrip {
    const T* values;
    int depth;
    ptrdiff_t ahead;  // how far past each read to prefetch, in bytes
};

// Adds input k of each row, times its weights, to both halves of that row's sums.
template <int TileRows, class T>
EXLKIT_INLINE void add_input(const T* weights, const float* (&rows)[TileRows], ptrdiff_t k,
                             Floats (&low)[TileRows], Floats (&high)[TileRows]) {
    const Floats low_weights = load(weights), high_weights = load(weights + kLanes);
    EXLKIT_UNROLL
    for (int row = 0; row < TileRows; ++row) {
        const Floats x = splat(rows[row][k]);
        low[row] = mul_add(low_weights, x, low[row]);
        high[row] = mul_add(high_weights, x, high[row]);
    }
}

template <int TileRows, class T>
EXLKIT_INLINE void multiply_tile(FloatStrip<T> strip, InputRows input, Rows output,
                                 bool accumulate) {
    const float* rows[TileRows];
    Floats low[TileRows], high[TileRows];
    EXLKIT_UNROLL
    for (int row = 0; row < TileRows; ++row) {
        rows[row] = input[row];
        low[row] = accumulate ? load(output[row]) : splat(0);
        high[row] = accumulate ? load(output[row] + kLanes) : splat(0);
    }
    // Two inputs a turn halve the cost of the loop and of the prefetches.
    ptrdiff_t k = 0;
    for (; k + 2 <= strip.depth; k += 2) {
        const T* weights = strip.values + k * kStrip;
        for (size_t line = 0; line < 2 * kStrip * sizeof(T); line += kCacheLine)
            prefetch(weights, strip.ahead + line);
        add_input(weights, rows, k, low, high);
        add_input(weights + kStrip, rows, k + 1, low, high);
    }
    if (k < strip.depth) add_input(strip.values + k * kStrip, rows, k, low, high);
    EXLKIT_UNROLL
    for (int row = 0; row < TileRows; ++row) {
        store(output[row], low[row]);
        store(output[row] + kLanes, high[row]);
    }
}

// Runs the tile that has exactly `rows` rows.
template <int TileRows, class T>
EXLKIT_INLINE void multiply_tile_of(int rows, FloatStrip<T> strip, InputRows input, Rows output,
                                    bool accumulate) {
    if (rows == TileRows) return multiply_tile<TileRows>(strip, input, output, accumulate);
    if constexpr (TileRows > 1)
        multiply_tile_of<TileRows - 1>(rows, strip, input, output, accumulate);
}

// Writes or adds input[row][0..depth) x strip to output[row][0..kStrip).
template <class T>
EXLKIT_NOINLINE void multiply_strip(const FloatStrip<T>& strip, const InputRows& input, int rows,
                                    Rows output, bool accumulate) {
    for (int row = 0; row < rows;) {
        // The last two tiles are made even, since a few rows leave the multipliers waiting.
        const int left = rows - row;
        int count = std::min(left, kFloatTileRows);
        if (left > kFloatTileRows && left < 2 * kFloatTileRows) count = left / 2;
        multiply_tile_of<kFloatTileRows>(count, strip, input.from(row), output.from(row),
                                         accumulate);
        row += count;
    }
}

template <class T>
EXLKIT_INLINE void add_strip_of(const Matrix& matrix, int index, InputRows input, int rows,
                                float* sums) {
    const T* values = reinterpret_cast<const T*>(matrix.float_strip(index));
    multiply_strip<T>({values, matrix.inputs, kPrefetchDistance}, input, rows, {sums, kStrip},
                      true);
}

void add_float_strip(const Matrix& matrix, int index, InputRows input, int rows, float* sums) {
    if (matrix.storage == Storage::kHalf)
        return add_strip_of<Half>(matrix, index, input, rows, sums);
    if (matrix.storage == Storage::kBFloat)
        return add_strip_of<BFloat>(matrix, index, input, rows, sums);
    add_strip_of<float>(matrix, index, input, rows, sums);
}

}  // namespace
}  // namespace exlkit
