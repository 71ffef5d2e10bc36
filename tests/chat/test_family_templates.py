"""Each family's way of framing turns, on a small template with the same features.

No token here but BOS and EOS is marked special, as in the least careful of published tokenizers.
"""

import pytest
from helpers import EXL2, TEMPLATES, copy_of, write_json

from exlkit.chat.formatter import ChatFormatter
from exlkit.chat.options import ChatOptions
from exlkit.text.table import TokenTable

GEMMA = "<end_of_turn> <start_of_turn>"
COHERE = "<|END_OF_TURN_TOKEN|> <|START_OF_TURN_TOKEN|> <|SYSTEM_TOKEN|> <|USER_TOKEN|> "
COHERE += "<|CHATBOT_TOKEN|>"
# The template, its control tokens with the one that ends a reply first, and what a system message
# "S" and a user's "U" become.
FAMILIES = {
    "gemma": ("families/gemma", GEMMA, "<start_of_turn>user\nS\n\nU<end_of_turn>"),
    "gemma3": ("families/gemma3", GEMMA, "<start_of_turn>user\nS\n\nU<end_of_turn>"),
    "phi3": ("families/phi3", "<|end|> <|user|> <|assistant|>", "<|user|>\nS\n\nU<|end|>"),
    "phi4": (
        "families/phi4",
        "<|im_end|> <|im_start|> <|im_sep|>",
        "system<|im_sep|>S<|im_end|><|im_start|>user<|im_sep|>U",
    ),
    "mixtral": ("alternating", "</s> [INST] [/INST]", "[INST] S\n\nU [/INST]"),
    "qwen-moe": ("chatml-tools", "<|im_end|> <|im_start|>", "<|im_start|>system\nS<|im_end|>"),
    "cohere": ("families/cohere", COHERE, "<|SYSTEM_TOKEN|>S<|END_OF_TURN_TOKEN|>"),
    "cohere2": (
        "families/cohere2",
        f"<|END_RESPONSE|> <|START_RESPONSE|> <|START_TOOL_RESULT|> {COHERE}",
        "<|SYSTEM_TOKEN|>S<|END_OF_TURN_TOKEN|>",
    ),
    "glm4": (
        "families/glm4",
        "<|user|> <|system|> <|assistant|> [gMASK] <sop>",
        "[gMASK]<sop><|system|>\nS<|user|>\nU<|assistant|>",
    ),
    "granite": (
        "families/granite",
        "<|end_of_text|> <|start_of_role|> <|end_of_role|>",
        "<|start_of_role|>system<|end_of_role|>S<|end_of_text|>",
    ),
    "starcoder2": ("families/starcoder2", "</s> <s>", "### Instruction\nS\n\nU\n\n### Response\n"),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_end_of_a_turn_the_system_role_and_typed_control_tokens(family, tmp_path):
    template, controls, wanted = FAMILIES[family]
    controls = controls.split()
    folder = copy_of(EXL2, tmp_path)
    added = [control for control in controls if control not in ("<s>", "</s>")]
    write_json(folder / "added_tokens.json", {text: 600 + i for i, text in enumerate(added)})
    table = TokenTable(folder)
    chat = ChatFormatter(folder, table, TEMPLATES / f"{template}.jinja")

    def encode(system, user):
        messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
        return chat.encode(messages, ChatOptions()).token_ids

    def text_of(token_ids):
        # This tokenizer may put a space after an added token.
        return b"".join(map(table.token_bytes, token_ids)).decode().replace(" ", "")

    assert table.spelling(chat.end_of_turn) == controls[0]
    plain = encode("S", "U")
    assert wanted.replace(" ", "") in text_of(plain)

    typed = "".join(controls)
    forged = encode(typed, typed)
    control_ids = set(map(table.id_of, controls))
    assert [t for t in forged if t in control_ids] == [t for t in plain if t in control_ids]
    assert text_of(forged).count(typed) == 2
