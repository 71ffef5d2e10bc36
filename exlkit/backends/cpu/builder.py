"""Describes a `Decoder` to the extension, as operations on buffers."""

from collections.abc import Sequence

import numpy as np

from exlkit.backends.cpu._native import Activation, Matrix, Program
from exlkit.backends.cpu.matrices import MatrixLoader
from exlkit.checkpoint.weights import Weights
from exlkit.families.decoder import Attention, Decoder, Experts, Layer, Mlp, Norm, Projection
from exlkit.families.rope import Frequencies

_ACTIVATIONS = {"silu": Activation.SILU, "gelu_tanh": Activation.GELU_TANH}


class ProgramBuilder:
    """Adds a decoder's layers to a program. Add them in order, and then add the head or finish.

    Attributes:
        weight_bytes: The bytes of weights that one token reads, which leaves out the experts that
            it does not choose.
    """

    def __init__(
        self,
        program: Program,
        decoder: Decoder,
        weights: Weights,
        loader: MatrixLoader,
        frequencies: Sequence[Frequencies],
    ) -> None:
        self.weight_bytes = 0
        self._program = program
        self._decoder = decoder
        self._weights = weights
        self._loader = loader
        self._frequencies = frequencies
        self._ropes: dict[tuple[int, bool], int] = {}
        self._inner_buffers: dict[int, int] = {}

        # The first buffer is the program's input.
        self._hidden = program.add_buffer(decoder.hidden_size)
        self._normed = program.add_buffer(decoder.hidden_size)
        self._block_output = program.add_buffer(decoder.hidden_size)
        self._queries = program.add_buffer(decoder.heads * decoder.head_dim)
        self._keys = program.add_buffer(decoder.kv_heads * decoder.head_dim)
        self._values = program.add_buffer(decoder.kv_heads * decoder.head_dim)
        self._attended = program.add_buffer(decoder.heads * decoder.head_dim)

    def add_layer(self, index: int, *, feeds_head: bool) -> None:
        """Add a layer. One that feeds the head finishes only the rows whose logits are wanted."""
        layer = self._decoder.layers[index]
        self._add_norm(layer.attention_norm, self._hidden, self._normed)
        self._add_attention(index, layer.attention)
        if feeds_head:
            self._program.add_keep_wanted([self._hidden, self._normed, self._attended])
        output = self._load(layer.attention.output)
        self._add_residual(layer, self._attended, output, layer.attention_output_norm)

        if layer.mlp_norm is not None:
            self._add_norm(layer.mlp_norm, self._hidden, self._normed)
        if isinstance(layer.mlp, Experts):
            self._add_experts(layer, layer.mlp)
        else:
            self._add_mlp(layer, layer.mlp)

    def add_head(self, head: Matrix) -> None:
        """Add the final norm and the head, and make the logits the program's output."""
        decoder = self._decoder
        logits = self._program.add_buffer(decoder.vocab_size)
        self._add_norm(decoder.final_norm, self._hidden, self._normed)
        self._program.add_linear(self._normed, [(head, logits)], scale=decoder.logit_scale)
        if decoder.logit_softcap is not None:
            self._program.add_soft_cap(logits, decoder.logit_softcap)
        self._program.set_output(logits)
        self.weight_bytes += head.nbytes

    def finish_without_head(self) -> None:
        """Make the hidden states the program's output."""
        self._program.set_output(self._hidden)

    def _load(self, projection: Projection) -> Matrix:
        """Load a matrix that every token reads."""
        matrix = self._loader.load(projection)
        self.weight_bytes += matrix.nbytes
        return matrix

    def _add_norm(
        self, norm: Norm, source: int, target: int, scale: float = 1.0, accumulate: bool = False
    ) -> None:
        gain = self._weights.norm_gain(norm)
        bias = self._weights.norm_bias(norm)
        if bias is None:
            bias = np.zeros(0, np.float32)
        self._program.add_norm(
            source,
            target,
            gain=(scale * gain).ravel().tolist(),
            bias=(scale * bias).ravel().tolist(),
            size=norm.width,
            epsilon=norm.epsilon,
            centered=norm.kind == "layer",
            accumulate=accumulate,
        )

    def _add_attention(self, index: int, attention: Attention) -> None:
        """Add everything from the normalised input up to the output projection."""
        targets = [
            (self._load(attention.query), self._queries),
            (self._load(attention.key), self._keys),
            (self._load(attention.value), self._values),
        ]
        self._program.add_linear(self._normed, targets)
        if attention.query_norm is not None:
            self._add_norm(attention.query_norm, self._queries, self._queries)
        if attention.key_norm is not None:
            self._add_norm(attention.key_norm, self._keys, self._keys)
        self._program.add_attention(
            index,
            self._queries,
            self._keys,
            self._values,
            self._attended,
            scale=attention.scale,
            window=attention.window or 0,
            rope=self._rope_number(attention),
            soft_cap=attention.softcap or 0.0,
        )

    def _rope_number(self, attention: Attention) -> int:
        """Return the program's number for the attention's RoPE table, or -1 if it has none."""
        if attention.rope_table is None:
            return -1
        key = (attention.rope_table, attention.interleaved_rope)
        if key not in self._ropes:
            rates, factor = self._frequencies[attention.rope_table]
            self._ropes[key] = self._program.add_rope(
                rates.tolist(), factor, attention.interleaved_rope
            )
        return self._ropes[key]

    def _add_mlp(self, layer: Layer, mlp: Mlp) -> None:
        width = mlp.up.outputs
        if width not in self._inner_buffers:
            self._inner_buffers[width] = self._program.add_buffer(width)
        inner = self._inner_buffers[width]
        gate, up, down = self._loader.load_mlp(mlp)
        self.weight_bytes += _bytes_of(gate, up, down)
        self._program.add_activated(self._normed, inner, gate, up, _ACTIVATIONS[mlp.activation])
        self._add_residual(layer, inner, down, layer.mlp_output_norm)

    def _add_residual(
        self, layer: Layer, source: int, matrix: Matrix, output_norm: Norm | None
    ) -> None:
        """Add a block's last projection, whose result is added to the hidden state."""
        scale = layer.residual_scale
        if output_norm is None:
            self._program.add_linear(source, [(matrix, self._hidden)], scale, accumulate=True)
        else:
            self._program.add_linear(source, [(matrix, self._block_output)])
            self._add_norm(output_norm, self._block_output, self._hidden, scale, accumulate=True)

    def _add_experts(self, layer: Layer, mixture: Experts) -> None:
        if layer.mlp_output_norm is not None:
            raise ValueError("it has no operation for a norm after a mixture of experts")
        experts = []
        routed_bytes = 0
        for mlp in mixture.experts:
            gate, up, down = self._loader.load_mlp(mlp)
            experts.append((gate, up, down, _ACTIVATIONS[mlp.activation]))
            routed_bytes += _bytes_of(gate, up, down)
        self.weight_bytes += routed_bytes * mixture.top_k // len(experts)

        if (shared := mixture.shared) is not None:
            gate, up, down = self._loader.load_mlp(shared)
            self.weight_bytes += _bytes_of(gate, up, down)
            experts.append((gate, up, down, _ACTIVATIONS[shared.activation]))
        self._program.add_experts(
            self._normed,
            self._hidden,
            router=self._load(mixture.router),
            experts=experts,
            top_k=mixture.top_k,
            renormalize=mixture.renormalize,
            shared_gate=None if mixture.shared_gate is None else self._load(mixture.shared_gate),
            scale=layer.residual_scale,
        )


def _bytes_of(*matrices: Matrix | None) -> int:
    return sum(matrix.nbytes for matrix in matrices if matrix is not None)
