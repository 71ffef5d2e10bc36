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
using OptionalBytes = std::optional<Array<uint8_t>>;
using MlpTuple = std::tuple<SharedMatrix, SharedMatrix, SharedMatrix, Activation>;
using QuantizedTuple =
    std::tuple<Array<uint32_t>, Array<int64_t>, Array<int32_t>, Array<int32_t>, Array<int32_t>,
               Array<uint16_t>, OptionalBytes, OptionalBytes, int, Bias>;
using SpanTuple = std::tuple<int, int, int, std::vector<int>, int>;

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
        matrix.bias.resize(size_t(matrix.strips()) * matrix.strip_width);
    }
    return std::make_shared<Matrix>(std::move(matrix));
}

QuantizedSource source_of(const QuantizedTuple& weight) {
    const auto& [words, offsets, inputs, group_bits, group_sizes, scales, zeros, scale_codes,
                 outputs, bias] = weight;
    const QuantizedSource source{extent(words, 2, 0),
                                 extent(words, 2, 1),
                                 extent(group_bits, 1, 0),
                                 extent(inputs, 1, 0),
                                 outputs,
                                 words.data(),
                                 offsets.data(),
                                 inputs.data(),
                                 group_bits.data(),
                                 group_sizes.data(),
                                 reinterpret_cast<const Half*>(scales.data()),
                                 zeros ? zeros->data() : nullptr,
                                 scale_codes ? scale_codes->data() : nullptr};
    require(extent(offsets, 1, 0) == source.positions, "offsets and inputs differ in length");
    require(extent(group_sizes, 1, 0) == source.groups, "group bits and sizes differ in length");
    require(has_shape(scales, source.groups, scale_codes ? ScaleTable::kSize : source.columns),
            "scales must be [groups, columns], or [groups, 16] with scale codes");
    require(!scale_codes || has_shape(*scale_codes, source.groups, source.columns),
            "scale codes must be [groups, columns]");
    require(!zeros || has_shape(*zeros, source.groups, source.columns),
            "zeros must be [groups, columns]");
    return source;
}

std::vector<SharedMatrix> quantized_matrices(Runtime& runtime,
                                             const std::vector<QuantizedTuple>& weights) {
    std::vector<QuantizedSource> sources;
    for (const QuantizedTuple& weight : weights) sources.push_back(source_of(weight));
    std::vector<Matrix> packed =
        exclusively(runtime, [&] { return pack_quantized(runtime, sources); });
    std::vector<SharedMatrix> matrices;
    for (size_t index = 0; index < weights.size(); ++index)
        matrices.push_back(with_bias(std::move(packed[index]), std::get<Bias>(weights[index])));
    return matrices;
}

std::shared_ptr<Matrix> float_matrix(Runtime& runtime, const py::array& values, bool as_int8,
                                     const Bias& bias) {
    const char type = values.dtype().char_();
    require(type == 'f' || type == 'e' || type == 'H',
            "weights must be float32, float16, or bfloat16 held as uint16");
    require(values.flags() & py::array::c_style, "weights must be contiguous");
    const Storage storage = type == 'f'   ? Storage::kFloat
                            : type == 'e' ? Storage::kHalf
                                          : Storage::kBFloat;
    const FloatSource source{storage, extent(values, 2, 0), extent(values, 2, 1), values.data()};
    const auto pack = as_int8 ? pack_floats_as_int8 : pack_floats;
    return with_bias(exclusively(runtime, [&] { return pack(runtime, source); }), bias);
}

void set_update(Matrix& matrix, int adapter, std::shared_ptr<Matrix> down,
                std::shared_ptr<Matrix> up, float scale) {
    require(adapter >= 0 && adapter < 1 << 16, "an adapter's number is out of range");
    for (const Matrix* factor : {down.get(), up.get()}) {
        require(factor && factor != &matrix && factor->storage != Storage::kQuantized,
                "an adapter's matrices must be floats");
        require(factor->strip_width == matrix.strip_width,
                "an adapter was packed for other kernels");
    }
    require(down->inputs == matrix.inputs && up->inputs == down->outputs &&
                up->outputs == matrix.outputs,
            "an adapter has the wrong shape for its matrix");
    if (matrix.updates.size() <= size_t(adapter)) matrix.updates.resize(adapter + 1);
    matrix.updates[adapter] = {std::move(down), std::move(up), scale};
}

