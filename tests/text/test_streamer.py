import random

import pytest
from helpers import GPTQ, case_name, cases

from exlkit import Options, TokenStreamer, load_tokenizer
from exlkit.generation.reply import Reply, StopConditions


@pytest.mark.parametrize("case", cases("stops"), ids=case_name)
def test_case(case):
    streamer, text = TokenStreamer(case["stop"]), ""
    for piece, wanted in zip(case["pieces"], case["expected_emitted"], strict=True):
        text += streamer.push(bytes.fromhex(piece))
        assert text == wanted
    assert text + streamer.flush() == case["expected_text"]
    assert streamer.matched == case["matched_stop"]


def naive(text, stops):
    """What may be released of `text`, and the stop that it holds."""
    for end in range(len(text) + 1):
        if ending := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(ending, key=len)
            return text[: end - len(stop)], stop
    starts = (i for i in range(len(text) + 1) if any(s.startswith(text[i:]) for s in stops))
    return text[: next(starts)], None


def test_any_cutting_of_the_bytes_releases_what_a_naive_search_would():
    rng = random.Random(0)
    for _ in range(1500):
        stops = ["".join(rng.choices("abé🦙", k=rng.randint(1, 5))) for _ in range(3)]
        data = "".join(rng.choices("abé🦙", k=20)).encode()
        streamer, released, end = TokenStreamer(stops), "", 0
        while end < len(data):
            start, end = end, end + rng.randint(0, 5)
            released += streamer.push(data[start:end])
            assert (released, streamer.matched) == naive(data[:end].decode(errors="ignore"), stops)


def test_a_bare_string_is_one_stop():
    streamer = TokenStreamer("END")
    assert streamer.push(b"N E D END") == "N E D "


@pytest.mark.parametrize(
    ("tokens", "options", "text", "reason"),
    [
        ("a<|im_start|>b<|im_end|>c", {}, "ab", "eos"),
        ("a<|im_start|>b<|im_end|>", {"decode_special_tokens": True}, None, "eos"),
        ("a<|im_end|>b", {"ignore_eos": True}, "ab", "length"),
        ("a<|im_start|>b", {"stop": "<|im_start|>"}, "a", "stop"),
        ("a<|im_end|>b", {"stop": "<|im_end|>", "ignore_eos": True}, "a", "stop"),
        ("a<|im_start|>x<|im_start|>user", {"stop": "<|im_start|>user"}, "ax", "stop"),
        ("a<|im_start|>us", {"stop": "<|im_start|>user"}, "aus", "length"),
        ("a EN<|im_end|>", {"stop": "END"}, "a EN", "eos"),
        ("a EN<|im_start|>D", {"stop": "END"}, "a ", "stop"),
    ],
)
def test_control_tokens_in_a_reply(tokens, options, text, reason):
    tokenizer, options = load_tokenizer(GPTQ), Options(**options)
    stops = StopConditions(tokenizer, options.stops, options.decode_special_tokens)
    eos_ids = [] if options.ignore_eos else [2]
    reply = Reply(stops, eos_ids, shows_ending=options.decode_special_tokens)
    found, found_reason = "", None
    for token in tokenizer.encode(tokens):
        piece, found_reason = reply.push(token)
        found += piece
        if found_reason:
            break
    else:
        piece, found_reason = reply.finish("length")
        found += piece
    assert (found, found_reason) == (text or tokens, reason)
