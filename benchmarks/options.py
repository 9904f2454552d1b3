"""The command-line options that suites share."""

import re
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Collection
from pathlib import Path

from benchmarks import BenchmarkError
from benchmarks.machine import usable_cores


def count(text: str) -> int:
    if int(text) < 1:
        raise ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None


def add_common_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--threads", type=count, default=usable_cores(), help="threads for each contender (%(default)s)")
    add("--rounds", type=count, default=21, help="turns that each contender takes (%(default)s)")
    add("--work", type=Path, metavar="DIR", help="keep the model files here, and reuse them")
    add("--json", type=Path, metavar="FILE", help="also write the results and their conditions here")


def add_models_option(parser: ArgumentParser, default: list[str], which: str) -> None:
    text = f"{which} ({', '.join(default)})"
    parser.add_argument("models", nargs="*", default=default, metavar="MODEL", help=text)


def add_filter_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--filter", type=pattern, default="", metavar="REGEX", help="run only the cases whose name matches"
    )


def chosen(names: Collection[str], wanted: re.Pattern[str]) -> list[str]:
    """The names that pass `--filter`, of which there must be some."""
    if matches := list(filter(wanted.search, names)):
        return matches
    raise BenchmarkError("\n  ".join([f"no case matches {wanted.pattern!r}. There are:", *names]))


def add_comparison_options(parser: ArgumentParser, contenders: list[str], seconds: float) -> None:
    """Adds the options of a suite that sets `contenders` against each other."""

    def some_contenders(text: str) -> list[str]:
        names = text.split(",")
        if unknown := [name for name in names if name not in contenders]:
            raise ArgumentTypeError(f"no contender {unknown[0]!r}: choose from {', '.join(contenders)}")
        return names

    add = parser.add_argument
    add("--seconds", type=float, default=seconds, help="length of one contender's turn (%(default)s)")
    add_filter_option(parser)
    add(
        "--contenders",
        type=some_contenders,
        default=contenders,
        metavar="A,B",
        help=f"run only some of: {', '.join(contenders)}",
    )
