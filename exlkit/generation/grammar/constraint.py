"""Compiles grammars, and follows each reply's place in its grammar.

Masks are computed on a thread that belongs to the grammar, while the model computes the logits.
The engine never waits long for one, so a costly grammar slows only the replies that use it.
"""

import json
import re
import time
import weakref
from collections.abc import Collection
from concurrent.futures import Future
from functools import partial

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from exlkit.chat.lark import LarkWriter
from exlkit.chat.outline import outline
from exlkit.chat.reply_format import ANSWER_GRAMMAR, ReplyFormat
from exlkit.generation.grammar import trial_process
from exlkit.generation.grammar.schema_check import check_has_parameters, check_is_schema
from exlkit.generation.grammar.trial import TrialRunner
from exlkit.generation.grammar.vocabulary import Vocabulary
from exlkit.generation.options import Options, constraint_name
from exlkit.text.json_rules import for_llguidance
from exlkit.text.table import TokenTable
from exlkit.util.errors import RequestError
from exlkit.util.task_thread import TaskThread

MAX_GRAMMAR_CHARACTERS = 2_000_000
# A sound grammar's mask takes milliseconds of processor time. Taking the sampled token repeats a
# part of that work while it holds the GIL, so this also bounds how long other threads can wait.
MAX_MASK_SECONDS = 0.5
# How long after a forward pass the engine waits for masks, before it goes on without those replies.
MASK_PATIENCE_SECONDS = 0.02
# A grammar that survived its trial has ample room, whatever the platform's default stack is.
_STACK_BYTES = 4 * trial_process.STACK_BYTES

# A bit for each token that the grammar allows next, and whether the document may end here.
_Mask = tuple[bytes, bool]

# What is made of the tools' schemas in each attempt to compile them.
_SIMPLIFICATIONS = (
    None,
    partial(outline, keeps_references=True),
    partial(outline, keeps_references=False),
)
# llguidance's own advice for this is an option that would let a reply break the schema.
_OVERLAPPING_ONE_OF = (
    "the alternatives of a oneOf may overlap. Write anyOf, or require the property that tells "
    "them apart; in pydantic, give it no default."
)


class Grammars:
    """Makes constraints for one model. `end_ids` has every token that can end any reply."""

    def __init__(self, table: TokenTable, vocab_size: int, end_ids: Collection[int]) -> None:
        self._table = table
        self._vocab_size = vocab_size
        self._end_ids = end_ids
        self._tokenizer = LLTokenizer(TokenizerWrapper(Vocabulary(table, vocab_size)))
        self._trials = TrialRunner()
        # Replies that run at the same time share one compilation and one thread.
        self._in_use: weakref.WeakValueDictionary[str, _Grammar] = weakref.WeakValueDictionary()

    def constraint(
        self, options: Options, eos_ids: Collection[int], reply_format: ReplyFormat | None = None
    ) -> "Constraint":
        """Start a reply in its grammar. Raises RequestError if that cannot be enforced.

        The grammar is the options' own, within that of a chat's reply if it may think or call.
        """
        answer = None
        if option := constraint_name(options):
            answer = grammar = self._compile_option(option, options)
        if reply_format is not None and reply_format.needs_grammar:
            grammar = self._compile_reply(reply_format, answer)
        return Constraint(grammar, self._vocab_size, self._end_ids, eos_ids)

    def _compile_option(self, option: str, options: Options) -> "_Grammar":
        value = getattr(options, option)
        if option == "schema":
            check_is_schema(value)
            value = for_llguidance(value, is_strict=True)
        try:
            return self._compile(option, value)
        except RequestError as error:
            raise RequestError(f"This {option} cannot be enforced: {_brief(str(error))}") from None

    def _compile_reply(self, reply_format: ReplyFormat, answer: "_Grammar | None") -> "_Grammar":
        parts = {} if answer is None else {ANSWER_GRAMMAR: answer.source}
        if reply_format.must_call:
            for name, function in reply_format.functions.items():
                check_has_parameters(name, function)
        for simplify in _SIMPLIFICATIONS:
            lark = reply_format.grammar(LarkWriter(self._table, simplify))
            try:
                grammar = self._compile("reply", [lark, parts])
            except RequestError as error:
                problem = _brief(str(error))
            else:
                grammar.answer = answer
                return grammar
        raise RequestError(f"The tools' schemas cannot be enforced: {problem}")

    def _compile(self, kind: str, value: object) -> "_Grammar":
        request = json.dumps([kind, value])
        if len(request) > MAX_GRAMMAR_CHARACTERS:
            raise RequestError(f"as JSON it is over {MAX_GRAMMAR_CHARACTERS:,} characters long.")
        grammar = self._in_use.get(request)
        if grammar is None:
            source = self._trials.checked_source(request)
            # llguidance warns of each keyword that it ignores in a tool that is not strict.
            grammar = _Grammar(self._tokenizer, source, allows_warnings=kind == "reply")
            self._in_use[request] = grammar
        return grammar


