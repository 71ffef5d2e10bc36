"""Each family's config.json, in the spellings of transformers 4 and 5."""

import copy

import pytest
import transformers

from exlkit import CheckpointError, ExlkitError, Rope
from exlkit.families.registry import VERIFIED_FAMILIES, read_decoder, read_ropes
from exlkit.util.files import JsonObject

SIZES = {
    "vocab_size": 512,
    "hidden_size": 2048,
    "intermediate_size": 96,
    "num_hidden_layers": 13,
    "num_attention_heads": 32,
    "pad_token_id": 0,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
# These four have always taken Llama's defaults for the two keys, which every real file states.
LLAMA_LIKE = {"num_key_value_heads": 4, "max_position_embeddings": 4096}
MODEL_TYPES = [family.model_type for family in VERIFIED_FAMILIES]


def described(values):
    config = JsonObject("config.json", values)
    return read_decoder(config), read_ropes(config)


def as_transformers_5_saves_it(values):
    return transformers.AutoConfig.for_model(**copy.deepcopy(values)).to_dict()


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_absent_keys_take_the_defaults_of_transformers(model_type):
    values = SIZES | {"model_type": model_type}
    if model_type in ("llama", "mistral", "qwen2", "qwen3"):
        values |= LLAMA_LIKE
    assert described(values) == described(as_transformers_5_saves_it(values))


LONG_FACTORS = {"short_factor": [1.0] * 32, "long_factor": [2.0] * 32}
OLD_SPELLINGS = [
    {
        "model_type": "gemma3_text",
        "rope_theta": 5e5,
        "rope_local_base_freq": 500.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "sliding_window_pattern": 3,
        "sliding_window": 512,
    },
    {"model_type": "gemma2", "attn_logit_softcapping": None, "final_logit_softcapping": None},
    {"model_type": "cohere2", "sliding_window_pattern": 2, "rope_theta": 5e4},
    *(
        {
            "model_type": "phi3",
            "max_position_embeddings": 131072,
            "rope_scaling": {"type": name, **LONG_FACTORS},
        }
        for name in ("su", "yarn", "longrope")
    ),
    {"model_type": "glm4", "partial_rotary_factor": 0.25, "rope_theta": 500.0},
    {"model_type": "qwen2_moe", "use_sliding_window": True, "max_window_layers": 5},
    {"model_type": "qwen3_moe", "num_experts": 9, "mlp_only_layers": [1], "decoder_sparse_step": 2},
    {"model_type": "mixtral", "num_local_experts": 4, "sliding_window": 4096},
]


@pytest.mark.parametrize("old", OLD_SPELLINGS, ids=lambda values: values["model_type"])
def test_a_config_means_what_it_does_after_transformers_has_updated_it(old):
    values = SIZES | old
    assert described(values) == described(as_transformers_5_saves_it(values))
    assert described(values) != described(SIZES | {"model_type": old["model_type"]})


def test_gemma_3_with_images_leaves_out_whatever_is_a_default():
    values = {"model_type": "gemma3", "text_config": {"hidden_size": 2560, "sliding_window": 1024}}
    assert described(values) == described(as_transformers_5_saves_it(values))
    assert Rope.from_config(values).theta == 1e6


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model_type": "gemma", "hidden_act": "relu"}, "hidden_act is 'relu'"),
        ({"model_type": "gemma2", "hidden_activation": "gelu"}, "hidden_activation is 'gelu'"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional"),
        ({"model_type": "gemma3_text", "rope_parameters": {"rope_theta": 5}}, "full_attention"),
        ({"model_type": "cohere2", "layer_types": ["full_attention"]}, "each of 13 layers"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "at most the 8 experts"),
        ({"model_type": "qwen3_moe", "num_experts": 10**9}, "num_experts is 1000000000"),
        ({"model_type": "mistral3", "text_config": {"model_type": "ministral3"}}, "ministral3"),
    ],
)
def test_a_value_that_exlkit_cannot_honour_is_named(values, message):
    with pytest.raises(ExlkitError, match=message):
        described(SIZES | values)


def test_an_unknown_family_is_refused_with_the_known_ones():
    with pytest.raises(CheckpointError, match=r"OlmoForCausalLM.*Gemma3.*on GPUs also.*MiniCPM"):
        described(SIZES | {"architectures": ["OlmoForCausalLM"], "model_type": "olmo"})
