// Cuts the rows of a product into register tiles.
//
// A product is any type with `multiply_tile<Height>(first_row)`, for heights up to its kMaxHeight.
#pragma once

namespace exlkit {
namespace {

// Runs the tile that has exactly `rows` rows.
template <int Height, class Product>
EXLKIT_INLINE void multiply_tile_of(const Product& product, int first_row, int rows) {
    if (rows == Height) return product.template multiply_tile<Height>(first_row);
    if constexpr (Height > 1) multiply_tile_of<Height - 1>(product, first_row, rows);
}

template <class Product>
EXLKIT_NOINLINE void multiply_in_tiles(const Product& product, int rows) {
    constexpr int kMaxHeight = Product::kMaxHeight;
    for (int row = 0; row < rows;) {
        // The last two tiles are made even, since a few rows leave the multipliers waiting.
        const int left = rows - row;
        int count = std::min(left, kMaxHeight);
        if (left > kMaxHeight && left < 2 * kMaxHeight) count = left / 2;
        multiply_tile_of<kMaxHeight>(product, row, count);
        row += count;
    }
}

}  // namespace
}  // namespace exlkit
