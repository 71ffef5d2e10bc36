"""Jinja's sandbox, with a deadline and a size limit that stop a runaway template.

Jinja keeps a template from reaching into Python, but not from looping for a year or building a
string of a terabyte. So each step of a loop and each call looks at the clock. Sizes are checked in
the output, in assignments and calls, and before the few operations that can multiply one.
"""

import functools
import re
import time
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any

from jinja2 import Template, TemplateError, nodes
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_MAX_SIZE = 32_000_000
_MAX_INTEGER_BITS = 4096

# Methods and filters whose result can be far larger than their arguments.
_PADDING = {"batch", "center", "expandtabs", "indent", "ljust", "rjust", "slice", "tojson", "zfill"}
_GROWING = _PADDING | {"format", "format_map", "join", "replace", "string"}
_WIDE_FIELD = re.compile(r"%[^a-zA-Z%]*(\*|\d{4})|\{[^{}]*:[^{}]*(\{|\d{4})")

_DICT_ATTRIBUTES = set(dir(dict))
# What templates use for every message, and Jinja's sandbox always allows.
_SAFE_ATTRIBUTES: dict[type, set[str]] = {
    LoopContext: {"first", "index", "index0", "last"},
    str: {"endswith", "lstrip", "rstrip", "split", "startswith", "strip"},
}

# By the wall clock, and by the thread's CPU time.
_deadline: ContextVar[tuple[float, float]] = ContextVar("template deadline")


def set_deadline(seconds: float) -> None:
    """Limit the CPU time of what this thread compiles or renders next. Waiting does not count."""
    _deadline.set((time.monotonic() + seconds, time.thread_time() + seconds))


def _check_time(_: object = None) -> None:
    wall_deadline, cpu_deadline = _deadline.get()
    # The wall clock is far cheaper to read, and never runs behind the thread's own.
    if time.monotonic() > wall_deadline and time.thread_time() > cpu_deadline:
        raise TemplateError("it runs for too long")


def _check_size(size: int) -> None:
    if size > _MAX_SIZE:
        raise TemplateError(f"it builds too much text (the limit is {_MAX_SIZE:,} characters)")


def _checked_length(value: Any) -> Any:
    if isinstance(value, (str, list, tuple)):
        _check_size(len(value))
    return value


def _checked_output(value: Any) -> Any:
    if type(value) is not str:
        _check_size(_text_size(value))
    return value


def _text_size(value: object) -> int:
    """Return about the length of a value as text, where a list may hold one item many times."""
    if isinstance(value, (str, bytes)):
        return len(value)
    if isinstance(value, Namespace):
        value = value._Namespace__attrs
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if not isinstance(value, (list, tuple)):
        return 1
    _check_time()
    return 2 * len(value) + sum(map(_text_size, value))


def _join_output(pieces: Iterable[str]) -> str:
    kept = []
    size = 0
    for piece in pieces:
        kept.append(piece)
        size += len(piece)
        if size > _MAX_SIZE:
            break
    _check_size(size)
    return "".join(kept)


def _check_growth(name: str, subject: Any, arguments: Sequence[Any]) -> None:
    """Check the most that a method or filter in `_GROWING` could add to its subject."""
    size = _text_size(subject)
    _check_size(size)
    lengths = [len(argument) for argument in arguments if isinstance(argument, str)]
    if name in _PADDING:
        widths = [argument for argument in arguments if isinstance(argument, int)]
        places = subject.count("\n") + subject.count("\t") if isinstance(subject, str) else size
        _check_size((places + 1) * max(widths + lengths, default=0))
    elif name == "replace" and arguments:
        _check_size(str(subject).count(str(arguments[0])) * max(lengths, default=0))
    elif name == "join":
        _check_size(len(subject) * max(lengths, default=0))
    elif name in ("format", "format_map"):
        pattern = str(subject)
        if _WIDE_FIELD.search(pattern):
            raise TemplateError("it formats a field too widely")
        _check_size((pattern.count("%") + pattern.count("{")) * _text_size(arguments))


def _bounded_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    subject_index = 1 if hasattr(function, "jinja_pass_arg") else 0

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        subject, *arguments = args[subject_index:]
        if name == "join":
            subject = list(subject)
        _check_growth(name, subject, [*arguments, *kwargs.values()])
        return function(*args[:subject_index], subject, *arguments, **kwargs)

    return checked


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class BoundedEnvironment(ImmutableSandboxedEnvironment):
    """A sandbox for one template. Call `set_deadline` before compiling or rendering it."""

    intercepted_binops = frozenset(["*", "**", "%"])
    concat = staticmethod(_join_output)

    def compile_bounded(self, source: str) -> Template:
        """Compile the template, with checks put into it as filters. Add other filters first."""
        del self.globals["lipsum"]
        for name in _GROWING & self.filters.keys():
            self.filters[name] = _bounded_filter(name, self.filters[name])
        self.filters.update(_check_time=_check_time, _checked_length=_checked_length)
        self.finalize = _checked_output
        self.optimized = False  # or the checks on constants would be folded away

        tree = self.parse(source)
        for assignment in tree.find_all(nodes.Assign):
            assignment.node = _filtered(assignment.node, "_checked_length")
        for loop in tree.find_all(nodes.For):
            check = _filtered(nodes.Const(None, lineno=loop.lineno), "_check_time")
            loop.body.insert(0, nodes.ExprStmt(check, lineno=loop.lineno))
        tree.set_environment(self)
        return self.from_string(tree)

    def getattr(self, value: Any, attribute: str) -> Any:
        """Look up the commonest attributes directly, since Jinja's own checks are slow."""
        if type(value) is dict and attribute not in _DICT_ATTRIBUTES:
            return self.getitem(value, attribute)
        if attribute in _SAFE_ATTRIBUTES.get(type(value), ()):
            return getattr(value, attribute)
        return super().getattr(value, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _check_time()
        for argument in (*args, *kwargs.values()):
            _checked_length(argument)
        name = getattr(function, "__name__", None)
        subject = getattr(getattr(function, "__wrapped__", function), "__self__", None)
        if name == "join" and args:
            args = (list(args[0]), *args[1:])
            _check_growth(name, args[0], [subject])
        elif name in _GROWING:
            # Jinja passes a loop's variables as a keyword that starts with an underscore.
            keywords = [value for key, value in kwargs.items() if not key.startswith("_")]
            _check_growth(name, subject, [*args, *keywords])
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            if isinstance(left, str):
                _check_growth("format", left, [right])
            return left % right
        if isinstance(left, int) and isinstance(right, int):
            if operator == "**":
                bits = left.bit_length() * right
            else:
                bits = left.bit_length() + right.bit_length()
            if bits > _MAX_INTEGER_BITS:
                raise TemplateError("it builds too large a number")
        elif operator == "*":
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            if isinstance(repeated, (str, bytes, list, tuple)):
                _check_size(count * _text_size(repeated))
        return super().call_binop(context, operator, left, right)
