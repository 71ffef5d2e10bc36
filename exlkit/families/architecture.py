"""The shape of a decoder, from config.json."""

import re
from dataclasses import dataclass

from exlkit.families.rope import read_head_dim
from exlkit.util.errors import ExlkitError, short_repr
from exlkit.util.files import JsonObject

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
# What else exllamav2 knows by name, among text models with Llama's config keys and tensor prefixes.
GPU_ONLY_FAMILIES = {
    "CohereForCausalLM": "cohere",
    "Cohere2ForCausalLM": "cohere2",
    "GemmaForCausalLM": "gemma",
    "Gemma2ForCausalLM": "gemma2",
    "Gemma3ForCausalLM": "gemma3_text",
    "Qwen2MoeForCausalLM": "qwen2_moe",
    "GemmoeForCausalLM": "gemmoe",
    "Glm4ForCausalLM": "glm4",
    "GraniteForCausalLM": "granite",
    "IndexForCausalLM": "index",
    "MiniCPMForCausalLM": "minicpm",
    "MixtralForCausalLM": "mixtral",
    "OrionForCausalLM": "orion",
    "Phi3ForCausalLM": "phi3",
    "Qwen3MoeForCausalLM": "qwen3_moe",
    "Starcoder2ForCausalLM": "starcoder2",
    "YiForCausalLM": "yi",
}

_VERIFIED = "Llama, Mistral, Qwen2 and Qwen3"
_TIED_BY_DEFAULT = ("cohere", "cohere2", "gemma", "gemma2", "gemmoe", "minicpm", "starcoder2")
_ALWAYS_SLIDING = ("mistral", "mixtral", "phi3", "starcoder2")


def layer_of(name: str) -> int | None:
    found = re.match(r"model\.layers\.(\d{1,9})\.", name)
    return int(found[1]) if found else None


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
        return self.family in ("qwen3", "qwen3_moe")

    @property
    def is_verified(self) -> bool:
        """Only then do `linears` and `all_norms` describe it."""
        return self.name in FAMILIES

    def require_verified(self, subject: str) -> None:
        if not self.is_verified:
            raise ExlkitError(
                f"{subject} does not run {self.name}. It runs {_VERIFIED}; "
                "this model needs the exllamav2 backend and a GPU."
            )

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


def read_architecture(config: JsonObject) -> Architecture:
    name, family = _identify(config)
    if name in FAMILIES and config.get_str("hidden_act", "silu") not in ("silu", "swish"):
        raise config.invalid("hidden_act", "silu, the only activation that exlkit runs")
    heads = config.get_int("num_attention_heads")
    kv_heads = config.get_int("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.invalid("num_key_value_heads", f"a divisor of the {heads} attention heads")
    if (layers := config.get_int("num_hidden_layers")) > 1024:
        raise config.invalid("num_hidden_layers", "at most 1024")
    return Architecture(
        name=name,
        family=family,
        vocab_size=config.get_int("vocab_size"),
        hidden_size=config.get_int("hidden_size"),
        intermediate_size=config.get_int("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=read_head_dim(config),
        norm_epsilon=config.get_positive("rms_norm_eps", 1e-6),
        tied_head=config.get_bool("tie_word_embeddings", family in _TIED_BY_DEFAULT),
        windows=_windows(config, family, layers),
    )


def _identify(config: JsonObject) -> tuple[str, str]:
    names = [str(name) for name in config.get_list("architectures")]
    model_type = config.get_str("model_type", "")
    if not names:
        known = FAMILIES | GPU_ONLY_FAMILIES
        names = [name for name, family in known.items() if family == model_type]
    if names and names[0] in GPU_ONLY_FAMILIES:
        return names[0], GPU_ONLY_FAMILIES[names[0]]
    if not names or names[0] not in FAMILIES or model_type not in ("", *FAMILIES.values()):
        found = " ".join([*names[:1], f"(model_type {short_repr(model_type)})"])
        raise ExlkitError(
            f"{config.source} describes {found}, which exlkit does not run. "
            f"It runs {_VERIFIED}, and on GPUs also "
            f"{', '.join(name.removesuffix('ForCausalLM') for name in GPU_ONLY_FAMILIES)}. "
            "With images it runs Qwen2-VL, Qwen2.5-VL, LLaVA and SmolVLM."
        )
    return names[0], model_type or FAMILIES[names[0]]


def _windows(config: JsonObject, family: str, layers: int) -> tuple[int | None, ...]:
    """As in transformers, a null window is none, and for Mistral and Qwen an absent one is 4096."""
    is_qwen = family.startswith("qwen")
    slides = config.get_bool("use_sliding_window", False) if is_qwen else family in _ALWAYS_SLIDING
    default = 4096 if is_qwen or family == "mistral" else None
    if not slides or config.values.get("sliding_window", default) is None:
        return (None,) * layers
    window = config.get_int("sliding_window", 4096)
    if not config.has("layer_types"):
        first = config.get_int("max_window_layers", 28, least=0) if is_qwen else 0
        return tuple(window if layer >= first else None for layer in range(layers))
    kinds = config.get_list("layer_types")
    known = ("sliding_attention", "full_attention")
    if len(kinds) != layers or any(kind not in known for kind in kinds):
        raise config.invalid("layer_types", f"{' or '.join(known)} for each of {layers} layers")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)
