"""What a terminal shows of a reply."""

import io
import random
import re

import pytest
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from exlkit import Chunk
from exlkit.cli.chat import display

CONSTRUCTS = [
    "Roses are red\nViolets are blue\nEdit __init__.py so 2*3*4 works",
    "2**3**4, f(*args, **kwargs), x**2 + y**2, src/**/*.py and docs/**, `a **b** c`",
    "# Title #\n#include <stdio.h>\nUnderlined\n===\n---\n***",
    "7. seven\n3) three\n   - nested item with enough words to wrap around\n+ plus\n- [x] done",
    "> quoted words that go on for longer than the screen\n> > deeper",
    '[text](http://example.com/a/very/long/address "title") ![alt](x.png)\n\n[id]: http://a.b/c',
    "<b>tag</b> <!-- comment --> vector<int> &amp; &#65; [bold]rich[/bold] :smile: [^1]",
    "C:\\dir\\_file \\* \\(x_1\\) $a_b$ ~~gone~~ _under_ *slanted* trailing\\\nnext",
    "| name | long heading |\n|---|:-:|\n| a | an_unbreakable_identifier_here |\n| 1 | 2 | extra |",
    "```python title=x\ndef f():\n\treturn 'a very long line of code that is not cropped'\n```",
    "~~~\n```\n**not bold**\n~~~\n    indented **code**\n```nosuchlanguage\nnever closed",
    "你好，世界。这是一个没有空格而且比屏幕更宽的句子。 🙂🙂🙂🙂🙂🙂🙂🙂🙂🙂🙂 e\u0301",
]


@pytest.fixture
def shown(monkeypatch):
    """Gives what stays on the screen, as styled text, after a reply comes in these pieces."""
    monkeypatch.setattr(display.Live, "start", lambda live: None)  # what it draws is erased

    def show(pieces, width=80):
        screen = io.StringIO()
        console = Console(file=screen, width=width, force_terminal=True, color_system="256")
        view = display.MarkdownView(console)
        for piece in pieces:
            view._next_draw = 0
            view.add(Chunk(text=piece, token_ids=[], content=piece))
        view.finish()
        return screen.getvalue()

    return show


def unstyled(output):
    return re.sub(r"\x1b\[[\d;]*m", "", output)


def without_spaces(text):
    return "".join(text.split())


@pytest.mark.parametrize("reply", CONSTRUCTS, ids=range(len(CONSTRUCTS)))
def test_every_character_and_line_is_kept(reply, shown):
    assert unstyled(shown([reply], width=200)) == reply + "\n"
    for width in (7, 20):
        whole = shown([reply], width)
        assert without_spaces(unstyled(whole)) == without_spaces(reply)
        assert shown(re.findall(r".{1,5}", reply, re.DOTALL), width) == whole


def test_random_markup_loses_nothing_but_the_marks_of_bold(shown):
    rng = random.Random(0)
    pieces = [*"*_`#|->[]()\\<&~ \t\n\n你", "**", "```", "1. ", "word", "word", " ", "|-|\n"]
    for _ in range(300):
        reply = "".join(rng.choices(pieces, k=30))
        kept = without_spaces(unstyled(shown([reply], rng.randint(5, 40))))
        assert kept.replace("*", "") == without_spaces(reply).replace("*", "")
        assert (reply.count("*") - kept.count("*")) % 4 == 0


def test_bold_words_lose_their_marks(shown):
    text = Text.from_ansi(shown(["1. **Step `one`:** go, 这是**重点**。"]))
    assert text.plain.strip() == "1. Step `one`: go, 这是重点。"
    bold = "".join(text.plain[span.start : span.end] for span in text.spans if span.style.bold)
    assert bold == "Step `one`:重点"


def test_prose_wraps_at_spaces_under_its_bullet(shown):
    rows = unstyled(shown(["- one two three four five six"], 12)).splitlines()
    assert rows == ["- one two", "  three four", "  five six"]


def test_a_table_is_aligned_where_it_fits(shown):
    table = "| a | b |\n|---|---|\n| 你好 | **longer** |"
    rows = unstyled(shown([table])).splitlines()
    assert rows[0] == "| a    | b      |" and len(set(map(cell_len, rows))) == 1


def test_a_string_keeps_its_colour_across_lines(shown):
    rows = shown(['```python\n"""\nif\n"""\nif\n```']).splitlines()
    assert [rows[2], rows[4]] == ["\x1b[38;5;34mif\x1b[0m", "\x1b[38;5;33mif\x1b[0m"]
