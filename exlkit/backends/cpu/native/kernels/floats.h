// A strip of float weights times float rows. Each sum runs over the inputs in order.
#pragma once

namespace exlkit {
namespace {

// `ahead` is how far past each read to prefetch, in bytes.
template <int Count, class T>
void add_rows(const T* strip, int depth, Rows input, Rows output, ptrdiff_t ahead) {
    Floats low[Count], high[Count];
    EXLKIT_UNROLL
    for (int row = 0; row < Count; ++row) {
        low[row] = load(output[row]);
        high[row] = load(output[row] + kLanes);
    }
    for (int k = 0; k < depth; ++k, strip += kStrip) {
        prefetch(strip, ahead);
        const Floats low_weights = load(strip), high_weights = load(strip + kLanes);
        EXLKIT_UNROLL
        for (int row = 0; row < Count; ++row) {
            const Floats x = splat(input[row][k]);
            low[row] = mul_add(low_weights, x, low[row]);
            high[row] = mul_add(high_weights, x, high[row]);
        }
    }
    EXLKIT_UNROLL
    for (int row = 0; row < Count; ++row) {
        store(output[row], low[row]);
        store(output[row] + kLanes, high[row]);
    }
}

// output[row][0..16) += input[row][0..depth) x strip
template <class T>
void add_product(const T* strip, int depth, Rows input, int rows, Rows output, ptrdiff_t ahead) {
    static constexpr decltype(&add_rows<1, T>) by_count[] = {
        add_rows<1, T>, add_rows<2, T>, add_rows<3, T>, add_rows<4, T>, add_rows<5, T>, add_rows<6, T>};
    for (int row = 0; row < rows;) {
        // Six rows fill 16 registers. Fewer than four leave the multipliers waiting on each other.
        const int left = rows - row, count = left <= 6 ? left : left <= 9 ? 4 : 6;
        by_count[count - 1](strip, depth, input.from(row), output.from(row), ahead);
        row += count;
    }
}

void float_strip(const Matrix& matrix, int index, Rows input, int rows, float* sums) {
    std::memset(sums, 0, sizeof(float) * rows * kStrip);
    const void* strip = matrix.strip(index);
    const Rows output{sums, kStrip};
    if (matrix.storage == Storage::kHalf) {
        add_product(static_cast<const Half*>(strip), matrix.inputs, input, rows, output, kPrefetchDistance);
    } else if (matrix.storage == Storage::kBFloat) {
        add_product(static_cast<const BFloat*>(strip), matrix.inputs, input, rows, output, kPrefetchDistance);
    } else {
        add_product(static_cast<const float*>(strip), matrix.inputs, input, rows, output, kPrefetchDistance);
    }
}

}  // namespace
}  // namespace exlkit
