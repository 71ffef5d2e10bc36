// A strip of float weights times float rows. Each sum runs over the inputs in order.
#pragma once

namespace exlkit {
namespace {

// Adds input k of each row, times its weights, to both halves of that row's sums.
template <int Height, class T>
EXLKIT_INLINE void add_input(const T* weights, const float* (&rows)[Height], ptrdiff_t k,
                             Floats (&low)[Height], Floats (&high)[Height]) {
    const Floats low_weights = load(weights), high_weights = load(weights + kLanes);
    EXLKIT_UNROLL
    for (int row = 0; row < Height; ++row) {
        const Floats x = splat(rows[row][k]);
        low[row] = mul_add(low_weights, x, low[row]);
        high[row] = mul_add(high_weights, x, high[row]);
    }
}

// Adds input[row][0..depth) x strip to sums[row][0..kStrip).
template <class T>
struct FloatProduct {
    static constexpr int kMaxHeight = kFloatTileRows;

    const T* strip;  // [depth][kStrip], converted to float as it is read
    int depth;
    InputRows input;
    float* sums;

    template <int Height>
    EXLKIT_INLINE void multiply_tile(int first_row) const {
        const Rows output{sums + first_row * kStrip, kStrip};
        const float* rows[Height];
        Floats low[Height], high[Height];
        EXLKIT_UNROLL
        for (int row = 0; row < Height; ++row) {
            rows[row] = input[first_row + row];
            low[row] = load(output[row]);
            high[row] = load(output[row] + kLanes);
        }
        // Two inputs a turn halve the cost of the loop and of the prefetches.
        ptrdiff_t k = 0;
        for (; k + 2 <= depth; k += 2) {
            const T* weights = strip + k * kStrip;
            for (size_t line = 0; line < 2 * kStrip * sizeof(T); line += kCacheLine)
                fetch_ahead(weights + line / sizeof(T));
            add_input(weights, rows, k, low, high);
            add_input(weights + kStrip, rows, k + 1, low, high);
        }
        if (k < depth) add_input(strip + k * kStrip, rows, k, low, high);
        EXLKIT_UNROLL
        for (int row = 0; row < Height; ++row) {
            store(output[row], low[row]);
            store(output[row] + kLanes, high[row]);
        }
    }
};

template <class T>
EXLKIT_INLINE void add_strip_of(const Matrix& matrix, int index, InputRows input, int rows,
                                float* sums) {
    const T* strip = reinterpret_cast<const T*>(matrix.float_strip(index));
    multiply_in_tiles(FloatProduct<T>{strip, matrix.inputs, input, sums}, rows);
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
