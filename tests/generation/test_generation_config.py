import pytest

from exlkit.generation.generation_config import SAMPLING_FIELDS, UNUSED_FIELDS, sampling_defaults
from exlkit.util.files import JsonObject

# What transformers knows and that cannot change a reply's tokens, or not by itself.
HARMLESS = """
    assistant_confidence_threshold assistant_early_exit assistant_ensemble_weight
    assistant_lookbehind bos_token_id cache_config cache_implementation compile_config
    continuous_batching_config decoder_start_token_id disable_compile diversity_penalty
    early_stopping is_assistant length_penalty low_memory max_cache_len max_matching_ngram_size
    num_assistant_tokens num_assistant_tokens_schedule num_beam_groups num_return_sequences
    output_attentions output_hidden_states output_logits output_scores pad_token_id
    prefill_chunk_size prompt_lookup_num_tokens remove_invalid_values renormalize_logits
    return_dict_in_generate speculation_type target_lookbehind transformers_version use_cache
    use_mtp _from_model_config
"""


def defaults(**values):
    return sampling_defaults(JsonObject("generation_config.json", values), context=4096)


def test_defaults_come_from_the_model():
    assert defaults() == ({"temperature": 0.7, "top_p": 0.95}, [])
    assert defaults(top_k=20, top_p=0.8)[0] == {"temperature": 0.7, "top_p": 0.8, "top_k": 20}
    assert defaults(do_sample=False, temperature=0.6)[0]["temperature"] == 0
    assert "top_p is 7" in defaults(top_p=7)[1][0]


@pytest.mark.parametrize(
    ("name", "active", "inert"),
    [
        ("max_new_tokens", 2048, 4096),
        ("num_beams", 4, 1),
        ("no_repeat_ngram_size", 3, 0),
        ("suppress_tokens", [5], []),
        ("stop_strings", "###", None),
        ("epsilon_cutoff", 0.001, 0.0),
    ],
)
def test_a_field_that_is_not_applied_warns_unless_it_has_no_effect(name, active, inert):
    (warning,) = defaults(**{name: active})[1]
    assert f"generation_config.json sets {name} to {active!r}" in warning
    assert defaults(**{name: inert})[1] == []


def test_every_field_of_transformers_is_accounted_for():
    from transformers import GenerationConfig

    known = {*SAMPLING_FIELDS, *UNUSED_FIELDS, *HARMLESS.split(), "do_sample", "eos_token_id"}
    assert set(GenerationConfig().to_dict()) <= known