class _Grammar:
    """A compiled grammar, at the start of its document."""

    def __init__(self, tokenizer: LLTokenizer, source: str, *, allows_warnings: bool) -> None:
        self.source = source
        # The grammar within this one. Keeping it alive spares the next reply its compilation.
        self.answer: _Grammar | None = None
        self.thread = TaskThread("exlkit grammar", _STACK_BYTES)
        new_matcher = partial(_new_matcher, tokenizer, source, allows_warnings)
        self.matcher = self.thread.submit(new_matcher).result()
        self.first_mask = self.thread.submit(partial(_compute_mask, self.matcher))
        self.first_mask.result()  # a grammar that cannot even begin is refused now


class Constraint:
    """One reply's place in its grammar. For each token: `wait`, then `allowed`, then `push`."""

    def __init__(
        self, grammar: _Grammar, vocab_size: int, end_ids: Collection[int], eos_ids: Collection[int]
    ) -> None:
        self._grammar = grammar
        self._vocab_size = vocab_size
        self._end_ids = [token for token in end_ids if token < vocab_size]
        self._eos_ids = [token for token in eos_ids if token < vocab_size]
        # Until this is done, the matcher belongs to the grammar's thread.
        self._next_mask: Future[_Mask] = grammar.first_mask
        self._matcher = grammar.matcher.deep_copy()
        # Whether the document is complete, and nothing can follow it.
        self.is_finished = False

    @property
    def can_end_itself(self) -> bool:
        """Whether the reply has an EOS token with which to end the document."""
        return bool(self._eos_ids)

    def wait(self, pass_ended: float) -> bool:
        """Return whether the next mask is ready, waiting until shortly after the forward pass."""
        patience = pass_ended + MASK_PATIENCE_SECONDS - time.perf_counter()
        try:
            self._next_mask.exception(max(0.0, patience))
        except TimeoutError:
            return False
        return True

    def allowed(self) -> NDArray[np.bool_]:
        """Return which tokens may come next. Raises RequestError if the grammar cannot go on."""
        try:
            bits, may_end = self._next_mask.result()
        except RequestError as error:
            raise RequestError(f"The grammar cannot go on: {_brief(str(error))}") from None
        packed = np.frombuffer(bits, np.uint8)
        allowed = np.unpackbits(packed, count=self._vocab_size, bitorder="little").view(np.bool_)
        allowed[self._end_ids] = False
        allowed[self._eos_ids] = may_end
        return allowed

    def push(self, token: int) -> None:
        """Take a sampled token, and start on the mask for the one after it."""
        if token in self._eos_ids:
            return
        if not self._matcher.consume_token(token):
            raise RequestError(f"The grammar cannot go on: {_brief(self._matcher.get_error())}")
        self.is_finished = self._matcher.is_stopped()
        self._next_mask = self._grammar.thread.submit(partial(_compute_mask, self._matcher))

    def pop(self, count: int) -> None:
        """Take back the last `count` tokens."""
        self.is_finished = False
        self._next_mask = self._grammar.thread.submit(partial(_roll_back, self._matcher, count))

    def __del__(self) -> None:
        self._next_mask.cancel()


def _new_matcher(tokenizer: LLTokenizer, source: str, allows_warnings: bool) -> LLMatcher:
    matcher = LLMatcher(tokenizer, source, log_level=0)
    if matcher.is_error():
        raise RequestError(matcher.get_error())
    if not allows_warnings and (warnings := matcher.get_grammar_warnings()):
        raise RequestError("; ".join(warnings))
    return matcher


def _compute_mask(matcher: LLMatcher) -> _Mask:
    began = time.thread_time()
    bits = matcher.compute_bitmask()
    if matcher.is_error():
        if matcher.get_error().startswith("NoExtension"):
            raise RequestError("no text can satisfy it. Look for a reference that never ends.")
        raise RequestError(matcher.get_error())
    if time.thread_time() - began > MAX_MASK_SECONDS:
        raise RequestError(
            f"one token takes it over {MAX_MASK_SECONDS} seconds. Make it less ambiguous, or lower "
            "its repeat counts."
        )
    return bits, matcher.is_accepting()


def _roll_back(matcher: LLMatcher, count: int) -> _Mask:
    matcher.rollback(count)
    return _compute_mask(matcher)


def _brief(message: str) -> str:
    """Cut off the dump of its state with which llguidance ends an error."""
    if "Enable 'coerce_one_of'" in message:
        return _OVERLAPPING_ONE_OF
    brief = message.partition("<state>")[0].strip()[:600]
    if unsupported := re.search("(Unknown format|Unimplemented keys).*", brief):
        return f"{unsupported[0]}. Leave that out of the schema, and check it in the reply."
    return brief
