// Kernels against the portable ones, for processors that can only be emulated, with no Python.
// The tests in tests/backends hold the portable ones against NumPy.
//
//   check_kernels NAME...    fails unless these are the first instruction sets on offer, in order
#include <chrono>
#include <cstdio>
#include <numeric>
#include <random>

#include "packing.h"
#include "program.h"
#include "sampler.h"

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

// The result has no padding, since that differs between instruction sets.
Values multiply(Runtime& runtime, const Matrix& matrix, Values input) {
    const int rows = int(input.size()) / matrix.inputs;
    Values padded(rows * padded_stride(matrix.outputs)), result;
    const Rows source{input.data(), size_t(matrix.inputs)},
        target{padded.data(), padded_stride(matrix.outputs)};
    runtime.multiply({{{source}, rows, nullptr, &matrix, target}});
    for (int row = 0; row < rows; ++row)
        result.insert(result.end(), target[row], target[row] + matrix.outputs);
    return result;
}

// pack(runtime) gives the matrix in that runtime's layout.
template <class Pack>
void compare(Runtime& tested, Runtime& reference, const Pack& pack, const Values& input,
             int trial) {
    const Matrix matrix = pack(tested);
    const Values found = multiply(tested, matrix, input);
    const Values wanted = multiply(reference, pack(reference), input);
    if (std::string(tested.kernels.name) == reference.kernels.name) {
        check(found == wanted, "matmul in two builds of one instruction set", trial);
    } else {
        check(close(found, wanted, 1e-5), "matmul against portable", trial);
    }
    const Values alone = multiply(tested, matrix, Values(input.end() - matrix.inputs, input.end()));
    check(std::equal(alone.rbegin(), alone.rend(), found.rbegin()), "a row alone and in a batch",
          trial);
}

// Trials take turns at random codes, all-zero codes and all-one codes, the last two with
// activations at the ends of their range. They also take turns at the three kinds of header.
void check_quantized(Runtime& tested, Runtime& reference, int trial) {
    std::mt19937 random(trial);
    const int widths[] = {2, 3, 4, 5, 6, 8}, lengths[] = {1, 31, 32, 64, 128, 200};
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
    QuantizedSource source{word_rows,     columns,        groups,        positions,   columns,
                           words.data(),  offsets.data(), inputs.data(), bits.data(), sizes.data(),
                           scales.data(), nullptr,        nullptr};
    std::vector<uint8_t> scale_codes(groups * columns);
    for (uint8_t& code : scale_codes) code = uint8_t(random() % ScaleTable::kSize);
    std::vector<Half> scale_tables;
    for (const float scale : normal(random, groups * ScaleTable::kSize, 0.02f))
        scale_tables.push_back(to_half(scale));
    if (trial % 2 == 1) {
        source.zeros = zeros.data();
    } else if (trial % 4 == 2) {
        source.scales = scale_tables.data();
        source.scale_codes = scale_codes.data();
    }

    Values input = normal(random, positions * (1 + random() % 40));
    if (extreme) std::fill(input.begin(), input.end(), trial % 4 < 2 ? 1.0f : -1.0f);
    if (!extreme) input[random() % positions] = 1000;
    // The matrix lies alone, or last of two or three.
    const std::vector<QuantizedSource> sources(1 + trial / 6 % 3, source);
    const auto pack = [&](Runtime& runtime) { return pack_quantized(runtime, sources).back(); };
    compare(tested, reference, pack, input, trial);
    input[0] = trial % 2 ? NAN : INFINITY;
    check(std::isnan(multiply(tested, pack(tested), input)[0]),
          "a value that is not finite reaches the output", trial);
}

void check_floats(Runtime& tested, Runtime& portable, int trial) {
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
        for (const auto pack : {pack_floats, pack_floats_as_int8}) {
            compare(
                tested, portable, [&](Runtime& runtime) { return pack(runtime, source); }, input,
                trial);
        }
    }
}

// Every operation of a layer, over 150 tokens in chunks. The keys and values are picked from the
// input, so that all instruction sets cache exactly the same, and only the queries are normalised.
Values run_layer(const std::string& isa, int trial, int chunk) {
    std::mt19937 random(trial);
    const auto runtime = std::make_shared<Runtime>(2, isa);
    const int dims[] = {6, 40, 64}, dim = dims[trial % 3], heads = 1 + trial, width = heads * dim,
              tokens = 150;
    const bool is_odd = trial % 2 == 1;
    const auto pack = [&](int outputs, const Values& weights) {
        return std::make_shared<Matrix>(pack_floats(
            *runtime, {Storage::kFloat, outputs, int(weights.size()) / outputs, weights.data()}));
    };
    const auto random_matrix = [&](int outputs, int inputs) {
        return pack(outputs, normal(random, outputs * inputs, 0.2f));
    };

    Program program(runtime, {3, 1, heads, 1, dim, trial < 4 ? 16 : 8}, tokens);
    const int input = program.add_buffer(width), queries = program.add_buffer(width);
    const int keys = program.add_buffer(dim), values = program.add_buffer(dim),
              output = program.add_buffer(width);
    program.add_norm(input, queries, {dim, 1e-5f, is_odd, false},
                     normal(random, dim, 1 + 3 * trial), normal(random, dim));
    for (const int target : {keys, values}) {
        Values weights(dim * width);
        for (int row = 0; row < dim; ++row) weights[row * width + random() % width] = 1;
        program.add_linear(input, {{pack(dim, weights), target}}, 1, false);
    }
    const int rope = program.add_rope({1.0, 0.1}, 1.1, is_odd);
    const AttentionLayer attention{0, is_odd ? 70 : 0, rope, 0.2f, trial % 3 == 0 ? 5.0f : 0.0f};
    program.add_attention(attention, queries, keys, values, output);

    ExpertLayer mixture{random_matrix(3, width), {}, 2, is_odd, nullptr};
    for (const Activation activation :
         {Activation::kSilu, Activation::kGeluTanh, Activation::kSilu}) {
        mixture.experts.push_back({random_matrix(20, width), random_matrix(20, width),
                                   random_matrix(width, 20), activation});
    }
    mixture.experts[0].up->updates = {{random_matrix(5, width), random_matrix(20, 5), 0.5f}};
    program.add_experts(input, output, mixture, 0.5f);
    program.add_soft_cap(output, 30);
    program.set_output(output);

    const Values rows = normal(random, tokens * width);
    Values result(rows.size());
    for (int start = 0; start < tokens; start += chunk) {
        program.run(&rows[start * width], {{chunk, start, chunk, {2, 0, 1}, 0}}, {},
                    &result[start * width]);
    }
    return result;
}

