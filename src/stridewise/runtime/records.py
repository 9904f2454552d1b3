"""Tuning records: which algorithm won for a call, kept on disk. A record that is in doubt counts as absent.

A record is a JSON object with the format's `version`, the `call` and the `algorithm`, in a file of its own in
the cache folder. The file's name has the call's digest and the version, so formats live side by side.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import threading
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ..backends import cache

VERSION = 2
# Version 1 differed only in naming an operation by its class.
_VERSION_1_OPERATIONS = {
    "conv": "Conv",
    "conv_grad_input": "ConvGradInput",
    "conv_grad_weight": "ConvGradWeight",
}
_SUFFIX = ".tuning"

# Whatever decides the winner, in the types that JSON gives back.
Key = dict[str, Any]


def path_of(call: Key, version: int = VERSION) -> Path:
    digest = hashlib.sha256(json.dumps(call, sort_keys=True).encode()).hexdigest()
    return cache.folder() / f"{digest}.v{version}{_SUFFIX}"


def read(call: Key, candidates: Collection[str]) -> str | None:
    """The recorded winner, if it is one of the candidates."""
    old = call | {"operation": _VERSION_1_OPERATIONS.get(call.get("operation", ""))}
    for version, key in ((VERSION, call), (1, old)):
        match _load(path_of(key, version)):
            case {"version": found, "call": recorded, "algorithm": str(algorithm)}:
                if (found, recorded) == (version, key) and algorithm in candidates:
                    return algorithm
    return None


def settle(call: Key, candidates: Collection[str], winner: str) -> str:
    """Records the winner, unless another process was first. Returns the one that stands."""
    path = path_of(call)
    draft = path.with_suffix(f".{os.getpid()}.{threading.get_ident()}{_SUFFIX}")
    with contextlib.suppress(OSError):  # The kernel cache warns of a folder that cannot be written.
        path.parent.mkdir(mode=0o755, parents=True, exist_ok=True)
        with draft.open("x", encoding="utf-8") as file:
            print(json.dumps({"version": VERSION, "call": call, "algorithm": winner}), file=file)
        try:
            os.link(draft, path)  # Readers see all of it or none, and only the first of several links works.
        except OSError:  # There is a file already, or the file system has no links.
            if not (read(call, candidates) or _is_newer(_load(path))):
                draft.replace(path)
    with contextlib.suppress(OSError):
        draft.unlink()
    return read(call, candidates) or winner


def count() -> int:
    return len(_files())


def clear() -> int:
    """Removes the records of every version. Returns how many there were."""
    files = _files()
    for file in files:
        file.unlink(missing_ok=True)
    return len(files)


def _files() -> list[Path]:
    return list(cache.folder().glob(f"*{_SUFFIX}"))


def _load(path: Path) -> object:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None


def _is_newer(record: object) -> bool:
    return isinstance(record, dict) and isinstance(record.get("version"), int) and record["version"] > VERSION
