"""Text for a terminal. File names and labels come from outside, and could hold escape sequences."""

import sys


def printable(text: str) -> str:
    """`text` with backslash escapes in place of control characters."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def report(problem: str, severity: str = "error") -> None:
    """Print a problem on one line of stderr."""
    print(f"stridewise: {severity}: {printable(problem)}", file=sys.stderr)


def show_warning(message: Warning | str, *_: object, **__: object) -> None:
    """A `warnings.showwarning` that leaves out the source line."""
    report(str(message), "warning")


def count(number: int, noun: str) -> str:
    """Such as "1 call" or "20 calls"."""
    return f"{number} {noun}{'' if number == 1 else 's'}"
