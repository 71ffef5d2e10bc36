// A mixture of experts. The rows that chose an expert are gathered into one product, and an expert
// that no row chose is not read.
#pragma once

#include "runtime.h"

namespace exlkit {

using SharedMatrix = std::shared_ptr<Matrix>;

// down(activation(gate x) * up x), or down(activation(up x)) where the gate is null.
struct Expert {
    SharedMatrix gate, up, down;
    Activation activation;
};

struct ExpertLayer {
    SharedMatrix router;
    // One for each of the router's outputs, and then the shared expert if there is one.
    std::vector<Expert> experts;
    int top_k;
    bool renormalize;
    // Its one output, through a sigmoid, weights the shared expert. Null if there is none.
    SharedMatrix shared_gate;

    int choices_per_row() const { return shared_gate ? top_k + 1 : top_k; }
    // Throws unless the matrices fit each other and rows of this width.
    void check(const Runtime& runtime, int width) const;
};

// The members are working memory, which all layers share.
class Experts {
public:
    explicit Experts(Runtime& runtime) : runtime_(runtime) {}

    // Adds scale * the layer's result to the output. `adapters` is as in Product.
    void run(const ExpertLayer& layer, Rows input, int rows, const int* adapters, float scale,
             Rows output);

private:
    // A slot is one row's use of one expert. Slots are numbered by expert, and then by row.
    struct Choice {
        int expert, slot;
        float weight;
    };

    static Choice take_best(float* odds, int experts);
    void route(const ExpertLayer& layer, Rows input, int rows, const int* adapters);
    void assign_slots(const ExpertLayer& layer, int rows, const int* adapters);
    Rows run_experts(const ExpertLayer& layer, Rows input, bool has_adapters);

    Runtime& runtime_;
    std::vector<float> logits_, inner_, results_;
    std::vector<Choice> choices_;   // [row][choice], best first
    std::vector<int> first_slots_;  // for each expert, and then the number of slots
    std::vector<int> next_slots_;
    std::vector<int> slot_rows_, slot_adapters_;
    std::vector<Product> ups_, downs_;
};

}  // namespace exlkit
