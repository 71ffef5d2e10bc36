"""The shapes of well-known models, as the contents of their config.json files."""

from typing import Any


def _llama(
    *, layers: int, hidden: int, intermediate: int, heads: int, kv_heads: int, vocab: int
) -> dict[str, Any]:
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "tie_word_embeddings": False,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "max_position_embeddings": 1 << 17,  # random weights are no worse at any depth
        "bos_token_id": 0,
        "eos_token_id": 1,
    }


_GEMMA_3_1B = {
    **_llama(layers=26, hidden=1152, intermediate=6912, heads=4, kv_heads=1, vocab=262144),
    "architectures": ["Gemma3ForCausalLM"],
    "model_type": "gemma3_text",
    "head_dim": 256,
    "rope_theta": 1e6,
    "sliding_window": 512,
    "tie_word_embeddings": True,
}
# Qwen3-MoE's design at a size that fits a laptop: 3.5B weights, of which a token reads 0.6B.
_MOE = {
    **_llama(layers=8, hidden=2048, intermediate=1024, heads=16, kv_heads=4, vocab=50304),
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "head_dim": 128,
    "moe_intermediate_size": 1024,
    "norm_topk_prob": True,
    "num_experts": 64,
    "num_experts_per_tok": 8,
}

SHAPES: dict[str, dict[str, Any]] = {
    # This one is for trying the benchmark itself.
    "tiny": _llama(layers=2, hidden=256, intermediate=512, heads=4, kv_heads=2, vocab=1024),
    "smollm2-135m": {
        **_llama(layers=30, hidden=576, intermediate=1536, heads=9, kv_heads=3, vocab=49152),
        "tie_word_embeddings": True,
    },
    "tinyllama-1.1b": _llama(
        layers=22, hidden=2048, intermediate=5632, heads=32, kv_heads=4, vocab=32000
    ),
    "llama-2-7b": _llama(
        layers=32, hidden=4096, intermediate=11008, heads=32, kv_heads=32, vocab=32000
    ),
    "llama-3-8b": _llama(
        layers=32, hidden=4096, intermediate=14336, heads=32, kv_heads=8, vocab=128256
    ),
    "gemma-3-1b": _GEMMA_3_1B,
    "moe-3.5b": _MOE,
}
