"""The shape of a decoder, from config.json."""

from dataclasses import dataclass

from exlkit.checkpoint.rope import read_head_dim
from exlkit.errors import ExlkitError, shown
from exlkit.files import Fields

EMBEDDING = "model.embed_tokens"
FINAL_NORM = "model.norm"
HEAD = "lm_head"

# The class named in `architectures`, and its `model_type`.
FAMILIES = {
    "LlamaForCausalLM": "llama",
    "LLaMAForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Architecture:
    name: str
    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_epsilon: float
    tied_head: bool
    windows: tuple[int | None, ...]  # for each layer, how many keys a query sees

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def has_head_norms(self) -> bool:
        return self.family == "qwen3"

    def linears(self, layer: int) -> dict[str, tuple[int, int]]:
        """Each linear's module name, and its outputs and inputs."""
        hidden, inner = self.hidden_size, self.intermediate_size
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        shapes = {
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
            "mlp.gate_proj": (inner, hidden),
            "mlp.up_proj": (inner, hidden),
            "mlp.down_proj": (hidden, inner),
        }
        return {f"model.layers.{layer}.{name}": shape for name, shape in shapes.items()}

    def all_linears(self) -> dict[str, tuple[int, int]]:
        """Those of every layer, and the head last."""
        shapes = {k: v for layer in range(self.layers) for k, v in self.linears(layer).items()}
        return shapes | {HEAD: (self.vocab_size, self.hidden_size)}

    def all_norms(self) -> dict[str, int]:
        widths = dict.fromkeys(["input_layernorm", "post_attention_layernorm"], self.hidden_size)
        if self.has_head_norms:
            widths |= dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"], self.head_dim)
        return {
            f"model.layers.{layer}.{name}": width
            for layer in range(self.layers)
            for name, width in widths.items()
        } | {FINAL_NORM: self.hidden_size}


def read_architecture(config: Fields) -> Architecture:
    name, family = _identify(config)
    if config.text("hidden_act", "silu") not in ("silu", "swish"):
        raise config.wrong("hidden_act", "silu, the only activation that exlkit runs")
    heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.wrong("num_key_value_heads", f"a divisor of the {heads} attention heads")
    if (layers := config.count("num_hidden_layers")) > 1024:
        raise config.wrong("num_hidden_layers", "at most 1024")
    return Architecture(
        name=name,
        family=family,
        vocab_size=config.count("vocab_size"),
        hidden_size=config.count("hidden_size"),
        intermediate_size=config.count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=read_head_dim(config),
        norm_epsilon=config.positive("rms_norm_eps", 1e-6),
        tied_head=config.flag("tie_word_embeddings", False),
        windows=_windows(config, family, layers),
    )


def _identify(config: Fields) -> tuple[str, str]:
    names = [str(name) for name in config.items("architectures")]
    model_type = config.text("model_type", "")
    if not names:
        names = [name for name, family in FAMILIES.items() if family == model_type]
    if not names or names[0] not in FAMILIES or model_type not in ("", *FAMILIES.values()):
        found = " ".join([*names[:1], f"(model_type {shown(model_type)})"])
        raise ExlkitError(
            f"{config.source} describes {found}, which exlkit does not run. "
            "It runs Llama, Mistral, Qwen2 and Qwen3."
        )
    return names[0], model_type or FAMILIES[names[0]]


def _windows(config: Fields, family: str, layers: int) -> tuple[int | None, ...]:
    """As in transformers, an absent window is 4096 and a null one is none."""
    slides = family == "mistral" or (family != "llama" and config.flag("use_sliding_window", False))
    if not slides or config.values.get("sliding_window", 4096) is None:
        return (None,) * layers
    window = config.count("sliding_window", 4096)
    if not config.has("layer_types"):
        first = 0 if family == "mistral" else config.count("max_window_layers", 28, least=0)
        return tuple(window if layer >= first else None for layer in range(layers))
    kinds = config.items("layer_types")
    known = ("sliding_attention", "full_attention")
    if len(kinds) != layers or any(kind not in known for kind in kinds):
        raise config.wrong("layer_types", f"{' or '.join(known)} for each of {layers} layers")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)
