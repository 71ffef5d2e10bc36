import pytest
import reference
from helpers import GPTQ, case_name, cases, copy_of, edit_json, read_json

import exlkit


@pytest.mark.parametrize("case", cases("eos"), ids=case_name)
def test_case(case, tmp_path):
    folder = copy_of(GPTQ, tmp_path)
    for name in ("generation_config.json", "tokenizer_config.json", "chat_template.jinja"):
        (folder / name).unlink()
    edit_json(folder / "config.json", eos_token_id=..., bos_token_id=..., pad_token_id=...)
    for name, values in case["files"].items():
        edit_json(folder / name, **values)
    added = [{"id": n, "content": text, "special": True} for text, n in case["tokens"].items()]
    edit_json(folder / "tokenizer.json", added_tokens=added)

    info = exlkit.inspect(folder)
    found = info.chat_eos_token_ids if case["mode"] == "chat" else info.eos_token_ids
    assert found == case["expected_eos_ids"]


def test_every_id_ends_a_reply_and_the_template_counts_only_in_chat(tmp_path):
    folder = copy_of(GPTQ, tmp_path)
    edit_json(folder / "config.json", eos_token_id=[7, 8])
    edit_json(folder / "generation_config.json", eos_token_id=9)
    edit_json(folder / "tokenizer_config.json", eos_token="<|endoftext|>")
    with exlkit.load(folder) as model:

        def ending(prompt, token, **options):
            return model.generate(prompt, logit_bias={token: 99}, max_tokens=3, **options)

        for token in (0, 7, 8, 9):
            result = ending("Hi", token)
            assert (result.finish_reason, result.text, result.token_ids) == ("eos", "", [token])
        assert ending("Hi", 2).finish_reason == "length"
        assert ending([{"role": "user", "content": "Hi"}], 2).finish_reason == "eos"
        assert ending("Hi", 7, stop=["never"]).finish_reason == "eos"
        assert ending("Hi", 7, ignore_eos=True).token_ids == [7, 7, 7]
        assert ending("Hi", 7, ignore_eos=True, stop=7).finish_reason == "stop"
        assert "disagree" in model.info.warnings[0]
        assert model.info.sources["eos_token_ids"].count(".json") == 3


def test_an_id_that_no_tokenizer_file_defines_is_explained_and_still_ends_a_reply(tmp_path):
    reference.build(tmp_path, vocab_size=520, eos_token_id=[2, 515])
    with exlkit.load(tmp_path) as model:
        assert "gives EOS id 515, which no tokenizer file defines" in model.info.warnings[0]
        assert model.generate("Hi", logit_bias={515: 99}).finish_reason == "eos"


def test_text_config_counts(tmp_path):
    folder = copy_of(GPTQ, tmp_path)
    config = read_json(folder / "config.json")
    edit_json(folder / "config.json", text_config=config | {"eos_token_id": 5})
    assert exlkit.inspect(folder).eos_token_ids == [2, 5]
