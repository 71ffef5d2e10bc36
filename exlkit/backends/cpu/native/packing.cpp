#include "packing.h"

#include <array>

#include "outline.h"
#include "planes.h"
#include "require.h"

namespace exlkit {
namespace {

constexpr int kMaxWidth = 1 << 22;
// Outputs packed at once, and outputs in a task, so that each row of the source is read in long
// runs.
constexpr int kColumns = 16;
constexpr int kColumnsPerTask = 256;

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

// Fills a group's header for the half of a strip that starts at this column.
void pack_header(const QuantizedSource& source, int group, int column, const Matrix& matrix,
                 uint8_t* header) {
    const size_t first = size_t(group) * source.columns + column;
    const int count = std::min(matrix.half_width(), matrix.outputs - column);
    if (source.scale_codes) {
        const int bytes = matrix.header_bytes();
        for (int n = 0; n < count; ++n) {
            const int code = source.scale_codes[first + n] % ScaleTable::kSize;
            if (n < bytes) {
                header[n] = uint8_t(code);
            } else {
                header[n - bytes] |= code << 4;
            }
        }
    } else {
        std::memcpy(header, source.scales + first, count * sizeof(Half));
        uint8_t* zeros = header + matrix.half_width() * sizeof(Half);
        if (source.zeros) std::memcpy(zeros, source.zeros + first, count);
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
    for (int first = column; first < column + columns; first += matrix.half_width())
        pack_header(source, group, first, matrix, locate(matrix, segment.header, first));
}

template <class Body>
void with_values(const FloatSource& source, const Body& body) {
    if (source.storage == Storage::kHalf) return body(static_cast<const Half*>(source.values));
    if (source.storage == Storage::kBFloat) return body(static_cast<const BFloat*>(source.values));
    return body(static_cast<const float*>(source.values));
}

// Rounds up to 32 weights of one output to a symmetric group of 8-bit codes.
template <class T>
void round_group(const T* values, int count, int output, int group, const Matrix& matrix) {
    const int lane = output % matrix.half_width();
    float widened[kBlock] = {};
    for (int i = 0; i < count; ++i) widened[i] = to_float(values[i]);
    int32_t peak = 0;  // as bits, under which NaN is the largest and so reaches the scale
    for (const float value : widened)
        peak = std::max(peak, reinterpret<int32_t>(value) & 0x7fffffff);
    Half scale = to_half(reinterpret<float>(peak) / 127);
    // Rounded up, so that no code passes 127.
    if (to_float(scale) * 127 < reinterpret<float>(peak)) ++scale.bits;
    uint8_t* header = locate(matrix, matrix.segments[group].header, output);
    std::memcpy(header + lane * sizeof scale, &scale, sizeof scale);
    uint8_t codes[kBlock];
    std::memset(codes, 128, kBlock);
    if (peak != 0 && std::isfinite(to_float(scale))) {
        const float inverse = 1 / to_float(scale);
        for (int i = 0; i < kBlock; ++i) codes[i] = uint8_t(128 + nearest(widened[i] * inverse));
    }
    uint8_t* target = locate(matrix, matrix.blocks[group], output) + 4 * lane;
    for (int plane = 0; plane < 8; ++plane)
        std::memcpy(target + plane * matrix.plane_bytes(), codes + 4 * plane, 4);
}

HeaderKind header_kind_of(const QuantizedSource& source) {
    require(!source.scale_codes || !source.zeros, "scale codes cannot go with zero points");
    if (source.scale_codes) return HeaderKind::kScaleCodes;
    return source.zeros ? HeaderKind::kScalesAndZeros : HeaderKind::kScales;
}

ScaleTable scale_table_of(const QuantizedSource& source, int group) {
    ScaleTable table = {};
    if (!source.scale_codes) return table;
    for (int code = 0; code < ScaleTable::kSize; ++code) {
        const Half scale = source.scales[size_t(group) * ScaleTable::kSize + code];
        table.low_bytes[code] = uint8_t(scale.bits);
        table.high_bytes[code] = uint8_t(scale.bits >> 8);
    }
    return table;
}

Outline outline_of(const Runtime& runtime, const QuantizedSource& source) {
    Outline outline;
    outline.matrix = sized(runtime, Storage::kQuantized, source.outputs, source.positions);
    require(source.outputs <= source.columns, "there are fewer columns than outputs");
    outline.matrix.header_kind = header_kind_of(source);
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
        outline.append_group(bits, ceil_div(size, kBlock), scale_table_of(source, group));
        outline.offsets.resize(outline.layout.sources.size(), -1);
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
        outline.append_group(8, 1);
    }
    allocate_strips(runtime, outlines);
    Matrix matrix = std::move(outline.matrix);
    const int width = matrix.strip_width;
    with_values(source, [&](const auto* values) {
        runtime.pool.run(matrix.strips(), [&](int strip, int) {
            const int end = std::min((strip + 1) * width, source.outputs);
            for (int output = strip * width; output < end; ++output) {
                const auto* row = values + size_t(output) * source.inputs;
                for (int block = 0; block < blocks; ++block) {
                    const int count = std::min(kBlock, source.inputs - block * kBlock);
                    round_group(row + block * kBlock, count, output, block, matrix);
                }
            }
        });
    });
    return matrix;
}

}  // namespace exlkit
