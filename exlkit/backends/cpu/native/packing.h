// Builds the strips of matrix.h from weights as checkpoints hold them.
#pragma once

#include "runtime.h"

namespace exlkit {

// GPTQ and EXL2 alike: each column of `words` is one little-endian bit stream. Positions are the
// inputs sorted by group.
struct QuantizedSource {
    int word_rows, columns, groups, positions;
    int outputs;                 // the columns from here on are padding, and are dropped
    const uint32_t* words;       // [word_rows][columns]
    const int64_t* offsets;      // [positions]: first bit of the code in its column
    const int32_t* inputs;       // [positions]
    const int32_t* group_bits;   // [groups]
    const int32_t* group_sizes;  // [groups]
    const Half* scales;          // [groups][columns], or [groups][16] if there are scale codes
    const uint8_t* zeros;        // [groups][columns], or null for 2^(bits - 1) throughout
    const uint8_t* scale_codes;  // [groups][columns]: indices into a group's scales, or null
};

struct FloatSource {
    Storage storage;
    int outputs, inputs;
    const void* values;  // [outputs][inputs]
};

// Several sources need the same number of outputs. Their strips then lie in memory in turn.
std::vector<Matrix> pack_quantized(Runtime&, const std::vector<QuantizedSource>&);
Matrix pack_floats(Runtime&, const FloatSource&);
// Rounds to 8 bits in groups of 32.
Matrix pack_floats_as_int8(Runtime&, const FloatSource&);

}  // namespace exlkit
