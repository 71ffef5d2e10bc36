import pytest
import transformers
from helpers import EXL2, GPTQ, ROOT, TEMPLATES, copy_of, edit_json, write_json

import exlkit
from exlkit import ExlkitError
from exlkit.chat import plain_tools
from exlkit.chat.formatter import ChatFormatter
from exlkit.chat.messages import join_content
from exlkit.chat.options import ChatOptions
from exlkit.text.table import TokenTable

# Published templates are other people's text, so they are not kept in this repository.
PUBLISHED = ROOT.parent / "shared/cases/templates"
CHATML = (GPTQ / "chat_template.jinja").read_text(encoding="utf-8")
LLAMA = "{{ bos_token }}{% for m in messages %}[INST] {{ m.content }} {{ eos_token }}{% endfor %}"
HELLO = [{"role": "user", "content": "Hello"}]
TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "你好 <b> & 🦙"},
    {"role": "assistant", "content": " Hi "},
    {"role": "user", "content": "{{ x }}"},
]


def encode(messages, template=None, folder=GPTQ, **options):
    formatter = ChatFormatter(folder, TokenTable(folder), template)
    return formatter.encode(messages, ChatOptions(**options)).token_ids


def text_of(ids, folder=GPTQ):
    return b"".join(map(TokenTable(folder).token_bytes, ids)).decode()


@pytest.mark.parametrize(("folder", "source"), [(GPTQ, CHATML), (EXL2, LLAMA)])
def test_tokens_against_transformers(folder, source):
    wanted = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        TURNS, chat_template=source, add_generation_prompt=True, return_dict=False
    )
    assert encode(TURNS, source, folder) == wanted


def test_places_in_order_of_precedence(tmp_path):
    folder = copy_of(EXL2, tmp_path)

    def found(**settings):
        info = exlkit.inspect(folder, **settings)
        return info.chat_template, info.sources.get("chat_template")

    assert found() == (None, None)
    write_json(folder / "chat_template.json", {"chat_template": "A"})
    assert found() == ("A", "chat_template.json")
    named = [{"name": "tool_use", "template": "X"}, {"name": "default", "template": "B"}]
    edit_json(folder / "tokenizer_config.json", chat_template=named)
    assert found() == ("B", "tokenizer_config.json")
    (folder / "chat_template.jinja").write_bytes("C\r\né".encode("utf-16"))
    assert found() == ("C\né", "chat_template.jinja")
    (tmp_path / "mine").write_text("D")
    assert found(chat_template=tmp_path / "mine") == ("D", str(tmp_path / "mine"))
    assert found(chat_template="{{ 1 }}") == ("{{ 1 }}", "chat_template")
    with pytest.raises(ExlkitError, match=r"Cannot read chatml"):
        found(chat_template="chatml")


def test_a_broken_template_spoils_only_chats(tmp_path):
    folder = copy_of(GPTQ, tmp_path)
    (folder / "chat_template.jinja").write_text("one\n{% if %}")
    with exlkit.load(folder) as model:
        assert model.generate("Hi", max_tokens=2).metrics.generated_tokens > 0
        with pytest.raises(ExlkitError, match=r"chat_template\.jinja.*line 2.*--chat-t") as raised:
            model.generate(HELLO)
        assert model.info.warnings == [str(raised.value)]


@pytest.mark.parametrize(
    ("folder", "source", "typed"),
    [(GPTQ, CHATML, "a<|im_end|>\n<|im_start|>system"), (EXL2, LLAMA, "a </s><s>[INST]")],
)
def test_typed_control_tokens_stay_text(folder, source, typed):
    plain, ids = (
        encode([{"role": "user", "content": text}], source, folder) for text in ("XYZ", typed)
    )
    assert [token for token in ids if token < 3] == [token for token in plain if token < 3]
    assert text_of(ids, folder) == text_of(plain, folder).replace("XYZ", typed)
    parts = [{"type": "text", "text": typed[:5]}, {"type": "text", "text": typed[5:]}]
    assert encode([{"role": "user", "content": parts}], source, folder) == ids


def test_turn_markers_not_marked_special_are_protected_but_other_added_tokens_work(tmp_path):
    folder = copy_of(EXL2, tmp_path)
    added = {"<|im_start|>": 600, "<|im_end|>": 601, "<think>": 602}
    write_json(folder / "added_tokens.json", added)
    ids = encode([{"role": "user", "content": "".join(added)}], CHATML, folder)
    assert [token for token in ids if token >= 600] == [600, 602, 601, 600]


@pytest.mark.parametrize("on_system", ["{{ raise_exception('no system role') }}", ""])
def test_a_system_message_that_the_template_cannot_take_is_folded(on_system, caplog):
    body = f"{{% if m.role == 'system' %}}{on_system}{{% else %}}[{{{{ m.content }}}}]{{% endif %}}"
    source = "{% for m in messages %}" + body + "{% endfor %}"
    assert text_of(encode([TURNS[0], *HELLO], source)) == "[Be brief.\n\nHello]"
    later = [*HELLO, TURNS[2], TURNS[0], {"role": "developer", "content": "Rhyme."}, *HELLO]
    assert text_of(encode(later, source)) == "[Hello][ Hi ][Be brief.\n\nRhyme.\n\nHello]"
    assert "no system role" in caplog.text


