"""ONNX Runtime's exceptions. Each also derives from the nearest of ours or of Python's."""

from stridewise.onnx._errors import ModelError, ParseError, TerminatedError, UnsupportedError

__all__ = [  # noqa: RUF022
    "Fail", "InvalidArgument", "InvalidGraph", "InvalidProtobuf", "NoSuchFile", "NotImplemented",
    "EPFail", "EngineError", "ModelLoaded", "NoModel", "NotFound", "RuntimeException",
]  # fmt: skip


class Fail(RuntimeError):
    """A run that could not finish."""


class InvalidArgument(ValueError):
    """A wrong name, type, shape or index."""


class InvalidGraph(ModelError):
    """A model that breaks ONNX's rules."""


class InvalidProtobuf(ParseError):
    """A file that is no ONNX model."""


class NoSuchFile(FileNotFoundError):
    """A model's path that leads nowhere."""


class NotImplemented(UnsupportedError):
    """An operator or an option that Stridewise does not have."""


# Packages name these in `except` clauses. Nothing here raises them.
EPFail, EngineError, ModelLoaded, NoModel, NotFound, RuntimeException = (
    type(name, (Exception,), {})
    for name in ("EPFail", "EngineError", "ModelLoaded", "NoModel", "NotFound", "RuntimeException")
)

Translations = dict[type[Exception], type[Exception]]  # From ours to theirs. The first that fits counts.

AT_LOAD: Translations = {
    FileNotFoundError: NoSuchFile,
    ParseError: InvalidProtobuf,
    UnsupportedError: NotImplemented,
    ModelError: InvalidGraph,
}
AT_RUN: Translations = {
    UnsupportedError: NotImplemented,
    ModelError: Fail,
    TerminatedError: Fail,
    ValueError: InvalidArgument,
    TypeError: InvalidArgument,
    IndexError: InvalidArgument,
}


def translated(error: Exception, translations: Translations) -> Exception:
    return next(theirs for ours, theirs in translations.items() if isinstance(error, ours))(str(error))


def refusal(what: str, reason: str) -> Exception:
    return NotImplemented(f"Stridewise, standing in for ONNX Runtime, cannot honour {what}: {reason}")
