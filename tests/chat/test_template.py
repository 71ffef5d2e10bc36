from datetime import datetime

import pytest
import transformers
from helpers import GPTQ, ROOT, TEMPLATES, read_json
from jinja2 import TemplateError

from exlkit import ChatTemplate, ExlkitError
from exlkit.text.table import TokenTable

# Published templates are other people's text, so they are not kept in this repository.
PUBLISHED = ROOT.parent / "shared/cases/templates"
CHATML = (GPTQ / "chat_template.jinja").read_text(encoding="utf-8")
HELLO = [{"role": "user", "content": "Hello"}]
TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "你好 <b> & 🦙"},
    {"role": "assistant", "content": " Hi "},
    {"role": "user", "content": "{{ x }}"},
]


@pytest.mark.skipif(not PUBLISHED.exists(), reason="the published templates are not here")
def test_published_templates():
    data = read_json(PUBLISHED / "expected.json")
    now = datetime.fromisoformat(data["frozen_now"])
    assert data["templates"]
    for entry in data["templates"].values():
        source = (PUBLISHED / entry["file"]).read_text(encoding="utf-8")
        template = ChatTemplate(source, entry["special_tokens"])
        for name, wanted in entry["expected"].items():
            conversation = data["conversations"][name]
            if "text" in wanted:
                assert template.render(**conversation, now=now) == wanted["text"]
            else:
                with pytest.raises(ExlkitError) as raised:
                    template.render(**conversation, now=now)
                assert wanted["error"]["message"] in str(raised.value)


@pytest.mark.parametrize(
    "source",
    [
        CHATML,
        "{% for m in messages %}\n  {% if loop.index > 2 %}{% break %}{% endif %}\n{{ m }}\n{% endfor %}\n",  # noqa: E501
        "{{ messages | tojson }}{{ tools | tojson(indent=2) }}{{ documents is none }}",
        "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}",
        "{{ eos_token }}{{ pad_token }}{{ bos_token is defined }}{{ strftime_now is defined }}",
    ],
)
def test_rendering_against_transformers(source):
    theirs = transformers.AutoTokenizer.from_pretrained(GPTQ)
    tools = [{"type": "function", "function": {"name": "z", "description": "<é>"}}]
    wanted = theirs.apply_chat_template(
        TURNS, tools=tools, chat_template=source, tokenize=False, add_generation_prompt=True
    )
    assert ChatTemplate(source, TokenTable(GPTQ).named).render(TURNS, tools) == wanted


def test_the_clock_can_be_frozen():
    template = ChatTemplate("{{ strftime_now('%a %d %B %Y %%b') }}")
    assert template.render([], now=datetime(2025, 3, 14)) == "Fri 14 March 2025 %b"


@pytest.mark.parametrize(
    "source",
    ["{{ 1 / 0 }}", "{{ raise_exception('no') }}", "{{ messages.pop() }}", "{{ ''.__class__.x }}"],
)
def test_whatever_a_template_raises_is_an_exlkit_error(source):
    with pytest.raises(ExlkitError):
        ChatTemplate(source).render(list(HELLO))


def test_the_bounds_leave_room_for_a_long_chat():
    source = (
        "{% set ns = namespace(text='') %}{% for m in messages %}"
        "{% set ns.text = ns.text + m.content.replace('a', 'bb') | trim + '%d' % loop.last %}"
        "{% endfor %}{{ ns.text }}{{ messages | map(attribute='role') | join(', ') | length }}"
    )
    rendered = ChatTemplate(source).render([{"role": "user", "content": "a" * 1000}] * 500)
    assert rendered == "0".join(["b" * 2000] * 500) + "1" + str(6 * 500 - 2)


@pytest.mark.parametrize("path", sorted(TEMPLATES.glob("*.jinja")), ids=lambda path: path.stem)
def test_our_templates_render_as_in_transformers(path):
    reference = transformers.AutoTokenizer.from_pretrained(GPTQ, bos_token="<|im_start|>")
    source = path.read_text(encoding="utf-8")
    template = ChatTemplate(source, reference.special_tokens_map)
    call = {"id": "abcdefghi", "function": {"name": "f", "arguments": {"a": ["é"], "b": 1}}}
    tool_round = [
        {"role": "assistant", "content": "", "reasoning_content": "Hm", "tool_calls": [call]},
        {"role": "tool", "content": "4", "tool_call_id": "abcdefghi"},
    ]
    tools = [{"type": "function", "function": {"name": "f", "description": "<é>"}}]
    long_chat = TURNS[1:3] * 1000 + HELLO
    variables = {"enable_thinking": False, "date_string": "today"}
    for messages in (HELLO, TURNS, HELLO + tool_round, long_chat):
        for options in ({}, {"tools": tools}, {"add_generation_prompt": False}):
            options = {"add_generation_prompt": True} | options
            try:
                wanted = reference.apply_chat_template(
                    messages, chat_template=source, tokenize=False, **options, **variables
                )
            except TemplateError as error:
                with pytest.raises(ExlkitError, match=str(error)):
                    template.render(messages, **options)
            else:
                assert (
                    template.render(messages, **options, chat_template_kwargs=variables) == wanted
                )


@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        ("{% macro day(time) %}{{ time // 86400 }}{% endmacro %}{{ day(1700000000) }}", "19675"),
        ("{{ messages | map(attribute='content') | join('-') | length }}", "50049"),
        ("{{ '-'.join(messages | map(attribute='content')) | length }}", "50049"),
        ("{{ '%d s' % 1700000000 }} {{ '{}'.format(1700000000) }}", "1700000000 s 1700000000"),
        ("{{ messages | tojson(indent=4) | indent(8) | length > 50000 }}", "True"),
        ("{{ {'items': 1}.items() | list }}", "[('items', 1)]"),
    ],
)
def test_sound_templates_are_within_the_bounds(source, wanted):
    assert ChatTemplate(source).render([{"role": "user", "content": "a" * 1000}] * 50) == wanted
