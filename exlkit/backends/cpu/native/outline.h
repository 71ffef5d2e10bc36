// Decides where the headers and blocks of quantised matrices lie, in the banks of matrix.h.
#pragma once

#include "runtime.h"

namespace exlkit {

// A quantised matrix that has its segments, and is still to be placed and filled.
struct Outline {
    Matrix matrix;
    InputLayout layout;
    std::vector<int> segment_groups;
    std::vector<int64_t> offsets;  // of each position's code in the source, or -1 for padding
    std::vector<Place> header_sets;

    int groups() const { return segment_groups.empty() ? 0 : segment_groups.back() + 1; }

    // Adds a group's segments to the end of each strip. Its inputs must be in the layout already,
    // and are padded to whole blocks.
    void append_group(int bits, int blocks, const ScaleTable& scale_table = {});
};

// Gives these matrices one piece of memory, whose banks hold a strip of each in turn.
void allocate_strips(Runtime&, std::vector<Outline>&);

}  // namespace exlkit
