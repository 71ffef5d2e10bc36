#include "packing.h"

#include "require.h"

namespace exlkit {
namespace {

constexpr int kMaxWidth = 1 << 22;
// Strips packed together, so that each row of the source is read in long runs.
constexpr int kStripsPerTask = 16;

Matrix sized(Storage storage, int outputs, int inputs) {
    require(outputs > 0 && outputs <= kMaxWidth && inputs > 0 && inputs <= kMaxWidth,
            "a matrix needs from 1 to 2^22 inputs and outputs");
    Matrix matrix;
    matrix.storage = storage;
    matrix.outputs = outputs;
    matrix.inputs = inputs;
    return matrix;
}

void append_group(Matrix& matrix, int bits, int blocks) {
    if (matrix.runs.empty() || matrix.runs.back().bits != bits || matrix.runs.back().blocks_per_group != blocks) {
        matrix.runs.push_back({bits, 0, blocks});
    }
    ++matrix.runs.back().groups;
    const uint32_t header = uint32_t(matrix.strip_bytes);
    matrix.strip_bytes += matrix.header_bytes();
    for (int block = 0; block < blocks; ++block) {
        matrix.places.push_back({bits, header, uint32_t(matrix.strip_bytes)});
        matrix.strip_bytes += 2 * bits * kPlaneBytes;
    }
    matrix.layout.group_ends.push_back(int(matrix.places.size()));
}

void skip_gather_if_in_order(InputLayout& layout) {
    for (size_t i = 0; i < layout.sources.size(); ++i) {
        if (layout.sources[i] != int32_t(i)) return;
    }
    layout.sources = {};
}

// planes[p][n] is the four bytes of output n in plane p.
using Planes = uint32_t[8][kStrip];

void deposit(Planes& planes, int bits, int input, const uint32_t (&codes)[kStrip]) {
    const int plane = input / 4 * bits / 8, shift = input / 4 * bits % 8, byte = 8 * (input % 4);
    for (int n = 0; n < kStrip; ++n) planes[plane][n] |= ((codes[n] << shift) & 0xff) << byte;
    if (shift + bits > 8) {
        for (int n = 0; n < kStrip; ++n) planes[plane + 1][n] |= (codes[n] >> (8 - shift)) << byte;
    }
}

void write_block(const Planes& planes, int bits, uint8_t* target) {
    for (int half = 0; half < 2; ++half) {
        for (int plane = 0; plane < bits; ++plane, target += kPlaneBytes) {
            std::memcpy(target, planes[plane] + half * kLanes, kPlaneBytes);
        }
    }
}

template <int Columns>
void read_codes(const QuantizedSource& source, int64_t offset, int bits, int column, uint32_t* codes) {
    const uint32_t* words = source.words + offset / 32 * source.columns + column;
    const int shift = int(offset % 32);
    // The flip makes an 8-bit code signed.
    const uint32_t mask = (1u << bits) - 1, flip = bits == 8 ? 0x80 : 0;
    if (shift + bits <= 32) {
        for (int n = 0; n < Columns; ++n) codes[n] = ((words[n] >> shift) & mask) ^ flip;
    } else {
        const uint32_t* next = words + source.columns;
        for (int n = 0; n < Columns; ++n) codes[n] = ((words[n] >> shift | next[n] << (32 - shift)) & mask) ^ flip;
    }
}

// Packs one block of one strip. An offset of -1 is padding, whose activation is always 0.
void pack_block(const QuantizedSource& source, const int64_t* offsets, int bits, int column, int columns,
                uint8_t* target) {
    Planes planes = {};
    uint32_t codes[kStrip] = {};
    for (int input = 0; input < kBlock && offsets[input] >= 0; ++input) {
        if (columns == kStrip) {
            read_codes<kStrip>(source, offsets[input], bits, column, codes);
        } else {
            for (int n = 0; n < columns; ++n) read_codes<1>(source, offsets[input], bits, column + n, codes + n);
        }
        deposit(planes, bits, input, codes);
    }
    write_block(planes, bits, target);
}

template <class Body>
void with_values(const FloatSource& source, const Body& body) {
    if (source.storage == Storage::kHalf) return body(static_cast<const Half*>(source.values));
    if (source.storage == Storage::kBFloat) return body(static_cast<const BFloat*>(source.values));
    return body(static_cast<const float*>(source.values));
}

template <class T>
void round_group(const T* values, int count, int output, uint8_t* group) {
    float widened[kBlock] = {};
    for (int i = 0; i < count; ++i) widened[i] = to_float(values[i]);
    int32_t peak = 0;  // as bits, under which NaN is the largest and so reaches the scale
    for (const float value : widened) peak = std::max(peak, reinterpret<int32_t>(value) & 0x7fffffff);
    Half scale = to_half(reinterpret<float>(peak) / 127);
    // Rounded up, so that no code passes 127.
    if (to_float(scale) * 127 < reinterpret<float>(peak)) ++scale.bits;
    std::memcpy(group + output * sizeof scale, &scale, sizeof scale);
    if (peak == 0 || !std::isfinite(to_float(scale))) return;
    const float inverse = 1 / to_float(scale);
    int8_t codes[kBlock];
    for (int i = 0; i < kBlock; ++i) codes[i] = int8_t(nearest(widened[i] * inverse));
    uint8_t* lane = group + kStrip * sizeof scale + output / kLanes * 8 * kPlaneBytes + output % kLanes * 4;
    for (int plane = 0; plane < 8; ++plane) std::memcpy(lane + plane * kPlaneBytes, codes + 4 * plane, 4);
}

}  // namespace

Matrix pack_quantized(Runtime& runtime, const QuantizedSource& source, int outputs) {
    Matrix matrix = sized(Storage::kQuantized, outputs, source.positions);
    require(outputs <= source.columns, "there are fewer columns than outputs");
    matrix.symmetric = !source.zeros;
    std::vector<int64_t> offsets;
    int position = 0;
    for (int group = 0; group < source.groups; ++group) {
        const int bits = source.group_bits[group], size = source.group_sizes[group];
        require(bits >= 2 && bits <= 8 && bits != 7, "a group must have 2, 3, 4, 5, 6 or 8 bits");
        require(size > 0 && size <= source.positions - position, "the groups must add up to the inputs");
        for (const int end = position + size; position < end; ++position) {
            const int64_t offset = source.offsets[position];
            const int32_t input = source.inputs[position];
            require(offset >= 0 && offset <= int64_t(source.word_rows) * 32 - bits, "a code lies outside the words");
            require(input >= 0 && input < source.positions, "an input is out of range");
            offsets.push_back(offset);
            matrix.layout.sources.push_back(input);
        }
        append_group(matrix, bits, ceil_div(size, kBlock));
        offsets.resize(matrix.places.size() * kBlock, -1);
        matrix.layout.sources.resize(offsets.size(), -1);
    }
    require(position == source.positions, "the groups must add up to the inputs");
    skip_gather_if_in_order(matrix.layout);
    matrix.data = runtime.arena.take(matrix.strip_bytes * matrix.strips());

    runtime.pool.run(ceil_div(matrix.strips(), kStripsPerTask), [&](int task, int) {
        const int end_strip = std::min(matrix.strips(), (task + 1) * kStripsPerTask);
        for (int block = 0, group = 0; block < matrix.layout.blocks(); ++block) {
            group += block == matrix.layout.group_ends[group];
            const BlockPlace& place = matrix.places[block];
            for (int strip = task * kStripsPerTask; strip < end_strip; ++strip) {
                const int column = strip * kStrip, columns = std::min(kStrip, outputs - column);
                pack_block(source, &offsets[size_t(block) * kBlock], place.bits, column, columns,
                           matrix.strip(strip) + place.codes);
                if (block + 1 != matrix.layout.group_ends[group]) continue;
                uint8_t* header = matrix.strip(strip) + place.header;
                const size_t first = size_t(group) * source.columns + column;
                std::memcpy(header, source.scales + first, columns * sizeof(Half));
                if (source.zeros) std::memcpy(header + kStrip * sizeof(Half), source.zeros + first, columns);
            }
        }
    });
    return matrix;
}

Matrix pack_floats(Runtime& runtime, const FloatSource& source) {
    Matrix matrix = sized(source.storage, source.outputs, source.inputs);
    with_values(source, [&](const auto* values) {
        using T = std::decay_t<decltype(*values)>;
        matrix.strip_bytes = sizeof(T) * kStrip * source.inputs;
        matrix.data = runtime.arena.take(matrix.strip_bytes * matrix.strips());
        runtime.pool.run(matrix.strips(), [&](int strip, int) {
            T* target = reinterpret_cast<T*>(matrix.strip(strip));
            const T* first = values + size_t(strip) * kStrip * source.inputs;
            const int columns = std::min(kStrip, source.outputs - strip * kStrip);
            for (int start = 0; start < source.inputs; start += kBlock) {
                const int end = std::min(start + kBlock, source.inputs);
                for (int n = 0; n < columns; ++n) {
                    for (int k = start; k < end; ++k) target[k * kStrip + n] = first[n * source.inputs + k];
                }
            }
        });
    });
    return matrix;
}

Matrix pack_floats_as_int8(Runtime& runtime, const FloatSource& source) {
    Matrix matrix = sized(Storage::kQuantized, source.outputs, source.inputs);
    const int blocks = ceil_div(source.inputs, kBlock);
    for (int block = 0; block < blocks; ++block) append_group(matrix, 8, 1);
    for (int i = 0; i < blocks * kBlock; ++i) matrix.layout.sources.push_back(i < source.inputs ? i : -1);
    skip_gather_if_in_order(matrix.layout);
    matrix.data = runtime.arena.take(matrix.strip_bytes * matrix.strips());
    with_values(source, [&](const auto* values) {
        runtime.pool.run(matrix.strips(), [&](int strip, int) {
            for (int n = 0; n < std::min(kStrip, source.outputs - strip * kStrip); ++n) {
                const auto* row = values + size_t(strip * kStrip + n) * source.inputs;
                for (int block = 0; block < blocks; ++block) {
                    round_group(row + block * kBlock, std::min(kBlock, source.inputs - block * kBlock), n,
                                matrix.strip(strip) + matrix.places[block].header);
                }
            }
        });
    });
    return matrix;
}

}  // namespace exlkit