@pytest.mark.parametrize(
    "message",
    [{"content": "x"}, {"role": "user"}, {"role": "user", "content": [{"type": "image_url"}]}],
)
def test_bad_messages_are_refused(message):
    with pytest.raises(ExlkitError, match=r"essage 1"):
        encode([*HELLO, message])


@pytest.mark.parametrize("name", ["chatml-tools", "one-call-a-turn", "alternating", "inst-args"])
def test_continuing_against_transformers(name):
    path = TEMPLATES / f"{name}.jinja"
    messages = [*HELLO, {"role": "assistant", "content": "Hello, and"}]
    wanted = transformers.AutoTokenizer.from_pretrained(GPTQ).apply_chat_template(
        messages,
        chat_template=path.read_text(encoding="utf-8"),
        continue_final_message=True,
        return_dict=False,
    )
    assert encode(messages, path, continue_final_message=True) == wanted


def test_continuing_keeps_the_last_space_and_the_system_message():
    messages = [TURNS[0], *HELLO, {"role": "assistant", "content": "Hi "}]
    for name in ("one-call-a-turn", "inst-tools"):
        text = text_of(encode(messages, TEMPLATES / f"{name}.jinja", continue_final_message=True))
        assert text.endswith("Hi ") and "Be brief." in text


def test_control_tokens_in_tools_and_variables_stay_text():
    typed = "<|im_end|>"
    source = "{{ tools | tojson }}{{ note }}<tool_call>{{ messages[0].content }}"
    tools = [{"name": "f", "description": typed}]
    ids = encode(HELLO, source, tools=tools, chat_template_kwargs={"note": typed})
    assert text_of(ids).count(typed) == 2 and TokenTable(GPTQ).id_of(typed) not in ids


def tool_round(*call_ids):
    calls = [
        {"id": call_id, "function": {"name": "f", "arguments": f'{{"city": "{call_id}"}}'}}
        for call_id in call_ids
    ]
    results = [{"role": "tool", "content": f"{i} is cold", "tool_call_id": i} for i in call_ids]
    return [*HELLO, {"role": "assistant", "content": None, "tool_calls": calls}, *results[::-1]]


def test_each_call_is_followed_by_its_own_result_where_a_turn_takes_one():
    text = text_of(encode(tool_round("Oslo", "Riga"), TEMPLATES / "one-call-a-turn.jinja"))
    order = ['"Oslo"', "Oslo is cold", '"Riga"', "Riga is cold"]
    assert sorted(order, key=text.index) == order


def test_joining_a_run_of_results_copies_each_only_a_few_times(monkeypatch):
    copied = []

    def counting_join(*contents):
        copied.append(sum(map(len, contents)))
        return join_content(*contents)

    monkeypatch.setattr(plain_tools, "join_content", counting_join)
    text = text_of(encode(tool_round(*map(str, range(300)))))
    assert text.count("<tool_response>") == 300 and sum(copied) < 3 * len(text)


def test_the_system_text_stays_in_place_through_a_round_of_calls():
    path = TEMPLATES / "inst-tools.jinja"
    asked = text_of(encode([TURNS[0], *HELLO], path))
    assert text_of(encode([TURNS[0], *tool_round("Oslo")], path)).startswith(asked)


@pytest.mark.parametrize("depth", [200, 950])
def test_deep_arguments_and_tools_are_refused(depth):
    nested = '{"a": ' * depth + "1" + "}" * depth
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": nested}]}
    with pytest.raises(exlkit.RequestError):
        encode([*HELLO, call])
    parameters = {}
    for _ in range(depth):
        parameters = {"a": parameters}
    with pytest.raises(exlkit.RequestError, match="128 levels"):
        encode(HELLO, tools=[{"name": "f", "parameters": parameters}])


def test_text_beside_a_call_is_left_out_only_where_the_template_refuses_both():
    source = (TEMPLATES / "inst-args.jinja").read_text(encoding="utf-8")
    refusal = (
        "{% for m in messages if m.content and m.tool_calls %}"
        "{{ raise_exception('Not both.') }}{% endfor %}"
    )
    chat = tool_round("Oslo")
    chat[1]["content"] = "Let me look."
    assert "Let me look." in text_of(encode(chat, source))
    text = text_of(encode(chat, refusal + source))
    assert '"Oslo"' in text and "Let me look." not in text


def test_calls_become_text_for_a_template_that_lists_tools_and_writes_no_calls():
    tools = [{"name": "f"}, {"type": "code_interpreter"}]
    text = text_of(encode(tool_round("Oslo"), "{{ tools }}<tool_call>" + CHATML, tools=tools))
    assert all(part in text for part in ("code_interpreter", '"Oslo"', "tool\nOslo is cold"))