py::object multiply(Runtime& runtime, const Matrix& matrix, const Array<float>& input) {
    runtime.check(&matrix, extent(input, 2, 1));
    const int rows = extent(input, 2, 0), stride = matrix.strips() * matrix.strip_width;
    require(rows <= 1 << 16, "there are too many rows");
    Array<float> output({rows, stride});
    const Rows source{const_cast<float*>(input.data()), size_t(matrix.inputs)};
    const Product product{
        {source}, rows, nullptr, &matrix, {output.mutable_data(), size_t(stride)}};
    exclusively(runtime, [&] { runtime.multiply({product}); });
    return output[py::make_tuple(py::ellipsis(), py::slice(0, matrix.outputs, 1))];
}

Array<float> run(Program& program, const Array<float>& input,
                 const std::vector<SpanTuple>& described,
                 const std::optional<Array<int32_t>>& positions) {
    std::vector<Span> spans;
    for (const auto& [tokens, start, logits, pages, adapter] : described)
        spans.push_back({tokens, start, logits, pages, adapter});
    const auto [rows, wanted] = program.count_rows(spans);
    require(has_shape(input, rows, program.input_width()),
            "the input needs one row for each token");
    require(!positions || extent(*positions, 2, 0) == rows,
            "positions need one row for each token");
    const Positions rope_positions =
        positions ? Positions{positions->data(), extent(*positions, 2, 1)} : Positions{};
    Array<float> output({wanted, program.output_width()});
    const float* source = input.data();
    float* target = output.mutable_data();
    exclusively(program.runtime(), [&] { program.run(source, spans, rope_positions, target); });
    return output;
}

using SamplingTuple = std::tuple<Array<float>, double, int, double, double, double>;

std::vector<int> sample_tokens(const std::string& isa, const std::vector<SamplingTuple>& described,
                               Runtime* runtime) {
    const KernelTable& kernels = find_kernels(isa);
    std::vector<SamplingRow> rows;
    for (const auto& [logits, temperature, top_k, top_p, min_p, quantile] : described) {
        require(extent(logits, 1, 0) > 0, "a row of logits is empty");
        require(temperature == 0 || (temperature >= 1e-30 && temperature <= 1e30),
                "the temperature is out of range");
        require(top_p >= 0 && min_p <= 1, "top_p or min_p is out of range");
        rows.push_back(
            {logits.data(), extent(logits, 1, 0), temperature, top_k, top_p, min_p, quantile});
    }
    const int count = int(rows.size());
    std::vector<int> tokens(count);
    const auto sample = [&](int row, int) { tokens[row] = sample_token(kernels, rows[row]); };
    if (runtime) {
        exclusively(*runtime, [&] { runtime->pool.run(count, sample); });
    } else {
        py::gil_scoped_release released;
        for (int row = 0; row < count; ++row) sample(row, 0);
    }
    return tokens;
}

std::unique_ptr<Program> new_program(std::shared_ptr<Runtime> runtime, int max_rows, int pages,
                                     int layers, int heads, int kv_heads, int head_dim,
                                     int cache_bits) {
    const Attention::Shape shape{pages, layers, heads, kv_heads, head_dim, cache_bits};
    return std::make_unique<Program>(std::move(runtime), shape, max_rows);
}

void add_norm(Program& program, int source, int target, std::vector<float> gain,
              std::vector<float> bias, int size, float epsilon, bool centered, bool accumulate) {
    program.add_norm(source, target, {size, epsilon, centered, accumulate}, std::move(gain),
                     std::move(bias));
}

void add_attention(Program& program, int layer, int queries, int keys, int values, int target,
                   float scale, int window, int rope, float soft_cap) {
    program.add_attention({layer, window, rope, scale, soft_cap}, queries, keys, values, target);
}

