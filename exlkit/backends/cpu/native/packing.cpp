#include "packing.h"

#include <array>

#include "planes.h"
#include "require.h"

namespace exlkit {
namespace {

constexpr int kMaxWidth = 1 << 22;
// Outputs packed at once, and outputs in a task, so that each row of the source is read in long
// runs.
constexpr int kColumns = 16;
constexpr int kColumnsPerTask = 256;
// Sizes are often multiples of 4 KiB. Without a gap, all banks would be read in the same cache
// sets.
constexpr size_t kBankGap = 17 * kCacheLine;

Matrix sized(const Runtime& runtime, Storage storage, int outputs, int inputs) {
    require(outputs > 0 && outputs <= kMaxWidth && inputs > 0 && inputs <= kMaxWidth,
            "a matrix needs from 1 to 2^22 inputs and outputs");
    Matrix matrix;
    matrix.storage = storage;
    matrix.outputs = outputs;
    matrix.inputs = inputs;
    matrix.strip_width = runtime.kernels.strip_width;
    return matrix;
}

bool can_share_run(const Segment& a, const Segment& b) {
    return a.bits == b.bits && (a.blocks == 1) == (b.blocks == 1);
}

// Adds a group's segments to the end of each strip. They have no places yet.
void append_group(Matrix& matrix, InputLayout& layout, int bits, int blocks) {
    for (int left = blocks; left > 0; left -= kMaxSegmentBlocks) {
        const Segment segment{bits, std::min(left, kMaxSegmentBlocks), {}};
        const int index = int(matrix.segments.size());
        const int first_block = index == 0 ? 0 : layout.blocks();
        if (index == 0 || !can_share_run(matrix.segments.back(), segment)) {
            matrix.runs.push_back({bits, index, index, first_block});
        }
        ++matrix.runs.back().end_segment;
        matrix.segments.push_back(segment);
        layout.segment_ends.push_back(first_block + segment.blocks);
        layout.middle_codes.push_back(middle_code(bits));
    }
    for (size_t position = layout.sources.size(); position % kBlock != 0; ++position) {
        layout.padding.push_back(int32_t(position));
        layout.sources.push_back(0);
    }
}

bool is_in_order(const InputLayout& layout) {
    for (size_t i = 0; i < layout.sources.size(); ++i) {
        if (layout.sources[i] != int32_t(i)) return false;
    }
    return layout.padding.empty();
}

// A quantised matrix that has its segments, and is still to be placed and filled.
struct Outline {
    Matrix matrix;
    InputLayout layout;
    std::vector<int> segment_groups;
    std::vector<int64_t> offsets;  // of each position's code in the source, or -1 for padding