// The trials go through every way of cutting the candidates down.
void check_sampling(Runtime& tested, Runtime& portable, int trial) {
    std::mt19937 random(trial);
    Values logits = normal(random, 2 + random() % 1000, 3);
    const int size = int(logits.size());
    logits[random() % size] = -INFINITY;
    const double temperature = trial % 5 * 0.5;
    const int top_k = trial % 3 == 0 ? 5 : 0;
    const double top_p = trial % 2 == 0 ? 0.9 : 1, min_p = trial % 7 == 0 ? 0.05 : 0;
    const double quantile = (1 + random() % 1000) / 1001.0;
    const SamplingRow row{logits.data(), size, temperature, top_k, top_p, min_p, quantile};
    const int token = sample_token(tested.kernels, row);
    check(token >= 0 && token == sample_token(portable.kernels, row), "a token against portable",
          trial);
    logits[random() % size] = trial % 2 ? NAN : INFINITY;
    check(sample_token(tested.kernels, row) == kNoToken, "a logit that is not finite is found",
          trial);
}

// One thread is held up in its first task until the other has done all that is not in its hands.
// The other waits for it to begin, so that both take part.
void check_uneven_sharing(int slow_thread) {
    constexpr int kTasks = 100, kFirstRun = kTasks / 2 / 8;
    ThreadPool pool(2);
    std::atomic<int> runs[kTasks] = {}, tasks_of[2] = {};
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(20);
    pool.run(kTasks, [&](int task, int thread) {
        ++runs[task];
        ++tasks_of[thread];
        const int awaited = thread == slow_thread ? kTasks - kFirstRun : 1;
        while (tasks_of[1 - thread] < awaited && std::chrono::steady_clock::now() < deadline) {
            std::this_thread::yield();
        }
    });
    check(std::count(runs, runs + kTasks, 1) == kTasks, "each task runs once", slow_thread);
    check(tasks_of[slow_thread] == kFirstRun, "a slow thread leaves its share to a fast one",
          slow_thread);
}

// Tasks of very different lengths make the threads steal, and steal from thieves.
void check_stealing() {
    ThreadPool pool(5);
    for (int tasks = 2; tasks < 300; ++tasks) {
        std::vector<std::atomic<int>> runs(tasks);
        pool.run(tasks, [&](int task, int) {
            if (task % 7 == 0) std::this_thread::sleep_for(std::chrono::microseconds(20));
            ++runs[task];
        });
        check(std::count(runs.begin(), runs.end(), 1) == tasks, "stolen tasks run once", tasks);
    }
}

// The builds for Intel and for AMD differ only in their tiles and prefetches.
void check_vnni_builds() {
    Runtime amd(2, *avx512_vnni_amd_kernels()), intel(1, *avx512_vnni_intel_kernels());
    for (int trial = 0; trial < 60; ++trial) check_quantized(amd, intel, trial);
}

void check_instruction_set(const std::string& isa) {
    if (isa == "avx512-vnni") check_vnni_builds();
    Runtime tested(2, isa), portable(1, "portable");
    for (int trial = 0; trial < 180; ++trial) check_quantized(tested, portable, trial);
    for (int trial = 0; trial < 18; ++trial) check_floats(tested, portable, trial);
    for (int trial = 0; trial < 210; ++trial) check_sampling(tested, portable, trial);
    for (int trial = 0; trial < 7; ++trial) {
        const Values whole = run_layer(isa, trial, 150);
        check(close(whole, run_layer("portable", trial, 150), 1e-4), "a layer against portable",
              trial);
        check(whole == run_layer(isa, trial, 1), "a layer whole and token by token", trial);
    }
}

}  // namespace

int main(int count, char** arguments) {
    const std::vector<const KernelTable*>& available = available_kernels();
    for (int slow_thread = 0; slow_thread < 2; ++slow_thread) check_uneven_sharing(slow_thread);
    check_stealing();
    for (int index = 0; index + 1 < count; ++index) {
        const std::string isa = arguments[index + 1];
        const bool is_offered = size_t(index) < available.size() && isa == available[index]->name;
        check(is_offered, "the instruction set is on offer in its place", index);
        if (is_offered) check_instruction_set(isa);
        std::printf("after %s: %d passed, %d failed\n", isa.c_str(), checks - failures, failures);
    }
    return failures != 0;
}