void add_experts(Program& program, int source, int target, SharedMatrix router,
                 const std::vector<MlpTuple>& experts, int top_k, bool renormalize,
                 SharedMatrix shared_gate, float scale) {
    ExpertLayer layer{std::move(router), {}, top_k, renormalize, std::move(shared_gate)};
    for (const auto& [gate, up, down, activation] : experts)
        layer.experts.push_back({gate, up, down, activation});
    program.add_experts(source, target, std::move(layer), scale);
}

std::vector<std::tuple<std::string, int, size_t>> stop_trace(Runtime& runtime) {
    std::vector<std::tuple<std::string, int, size_t>> stages;
    for (const Stage& stage : exclusively(runtime, [&] { return runtime.stop_trace(); })) {
        stages.emplace_back(stage.name, stage.tasks, stage.least_bytes);
    }
    return stages;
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

    py::enum_<Activation>(module, "Activation")
        .value("SILU", Activation::kSilu)
        .value("GELU_TANH", Activation::kGeluTanh);

    py::class_<Matrix, std::shared_ptr<Matrix>>(module, "Matrix")
        .def_property_readonly(
            "nbytes", [](const Matrix& matrix) { return matrix.strip_bytes * matrix.strips(); })
        .def("set_update", set_update, "adapter"_a, "down"_a, "up"_a, "scale"_a);

    py::class_<Runtime, std::shared_ptr<Runtime>>(module, "Runtime")
        .def(py::init<int, const std::string&>(), "threads"_a, "isa"_a)
        .def("quantized_matrices", quantized_matrices)
        .def("float_matrix", float_matrix, "values"_a, "as_int8"_a, "bias"_a)
        .def("multiply", multiply)
        .def("start_trace",
             [](Runtime& runtime) { exclusively(runtime, [&] { runtime.start_trace(); }); })
        .def("stop_trace", stop_trace)
        .def("measure_bandwidth", [](Runtime& runtime, const Array<uint8_t>& buffer) {
            const uint8_t* data = buffer.data();
            const size_t size = buffer.size();
            return exclusively(runtime, [&] { return runtime.measure_bandwidth(data, size); });
        });

    module.def("sample_tokens", sample_tokens, "isa"_a, "rows"_a, "runtime"_a = py::none());

    py::class_<Program>(module, "Program")
        .def(py::init(&new_program), "runtime"_a, "max_rows"_a, "pages"_a, "layers"_a, "heads"_a,
             "kv_heads"_a, "head_dim"_a, "cache_bits"_a = 16)
        .def_property_readonly("cache_bytes", &Program::cache_bytes)
        .def("add_buffer", &Program::add_buffer)
        .def("add_rope", &Program::add_rope, "inverse_frequencies"_a, "factor"_a, "interleaved"_a)
        .def("add_norm", add_norm, "source"_a, "target"_a, "gain"_a, "bias"_a, "size"_a,
             "epsilon"_a, "centered"_a = false, "accumulate"_a = false)
        .def("add_linear", &Program::add_linear, "source"_a, "targets"_a, "scale"_a = 1.0f,
             "accumulate"_a = false)
        .def("add_activated", &Program::add_activated, "source"_a, "target"_a, "gate"_a, "up"_a,
             "activation"_a)
        .def("add_attention", add_attention, "layer"_a, "queries"_a, "keys"_a, "values"_a,
             "target"_a, "scale"_a, "window"_a = 0, "rope"_a = -1, "soft_cap"_a = 0.0f)
        .def("add_experts", add_experts, "source"_a, "target"_a, "router"_a, "experts"_a, "top_k"_a,
             "renormalize"_a, "shared_gate"_a, "scale"_a)
        .def("add_soft_cap", &Program::add_soft_cap)
        .def("add_keep_wanted", &Program::add_keep_wanted)
        .def("set_output", &Program::set_output)
        .def("run", run, "rows"_a, "spans"_a, "positions"_a = py::none())
        .def("copy", [](Program& program, int source, int target) {
            exclusively(program.runtime(), [&] { program.copy(source, target); });
        });
}
