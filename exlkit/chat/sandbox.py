"""Jinja's sandbox, with bounds on time and memory.

Jinja stops a template from reaching out, but not from looping for a year or building a string of a
terabyte. Here every loop step and call checks the clock, every value that is built is counted, and
the operations that can multiply a size are checked before they run.
"""

import functools
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, cast

from jinja2 import Template, TemplateError, nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

# Each bound is a floor, and more for each character of the messages.
_SECONDS, _SECONDS_A_CHARACTER = 0.5, 1e-5
_SIZE, _SIZE_A_CHARACTER = 1 << 20, 16
_TOTAL_SIZES = 128  # all the values of one rendering together, over the largest that one may be
_LARGEST_INTEGER_BITS = 4096

_PADS_EACH_LINE = {"expandtabs", "indent", "tojson", "wordwrap"}
_WIDE_FIELD = re.compile(r"%[^a-zA-Z%]*(\*|\d{4})|\{[^{}]*:[^{}]*(\{|\d{4})")


class _Budget:
    def __init__(self, characters: int) -> None:
        self.largest = _SIZE + _SIZE_A_CHARACTER * characters
        self._left = _TOTAL_SIZES * self.largest
        # This thread's own time, so that a busy machine fails no sound template.
        self._deadline = time.thread_time() + _SECONDS + _SECONDS_A_CHARACTER * characters

    def spend(self, size: int = 0) -> None:
        self._left -= size
        if size > self.largest or self._left < 0:
            raise TemplateError(
                f"it builds too much text (the limit is {self.largest:,} characters)"
            )
        if time.thread_time() > self._deadline:
            raise TemplateError("it runs for too long")


_budget: ContextVar[_Budget] = ContextVar("template budget")


@contextmanager
def bounded(inputs: object) -> Iterator[None]:
    """Compile and render inside this."""
    token = _budget.set(_Budget(_weight(inputs, 1 << 28)))
    try:
        yield
    finally:
        _budget.reset(token)


def _weight(value: object, limit: int) -> int:
    """About the length of its text, counted no further than the limit."""
    total, pending = 0, [value]
    while pending and total <= limit:
        item = pending.pop()
        if isinstance(item, str | bytes):
            total += len(item) + 1
        elif isinstance(item, Mapping | list | tuple):
            total += 2 * len(item) + 1
            pending += [*item.keys(), *item.values()] if isinstance(item, Mapping) else item
        elif attributes := getattr(item, "_Namespace__attrs", None):
            pending.append(attributes)
        else:
            total += item.bit_length() // 3 + 1 if isinstance(item, int) else 8
    return total


def _counted(value: Any) -> Any:
    budget = _budget.get()
    budget.spend(_weight(value, budget.largest))
    return value


def _stepping(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _budget.get().spend()
        yield item


def _concat(pieces: Iterable[str]) -> str:
    kept, size = [], 0
    for piece in pieces:
        kept.append(piece)
        if (size := size + len(piece)) > _budget.get().largest:
            _budget.get().spend(size)
    _budget.get().spend(size)
    return "".join(kept)


def _foresee(name: str, subject: Any, arguments: list[Any]) -> None:
    """Charges, before a method or a filter runs, the most that it could add."""
    budget = _budget.get()
    widest = max((abs(one) for one in arguments if isinstance(one, int)), default=0)
    longest = max((len(one) for one in arguments if isinstance(one, str | bytes)), default=0)
    size = widest
    if name in _PADS_EACH_LINE and max(widest, longest) > 8:
        size = _weight(subject, budget.largest) * max(widest, longest)
    elif (
        name == "replace"
        and isinstance(subject, str)
        and arguments
        and isinstance(arguments[0], str)
    ):
        size = subject.count(arguments[0]) * longest
    elif name in ("replace", "translate", "join", "urlize"):
        sizes = [_weight(one, budget.largest) for one in (subject, *arguments)]
        counts = [len(one) for one in (subject, *arguments) if isinstance(one, list)]
        size = (
            max(counts) * min(sizes)
            if name == "join" and counts
            else sizes[0] * max(sizes[1:], default=0)
        )
    elif name in ("format", "format_map", "strftime_now") and isinstance(subject, str):
        if _WIDE_FIELD.search(subject):
            raise TemplateError("it formats a field too widely")
        size = (subject.count("%") + subject.count("{")) * _weight(arguments, budget.largest)
    budget.spend(size)


def _bound_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = int(hasattr(function, "jinja_pass_arg"))

    @functools.wraps(function)
    def checked(*given: Any, **named: Any) -> Any:
        subject, *rest = given[first:]
        if name == "join" or (isinstance(subject, Iterator) and name in ("list", "sort", "sum")):
            subject = list(_stepping(subject))
        _foresee(name, subject, [*rest, *named.values()])
        result = function(*given[:first], subject, *rest, **named)
        return _stepping(result) if isinstance(result, Iterator) else _counted(result)

    return checked


class _Instrumenter(NodeTransformer):
    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = _filtered(cast(nodes.Expr, node.iter), "_stepping")
        node.body.insert(
            0, nodes.ExprStmt(_filtered(nodes.Const(0), "_counted"), lineno=node.lineno)
        )
        return node

    def _built(self, node: nodes.Expr) -> nodes.Node:
        self.generic_visit(node)
        is_target = getattr(node, "ctx", "load") != "load"
        return node if is_target else _filtered(node, "_counted")

    visit_Concat = visit_List = visit_Tuple = visit_Dict = _built


def _filtered(node: nodes.Expr, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class BoundedEnvironment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "**", "%"])
    concat = staticmethod(_concat)

    def bounded_template(self, source: str) -> Template:
        """Call it once, after adding filters."""
        del self.globals["lipsum"]
        self.filters = {name: _bound_filter(name, one) for name, one in self.filters.items()}
        self.filters |= {"_stepping": _stepping, "_counted": _counted}
        self.optimized = False  # or constants are worked out while compiling, again and again
        tree = _Instrumenter().visit(self.parse(source))
        return self.from_string(tree.set_environment(self))

    def call(self, context: Context, function: Any, /, *given: Any, **named: Any) -> Any:
        name = getattr(function, "__name__", "")
        subject = getattr(getattr(function, "__wrapped__", function), "__self__", None)
        given = tuple(list(_stepping(one)) if name == "join" else one for one in given)
        own = [value for key, value in named.items() if key not in ("_loop_vars", "_block_vars")]
        _foresee(name, given[0] if name == "strftime_now" and given else subject, [*given, *own])
        return _counted(super().call(context, function, *given, **named))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        budget = _budget.get()
        if isinstance(left, int) and isinstance(right, int):
            bits = (
                left.bit_length() * right
                if operator == "**"
                else left.bit_length() + right.bit_length()
            )
            if bits > _LARGEST_INTEGER_BITS:
                raise TemplateError("it builds too large a number")
        elif operator == "*" and (isinstance(left, int) or isinstance(right, int)):
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            if isinstance(repeated, str | bytes | list | tuple):
                budget.spend(max(count, 0) * _weight(repeated, budget.largest))
        elif operator == "%":
            _foresee("format", left, [right])
        return _counted(super().call_binop(context, operator, left, right))
