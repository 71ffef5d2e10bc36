import numpy as np
import pytest
from helpers import GPTQ, case_name, cases
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import exlkit

SHAPE = {"hidden_size": 256, "num_attention_heads": 4, "max_position_embeddings": 8192}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 1024}
LONG = {"rope_type": "longrope", "short_factor": [1.5] * 32, "long_factor": [3.0] * 32}


@pytest.mark.parametrize("case", cases("rope"), ids=case_name)
def test_case(case):
    rates, factor = exlkit.Rope.from_config(case["config"]).frequencies(case["seq_len"])
    np.testing.assert_allclose(rates, case["inv_freq"], rtol=1e-5)
    assert factor == pytest.approx(case["attention_factor"])


@pytest.mark.parametrize(
    "scaling",
    [
        YARN | {"beta_fast": 16, "beta_slow": 2},
        YARN | {"truncate": False},
        YARN | {"attention_factor": 0.9},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
        YARN | {"mscale": 0.7},
        YARN | {"factor": None},
        YARN | {"partial_rotary_factor": 0.5},
        {"type": "yarn", "factor": 2.0},
        {"type": "dynamic", "factor": 3.0, "partial_rotary_factor": 0.25},
        LONG | {"original_max_position_embeddings": 1024, "factor": 16.0},
        LONG | {"original_max_position_embeddings": 1024, "attention_factor": 1.3},
        {"rope_type": "proportional", "factor": 2.0, "partial_rotary_factor": 0.5},
    ],
    ids=str,
)
def test_options_against_transformers(scaling):
    config = LlamaConfig(**SHAPE, rope_theta=50000.0, rope_scaling=dict(scaling))
    compute = ROPE_INIT_FUNCTIONS[config.rope_parameters["rope_type"]]
    wanted, wanted_factor = compute(config, seq_len=20000)
    rope = exlkit.Rope.from_config(SHAPE | {"rope_theta": 50000.0, "rope_scaling": scaling})
    rates, factor = rope.frequencies(20000)
    np.testing.assert_allclose(rates, wanted.numpy(), rtol=1e-5)
    assert factor == pytest.approx(wanted_factor)


def test_scaling_added_by_hand_keeps_the_theta_of_rope_parameters():
    parameters = {"rope_type": "default", "rope_theta": 1e6}
    scaling = {"type": "yarn", "factor": 4.0}
    rope = exlkit.Rope.from_config(SHAPE | {"rope_parameters": parameters, "rope_scaling": scaling})
    assert (rope.kind, rope.theta, rope.scaled_length) == ("yarn", 1e6, 32768)


@pytest.mark.parametrize(
    ("scaling", "named"),
    [
        ({"type": "spiral", "factor": 2}, "spiral"),
        ({"factor": 2}, "rope_type"),
        ({"type": "linear"}, "factor is missing"),
        ({"type": "linear", "factor": "4"}, "factor is '4'"),
        ({"type": "llama3", "factor": 8}, "low_freq_factor"),
        (LONG | {"long_factor": [1.0]}, "long_factor"),
        ({"full_attention": {"rope_theta": 1e6}}, "all layers"),
        ("linear", "rope_scaling"),
    ],
)
def test_bad_scaling_is_named(scaling, named):
    with pytest.raises(exlkit.ExlkitError, match=named):
        exlkit.Rope.from_config(SHAPE | {"rope_scaling": scaling})


def test_the_context_follows_the_scaling():
    assert exlkit.inspect(GPTQ).context == 1024
    assert exlkit.inspect(GPTQ, rope_scale=4).context == 4096
    assert exlkit.inspect(GPTQ, rope_yarn=16).context == 8192
    assert exlkit.inspect(GPTQ, context=2048, rope_yarn=2).warnings == []
    assert "past the 1024" in exlkit.inspect(GPTQ, context=2048).warnings[0]
