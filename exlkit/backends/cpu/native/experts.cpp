#include "experts.h"

#include <numeric>

#include "require.h"

namespace exlkit {

void ExpertLayer::check(const Runtime& runtime, int width) const {
    runtime.check(router.get(), width);
    require(top_k > 0 && top_k <= router->outputs, "top_k must be from 1 to the number of experts");
    if (shared_gate) {
        runtime.check(shared_gate.get(), width);
        require(shared_gate->outputs == 1, "the shared expert's gate must have one output");
    }
    const size_t expected = shared_gate ? router->outputs + 1 : router->outputs;
    require(experts.size() == expected, "the router and the experts differ in number");
    for (const Expert& expert : experts) {
        runtime.check(expert.up.get(), width);
        runtime.check(expert.down.get(), expert.up->outputs);
        require(expert.down->outputs == width, "an expert has the wrong number of outputs");
        if (!expert.gate) continue;
        runtime.check(expert.gate.get(), width);
        require(expert.gate->outputs == expert.up->outputs,
                "an expert's gate has the wrong number of outputs");
    }
}

void Experts::run(const ExpertLayer& layer, Rows input, int rows, const int* adapters, float scale,
                  Rows output) {
    route(layer, input, rows, adapters);
    assign_slots(layer, rows, adapters);
    const Rows results = run_experts(layer, input, adapters != nullptr);
    // A row adds its experts in its own order, whatever else is in the batch.
    const int width = layer.router->inputs, per_row = layer.choices_per_row();
    runtime_.for_each("combine", rows, sizeof(float) * width * per_row, [&](int row) {
        for (int index = row * per_row; index < (row + 1) * per_row; ++index) {
            const Choice& choice = choices_[index];
            runtime_.kernels.add_scaled(results[choice.slot], scale * choice.weight, output[row],
                                        width);
        }
    });
}

// Returns the expert with the highest odds that is not yet taken, and marks it as taken. Ties go to
// the lower number. The odds are positive, 0 or NaN.
Experts::Choice Experts::take_best(float* odds, int experts) {
    constexpr float kTaken = -1;
    int best = -1;
    for (int expert = 0; expert < experts; ++expert) {
        if (odds[expert] != kTaken && (best < 0 || odds[expert] > odds[best])) best = expert;
    }
    return {best, 0, std::exchange(odds[best], kTaken)};
}

// Fills in each choice's expert and weight.
void Experts::route(const ExpertLayer& layer, Rows input, int rows, const int* adapters) {
    const int routed = layer.router->outputs, per_row = layer.choices_per_row();
    const int shared_column = round_up(routed, kMaxStrip);
    const size_t stride = padded_stride(shared_column + 1);
    grow(logits_, stride * rows);
    const Rows logits{logits_.data(), stride};
    ups_ = {{{input}, rows, adapters, layer.router.get(), logits}};
    if (layer.shared_gate)
        ups_.push_back(
            {{input}, rows, adapters, layer.shared_gate.get(), logits.from(0, shared_column)});
    runtime_.multiply(ups_);

    choices_.resize(size_t(rows) * per_row);
    runtime_.for_each("route", rows, sizeof(float) * routed * layer.top_k, [&](int row) {
        float* odds = logits[row];
        const float peak = *std::max_element(odds, odds + routed);
        for (int expert = 0; expert < routed; ++expert)
            odds[expert] = std::exp(odds[expert] - peak);
        const float total = std::accumulate(odds, odds + routed, 0.0f);

        Choice* choices = &choices_[size_t(row) * per_row];
        float chosen_total = 0;
        for (int rank = 0; rank < layer.top_k; ++rank) {
            choices[rank] = take_best(odds, routed);
            chosen_total += choices[rank].weight;
        }
        for (int rank = 0; rank < layer.top_k; ++rank)
            choices[rank].weight /= layer.renormalize ? chosen_total : total;
        if (layer.shared_gate)
            choices[layer.top_k] = {routed, 0, 1 / (1 + std::exp(-odds[shared_column]))};
    });
}

// A counting sort of the choices by expert.
void Experts::assign_slots(const ExpertLayer& layer, int rows, const int* adapters) {
    first_slots_.assign(layer.experts.size() + 1, 0);
    for (const Choice& choice : choices_) ++first_slots_[choice.expert + 1];
    std::partial_sum(first_slots_.begin(), first_slots_.end(), first_slots_.begin());
    next_slots_ = first_slots_;
    slot_rows_.resize(choices_.size());
    slot_adapters_.resize(choices_.size());
    const int per_row = layer.choices_per_row();
    for (int index = 0; index < rows * per_row; ++index) {
        const int row = index / per_row, slot = next_slots_[choices_[index].expert]++;
        choices_[index].slot = slot;
        slot_rows_[slot] = row;
        slot_adapters_[slot] = adapters ? adapters[row] : -1;
    }
}

// Returns each slot's result.
Rows Experts::run_experts(const ExpertLayer& layer, Rows input, bool has_adapters) {
    size_t inner_floats = 0;
    for (size_t index = 0; index < layer.experts.size(); ++index) {
        const int rows = first_slots_[index + 1] - first_slots_[index];
        if (rows > 0) inner_floats += rows * padded_stride(layer.experts[index].up->outputs);
    }
    grow(inner_, inner_floats);
    const size_t stride = padded_stride(layer.router->inputs);
    grow(results_, stride * choices_.size());
    const Rows results{results_.data(), stride};

    ups_.clear();
    downs_.clear();
    float* unused = inner_.data();
    for (size_t index = 0; index < layer.experts.size(); ++index) {
        const int first = first_slots_[index], rows = first_slots_[index + 1] - first;
        if (rows == 0) continue;
        const Expert& expert = layer.experts[index];
        const int* adapters = has_adapters ? &slot_adapters_[first] : nullptr;
        const Rows inner{unused, padded_stride(expert.up->outputs)};
        unused = inner[rows];
        Product up{{input, &slot_rows_[first]}, rows, adapters, expert.up.get(), inner};
        up.activation = expert.activation;
        up.gate = expert.gate.get();
        ups_.push_back(up);
        downs_.push_back({{inner}, rows, adapters, expert.down.get(), results.from(first)});
    }
    runtime_.multiply(ups_);
    runtime_.multiply(downs_);
    return results;
}

}  // namespace exlkit
