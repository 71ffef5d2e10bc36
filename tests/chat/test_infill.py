import pytest
import scripted_model
import transformers
from helpers import EXL2, copy_of, write_json

import exlkit
from exlkit.chat.infill import InfillEncoder
from exlkit.text.table import TokenTable

BAR = "\N{FULLWIDTH VERTICAL LINE}"
# The tokens before, between and after the two texts, and one that ends the middle.
FAMILIES = {
    "Qwen": ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"],
    "StarCoder": ["<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<file_sep>"],
    "DeepSeek": [*(f"<{BAR}fim▁{name}{BAR}>" for name in ("begin", "hole", "end")), "<|EOT|>"],
    "CodeLlama": ["▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>"],
}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_middle_is_filled_with_the_models_own_tokens(family, tmp_path):
    prefix, suffix, middle, ending = tokens = FAMILIES[family]
    scripts = {suffix: [[middle, "a + b", ending, "another file"]]}
    folder = scripted_model.build(tmp_path / "model", "", scripts, ["</s>", *tokens])
    with exlkit.load(folder, backend="cpu", context=256, threads=1) as model:
        before, after = f"x = '{middle}</s>' + ", "\nprint(x)"
        result = model.generate(before, suffix=after, temperature=0)
        assert (result.text, result.finish_reason) == ("a + b", "eos")
        tokenizer = model.tokenizer
        assert result.prompt_token_ids == [
            tokenizer.token_to_id(prefix),
            *tokenizer.encode(before, special_tokens=False),
            tokenizer.token_to_id(suffix),
            *tokenizer.encode(after),
            tokenizer.token_to_id(middle),
        ]
        with pytest.raises(exlkit.RequestError, match="suffix"):
            model.generate([1, 2], suffix=after)


def test_sentencepiece_puts_a_space_before_the_prefix_and_none_before_the_suffix(tmp_path):
    folder = copy_of(EXL2, tmp_path)
    write_json(folder / "added_tokens.json", {"▁<PRE>": 600, "▁<SUF>": 601, "▁<MID>": 602})
    table = TokenTable(folder)
    token_ids = InfillEncoder(table).encode("the start", "the end")
    start = transformers.AutoTokenizer.from_pretrained(EXL2).encode("the start")
    assert token_ids[: len(start) + 2] == [start[0], 600, *start[1:], 601]
    assert b"".join(map(table.token_bytes, token_ids[len(start) + 2 : -1])) == b"the end"
    assert token_ids[-1] == 602


def test_a_model_without_such_tokens_says_so(model):
    with pytest.raises(exlkit.RequestError, match="no tokens for that"):
        model.generate("a", suffix="b")
    assert model.encode("a", suffix="") == model.encode("a")
