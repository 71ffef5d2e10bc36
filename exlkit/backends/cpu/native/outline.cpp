#include "outline.h"

#include <numeric>

#include "require.h"

namespace exlkit {
namespace {

// Sizes are often multiples of 4 KiB. Without a gap, all banks would be read in the same cache
// sets.
constexpr size_t kBankGap = 17 * kCacheLine;

bool can_share_run(const Segment& a, const Segment& b) {
    return a.bits == b.bits && (a.blocks == 1) == (b.blocks == 1);
}

bool is_in_order(const InputLayout& layout) {
    for (size_t i = 0; i < layout.sources.size(); ++i) {
        if (layout.sources[i] != int32_t(i)) return false;
    }
    return layout.padding.empty();
}

// The fewest headers that fill whole planes.
int headers_per_set(const Matrix& matrix) {
    return matrix.plane_bytes() / std::gcd(matrix.plane_bytes(), matrix.header_bytes());
}

// A set of headers or a block, of one half of a strip.
struct Piece {
    Place* place;
    int bytes;
};
using Bank = std::vector<Piece>;

// Deals the blocks out to the banks in turn, and the sets of headers too. Each bank gets its pieces
// in the order in which a product needs them.
void deal(Outline& outline, std::vector<Bank>& banks) {
    Matrix& matrix = outline.matrix;
    const int groups = outline.groups(), per_set = headers_per_set(matrix);
    outline.header_sets.resize(ceil_div(groups, per_set));
    matrix.blocks.resize(matrix.layout->blocks());
    matrix.banks_per_half = int(std::min(banks.size(), matrix.blocks.size()));
    const auto add = [&](std::vector<Place>& places, int index, int bytes) {
        banks[index % banks.size()].push_back({&places[index], bytes});
        matrix.strip_bytes += 2 * bytes;
    };
    int set = 0, block = 0;
    for (size_t index = 0; index < matrix.segments.size(); ++index) {
        const int group = outline.segment_groups[index];
        if (group == set * per_set) {
            const int bytes = std::min(per_set, groups - group) * matrix.header_bytes();
            add(outline.header_sets, set++, round_up(bytes, matrix.plane_bytes()));
        }
        const Segment& segment = matrix.segments[index];
        for (const int end = block + segment.blocks; block < end; ++block)
            add(matrix.blocks, block, segment.bits * matrix.plane_bytes());
    }
}

// Points each segment at its group's header, once the sets have their places.
void place_headers(Outline& outline) {
    Matrix& matrix = outline.matrix;
    const int per_set = headers_per_set(matrix);
    for (size_t index = 0; index < matrix.segments.size(); ++index) {
        const int group = outline.segment_groups[index];
        Place& header = matrix.segments[index].header;
        header = outline.header_sets[group / per_set];
        header.offset += group % per_set * matrix.header_bytes();
    }
}

// Gives each piece its place, and returns the size of all the banks of one half.
size_t place_pieces(const std::vector<Bank>& banks, int strips) {
    size_t end = 0;
    for (const Bank& bank : banks) {
        size_t stride = 0;
        for (const Piece& piece : bank) stride += piece.bytes;
        size_t offset = end + kBankGap;
        end = offset + stride * strips;
        // This is one half, so any two matrices within the stated limit fit.
        require(end <= UINT32_MAX, "a quantised matrix must be smaller than 4 GiB");
        for (const Piece& piece : bank) {
            *piece.place = {uint32_t(offset), uint32_t(stride)};
            offset += piece.bytes;
        }
    }
    return end;
}

}  // namespace

void Outline::append_group(int bits, int blocks, const ScaleTable& scale_table) {
    const int group = groups();
    for (int left = blocks; left > 0; left -= kMaxSegmentBlocks) {
        const Segment segment{bits, std::min(left, kMaxSegmentBlocks), {}, scale_table};
        const int index = int(matrix.segments.size());
        const int first_block = index == 0 ? 0 : layout.blocks();
        if (index == 0 || !can_share_run(matrix.segments.back(), segment)) {
            matrix.runs.push_back({bits, index, index, first_block});
        }
        ++matrix.runs.back().end_segment;
        matrix.segments.push_back(segment);
        segment_groups.push_back(group);
        layout.segment_ends.push_back(first_block + segment.blocks);
        layout.middle_codes.push_back(middle_code(bits));
    }
    for (size_t position = layout.sources.size(); position % kBlock != 0; ++position) {
        layout.padding.push_back(int32_t(position));
        layout.sources.push_back(0);
    }
}

void allocate_strips(Runtime& runtime, std::vector<Outline>& outlines) {
    std::vector<Bank> banks(runtime.kernels.banks());
    for (Outline& outline : outlines) {
        if (is_in_order(outline.layout)) outline.layout.sources = {};
        outline.matrix.layout = runtime.share_layout(std::move(outline.layout));
        deal(outline, banks);
    }
    const size_t half_distance = place_pieces(banks, outlines[0].matrix.strips());
    const Memory data = runtime.arena.take(2 * half_distance);
    for (Outline& outline : outlines) {
        outline.matrix.data = data;
        outline.matrix.half_distance = half_distance;
        place_headers(outline);
    }
}

}  // namespace exlkit
