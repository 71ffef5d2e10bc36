"""A byte-level BPE vocabulary that is given only as vocab.json and merges.txt.

These files do not say how text is split before the merges apply. That is fixed by the class that
tokenizer_config.json names, so only the classes whose rule is known here are read.
"""

from pathlib import Path
from typing import Any

from exlkit.text.tokenizer_json import JsonVocabulary
from exlkit.util.errors import CheckpointError, short_repr
from exlkit.util.files import MAX_FILE_BYTES, JsonObject, read_text, refuse_placeholder

_CLASSES = ("GPT2Tokenizer", "Qwen2Tokenizer")
# Both classes treat this token as special without being told to.
_END_OF_TEXT = "<|endoftext|>"
# Qwen2 splits as GPT-4 does, but with one digit to a token.
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def read_bpe_files(folder: Path, config: JsonObject) -> JsonVocabulary:
    """Return the vocabulary that transformers would build. `config` is tokenizer_config.json."""
    class_name = config.get_str("tokenizer_class", "").removesuffix("Fast")
    if class_name not in _CLASSES:
        raise config.invalid(
            "tokenizer_class",
            f"{' or '.join(_CLASSES)} for exlkit to know how vocab.json and merges.txt are "
            "used. For any other, add the model's tokenizer.json",
        )
    vocab = JsonObject.read(folder / "vocab.json", MAX_FILE_BYTES)
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": config.get_bool("add_prefix_space", False),
        "trim_offsets": False,
        "use_regex": True,
    }
    description: dict[str, Any] = {
        "model": {"type": "BPE", "vocab": vocab.values, "merges": _read_merges(folder, vocab)},
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
    }
    if class_name == "Qwen2Tokenizer":
        split = {
            "type": "Split",
            "pattern": {"Regex": _QWEN2_WORDS},
            "behavior": "Isolated",
            "invert": False,
        }
        stages = [split, byte_level | {"use_regex": False}]
        description["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": stages}
        description["normalizer"] = {"type": "NFC"}
    if vocab.has(_END_OF_TEXT):
        token = {"id": vocab.get(_END_OF_TEXT), "content": _END_OF_TEXT, "special": True}
        description["added_tokens"] = [token]
    return JsonVocabulary(JsonObject(vocab.source, description))


def _read_merges(folder: Path, vocab: JsonObject) -> list[list[str]]:
    """Return the pairs of pieces in merges.txt, which has one on each line after a version."""
    path = folder / "merges.txt"
    text = read_text(path, MAX_FILE_BYTES)
    refuse_placeholder(path, text[:100].encode(errors="replace"))
    merges = []
    for number, line in enumerate(text.split("\n"), 1):
        if not line or (number == 1 and line.startswith("#version")):
            continue
        pair = line.split(" ")
        if len(pair) != 2 or not all(piece in vocab.values for piece in [*pair, "".join(pair)]):
            raise CheckpointError(
                f"{path}: line {number} is {short_repr(line)}, and should be two tokens of "
                "vocab.json that join into a third. Check that both files are of the same model."
            )
        merges.append(pair)
    return merges
