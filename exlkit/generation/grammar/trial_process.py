"""A child process that translates each grammar for llguidance, and compiles it as a trial.

llguidance's compiler recurses without a limit, and takes quadratic time and memory on some input.
Neither can be caught or interrupted, so a grammar must first survive here, with a limited stack,
time and memory.

This file is run as a script, and imports nothing from exlkit, so that it starts quickly. It prints
one line when it is ready. Then it reads lines of JSON, `[option name, value]`, and answers each
with `{"source": ...}` or `{"error": ...}`.
"""

import faulthandler
import json
import re
import sys
import threading
from typing import Any

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

MAX_SECONDS = 5
MAX_MEMORY_BYTES = 1 << 30
STACK_BYTES = 8 << 20

_GBNF_ROOT = re.compile(r"^[ \t]*root[ \t]*::=", re.MULTILINE)
_GBNF_ELEMENT = re.compile(
    r"""(?P<comment> \#[^\r\n]* )
      | " (?P<string> (?:[^"\\]|\\.)* ) "
      | \[ (?P<class> (?:[^\]\\]|\\.)* ) \]
      | (?P<count> \{[^}]*\} )
      | (?P<name> [\w-]+ )
      | (?P<dot> \. )""",
    re.VERBOSE | re.DOTALL,
)
_GBNF_ESCAPE = r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)"
_FIRST_SPECIAL = 256  # in the stand-in vocabulary, after the bytes
_TOKEN_IDS = re.compile(r"<\[[0-9^*,-]+\]>")


def translate(option: str, value: Any) -> str:
    """Return llguidance's source for the value of `schema`, `regex`, `choices` or `grammar`.

    The value of "reply" is a Lark grammar, and by name the sources of the grammars that it uses.
    """
    if option == "reply":
        return _combine(*value)
    if option == "schema":
        return LLMatcher.grammar_from_json_schema(value)
    if option == "regex":
        lark = f"start: /{regex_to_lark(value, 'd')}/"  # \d is an ASCII digit, as in a schema
    elif option == "choices":
        listed = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in value)
        lark = f"start: CHOICE\nCHOICE: {listed}"
    elif _GBNF_ROOT.search(value):
        lark = gbnf_to_lark(_respell_gbnf(value))
    else:
        lark = value
    return LLMatcher.grammar_from_lark(lark)


def _combine(lark: str, parts: dict[str, str]) -> str:
    grammars = [{"lark_grammar": lark}]
    for name, source in parts.items():
        is_json = source.lstrip().startswith("{")
        first, *rest = json.loads(source)["grammars"] if is_json else [{"lark_grammar": source}]
        grammars += [first | {"name": name}, *rest]
    return json.dumps({"grammars": grammars})


def _respell_gbnf(text: str) -> str:
    """Rewrite the parts of a GBNF grammar that llguidance's converter gets wrong."""
    new_names = {"root": "root"}
    taken = {"root", "start"}

    def rename(name: str) -> str:
        # Lark takes fewer names than GBNF, gives case a meaning, and reserves `start`.
        if name not in new_names:
            new_name = re.sub(r"[^a-z0-9]", "_", name.lower())
            while new_name in taken or not new_name[0].isalpha():
                new_name = f"rule_{new_name}"
            taken.add(new_name)
            new_names[name] = new_name
        return new_names[name]

    def respell(match: re.Match[str]) -> str:
        if match["name"] is not None:
            return rename(match["name"])
        if match["string"] is not None:
            inside = re.sub(rf"{_GBNF_ESCAPE}|[\x00-\x1f]", _respell_character, match["string"])
            return f'"{inside}"'
        if match["class"] is not None:
            # A Rust regex reads &&, ~~ and -- in a class as operators.
            pattern = rf"{_GBNF_ESCAPE}|[&~]|(?<=-)-|^-(?=-)"
            return f"[{re.sub(pattern, _respell_character, match['class'])}]"
        if match["dot"] is not None:
            return "[\\x00-\U0010ffff]"  # in GBNF it matches a newline too
        return match[0]

    return _GBNF_ELEMENT.sub(respell, text)


def _respell_character(match: re.Match[str]) -> str:
    """Write an ASCII character as a hexadecimal escape, and any other as itself."""
    written = match[0]
    if len(written) > 2:
        code = int(written[2:], 16)
    elif written in ("\\n", "\\r", "\\t"):
        return written
    elif written[-1].isalnum():
        return written  # not an escape of GBNF, as the converter will say
    else:
        code = ord(written[-1])
    return f"\\x{code:02x}" if code < 128 else chr(code)


def _renumber_tokens(source: str) -> tuple[str, int]:
    """Give the tokens that a source names by id low ids, in order, and count them."""
    spelled_ids = re.findall("[0-9]+", " ".join(_TOKEN_IDS.findall(source)))
    ranks = {token: rank for rank, token in enumerate(sorted(set(map(int, spelled_ids))))}

    def renumber(ids: re.Match[str]) -> str:
        return re.sub("[0-9]+", lambda token: str(_FIRST_SPECIAL + ranks[int(token[0])]), ids[0])

    return _TOKEN_IDS.sub(renumber, source), len(ranks)


class _ByteVocabulary:
    """A stand-in for a model's tokens: the bytes, and any special token that the source names."""

    bos_token_id = None

    def __init__(self, source: str, numbered_tokens: int) -> None:
        names = sorted(set(re.findall(r"<[^<>\s]+>", source)))
        self.tokens = [bytes([byte]) for byte in range(256)]
        self.tokens += [f"<{number}>".encode() for number in range(numbered_tokens)]
        self.tokens += [name.encode() for name in [*names, "<eos>"]]
        self.eos_token_id = len(self.tokens) - 1
        self.special_token_ids = list(range(_FIRST_SPECIAL, len(self.tokens)))

    def __call__(self, text: bytes | str) -> list[int]:
        return list(text.encode() if isinstance(text, str) else text)


def _answer(request: str) -> dict[str, str]:
    try:
        source = translate(*json.loads(request))
        # Only survival counts. Errors are reported by the parent, which has the real tokens.
        trial_source, numbered_tokens = _renumber_tokens(source)
        vocabulary = _ByteVocabulary(trial_source, numbered_tokens)
        tokenizer = LLTokenizer(TokenizerWrapper(vocabulary), slices=[])
        LLMatcher(tokenizer, trial_source, log_level=0).compute_bitmask()
    except Exception as error:  # the GBNF converter raises plain Exception
        return {"error": str(error) or type(error).__name__}
    return {"source": source}


def _serve() -> None:
    print("ready", flush=True)
    for request in sys.stdin:
        # This watchdog runs without the GIL.
        faulthandler.dump_traceback_later(MAX_SECONDS, exit=True)
        answer = _answer(request)
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        _, ceiling = resource.getrlimit(resource.RLIMIT_AS)
        if ceiling == resource.RLIM_INFINITY or ceiling > MAX_MEMORY_BYTES:
            resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, ceiling))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_serve).start()
