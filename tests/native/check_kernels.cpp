// The best kernels against the portable ones, for processors that can only be emulated, with no
// Python. tests/test_kernels.py holds the portable ones against NumPy.
//
//   check_kernels NAME    fails unless NAME is the instruction set that is chosen
#include <cstdio>
#include <numeric>
#include <random>

#include "packing.h"
#include "program.h"

using namespace exlkit;
using Values = std::vector<float>;

namespace {

int checks = 0, failures = 0;

void check(bool holds, const char* what, int trial) {
    ++checks;
    if (!holds) ++failures, std::printf("FAILED: %s, trial %d\n", what, trial);
}

bool close(const Values& found, const Values& wanted, double tolerance) {
    double error = 0, size = 0;
    for (size_t i = 0; i < wanted.size(); ++i) {
        error += std::pow(double(found[i]) - wanted[i], 2);
        size += std::pow(wanted[i], 2);
    }
    return size > 0 && std::sqrt(error / size) < tolerance;
}

Values normal(std::mt19937& random, size_t count, float spread = 1) {
    Values values(count);
    for (float& value : values) value = std::normal_distribution<float>(0, spread)(random);
    return values;
}

Values multiply(Runtime& runtime, const Matrix& matrix, Values input) {
    const size_t rows = input.size() / matrix.inputs, stride = matrix.strips() * kStrip;
    Values output(rows * stride);
    runtime.multiply({input.data(), size_t(matrix.inputs)}, int(rows),
                     {{&matrix, {output.data(), stride}}}, false);
    return output;
}

void compare(Runtime& best, Runtime& portable, const Matrix& matrix, const Values& input,
             int trial) {
    const Values found = multiply(best, matrix, input);
    check(close(found, multiply(portable, matrix, input), 1e-5), "matmul against portable", trial);
    const Values alone =
        multiply(best, matrix, Values(input.begin(), input.begin() + matrix.inputs));
    check(std::equal(alone.begin(), alone.end(), found.begin()), "a row alone and in a batch",
          trial);
}

// Trials take turns at random codes, all-zero codes and all-one codes, the last two with
// activations at the ends of their range.
void check_quantized(Runtime& best, Runtime& portable, int trial) {
    std::mt19937 random(trial);
    const int widths[] = {2, 3, 4, 5, 6, 8}, lengths[] = {1, 31, 32, 33, 64, 128};
    const int groups = 1 + random() % 6, columns = 8 + random() % 60, extreme = trial % 3;
    std::vector<int32_t> bits, sizes;
    std::vector<int64_t> offsets;
    std::vector<uint8_t> zeros;
    std::vector<Half> scales;
    int64_t end = 0;
    for (int group = 0; group < groups; ++group) {
        bits.push_back(widths[random() % 6]);
        sizes.push_back(lengths[random() % 6]);
        for (int i = 0; i < sizes.back(); ++i, end += bits.back()) offsets.push_back(end);
        for (const float scale : normal(random, columns, 0.02f)) {
            scales.push_back(to_half(scale));
            zeros.push_back(uint8_t(random() % (1 << bits.back())));
        }
    }
    const int positions = int(offsets.size()), word_rows = int(end / 32 + 1);
    std::vector<uint32_t> words(word_rows * columns);
    for (uint32_t& word : words) word = extreme ? 1u - extreme : uint32_t(random());
    std::vector<int32_t> inputs(positions);
    std::iota(inputs.begin(), inputs.end(), 0);
    std::shuffle(inputs.begin(), inputs.end(), random);
    const QuantizedSource source{word_rows,
                                 columns,
                                 groups,
                                 positions,
                                 words.data(),
                                 offsets.data(),
                                 inputs.data(),
                                 bits.data(),
                                 sizes.data(),
                                 scales.data(),
                                 trial % 2 ? zeros.data() : nullptr};

    Values input = normal(random, positions * (1 + random() % 40));
    if (extreme) std::fill(input.begin(), input.end(), trial % 4 < 2 ? 1.0f : -1.0f);
    if (!extreme) input[random() % positions] = 1000;
    const Matrix matrix = pack_quantized(best, source, columns);
    compare(best, portable, matrix, input, trial);
    input[0] = trial % 2 ? NAN : INFINITY;
    check(std::isnan(multiply(best, matrix, input)[0]),
          "a value that is not finite reaches the output", trial);
}

void check_floats(Runtime& best, Runtime& portable, int trial) {
    std::mt19937 random(trial);
    const int outputs = 8 + random() % 60, inputs = 8 + random() % 60;
    const Values singles = normal(random, outputs * inputs),
                 input = normal(random, inputs * (1 + trial));
    std::vector<Half> halves;
    std::vector<BFloat> truncated;
    for (const float value : singles) {
        halves.push_back(to_half(value));
        truncated.push_back({uint16_t(reinterpret<uint32_t>(value) >> 16)});
    }
    for (const FloatSource& source :
         {FloatSource{Storage::kFloat, outputs, inputs, singles.data()},
          FloatSource{Storage::kHalf, outputs, inputs, halves.data()},
          FloatSource{Storage::kBFloat, outputs, inputs, truncated.data()}}) {
        compare(best, portable, pack_floats(best, source), input, trial);
        compare(best, portable, pack_floats_as_int8(best, source), input, trial);
    }
}

// A norm, attention with RoPE, and the activation, over 150 tokens in chunks.
Values run_layer(const std::string& isa, int trial, int chunk) {
    std::mt19937 random(trial);
    const auto runtime = std::make_shared<Runtime>(2, isa);
    const int dims[] = {6, 24, 64}, dim = dims[trial % 3], heads = 1 + trial, width = heads * dim,
              tokens = 150;
    Program program(runtime, Attention({3, 1, heads, 1, dim}, {1.0, 0.1}, 1.1), tokens);
    const int input = program.add_buffer(width), queries = program.add_buffer(width);
    const int keys = program.add_buffer(dim), values = program.add_buffer(dim),
              output = program.add_buffer(width);
    program.add_rms_norm(input, queries, normal(random, dim, 1 + 3 * trial), 1e-5f);
    for (const int target : {keys, values}) {
        Values weights(dim * width);  // one 1 a row, so that both sides cache exactly the same
        for (int row = 0; row < dim; ++row) weights[row * width + random() % width] = 1;
        const Matrix matrix = pack_floats(*runtime, {Storage::kFloat, dim, width, weights.data()});
        program.add_linear(input, {{std::make_shared<Matrix>(matrix), target}}, false);
    }
    program.add_attention(0, trial % 2 ? 70 : 0, queries, keys, values, output);
    program.add_gated_silu(output, queries);
    program.add_keep_wanted({output});
    const Values rows = normal(random, tokens * width);
    Values result(rows.size());
    for (int start = 0; start < tokens; start += chunk) {
        program.run(&rows[start * width], {{chunk, start, chunk, {2, 0, 1}}}, nullptr,
                    &result[start * width]);
    }
    return result;
}

}  // namespace

int main(int count, char** arguments) {
    const std::string isa = available_kernels().front()->name;
    check(count == 2 && isa == arguments[1], "the expected instruction set is chosen", 0);
    Runtime best(3, isa), portable(1, "portable");
    for (int trial = 0; trial < 180; ++trial) check_quantized(best, portable, trial);
    for (int trial = 0; trial < 14; ++trial) check_floats(best, portable, trial);
    for (int trial = 0; trial < 7; ++trial) {
        const Values whole = run_layer(isa, trial, 150);
        check(close(whole, run_layer("portable", trial, 150), 1e-4), "a layer against portable",
              trial);
        check(whole == run_layer(isa, trial, 1), "a layer whole and token by token", trial);
    }
    std::printf("%s: %d passed, %d failed\n", isa.c_str(), checks - failures, failures);
    return failures != 0;
}
