"""The disk cache of compiled kernels. It is disposable: any entry that is in doubt is compiled again.

An entry is a SHA-256 digest of its key and its object code, followed by that code.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import threading
import warnings
from pathlib import Path

_SUFFIX = ".kernel"
_DIGEST_BYTES = 32


def folder() -> Path:
    if chosen := os.environ.get("STRIDEWISE_CACHE_DIR"):
        return Path(chosen).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("stridewise", appauthor=False)


def usage() -> tuple[int, int]:
    """The number of entries, and their bytes."""
    sizes = []
    for entry in _entries():
        with contextlib.suppress(FileNotFoundError):
            sizes.append(entry.stat().st_size)
    return len(sizes), sum(sizes)


def clear() -> int:
    """Removes the entries, and nothing else that is in the folder. Returns how many there were."""
    entries = _entries()
    for entry in entries:
        entry.unlink(missing_ok=True)
    return len(entries)


def read(key: str) -> bytes | None:
    try:
        if not _is_private(place := folder()):
            return None
        entry = (place / (key + _SUFFIX)).read_bytes()
    except OSError:
        return None
    digest, code = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return code if digest == _digest(key, code) else None


def write(key: str, code: bytes) -> None:
    place = folder()
    draft = place / f"{key}.{os.getpid()}.{threading.get_ident()}{_SUFFIX}"
    try:
        place.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(place):
            _warn_once(place, "other users can write there, and it would hold machine code")
            return
        with open(draft, "xb", opener=functools.partial(os.open, mode=0o644)) as file:
            file.write(_digest(key, code) + code)
        draft.replace(place / (key + _SUFFIX))  # Readers see all of an entry or none of it.
    except OSError as error:
        _warn_once(place, error.strerror or str(error))
        with contextlib.suppress(OSError):
            draft.unlink()


def _entries() -> list[Path]:
    return list(folder().glob(f"*{_SUFFIX}"))


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _is_private(place: Path) -> bool:
    """Whether nobody but this user and root can write in it. Windows has no such bits to check."""
    if not hasattr(os, "geteuid"):
        return True
    status = place.stat()
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022


_warned: set[Path] = set()


def _warn_once(place: Path, cause: str) -> None:
    if place not in _warned:
        _warned.add(place)
        message = (
            f"Stridewise cannot cache kernels in {place} ({cause}), so each process compiles them again: "
            "set STRIDEWISE_CACHE_DIR to a folder that only you can write"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
