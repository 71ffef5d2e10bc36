import json
import re
from pathlib import Path
from typing import Annotated

import jsonschema
import pydantic
import pytest
from helpers import GPTQ
from schemas import SCHEMAS

from exlkit import ExlkitError
from exlkit.cli.main import main

HOT = {"temperature": 1, "top_p": 1, "max_tokens": 300}


@pytest.fixture(params=["model", "exl2_model"])
def either(request):
    return request.getfixturevalue(request.param)


def test_every_reply_validates_in_one_batch_of_many_schemas(either):
    jobs = [(schema, seed) for schema in SCHEMAS for seed in range(5)]
    streams = [either.stream("JSON:", schema=schema, seed=seed, **HOT) for schema, seed in jobs]
    for (schema, _), stream in zip(jobs, streams, strict=True):
        assert stream.result.finish_reason == "eos"
        jsonschema.validate(json.loads(stream.result.text), schema)


def test_eos_waits_for_the_document_and_whitespace_is_bounded(model):
    greedy_for_both = {2: 100} | dict.fromkeys(
        model.tokenizer.encode(" ") + model.tokenizer.encode("\n"), 90
    )
    schema = {"type": "array", "items": {"type": "null"}, "minItems": 2, "maxItems": 2}
    schema["x-guidance"] = {"whitespace_flexible": True}
    result = model.generate("JSON:", schema=schema, logit_bias=greedy_for_both, **HOT)
    assert (result.text, result.finish_reason) == ("[null, null]", "eos")


def test_how_a_constrained_reply_ends(model):
    assert model.generate("x", schema=SCHEMAS[0], max_tokens=3).finish_reason == "length"
    assert model.generate("x", choices="a", max_tokens=1).finish_reason == "stop"
    result = model.generate("x", choices="abc", ignore_eos=True)
    assert (result.text, result.finish_reason) == ("abc", "stop")


def test_regex_choices_and_grammars(either):
    choices = ["yes", " no", 'a "b"\n', "<|im_end|>", "</s>", "🦙"]
    assert {
        either.generate("x", choices=choices, seed=s, temperature=99, top_p=1).text
        for s in range(90)
    } == set(choices)
    for seed in range(5):
        for constraint in (
            {"regex": r"[0-9]{2}-(x|yy)"},
            {"grammar": 'start: /[0-9]{2}/ "-" ("x" | "yy")'},
            {"grammar": 'root ::= [0-9] [0-9] "-" ("x" | "yy")'},
        ):
            assert re.fullmatch(r"\d\d-(x|yy)", either.generate("x", seed=seed, **constraint).text)


def test_banned_strings_rewind_the_grammar_too(model):
    for seed in range(5):
        text = model.generate("x", regex="[ab]{12}", banned_strings="aa", seed=seed).text
        assert len(text) == 12 and "aa" not in text


def test_a_pydantic_class(model):
    class Pet(pydantic.BaseModel, extra="forbid"):
        name: str = pydantic.Field(max_length=5)
        legs: int = pydantic.Field(ge=0, le=8)

    assert Pet.model_validate_json(model.generate("x", schema=Pet, **HOT).text).legs <= 8


@pytest.mark.parametrize("seed", range(3))
def test_pydantic_takes_back_the_formats_that_it_writes(model, seed):
    short = pydantic.Field(json_schema_extra={"maxLength": 4})

    class Login(pydantic.BaseModel, extra="forbid"):
        secret: Annotated[pydantic.SecretStr, short]

    class Upload(pydantic.BaseModel, extra="forbid"):
        format: Annotated[Path, short]
        content: Annotated[bytes, short]
        login: Login
        ids: tuple[pydantic.UUID1, pydantic.UUID4 | pydantic.UUID5]

    reply = model.generate("x", schema=Upload, **HOT | {"seed": seed, "max_tokens": 250})
    first, second = Upload.model_validate_json(reply.text).ids
    assert first.version == 1 and second.version in (4, 5)


def test_a_constant_that_looks_like_a_schema_is_left_whole(model):
    constant = {"type": "string", "format": "path"}
    assert json.loads(model.generate("x", schema={"const": constant}, **HOT).text) == constant


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems.*Leave that out"),
        ({"schema": {"not": {"type": "null"}, "x-guidance": {"lenient": True}}}, "not"),
        ({"schema": {"type": "string", "format": "colour"}}, "colour. Leave that out"),
        ({"schema": {"type": "string", "format": "uuid4", "pattern": "^a"}}, "uuid4"),
        ({"schema": {"$ref": "file:///absent.json"}}, "cannot be enforced"),
        ({"schema": "{"}, "schema is"),
        (
            {"schema": {"name": "n", "description": "d", "schema": {"type": "null"}}},
            'under "schema"',
        ),
        ({"schema": {"title": "string", "age": "integer"}}, "would allow any JSON.*age"),
        ({"regex": "("}, "This regex cannot be enforced"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "root ::= ("}, "This grammar cannot be enforced"),
        ({"choices": []}, "choices is empty"),
        ({"regex": "a", "choices": ["a"]}, "only one"),
    ],
)
def test_what_cannot_be_enforced_is_refused_before_generating(model, options, named):
    with pytest.raises(ExlkitError, match=named):
        model.stream("x", **options)


def test_an_empty_mask_fails_only_its_request(model):
    (token,) = model.tokenizer.encode("a")
    stuck = model.stream("x", choices="a", logit_bias={token: float("-inf")})
    assert model.generate("x", choices="a").text == "a"
    with pytest.raises(ExlkitError, match="bans them all"):
        list(stuck)


def test_from_the_command_line(tmp_path, capsys):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMAS[2]), encoding="utf-16")
    for schema in (tmp_path / "schema.json", json.dumps(SCHEMAS[2])):
        assert main(["generate", "-m", str(GPTQ), "--schema", str(schema), "Hi"]) == 0
        jsonschema.validate(json.loads(capsys.readouterr().out), SCHEMAS[2])


def test_an_overlapping_one_of_gets_advice_that_can_be_followed(model):
    pets = [{"type": "object", "properties": {"kind": {"const": kind}}} for kind in ("cat", "dog")]
    with pytest.raises(ExlkitError, match="Write anyOf, or require the property"):
        model.generate("Hi", schema={"oneOf": pets}, max_tokens=1)
    required = [pet | {"required": ["kind"]} for pet in pets]
    for schema in ({"anyOf": pets}, {"oneOf": required}):
        assert model.generate("Hi", schema=schema, max_tokens=1).text.startswith("{")
