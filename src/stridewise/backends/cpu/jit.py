"""From a program to the address of its machine code, by way of the disk cache."""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import llvmlite.binding as llvm

from ...lang.llvm import print_llvm
from ...lang.program import Program
from .. import cache
from . import codegen, isa, threads

T = TypeVar("T")

_addresses: dict[object, int] = {}
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # A child must not inherit LLVM halfway through a compile.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Request(NamedTuple):
    """A function that `name` and the repr of `parameters` determine. It is traced only on a cache miss."""

    name: str
    parameters: object
    trace: Callable[[], Program]


def function(name: str, parameters: object, trace: Callable[[], Program]) -> int:
    return _addresses.get((name, parameters)) or functions([Request(name, parameters, trace)])[0]


def functions(requests: Sequence[Request]) -> list[int]:
    """Their addresses."""
    if missing := {request[:2]: request for request in requests if request[:2] not in _addresses}:
        with _lock:
            _load({_symbol(request): request for key, request in missing.items() if key not in _addresses})
    return [_addresses[request[:2]] for request in requests]


def immortal(value: T) -> T:
    """Keeps `value` past the interpreter's exit, when the pool's threads may still be running."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def _symbol(request: Request) -> str:
    return cache.key(request.name, request.parameters, codegen.LLVM_VERSION, isa.TRIPLE, isa.current())


def _load(requests: dict[str, Request]) -> None:
    codes = {symbol: cache.read(symbol) for symbol in requests}
    new = [symbol for symbol, code in codes.items() if code is None]
    texts = (print_llvm(requests[symbol].trace(), symbol, isa.ARCHITECTURE) for symbol in new)
    for symbol, code in zip(new, _compile(texts, min(len(new), threads.get_num_threads()))):
        cache.write(symbol, code)
        codes[symbol] = code
    for symbol, request in requests.items():
        _engine().add_object_file(llvm.ObjectFileRef.from_data(codes[symbol]))
        _engine().finalize_object()
        _addresses[request[:2]] = _engine().get_function_address(symbol)


def _compile(texts: Iterable[str], workers: int) -> list[bytes]:
    """Later kernels are traced while earlier ones compile. No thread can start while Python is exiting."""
    if workers < 2 or not threading.main_thread().is_alive():
        return list(map(codegen.object_code, texts))
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(workers, "stridewise-compile") as executor:
        return list(executor.map(codegen.object_code, texts))


@functools.cache
def _engine() -> Any:
    """One engine serves all kernels: an object loads 25 times faster than into a new one."""
    return immortal(
        llvm.create_mcjit_compiler(
            llvm.parse_assembly(""), codegen.target_machine(isa.current()), use_lmm=True
        )
    )
