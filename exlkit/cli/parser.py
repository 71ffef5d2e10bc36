"""An argument parser that warns when a repeated flag drops an earlier value."""

import argparse
import logging
from typing import Any

from exlkit.util.errors import short_repr

_log = logging.getLogger(__name__)


class Parser(argparse.ArgumentParser):
    """The last value of a flag wins, as scripts expect, but never in silence."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        # With abbreviations, each new flag could break someone's command line.
        keywords["allow_abbrev"] = False
        super().__init__(*arguments, **keywords)
        self.register("action", None, _Store)
        self.register("action", "store", _Store)
        self.register("action", "store_const", _StoreConst)
        self.register("action", argparse.BooleanOptionalAction, _Switch)
        self._values_by_dest: dict[str, Any] = {}

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        self._values_by_dest = {}
        return super().parse_known_args(args, namespace)

    def note_value(self, dest: str, value: Any, flag: str | None) -> None:
        """Remember a flag's value, and warn if it replaces another from this command line."""
        earlier = self._values_by_dest.get(dest, value)
        if earlier != value:
            _log.warning(
                "%s takes one value, so %s replaces %s.",
                *(flag, short_repr(str(value)), short_repr(str(earlier))),
            )
        self._values_by_dest[dest] = value


class _Store(argparse.Action):
    def __call__(
        self, parser: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None
    ) -> None:
        setattr(namespace, self.dest, value)
        parser.note_value(self.dest, value, flag)


class _StoreConst(_Store):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        keywords["nargs"] = 0
        super().__init__(*arguments, **keywords)

    def __call__(
        self, parser: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None
    ) -> None:
        super().__call__(parser, namespace, self.const, flag)


class _Switch(argparse.BooleanOptionalAction):
    def __call__(
        self, parser: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None
    ) -> None:
        super().__call__(parser, namespace, value, flag)
        parser.note_value(self.dest, getattr(namespace, self.dest), flag)