    bool opens_group(size_t segment) const {
        return segment == 0 || segment_groups[segment] != segment_groups[segment - 1];
    }
};

// A header or a block of one half of a strip.
struct Piece {
    Place* place;
    int bytes;
};
using Bank = std::vector<Piece>;

// Deals the blocks out to the banks. A group's header stands just before its first block.
void deal(Outline& outline, std::vector<Bank>& banks) {
    Matrix& matrix = outline.matrix;
    matrix.blocks.resize(matrix.layout->blocks());
    matrix.banks_per_half = int(std::min(banks.size(), matrix.blocks.size()));
    int block = 0;
    const auto add = [&](Place& place, int bytes) {
        banks[block % banks.size()].push_back({&place, bytes});
        matrix.strip_bytes += 2 * bytes;
    };
    for (size_t index = 0; index < matrix.segments.size(); ++index) {
        Segment& segment = matrix.segments[index];
        if (outline.opens_group(index)) add(segment.header, matrix.header_bytes());
        for (const int end = block + segment.blocks; block < end; ++block)
            add(matrix.blocks[block], segment.bits * matrix.plane_bytes());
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

// Gives these matrices one piece of memory, whose banks hold a strip of each in turn.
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
        std::vector<Segment>& segments = outline.matrix.segments;
        for (size_t index = 0; index < segments.size(); ++index) {
            if (!outline.opens_group(index)) segments[index].header = segments[index - 1].header;
        }
    }
}

// The start of a header or a block, in the half of a strip that holds this output.
uint8_t* locate(const Matrix& matrix, Place place, int output) {
    const int strip = output / matrix.strip_width, half = output / matrix.half_width() % 2;
    return matrix.data.get() + place.in_strip(strip) + half * matrix.half_distance;
}

// A word of four bytes for each output, as in a plane or a quad.
using Words = std::array<uint32_t, kColumns>;

// Adds a quad to the planes. A split one must come after all the whole ones.
void deposit(Words* planes, int bits, int quad, Words codes) {
    QuadPiece piece;
    // This is what a kernel would read while the quad's own bits are all 0.
    for (int bit = 0; is_split_quad(bits, quad) && bit < bits; bit += piece.bits) {
        piece = piece_of_quad(bits, quad, bit);
        for (int n = 0; n < kColumns; ++n) codes[n] ^= planes[piece.plane][n] >> piece.shift;
    }
    for (int bit = 0; bit < bits; bit += piece.bits) {
        piece = piece_of_quad(bits, quad, bit);
        const uint32_t mask = 0x01010101u * (((1u << piece.bits) - 1) << bit);
        for (int n = 0; n < kColumns; ++n)
            planes[piece.plane][n] |= (codes[n] & mask) << piece.shift;
    }
}

template <int Columns>
void read_codes(const QuantizedSource& source, int64_t offset, int bits, int column,
                uint32_t* codes) {
    const uint32_t* words = source.words + offset / 32 * source.columns + column;
    const int shift = int(offset % 32);
    const uint32_t mask = (1u << bits) - 1;
    if (shift + bits <= 32) {
        for (int n = 0; n < Columns; ++n) codes[n] = (words[n] >> shift) & mask;
    } else {
        const uint32_t* next = words + source.columns;
        for (int n = 0; n < Columns; ++n)
            codes[n] = (words[n] >> shift | next[n] << (32 - shift)) & mask;
    }
}

// Packs one block of up to kColumns outputs. An offset of -1 is padding, whose activation is 0.
void pack_block(const QuantizedSource& source, const int64_t* offsets, int bits, int column,
                int columns, const Matrix& matrix, Place place) {
    Words quads[kQuadsPerBlock] = {};
    uint32_t codes[kColumns] = {};
    for (int input = 0; input < kBlock && offsets[input] >= 0; ++input) {
        if (columns == kColumns) {
            read_codes<kColumns>(source, offsets[input], bits, column, codes);
        } else {
            for (int n = 0; n < columns; ++n)
                read_codes<1>(source, offsets[input], bits, column + n, codes + n);
        }
        for (int n = 0; n < kColumns; ++n) quads[input / 4][n] |= codes[n] << 8 * (input % 4);
    }
    Words planes[8] = {};
    for (int quad = 0; quad < kQuadsPerBlock; ++quad) deposit(planes, bits, quad, quads[quad]);
    for (int n = 0; n < columns; n += matrix.half_width()) {
        uint8_t* target = locate(matrix, place, column + n);
        for (int plane = 0; plane < bits; ++plane, target += matrix.plane_bytes())
            std::memcpy(target, &planes[plane][n], matrix.plane_bytes());
    }
}

// Packs a segment and its header for up to kColumns outputs.
void pack_segment(const QuantizedSource& source, const int64_t* offsets, int group,
                  const Segment& segment, int first_block, int column, const Matrix& matrix) {
    const int columns = std::min(kColumns, matrix.outputs - column);
    for (int block = first_block; block < first_block + segment.blocks; ++block) {
        pack_block(source, offsets + block * kBlock, segment.bits, column, columns, matrix,
                   matrix.blocks[block]);
    }
    for (int n = 0; n < columns; n += matrix.half_width()) {
        uint8_t* scales = locate(matrix, segment.header, column + n);
        uint8_t* zeros = scales + matrix.half_width() * sizeof(Half);
        const size_t first = size_t(group) * source.columns + column + n;
        const int count = std::min(matrix.half_width(), columns - n);
        std::memcpy(scales, source.scales + first, count * sizeof(Half));
        if (source.zeros) std::memcpy(zeros, source.zeros + first, count);
    }
}

template <class Body>
void with_values(const FloatSource& source, const Body& body) {
    if (source.storage == Storage::kHalf) return body(static_cast<const Half*>(source.values));
    if (source.storage == Storage::kBFloat) return body(static_cast<const BFloat*>(source.values));
    return body(static_cast<const float*>(source.values));
}

// Rounds up to 32 weights of one output to a symmetric group of 8-bit codes.
template <class T>
void round_group(const T* values, int count, int lane, const Matrix& matrix, uint8_t* group) {
    float widened[kBlock] = {};
    for (int i = 0; i < count; ++i) widened[i] = to_float(values[i]);
    int32_t peak = 0;  // as bits, under which NaN is the largest and so reaches the scale
    for (const float value : widened)
        peak = std::max(peak, reinterpret<int32_t>(value) & 0x7fffffff);
    Half scale = to_half(reinterpret<float>(peak) / 127);
    // Rounded up, so that no code passes 127.
    if (to_float(scale) * 127 < reinterpret<float>(peak)) ++scale.bits;
    std::memcpy(group + lane * sizeof scale, &scale, sizeof scale);
    uint8_t codes[kBlock];
    std::memset(codes, 128, kBlock);
    if (peak != 0 && std::isfinite(to_float(scale))) {
        const float inverse = 1 / to_float(scale);
        for (int i = 0; i < kBlock; ++i) codes[i] = uint8_t(128 + nearest(widened[i] * inverse));
    }
    uint8_t* target = group + matrix.header_bytes() + 4 * lane;
    for (int plane = 0; plane < 8; ++plane)
        std::memcpy(target + plane * matrix.plane_bytes(), codes + 4 * plane, 4);
}

Outline outline_of(const Runtime& runtime, const QuantizedSource& source) {
    Outline outline;
    outline.matrix = sized(runtime, Storage::kQuantized, source.outputs, source.positions);
    require(source.outputs <= source.columns, "there are fewer columns than outputs");
    outline.matrix.symmetric = !source.zeros;
    int position = 0;
    for (int group = 0; group < source.groups; ++group) {
        const int bits = source.group_bits[group], size = source.group_sizes[group];
        require(bits >= 2 && bits <= 8 && bits != 7, "a group must have 2, 3, 4, 5, 6 or 8 bits");
        require(size > 0 && size <= source.positions - position,
                "the groups must add up to the inputs");
        for (const int end = position + size; position < end; ++position) {
            const int64_t offset = source.offsets[position];
            const int32_t input = source.inputs[position];
            require(offset >= 0 && offset <= int64_t(source.word_rows) * 32 - bits,
                    "a code lies outside the words");
            require(input >= 0 && input < source.positions, "an input is out of range");
            outline.offsets.push_back(offset);
            outline.layout.sources.push_back(input);
        }
        append_group(outline.matrix, outline.layout, bits, ceil_div(size, kBlock));
        outline.offsets.resize(outline.layout.sources.size(), -1);
        outline.segment_groups.resize(outline.matrix.segments.size(), group);
    }
    require(position == source.positions, "the groups must add up to the inputs");
    return outline;
}

// Packs every segment for the outputs [first, end).
void pack_columns(const QuantizedSource& source, const Outline& outline, int first, int end) {
    const Matrix& matrix = outline.matrix;
    int first_block = 0;
    for (size_t index = 0; index < matrix.segments.size(); ++index) {
        const Segment& segment = matrix.segments[index];
        for (int column = first; column < end; column += kColumns) {
            pack_segment(source, outline.offsets.data(), outline.segment_groups[index], segment,
                         first_block, column, matrix);
        }
        first_block += segment.blocks;
    }
}

}  // namespace

std::vector<Matrix> pack_quantized(Runtime& runtime, const std::vector<QuantizedSource>& sources) {
    require(!sources.empty(), "there is no matrix to pack");
    const int outputs = sources[0].outputs;
    std::vector<Outline> outlines;
    for (const QuantizedSource& source : sources) {
        require(source.outputs == outputs, "matrices that lie together need equally many outputs");
        outlines.push_back(outline_of(runtime, source));
    }
    allocate_strips(runtime, outlines);
    runtime.pool.run(ceil_div(outputs, kColumnsPerTask), [&](int task, int) {
        const int first = task * kColumnsPerTask, end = std::min(outputs, first + kColumnsPerTask);
        for (size_t index = 0; index < sources.size(); ++index)
            pack_columns(sources[index], outlines[index], first, end);
    });
    std::vector<Matrix> matrices;
    for (Outline& outline : outlines) matrices.push_back(std::move(outline.matrix));
    return matrices;
}

Matrix pack_floats(Runtime& runtime, const FloatSource& source) {
    Matrix matrix = sized(runtime, source.storage, source.outputs, source.inputs);
    const int width = matrix.strip_width;
    with_values(source, [&](const auto* values) {
        using T = std::decay_t<decltype(*values)>;
        matrix.strip_bytes = sizeof(T) * width * source.inputs;
        matrix.data = runtime.arena.take(matrix.strip_bytes * matrix.strips());
        runtime.pool.run(matrix.strips(), [&](int strip, int) {
            T* target = reinterpret_cast<T*>(matrix.float_strip(strip));
            const T* first = values + size_t(strip) * width * source.inputs;
            const int columns = std::min(width, source.outputs - strip * width);
            for (int start = 0; start < source.inputs; start += kBlock) {
                const int end = std::min(start + kBlock, source.inputs);
                for (int n = 0; n < columns; ++n) {
                    for (int k = start; k < end; ++k)
                        target[k * width + n] = first[n * source.inputs + k];
                }
            }
        });
    });
    return matrix;
}

Matrix pack_floats_as_int8(Runtime& runtime, const FloatSource& source) {
    std::vector<Outline> outlines(1);
    Outline& outline = outlines[0];
    outline.matrix = sized(runtime, Storage::kQuantized, source.outputs, source.inputs);
    const int blocks = ceil_div(source.inputs, kBlock);
    for (int block = 0; block < blocks; ++block) {
        const int end = std::min((block + 1) * kBlock, source.inputs);
        for (int input = block * kBlock; input < end; ++input)
            outline.layout.sources.push_back(input);
        append_group(outline.matrix, outline.layout, 8, 1);
        outline.segment_groups.push_back(block);
    }
    allocate_strips(runtime, outlines);
    Matrix matrix = std::move(outline.matrix);
    const int width = matrix.strip_width;
    with_values(source, [&](const auto* values) {
        runtime.pool.run(matrix.strips(), [&](int strip, int) {
            const int end = std::min((strip + 1) * width, source.outputs);
            for (int output = strip * width; output < end; ++output) {
                const auto* row = values + size_t(output) * source.inputs;
                const int lane = output % matrix.half_width();
                for (int block = 0; block < blocks; ++block) {
                    round_group(row + block * kBlock,
                                std::min(kBlock, source.inputs - block * kBlock), lane, matrix,
                                locate(matrix, matrix.segments[block].header, output));
                }
            }
        });
    });
    return matrix;
}

}  // namespace exlkit
