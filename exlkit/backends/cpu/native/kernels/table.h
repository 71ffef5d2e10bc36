// Compiles every kernel against the primitives that the including file has defined, and against
// the one of wide_dots.h and narrow_dots.h that it has included. isa/portable.cpp says what each
// primitive means.
#pragma once

namespace exlkit {
namespace {
constexpr int kStrip = 2 * kLanes;
static_assert(kStrip <= kMaxStrip);
}  // namespace
}  // namespace exlkit

// Each group uses the groups above it.
#include "elementwise.h"
#include "row_tiles.h"
#include "streaming.h"

#include "activations.h"
#include "codes.h"
#include "floats.h"
#include "pairs.h"

#include "caching.h"
#include "tile.h"

#include "softmax.h"

#include "attention.h"
#include "logits.h"
#include "quantized.h"

namespace exlkit {
namespace {
constexpr KernelTable kTable = {
    kName,       kStrip,         banks,         quantize_row, add_quantized_strips, add_float_strip,
    write_strip, store_position, round_queries, attend,       finish_attention,     rotate,
    normalize,   activate,       soft_cap,      add_scaled,   find_block_peaks,     estimate_blocks,
    weigh_block, weigh_logits,   select_logits, read_through};
}
}  // namespace exlkit
