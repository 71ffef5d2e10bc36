"""The shape that one reply is expected to have, and the grammar that holds it to that shape."""

from dataclasses import dataclass, field

from exlkit.chat.calls import Functions
from exlkit.chat.lark import LarkWriter
from exlkit.chat.reasoning import THINK, Thinking, ThinkingTags
from exlkit.chat.styles.base import ToolStyle
from exlkit.chat.styles.hermes import HermesStyle

# The name by which a reply's grammar refers to the request's own schema, regex, choices or grammar.
ANSWER_GRAMMAR = "answer"


@dataclass(frozen=True, slots=True, kw_only=True)
class ReplyFormat:
    """A reply is some thinking, and then an answer of text and calls."""

    thinking: Thinking = Thinking.OPTIONAL
    thinking_tags: ThinkingTags = THINK
    separate_reasoning: bool = True
    style: ToolStyle = field(default_factory=HermesStyle)
    functions: Functions = field(default_factory=dict)  # those that the reply may call
    must_call: bool = False
    parallel_calls: bool = True
    is_constrained: bool = False  # whether the request has a schema, regex, choices or grammar

    @property
    def tags(self) -> list[str]:
        """The tags that the parser must see, even where they are special tokens."""
        tags = list(self.style.tags) if self.functions else []
        if self.thinking is not Thinking.OVER:
            tags += [self.thinking_tags.opening, self.thinking_tags.closing]
        return tags

    @property
    def needs_grammar(self) -> bool:
        """Whether the reply needs a grammar beyond the request's own constraint, if any."""
        if self.is_constrained:
            return bool(self.functions) or self.thinking is not Thinking.OVER
        return self.must_call

    def grammar(self, lark: LarkWriter) -> str:
        """Return a Lark grammar that leaves the thinking free, and binds what follows it."""
        answers = []
        if self.functions:
            answers.append(self.style.grammar(lark, self.functions, self.parallel_calls))
        if not self.must_call:
            answers.append(f"@{ANSWER_GRAMMAR}")
        answer = lark.rule(" | ".join(answers))

        tags = self.thinking_tags
        gap = r"/\n{1,2}/?"
        if self.thinking is Thinking.OVER:
            return lark.grammar(answer)
        if self.thinking is Thinking.OPTIONAL:
            thought = lark.text_through(tags.closing, tags.opening)
            return lark.grammar(f"({thought} {gap})? {answer}")
        return lark.grammar(f"{lark.text_through(tags.closing)} {gap} {answer}")
