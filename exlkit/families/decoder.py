"""The description of a decoder-only transformer that the rest of exlkit walks.

It holds names, shapes and constants, and no weights. A name is a module's, as in
`model.layers.0.self_attn.q_proj`, and its tensors add a suffix such as `.weight`.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

EMBEDDING = "model.embed_tokens"
FINAL_NORM = "model.norm"
HEAD = "lm_head"

Activation = Literal["silu", "gelu_tanh"]


def layer_prefix(index: int) -> str:
    """Return the name of a layer, with which the names of all its modules start."""
    return f"model.layers.{index}"


def layer_of(name: str) -> int | None:
    """Return the index of the layer that a module or tensor is in, or None if it is in none."""
    match = re.match(r"model\.layers\.(\d{1,9})\.", name)
    return int(match[1]) if match else None


@dataclass(frozen=True, slots=True)
class StoredAs:
    """Another module in which some files keep a projection.

    That module has `outputs` outputs. If it fuses several projections, this one's outputs start at
    `first_output`.
    """

    name: str
    outputs: int
    first_output: int = 0


@dataclass(frozen=True, slots=True)
class Projection:
    """A linear map. It adds a bias if the checkpoint has one for it."""

    name: str
    outputs: int
    inputs: int
    stored_as: StoredAs | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Norm:
    """RMSNorm, or LayerNorm, which also subtracts the mean.

    Each run of `width` values is normalised apart: the whole hidden state, or one head.
    """

    name: str
    width: int
    epsilon: float
    kind: Literal["rms", "layer"] = "rms"
    gain_offset: float = 0.0  # added to the stored weights, which Gemma keeps less 1
    has_bias: bool = False
    heads: int | None = None  # given where each head has weights of its own

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the stored weights."""
        return (self.width,) if self.heads is None else (self.heads, self.width)


@dataclass(frozen=True, slots=True, kw_only=True)
class Attention:
    """Causal self-attention with grouped queries.

    Queries and keys are projected, normalised and rotated, in that order. Their products are
    multiplied by `scale`, and then a score x becomes softcap * tanh(x / softcap).
    """

    query: Projection
    key: Projection
    value: Projection
    output: Projection
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    scale: float
    softcap: float | None = None
    window: int | None = None  # the most keys that a query sees, its own included
    rope_table: int | None = 0  # an index into the model's RoPEs; None rotates nothing
    interleaved_rope: bool = False  # pairs are (2i, 2i + 1), and not (i, i + dims / 2)

    def projections(self) -> Iterator[Projection]:
        yield from (self.query, self.key, self.value, self.output)


@dataclass(frozen=True, slots=True, kw_only=True)
class Mlp:
    """A feed-forward block: down(activation(gate(x)) * up(x)), or down(activation(up(x)))."""

    gate: Projection | None
    up: Projection
    down: Projection
    activation: Activation

    def projections(self) -> Iterator[Projection]:
        if self.gate is not None:
            yield self.gate
        yield from (self.up, self.down)


@dataclass(frozen=True, slots=True, kw_only=True)
class Experts:
    """A mixture of experts.

    A softmax over all the router's outputs weights the `top_k` best experts, and `renormalize`
    makes those weights add up to 1. A shared expert adds sigmoid(shared_gate(x)) * shared(x).
    """

    router: Projection
    experts: tuple[Mlp, ...]
    top_k: int
    renormalize: bool
    shared: Mlp | None = None
    shared_gate: Projection | None = None

    def gates(self) -> Iterator[Projection]:
        """Yield the projections that weight the experts, which quantisers leave as floats."""
        yield self.router
        if self.shared_gate is not None:
            yield self.shared_gate

    def projections(self) -> Iterator[Projection]:
        yield from self.gates()
        for expert in self.experts:
            yield from expert.projections()
        if self.shared is not None:
            yield from self.shared.projections()


@dataclass(frozen=True, slots=True, kw_only=True)
class Layer:
    """Attention and then an MLP, each of which adds its output to the hidden state.

    A block's output passes through its output norm, if it has one, and is multiplied by
    `residual_scale` before it is added. With no `mlp_norm` the blocks are parallel: the MLP takes
    the same normalised input as the attention.
    """

    attention_norm: Norm
    attention: Attention
    attention_output_norm: Norm | None = None
    mlp_norm: Norm | None
    mlp: Mlp | Experts
    mlp_output_norm: Norm | None = None
    residual_scale: float = 1.0

    def projections(self) -> Iterator[Projection]:
        yield from self.attention.projections()
        yield from self.mlp.projections()

    def norms(self) -> Iterator[Norm]:
        norms = (
            self.attention_norm,
            self.attention.query_norm,
            self.attention.key_norm,
            self.attention_output_norm,
            self.mlp_norm,
            self.mlp_output_norm,
        )
        return (norm for norm in norms if norm is not None)


@dataclass(frozen=True, slots=True, kw_only=True)
class Decoder:
    """A whole text model: the embedding, the layers, the final norm and the head.

    The head's outputs are multiplied by `logit_scale`, and then a logit x becomes
    logit_softcap * tanh(x / logit_softcap).
    """

    name: str  # the class that transformers gives it, such as LlamaForCausalLM
    family: str  # its `model_type`
    vocab_size: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    embedding_scale: float = 1.0
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Projection
    tied_head: bool  # the embedding serves as the head, unless the checkpoint has one
    normalized_head: bool = False  # each row of a float head is scaled to a length of 1
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    is_verified: bool = True  # False for a family that only exllamav2 knows

    def projections(self) -> Iterator[Projection]:
        """Yield the projections of every layer in order, and then the head."""
        for layer in self.layers:
            yield from layer.projections()
        yield self.head

    def norms(self) -> Iterator[Norm]:
        """Yield the norms of every layer in order, and then the final norm."""
        for layer in self.layers:
            yield from layer.norms()
        yield self.final_norm
