"""The disk cache of kernels and plans, for every back end. It is disposable: an entry in doubt is made anew.

A caller makes a `key`, tries to `read` it, and on a miss does the work and calls `write`. Neither ever fails.
An *entry* is a file that holds a SHA-256 digest of its key and its data, and then that data. It is written as
a temporary file and renamed, so readers see all of it or none, and processes need no lock between them.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import time
import warnings
from pathlib import Path
from typing import NamedTuple

from .._version import __version__

# A network's kernels and plans take 1 or 2 MB, so this holds dozens. The least recently used go first.
MOST_BYTES = 128 << 20
# The folder is measured at a process's first write, and again whenever it has added this share of the limit.
# Each measurement evicts enough entries to leave that much free.
_SLACK = 1 / 16
# A file takes whole blocks of the disk, however short it is.
_BLOCK_BYTES = 4096
# A hit renews an entry's date only if that is this old, so that most warm starts write nothing.
# A temporary file of this age was left by a process that died.
_STALE_SECONDS = 3600

KERNEL, PLAN = _ENTRIES = ".kernel", ".plan"
_TEMPORARY = ".kernel-draft"
# The layers whose files can shape a kernel: this one and all below it. Those above only fill in its key.
_KERNEL_LAYERS = "lang", "ir", "primitives", "backends"
_DIGEST_BYTES = 32


class Counts(NamedTuple):
    compiled: int
    loaded: int


class _File(NamedTuple):
    used: float
    size: int
    path: str


_writes, _hits = dict.fromkeys(_ENTRIES, 0), dict.fromkeys(_ENTRIES, 0)
_room: dict[Path, float] = {}  # Bytes that this process may add to a folder before it measures it again.
_warned: dict[Path, str] = {}


def key(name: str, *details: object) -> str:
    """A C identifier for the code that `name`, the details' reprs and this package's source determine."""
    digest = hashlib.sha256(f"{_source_digest()} {details!r}".encode())
    return f"{name}_{digest.hexdigest()[:32]}"


def plan_key(name: str, *details: object) -> str:
    """`key`, for what any file of the package may have shaped."""
    return key(name, _source_digest(of_kernels=False), *details)


def read(key: str, suffix: str = KERNEL) -> bytes | None:
    path = folder() / (key + suffix)
    try:
        if not _is_private(path.parent.stat()):
            return None
        with open(path, "rb") as file:
            if not _is_private(status := os.fstat(file.fileno())):
                return None
            digest, data = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    if digest != _digest(key, data):
        return None
    if status.st_mtime < time.time() - _STALE_SECONDS:
        with contextlib.suppress(OSError):
            os.utime(path)
    _hits[suffix] += 1
    return data


def write(key: str, data: bytes, suffix: str = KERNEL) -> None:
    _writes[suffix] += 1
    directory = folder()
    tag = os.urandom(8).hex()  # Process ids repeat between containers.
    temporary = directory / f"{key}.{tag}{_TEMPORARY}"
    try:
        directory.mkdir(mode=0o755, parents=True, exist_ok=True)
        if not _is_private(directory.stat()):
            raise PermissionError("other users can write there, and it would hold machine code")
        _make_room(directory, _on_disk(_DIGEST_BYTES + len(data)))
        try:
            with open(temporary, "xb", opener=functools.partial(os.open, mode=0o644)) as file:
                file.write(_digest(key, data) + data)
            _publish(temporary, directory / (key + suffix))
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        _warn(directory, error.strerror or str(error))


def counts() -> Counts:
    """How many kernels this process has compiled, and how many it has loaded from the disk."""
    return Counts(_writes[KERNEL], _hits[KERNEL])


def folder() -> Path:
    if chosen := os.environ.get("STRIDEWISE_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return _default_folder()


def usage() -> tuple[int, int]:
    """The number of entries, and their bytes."""
    entries = _files(folder(), *_ENTRIES)
    return len(entries), sum(entry.size for entry in entries)


def clear() -> int:
    """Removes entries and temporary files, and nothing else in the folder. Returns how many there were."""
    files = _files(folder(), *_ENTRIES, _TEMPORARY)
    for file in files:
        Path(file.path).unlink(missing_ok=True)
    return len(files)


@functools.cache
def _default_folder() -> Path:
    import platformdirs

    with contextlib.suppress(RuntimeError):
        if (directory := platformdirs.user_cache_path("stridewise", appauthor=False)).is_absolute():
            return directory
    # A container's user may have no home.
    return Path(os.environ.get("TMPDIR") or "/tmp", f"stridewise-{_user()}")


@functools.cache
def _source_digest(of_kernels: bool = True) -> str:
    """Of the version and the source files. A frozen application has no such files, so only its version."""
    texts = map(_contents, sources(of_kernels))
    return hashlib.sha256(b"".join([__version__.encode(), *texts])).hexdigest()


def sources(of_kernels: bool = True) -> list[str]:
    """The files that can shape a kernel, or else all the others."""
    package = os.path.dirname(os.path.dirname(__file__))
    chosen = (entry for entry in _listing(package) if (entry.name in _KERNEL_LAYERS) == of_kernels)
    return sorted(path for entry in chosen for path in _sources_in(entry))


def _sources_in(entry: os.DirEntry[str]) -> list[str]:
    if entry.name.endswith((".py", ".pyc")):
        return [entry.path]
    is_package = entry.name != "__pycache__" and entry.is_dir(follow_symlinks=False)
    return [path for inner in _listing(entry.path) for path in _sources_in(inner)] if is_package else []


def _listing(directory: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(directory))
    except OSError:
        return []


def _contents(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return file.read()


def _digest(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def _user() -> int | None:
    return os.geteuid() if hasattr(os, "geteuid") else None


def _is_private(status: os.stat_result) -> bool:
    """Whether nobody but this user and root can write it. Windows has no such bits to check."""
    return _user() is None or (status.st_uid in (0, _user()) and not status.st_mode & 0o022)


def _publish(temporary: Path, entry: Path) -> None:
    try:
        temporary.replace(entry)
    except FileNotFoundError:  # The cache was cleared meanwhile.
        pass
    except PermissionError:  # Windows replaces no file that is being read, and that one is as good.
        if not entry.exists():
            raise


def _make_room(directory: Path, size: int) -> None:
    if _room.get(directory, 0) < size:
        _room[directory] = max(_SLACK * MOST_BYTES, size)
        entries = sorted(_files(directory, *_ENTRIES))
        excess = sum(_on_disk(entry.size) for entry in entries) + _room[directory] - MOST_BYTES
        evicted = [file for file in _files(directory, _TEMPORARY) if file.used < time.time() - _STALE_SECONDS]
        for entry in entries:
            if excess <= 0:
                break
            evicted.append(entry)
            excess -= _on_disk(entry.size)
        for file in evicted:
            with contextlib.suppress(OSError):
                os.unlink(file.path)
    _room[directory] -= size


def _on_disk(size: int) -> int:
    return size + -size % _BLOCK_BYTES


def _files(directory: Path, *suffixes: str) -> list[_File]:
    files = []
    with contextlib.suppress(OSError), os.scandir(directory) as listing:
        for item in listing:
            with contextlib.suppress(FileNotFoundError):  # Another process may remove it at any moment.
                if item.name.endswith(suffixes) and item.is_file():
                    files.append(_File(item.stat().st_mtime, item.stat().st_size, item.path))
    return files


def _warn(directory: Path, cause: str) -> None:
    """Warns once for each folder."""
    message = (
        f"Stridewise cannot cache kernels in {directory} ({cause}), so each process compiles them again: "
        "set STRIDEWISE_CACHE_DIR to a folder that only you can write"
    )
    if _warned.setdefault(directory, message) is message:
        warnings.warn(message, RuntimeWarning, stacklevel=2)