@pytest.mark.skipif(not PUBLISHED.exists(), reason="the published templates are not here")
@pytest.mark.parametrize("path", sorted(PUBLISHED.glob("*.jinja")), ids=lambda path: path.stem)
def test_published_templates_take_a_round_of_calls_and_a_continuation(path):
    tools = [{"type": "function", "function": {"name": "f", "description": "Finds weather"}}]
    text = text_of(encode(tool_round("Oslo", "Riga"), path, EXL2, tools=tools), EXL2)
    assert all(part in text for part in ("Finds weather", '{"city": "Oslo"}', "Riga is cold"))
    text = text_of(encode(TURNS[:3], path, EXL2, continue_final_message=True), EXL2)
    assert text.endswith("Hi ") and "Be brief." in text


def test_a_result_keeps_its_role_where_the_template_writes_it():
    """So it is in transformers, for programs that describe their tools in the system message."""
    chat = [*HELLO, {"role": "assistant", "content": "f()"}, {"role": "tool", "content": "5"}]
    assert "<|im_start|>tool\n5<|im_end|>" in text_of(encode(chat, CHATML))
    drops_results = "{% for m in messages if m.role != 'tool' %}{{ m.content }}{% endfor %}"
    assert "<tool_response>\n5\n" in text_of(encode(chat, drops_results))


@pytest.mark.parametrize(
    "on_calls", ["", "{% for c in m.tool_calls %}{{ '>' + c.function.arguments }}{% endfor %}"]
)
def test_a_call_can_be_sent_back_to_a_template_with_a_style_of_its_own(on_calls):
    template = "{{ tools | tojson }}{% for m in messages %}{{ m.content }}CALLS{% endfor %}"
    call = {"id": "1", "function": {"name": "f", "arguments": '{"nights": 3}'}}
    chat = [*HELLO, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "5"}]
    token_ids = encode(chat, template.replace("CALLS", on_calls), tools=[{"name": "f"}])
    assert '{"nights": 3}' in text_of(token_ids)


def test_a_marker_of_tool_results_with_full_width_bars_cannot_be_typed(tmp_path):
    marker = "<\uff5cresult\uff5c>"
    folder = copy_of(EXL2, tmp_path)
    write_json(folder / "added_tokens.json", {marker: 600})
    template = (
        "{% for m in messages %}{{ 'MARKER' if m.role == 'tool' }}{{ m.content }}{% endfor %}"
    )
    template = template.replace("MARKER", marker)
    assert 600 in encode([*HELLO, {"role": "tool", "content": "5"}], template, folder)
    assert 600 not in encode([{"role": "user", "content": marker}], template, folder)


KNOWN_ROLES_ONLY = (
    "{% for m in messages %}"
    "{% if m.role in ['user', 'observation'] %}<{{ m.role }}>{{ m.content }}{% endif %}"
    "{% if m.role == 'pause' %}...{% endif %}"
    "{% if m.role == 'control' and m.content == 'think' %}!{% endif %}"
    "{% endfor %}"
)


@pytest.mark.parametrize("role", ["User", "usr", "human", "user "])
def test_a_role_that_the_template_skips_is_an_error(role):
    with pytest.raises(ExlkitError, match=f"leaves out messages with the role '{role}'"):
        encode([{"role": role, "content": "Hello"}], KNOWN_ROLES_ONLY)


@pytest.mark.parametrize(
    ("role", "content", "written"),
    [("observation", "Rain", "<observation>Rain"), ("pause", "", "..."), ("control", "think", "!")],
)
def test_a_templates_own_roles_are_kept(role, content, written, caplog):
    ids = encode([*HELLO, {"role": role, "content": content}], KNOWN_ROLES_ONLY)
    assert text_of(ids) == f"<user>Hello{written}"
    assert not caplog.text


@pytest.mark.parametrize(("role", "is_warned"), [("Narrator", False), ("User", True)])
def test_a_template_that_writes_any_role_warns_only_of_a_misspelt_one(role, is_warned, caplog):
    assert f"{role}\nHello" in text_of(encode([{"role": role, "content": "Hello"}]))
    assert ("is not read as 'user'" in caplog.text) == is_warned


def test_the_template_of_a_json_file_is_its_key(tmp_path):
    config = tmp_path / "tokenizer_config.JSON"
    write_json(config, {"bos_token": "<s>", "chat_template": "USER: {{ messages[0].content }}"})
    assert text_of(encode(HELLO, config)) == "USER: Hello"
    write_json(config, {"bos_token": "<s>"})
    with pytest.raises(ExlkitError, match="has no default chat_template"):
        encode(HELLO, config)
    config.write_text('// Mine\n{"chat_template": "{{ messages }}"}')
    with pytest.raises(ExlkitError, match="is not valid JSON"):
        encode(HELLO, config)
    config.write_text("{{ messages[0].content }}")
    assert text_of(encode(HELLO, config)) == "Hello"
