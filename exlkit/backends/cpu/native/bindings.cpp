// The Python face of the extension; _native.pyi describes it.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <tuple>

#include "packing.h"
#include "program.h"
#include "require.h"
#include "sampler.h"

namespace py = pybind11;
using namespace exlkit;

namespace {

template <class T>
using Array = py::array_t<T, py::array::c_style>;
using Bias = std::optional<Array<float>>;
using SpanTuple = std::tuple<int, int, int, std::vector<int>>;

// Runs the body without the GIL, and as the runtime's only user.
template <class Body>
auto exclusively(Runtime& runtime, const Body& body) {
    py::gil_scoped_release released;
    std::lock_guard<std::mutex> lock(runtime.busy);
    return body();
}

int extent(const py::array& array, int dimensions, int axis) {
    require(array.ndim() == dimensions, "an array has the wrong number of dimensions");
    require(array.shape(axis) <= 1 << 28, "an array is too large");
    return int(array.shape(axis));
}

bool has_shape(const py::array& array, int rows, int columns) {
    return extent(array, 2, 0) == rows && extent(array, 2, 1) == columns;
}

std::shared_ptr<Matrix> with_bias(Matrix matrix, const Bias& bias) {
    if (bias) {
        require(extent(*bias, 1, 0) == matrix.outputs, "the bias needs one value for each output");
        matrix.bias.assign(bias->data(), bias->data() + matrix.outputs);
        matrix.bias.resize(size_t(matrix.strips()) * kStrip);
    }
    return std::make_shared<Matrix>(std::move(matrix));
}

std::shared_ptr<Matrix> quantized_matrix(Runtime& runtime, const Array<uint32_t>& words, const Array<int64_t>& offsets,
                                         const Array<int32_t>& inputs, const Array<int32_t>& group_bits,
                                         const Array<int32_t>& group_sizes, const Array<uint16_t>& scales,
                                         const std::optional<Array<uint8_t>>& zeros, int outputs, const Bias& bias) {
    const QuantizedSource source{extent(words, 2, 0), extent(words, 2, 1), extent(group_bits, 1, 0), extent(inputs, 1, 0),
                                 words.data(), offsets.data(), inputs.data(), group_bits.data(), group_sizes.data(),
                                 reinterpret_cast<const Half*>(scales.data()), zeros ? zeros->data() : nullptr};
    require(extent(offsets, 1, 0) == source.positions, "offsets and inputs differ in length");
    require(extent(group_sizes, 1, 0) == source.groups, "group bits and sizes differ in length");
    require(has_shape(scales, source.groups, source.columns), "scales must be [groups, columns]");
    require(!zeros || has_shape(*zeros, source.groups, source.columns), "zeros must be [groups, columns]");
    return with_bias(exclusively(runtime, [&] { return pack_quantized(runtime, source, outputs); }), bias);
}

std::shared_ptr<Matrix> float_matrix(Runtime& runtime, const py::array& values, bool as_int8, const Bias& bias) {
    const char type = values.dtype().char_();
    require(type == 'f' || type == 'e' || type == 'H', "weights must be float32, float16, or bfloat16 held as uint16");
    require(values.flags() & py::array::c_style, "weights must be contiguous");
    const Storage storage = type == 'f' ? Storage::kFloat : type == 'e' ? Storage::kHalf : Storage::kBFloat;
    const FloatSource source{storage, extent(values, 2, 0), extent(values, 2, 1), values.data()};
    const auto pack = as_int8 ? pack_floats_as_int8 : pack_floats;
    return with_bias(exclusively(runtime, [&] { return pack(runtime, source); }), bias);
}

py::object multiply(Runtime& runtime, const Matrix& matrix, const Array<float>& input) {
    const int rows = extent(input, 2, 0), stride = matrix.strips() * kStrip;
    require(rows <= 1 << 16 && extent(input, 2, 1) == matrix.inputs, "the rows have the wrong shape for the matrix");
    Array<float> output({rows, stride});
    const Rows source{const_cast<float*>(input.data()), size_t(matrix.inputs)};
    const Product product{&matrix, {output.mutable_data(), size_t(stride)}};
    exclusively(runtime, [&] { runtime.multiply(source, rows, {product}, false); });
    return output[py::make_tuple(py::ellipsis(), py::slice(0, matrix.outputs, 1))];
}

Array<float> run(Program& program, const Array<float>& input, const std::vector<SpanTuple>& described,
                 const std::optional<Array<int32_t>>& positions) {
    std::vector<Span> spans;
    for (const auto& [tokens, start, logits, pages] : described) spans.push_back({tokens, start, logits, pages});
    const auto [rows, wanted] = program.count_rows(spans);
    require(has_shape(input, rows, program.input_width()), "the input needs one row for each token");
    require(!positions || has_shape(*positions, rows, program.rope_pairs()), "positions must be [tokens, pairs]");
    Array<float> output({wanted, program.output_width()});
    const float* source = input.data();
    float* target = output.mutable_data();
    exclusively(program.runtime(), [&] { program.run(source, spans, positions ? positions->data() : nullptr, target); });
    return output;
}

using SamplingTuple = std::tuple<Array<float>, double, int, double, double, double>;

std::vector<int> sample_tokens(const std::vector<SamplingTuple>& described) {
    std::vector<SamplingRow> rows;
    for (const auto& [logits, temperature, top_k, top_p, min_p, quantile] : described) {
        require(extent(logits, 1, 0) > 0, "a row of logits is empty");
        require(temperature == 0 || temperature >= 1e-30, "the temperature is out of range");
        require(top_p >= 0 && min_p <= 1, "top_p or min_p is out of range");
        rows.push_back({logits.data(), extent(logits, 1, 0), temperature, top_k, top_p, min_p, quantile});
    }
    py::gil_scoped_release released;
    std::vector<int> tokens;
    for (const SamplingRow& row : rows) tokens.push_back(sample_token(row));
    return tokens;
}

}  // namespace

