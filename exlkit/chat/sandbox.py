"""Jinja's sandbox, with bounds on time and size that stop a runaway template.

Jinja keeps a template from reaching into Python, but not from looping for a year or building a
string of a terabyte. Three checks are added here:

- Each step of a loop, and each call, looks at the clock.
- The output is measured, and so is each value that is assigned or passed to a call. A value can
  only grow again and again by way of those.
- The few operations that can multiply a size in one step are checked before they run.
"""

import functools
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from jinja2 import Template, TemplateError, nodes
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

# Each bound has a floor, and grows with each character that the template is given.
_BASE_SECONDS = 0.5
_SECONDS_PER_CHARACTER = 1e-4  # some published templates take time quadratic in the messages
_MAX_SECONDS = 10
_BASE_SIZE = 1 << 20
_SIZE_PER_CHARACTER = 16
_MAX_INTEGER_BITS = 4096

# Methods and filters whose result can be far larger than their arguments.
_PADDING = {"batch", "center", "expandtabs", "indent", "ljust", "rjust", "slice", "tojson", "zfill"}
_GROWING = _PADDING | {"format", "format_map", "join", "replace", "string"}
_WIDE_FIELD = re.compile(r"%[^a-zA-Z%]*(\*|\d{4})|\{[^{}]*:[^{}]*(\{|\d{4})")

_DICT_ATTRIBUTES = set(dir(dict))

# What templates use for every message, and Jinja's sandbox always allows.
_LOOP_ATTRIBUTES = {"first", "index", "index0", "last"}
_STRING_METHODS = {"endswith", "lstrip", "rstrip", "split", "startswith", "strip"}


class _Budget:
    """What one rendering may use. Its inputs are measured only if it passes a floor."""

    def __init__(self, inputs: object) -> None:
        self._inputs = inputs
        self._cpu_start = time.thread_time()
        self.next_look = time.monotonic() + _BASE_SECONDS

    @functools.cached_property
    def _characters(self) -> int:
        return _text_size(self._inputs, 1 << 28)

    @property
    def max_size(self) -> int:
        return _BASE_SIZE + _SIZE_PER_CHARACTER * self._characters

    def check_cpu_time(self) -> None:
        """Only this thread's own time counts, so that a busy machine fails no sound template."""
        allowed = min(_BASE_SECONDS + _SECONDS_PER_CHARACTER * self._characters, _MAX_SECONDS)
        left = allowed - (time.thread_time() - self._cpu_start)
        if left < 0:
            raise TemplateError("it runs for too long")
        self.next_look = time.monotonic() + left


_budget: ContextVar[_Budget] = ContextVar("template budget")


@contextmanager
def bounded(inputs: object) -> Iterator[None]:
    """Set the bounds, by the size of the inputs, for what is compiled or rendered in the block."""
    token = _budget.set(_Budget(inputs))
    try:
        yield
    finally:
        _budget.reset(token)


def _check_time(_: object = None) -> None:
    budget = _budget.get()
    if time.monotonic() > budget.next_look:  # far cheaper to read than the thread's CPU time
        budget.check_cpu_time()


def _check_size(size: int) -> None:
    if size > _BASE_SIZE and size > (limit := _budget.get().max_size):
        raise TemplateError(f"it builds too much text (the limit is {limit:,} characters)")


def _checked_length(value: Any) -> Any:
    if isinstance(value, (str, list, tuple)):
        _check_size(len(value))
    return value


def _checked_text(value: Any) -> Any:
    """Check a value that is about to become text, where a list may hold one item many times."""
    if type(value) is not str:
        _printed_size(value)
    return value


def _printed_size(value: object) -> int:
    size = _text_size(value, _BASE_SIZE)
    if size > _BASE_SIZE:
        size = _text_size(value, _budget.get().max_size)
        _check_size(size)
    return size


def _text_size(value: object, limit: int) -> int:
    """Return about the length of a value as text, counting no further than the limit."""
    size = 0
    pending = [value]
    while pending and size <= limit:
        item = pending.pop()
        if isinstance(item, str):
            size += len(item)
        elif isinstance(item, (list, tuple)):
            size += 2 * len(item)
            pending += item
        elif isinstance(item, Mapping):
            size += 4 * len(item)
            pending += [*item.keys(), *item.values()]
        elif isinstance(item, Namespace):
            pending.append(item._Namespace__attrs)
    return size


def _join_output(pieces: Iterable[str]) -> str:
    kept = []
    size = 0
    for piece in pieces:
        kept.append(piece)
        size += len(piece)
        if size > _BASE_SIZE:
            _check_size(size)
    return "".join(kept)


def _check_growth(name: str, subject: Any, arguments: Sequence[Any]) -> None:
    """Check the most that a method or filter in `_GROWING` could add to its subject."""
    size = _printed_size(subject)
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
        _check_size((pattern.count("%") + pattern.count("{")) * _printed_size(arguments))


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


class _CheckInserter(NodeTransformer):
    """Puts the checks into a parsed template, as filters."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        check = _filtered(nodes.Const(None, lineno=node.lineno), "_check_time")
        node.body.insert(0, nodes.ExprStmt(check, lineno=node.lineno))
        return node

    def visit_Assign(self, node: nodes.Assign) -> nodes.Node:
        self.generic_visit(node)
        node.node = _filtered(node.node, "_checked_length")
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        node.nodes = [
            operand if isinstance(operand, nodes.Const) else _filtered(operand, "_checked_text")
            for operand in node.nodes
        ]
        return node


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class BoundedEnvironment(ImmutableSandboxedEnvironment):
    """A sandbox for one template, which must be compiled and rendered inside `bounded`."""

    intercepted_binops = frozenset(["*", "**", "%"])
    concat = staticmethod(_join_output)

    def compile_bounded(self, source: str) -> Template:
        """Compile the template with its checks. Add any filters before this."""
        del self.globals["lipsum"]
        for name in _GROWING & self.filters.keys():
            self.filters[name] = _bounded_filter(name, self.filters[name])
        for check in (_check_time, _checked_length, _checked_text):
            self.filters[check.__name__] = check
        self.finalize = _checked_text
        self.optimized = False  # or the checks on constants would be folded away
        tree = _CheckInserter().visit(self.parse(source))
        return self.from_string(tree.set_environment(self))

    def getattr(self, value: Any, attribute: str) -> Any:
        """Look up the commonest attributes directly, since Jinja's own checks are slow."""
        value_type = type(value)
        if value_type is LoopContext and attribute in _LOOP_ATTRIBUTES:
            return getattr(value, attribute)
        if value_type is str and attribute in _STRING_METHODS:
            return getattr(value, attribute)
        if value_type is dict and attribute not in _DICT_ATTRIBUTES:
            if attribute in value:
                return value[attribute]
            return self.undefined(obj=value, name=attribute)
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
                _check_size(count * len(repeated))
        return super().call_binop(context, operator, left, right)
