"""The `stridewise` command. Each subcommand is a module with a `run` function, imported when it is chosen."""

import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence

from stridewise.cli._arguments import parse
from stridewise.cli._terminal import report, show_warning

__all__ = ["main"]

# A shell's statuses for a process that SIGINT or SIGPIPE ended.
_INTERRUPTED = 130
_BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status. What a user can put right is reported in one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Not every terminal can encode every name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        options = vars(parse(argv))
        command = importlib.import_module(f"{__name__}._{options.pop('command')}")
        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            status: int = command.run(**options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes once more at exit, and would complain of the same pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except (ValueError, OSError, ModuleNotFoundError, MemoryError) as error:
        report(str(error) or type(error).__name__)
        return 1
    return status
