"""The shapes of well-known models, as config.json files."""

from typing import Any


def _llama(
    layers: int, hidden: int, inner: int, heads: int, kv_heads: int, vocab: int, tied: bool = False
) -> dict[str, Any]:
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "tie_word_embeddings": tied,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "max_position_embeddings": 1 << 17,  # random weights are no worse at any depth
        "bos_token_id": 0,
        "eos_token_id": 1,
    }


SHAPES = {
    "tiny": _llama(2, 256, 512, 4, 2, 1024),  # for trying the benchmark itself
    "smollm2-135m": _llama(30, 576, 1536, 9, 3, 49152, tied=True),
    "tinyllama-1.1b": _llama(22, 2048, 5632, 32, 4, 32000),
    "llama-2-7b": _llama(32, 4096, 11008, 32, 32, 32000),
    "llama-3-8b": _llama(32, 4096, 14336, 32, 8, 128256),
}
