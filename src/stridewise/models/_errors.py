"""What can go wrong around a model: its weights, its images, or a package that is not installed."""

from collections.abc import Iterator
from contextlib import contextmanager


class WeightsError(ValueError):
    """Weights that cannot be found, downloaded or read, or that belong to another network."""


class ImageError(ValueError):
    """An image that cannot be opened or decoded."""


@contextmanager
def needs(package: str, purpose: str) -> Iterator[None]:
    """Wrap the import of an optional package, so that its absence says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'{purpose} needs {package}: run pip install ".[models]" in a clone of Stridewise',
            name=error.name,
        ) from error


def reason(error: BaseException) -> str:
    """What another library's exception says, in one line."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return str(error).strip().partition("\n")[0] or type(error).__name__
