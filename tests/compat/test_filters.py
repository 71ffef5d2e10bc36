"""The rules are those of `ExLlamaV2Sampler.sample` and `ExLlamaV2DynamicJob` in exllamav2 0.3.2."""

import numpy as np
import pytest
from helpers import GPTQ

import exlkit
from exlkit import RequestError
from exlkit.compat import DynamicGenerator, DynamicJob, Settings, StreamingGenerator

PROMPT = [70, 71, 72]
GREEDY = Settings.greedy()


class Scripted:
    """Gives one answer for each step and then repeats the last, and records its calls."""

    def __init__(self, *answers):
        self.answers = answers
        self.calls = []

    def begin(self, prefix_str):
        assert prefix_str == ""
        self.calls.append("begin")
        self.fed = []

    def next(self):
        self.calls.append("next")
        return self.answers[min(len(self.fed), len(self.answers) - 1)]

    def feed(self, token):
        assert tuple(token.shape) == (1, 1)
        self.calls.append("feed")
        self.fed.append(int(token[0][0]))


def run(model, filters, count=8, prompt=PROMPT, **arguments):
    """Return a job's token ids and its last result."""
    generator = DynamicGenerator(model)
    arguments = {"gen_settings": GREEDY} | arguments
    generator.enqueue(DynamicJob([prompt], count, filters=filters, **arguments))
    results = []
    while generator.num_remaining_jobs():
        results += generator.iterate()
    rows = [result["token_ids"][0].tolist() for result in results if "token_ids" in result]
    return [token for row in rows for token in row], results[-1]


def test_each_token_is_the_likeliest_that_every_filter_allows(model):
    wanted = []
    for _ in range(8):
        logits = model.logits(PROMPT + wanted, last=1)[0]
        wanted.append(max(range(100, 200, 2), key=logits.item))
    filters = [Scripted((set(range(0, 600, 2)), set())), Scripted((list(range(100, 200)), []))]
    # The end tokens of a filter that allows anything do not count.
    filters.append(Scripted((None, set(wanted))))
    with exlkit.load(GPTQ, draft_model=GPTQ) as drafting:
        for runner in (model, drafting):
            tokens, last = run(runner, filters)
            assert (tokens, last["eos_reason"]) == (wanted, "max_new_tokens")
    for token_filter in filters:
        assert token_filter.fed == wanted
        assert token_filter.calls == (["begin"] + ["next", "feed"] * 8) * 2


@pytest.mark.parametrize(
    ("arguments", "wanted", "reason"),
    [
        ({}, [80, 81], "end_filter"),
        ({"count": 2}, [80, 81], "max_new_tokens"),
        ({"stop_conditions": [81]}, [80], "stop_token"),
        ({"stop_conditions": [81], "min_new_tokens": 5}, [80], "stop_token"),
        (
            {"gen_settings": Settings(token_bias=np.full(512, -np.inf)), "count": 2},
            [80, 81],
            "max_new_tokens",
        ),
    ],
)
def test_an_only_choice_is_forced_and_an_end_token_ends_the_job(model, arguments, wanted, reason):
    ending = Scripted(([80], []), ([81], np.array([7, 81])), ([], []))
    tokens, last = run(model, [Scripted(([80, 81], [])), ending], **arguments)
    assert (tokens, last["eos_reason"], ending.fed) == (wanted, reason, [80, 81])
    assert last["full_completion"] == model.tokenizer.decode(wanted)


def test_eos_is_preferred_on_request_and_avoided_before_min_new_tokens(model):
    eos = DynamicGenerator(model).tokenizer.eos_token_id
    filters = [Scripted((None, []), ([80, eos], []))]

    def new_tokens(favourite, **arguments):
        settings = Settings.greedy(token_bias=np.eye(512)[favourite] * 1000)
        arguments |= {"gen_settings": settings, "stop_conditions": [eos]}
        return run(model, filters, **arguments)[1]["new_tokens"]

    assert new_tokens(80) == 8
    assert new_tokens(80, filter_prefer_eos=True) == 2
    assert new_tokens(eos, min_new_tokens=3) == 4


def test_filters_see_neither_a_healed_token_nor_any_after_a_stop_string(exl2_model):
    tokenizer = exl2_model.tokenizer
    forced = Scripted(([80], []), ([81], []), ([82], []))
    arguments = {"token_healing": True, "stop_conditions": [tokenizer.decode([80, 81])]}
    _, last = run(exl2_model, [forced], prompt=tokenizer.encode("the val"), **arguments)
    assert (forced.fed, last["eos_reason"], last["new_tokens"]) == ([80, 81], "stop_string", 2)


def test_generate_takes_filters_for_each_prompt(model):
    generator = DynamicGenerator(model)
    options = {"gen_settings": GREEDY, "completion_only": True}
    filters = [Scripted(([80], [80]))]
    wanted = [generator.generate("The", 4, **options), model.tokenizer.decode([80])]
    assert generator.generate(["The"] * 2, 4, filters=[None, filters], **options) == wanted
    assert generator.generate("The", 4, filters=filters, **options) == wanted[1]
    with pytest.raises(RequestError, match="each of the 2 prompts"):
        generator.generate(["The"] * 2, 4, filters=[filters])


def test_misuse_is_named(model):
    class OnlyMasks(Scripted):
        def next(self):
            raise NotImplementedError

    with pytest.raises(RequestError, match="begin, next and feed"):
        run(model, [object()])
    with pytest.raises(RequestError, match="banned_strings"):
        run(model, [Scripted()], banned_strings=["a"])
    with pytest.raises(RequestError, match="allow none"):
        run(model, [Scripted(([80], [])), Scripted(([81], []))])
    with pytest.raises(RequestError, match=r"OnlyMasks.*logits_processor"):
        run(model, [OnlyMasks()])
    with pytest.raises(RequestError, match=r"filters.*DynamicJob"):
        StreamingGenerator(model).begin_stream_ex([PROMPT], GREEDY, filters=[Scripted()])