PYBIND11_MODULE(_native, module) {
    using namespace py::literals;

    module.attr("PAGE_SIZE") = kPageSize;
    module.def("instruction_sets", [] {
        std::vector<std::string> names;
        for (const KernelTable* table : available_kernels()) names.push_back(table->name);
        return names;
    });

    module.def("sample_tokens", sample_tokens);

    py::class_<Matrix, std::shared_ptr<Matrix>>(module, "Matrix")
        .def_property_readonly("nbytes", [](const Matrix& matrix) { return matrix.strip_bytes * matrix.strips(); });

    py::class_<Runtime, std::shared_ptr<Runtime>>(module, "Runtime")
        .def(py::init<int, const std::string&>(), "threads"_a, "isa"_a)
        .def("quantized_matrix", quantized_matrix, "words"_a, "offsets"_a, "inputs"_a, "group_bits"_a,
             "group_sizes"_a, "scales"_a, "zeros"_a, "outputs"_a, "bias"_a)
        .def("float_matrix", float_matrix, "values"_a, "as_int8"_a, "bias"_a)
        .def("multiply", multiply)
        .def("measure_bandwidth", [](Runtime& runtime, size_t size, int passes) {
            return exclusively(runtime, [&] { return runtime.measure_bandwidth(size, passes); });
        });

    py::class_<Program>(module, "Program")
        .def(py::init([](std::shared_ptr<Runtime> runtime, int max_rows, int pages, int layers, int heads, int kv_heads,
                         int head_dim, std::vector<double> inverse_frequencies, double attention_factor) {
                 Attention attention({pages, layers, heads, kv_heads, head_dim}, std::move(inverse_frequencies), attention_factor);
                 return std::make_unique<Program>(std::move(runtime), std::move(attention), max_rows);
             }),
             "runtime"_a, "max_rows"_a, "pages"_a, "layers"_a, "heads"_a, "kv_heads"_a, "head_dim"_a,
             "inverse_frequencies"_a, "attention_factor"_a)
        .def_property_readonly("cache_bytes", &Program::cache_bytes)
        .def("add_buffer", &Program::add_buffer)
        .def("add_rms_norm", &Program::add_rms_norm)
        .def("add_linear", &Program::add_linear, "source"_a, "targets"_a, "accumulate"_a = false)
        .def("add_attention", &Program::add_attention)
        .def("add_gated_silu", &Program::add_gated_silu)
        .def("add_keep_wanted", &Program::add_keep_wanted)
        .def("run", run, "rows"_a, "spans"_a, "positions"_a = py::none())
        .def("copy", [](Program& program, int source, int target, int count) {
            exclusively(program.runtime(), [&] { program.copy(source, target, count); });
        });
}
