"""Generates with random schemas, regular expressions and grammars, sound or damaged.

Each must be refused with a RequestError, or give a reply that Python's own checkers accept.
"""

import json
import random
import re

import jsonschema

import exlkit

COUNTS = [0, 1, 2, 3, 7, 1000, 2**31, 10**20]
SCRAPS = [
    *'()[]{}|*+?"/\\<>~&%#:-\n\t',
    "::=",
    "\\u",
    "\ud800",
    "%json",
    "<[5]>",
    "{9999}",
    "start",
]


def random_schema(rng, depth=3):
    def inner():
        return random_schema(rng, depth - 1)

    def some(**keywords):
        return {name: value for name, value in keywords.items() if rng.random() < 0.5}

    match rng.randrange(8 if depth else 5):
        case 0:
            return {"type": "integer"} | some(
                minimum=-rng.choice(COUNTS), maximum=rng.choice(COUNTS), multipleOf=3
            )
        case 1:
            return {"type": "string", "maxLength": rng.choice(COUNTS)} | some(
                minLength=rng.choice(COUNTS[:4]), pattern="^[a-c]+$"
            )
        case 2:
            return {"enum": rng.sample([None, True, 2, "é", [], {"a": 1}], rng.randint(0, 3))}
        case 3:
            return {"$ref": rng.choice(["#", "#/$defs/a", "#/$defs/b", "#/absent"])}
        case 4:
            return {"type": rng.choice(["null", "boolean", ["null", "boolean"], "colour"])}
        case 5:
            return {"type": "array", "items": inner()} | some(
                minItems=rng.choice(COUNTS[:4]), maxItems=rng.choice(COUNTS), prefixItems=[inner()]
            )
        case 6:
            properties = {"a": inner(), 'b"': inner()}
            return {"type": "object", "properties": properties} | some(
                required=["a"], additionalProperties=False
            )
    return {rng.choice(["anyOf", "anyOf", "allOf", "oneOf"]): [inner(), inner()]}


def random_expression(rng, depth=3):
    """Return one language as a regular expression, and as the body of a GBNF rule."""
    kind = rng.randrange(5 if depth else 2)
    if kind == 0:
        character = rng.choice('aé"\\[.\n🦙')
        return re.escape(character), f'"\\U{ord(character):08x}"'
    if kind == 1:
        return rng.choice([(r"\d", "[0-9]"), ("[а-я]", r"[\u0430-\u044f]"), ("[&~]", "[&~]")])
    regex, gbnf = random_expression(rng, depth - 1)
    if kind == 2:
        repeat = rng.choice(["*", "+", "?", "{2}", "{1,3}", "{0,1000}"])
        return f"({regex}){repeat}", f"({gbnf}){repeat}"
    other_regex, other_gbnf = random_expression(rng, depth - 1)
    if kind == 3:
        return f"({regex}|{other_regex})", f"({gbnf} | {other_gbnf})"
    return regex + other_regex, f"{gbnf} {other_gbnf}"


def damaged(rng, text):
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(text) + 1)
        text = text[:at] + rng.choice(SCRAPS) * rng.choice([1, 1, 1, 3000]) + text[at + 1 :]
    return text


def random_constraint(rng):
    """Return options, and a function that says whether a finished reply is right for them."""
    regex, gbnf = random_expression(rng)
    kind = rng.randrange(6)
    if kind < 2:
        definitions = {name: random_schema(rng, 1) for name in "ab"}
        schema = random_schema(rng) | {"$defs": definitions}
        return {"schema": schema}, lambda text: follows_schema(text, schema)
    if kind == 2:
        length = rng.choice([3, 300, 6000])
        rules = "".join(f'r{n}: "a" r{n + 1}?\n' for n in range(length))
        return {"grammar": f'start: r0\n{rules}r{length}: "a"'}, re.compile("a+").fullmatch
    option, source = rng.choice(
        [("regex", regex), ("grammar", f"root ::= start\nstart\t::= {gbnf}")]
    )
    if kind == 3:
        return {option: damaged(rng, source)}, lambda text: True
    return {option: source}, re.compile(regex).fullmatch


def follows_schema(text, schema):
    try:
        return jsonschema.Draft202012Validator(schema).is_valid(json.loads(text))
    except RecursionError:  # the schema refers to itself with no step between
        return True


def random_grammar(seed, model):
    options, is_right = random_constraint(random.Random(seed))
    try:
        result = model.generate("x", max_tokens=12, seed=seed, logit_bias={2: 5}, **options)
    except exlkit.RequestError:
        return "refused"
    if result.finish_reason == "length":
        return "ran"
    assert is_right(result.text), (options, result.text)
    return "ran and checked"
