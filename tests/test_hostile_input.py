"""Damaged and hostile input gets an error: never a crash, a hang or a huge allocation."""

import json
import subprocess
import sys

import fuzz
import pytest
from helpers import GPTQ, copy_of, run_script

import exlkit
from exlkit import ExlkitError

DOUBLING = (
    "{% set ns = namespace(x=START) %}"
    "{% for _ in range(99) %}{% set ns.x = STEP %}{% endfor %}{{ ns.x }}"
)
HOSTILE_TEMPLATES = [
    "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    "{% for a in range(99999) %}{% for b in range(99999) if false %}{% endfor %}{% endfor %}",
    "{% set x = 'x' * 99999 %}{% for a in x %}{% for b in x %}{% endfor %}{% endfor %}",
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    "{% set x = 'x' * 99999 %}{% for a in range(99999) %}{{ x }}{% endfor %}",
    "{% set x = 'x' * 99999 %}{% set y %}{% for a in x %}{{ x }}{% endfor %}{% endset %}",
    "{% macro f(x) %}{{ f(x + x) }}{% endmacro %}{{ f('x') }}",
    "{{ 'x' * 10 ** 11 }}",
    "{{ 9 ** (9 ** 9) }}",
    "{{ [[0] * 99999] * 99999 }}",
    "{{ 'x'.ljust(10 ** 11) }}",
    "{{ ['x'] | map('center', 10 ** 11) | list }}",
    "{{ ('\\n' * 99999) | indent(99999, blank=true) }}",
    "{{ ('x' * 99999).replace('x', 'y' * 99999) }}",
    "{{ ('x' * 99999).join(range(99999) | map('string')) }}",
    "{{ range(99999) | join('x' * 99999) }}",
    "{{ '%99999999999s' % 1 }}",
    "{{ '{:>{}}'.format(1, 999999) * 0 }}",
    "{{ ('{0}' * 99999).format('x' * 99999) }}",
    "{% set x = 'x' * 9999999 %}{{ [" + "x, " * 99 + "] | string }}",
    "{{ [1] | batch(10 ** 11, 0) | list }}",
    "{{ lipsum(99999, max=99999) }}",
    *(
        DOUBLING.replace("START", start).replace("STEP", step)
        for start, step in [
            ("'x'", "ns.x ~ ns.x"),
            ("'x'", "ns.x + ns.x"),
            ("3", "ns.x * ns.x"),
            ("[]", "[ns.x, ns.x]"),
            ("1", "namespace(a=ns.x, b=ns.x)"),
            ("'\"'", "ns.x | tojson"),
        ]
    ),
]
UNDER_A_CAP = """
import json, resource, sys
import exlkit
def used():
    return int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
model = exlkit.load(sys.argv[1], threads=1)
model.generate("Hi", max_tokens=2)
resource.setrlimit(resource.RLIMIT_AS, (used() + (400 << 20),) * 2)
for statement in json.load(sys.stdin):
    try:
        exec(statement)
        print("no error")
    except exlkit.ExlkitError as error:
        exhausted = isinstance(error.__cause__, MemoryError)
        print("out of memory" if exhausted else str(error).splitlines()[0])
"""


def errors_under_a_memory_cap(statements):
    if sys.platform != "linux":
        pytest.skip("the cap is Linux's")
    return run_script("-c", UNDER_A_CAP, GPTQ, stdin=json.dumps(statements)).splitlines()


def test_a_slice_of_the_fuzzer():
    outcomes = fuzz.run(400, 2000)
    assert not outcomes["FAULTS"] and len(outcomes) == 4 and min(outcomes.values()) > 50


def test_templates_are_bounded():
    errors = errors_under_a_memory_cap(
        [f"exlkit.ChatTemplate({one!r}).render([])" for one in HOSTILE_TEMPLATES]
    )
    for template, error in zip(HOSTILE_TEMPLATES, errors, strict=True):
        assert "too " in error or "'lipsum' is undefined" in error, template


def test_oversized_input_is_refused_under_a_memory_cap(tmp_path):
    statements = []
    for name, opening in [
        ("config.json", b"{"),
        ("tokenizer.json", b"{"),
        ("chat_template.jinja", b"x"),
        ("model.safetensors", (2**31).to_bytes(8, "little")),
    ]:
        folder = copy_of(GPTQ, tmp_path / name)
        with (folder / name).open("wb") as file:
            file.write(opening)
            file.truncate(2**32)  # sparse, so it takes no disk
        statements.append(f"exlkit.load({str(folder)!r})")
    statements += [
        "model.generate('a ' * 20_000_000)",
        "model.generate([{'role': 'user', 'content': 'a ' * 20_000_000}])",
        "model.generate('Hi', stop=['x' * 20_000_000])",
        "exlkit.ChatTemplate('{{ 1 }}' * 1_000_000)",
        f"exlkit.load({str(GPTQ)!r}, chat_template='/dev/zero')",
        f"exlkit.load({str(GPTQ)!r}, context=2 ** 24)",
    ]
    signs = ["32 MiB", "128 MiB", "32 MiB", "32 MiB", *["40,000,000 characters"] * 2, "stop is"]
    signs += ["limit is 200,000", "32 MiB", "not enough memory"]
    for error, sign in zip(errors_under_a_memory_cap(statements), signs, strict=True):
        assert sign in error


def test_tensors_that_share_their_bytes_are_refused(tmp_path):
    folder = copy_of(GPTQ, tmp_path)
    entry = {"dtype": "F32", "shape": [2500], "data_offsets": [0, 10000]}
    header = json.dumps(dict.fromkeys("abc", entry)).encode()
    (folder / "model.safetensors").write_bytes(
        len(header).to_bytes(8, "little") + header + bytes(10000)
    )
    with pytest.raises(ExlkitError, match="overlap"):
        exlkit.load(folder)


def test_a_checkpoint_cannot_write_to_the_terminal_through_an_error(tmp_path):
    folder = copy_of(GPTQ, tmp_path)
    (folder / "chat_template.jinja").write_text("{{ raise_exception('\x1b[2J') }}")
    done = subprocess.run(
        [sys.executable, "-m", "exlkit", "generate", "-m", folder, "Hi"], capture_output=True
    )
    assert b"[2J" in done.stderr and b"\x1b" not in done.stderr
