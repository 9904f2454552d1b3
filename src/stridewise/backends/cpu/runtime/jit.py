"""From a program to the address of its machine code, by way of the disk cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import llvmlite

from ....lang.llvm import print_llvm
from ....lang.program import Function
from ... import cache, forks
from .. import isa
from . import compile_threads, loader, threads

_addresses: dict[object, int] = {}


class Request(NamedTuple):
    """A function that `name` and the repr of `parameters` determine. It is traced only on a cache miss."""

    name: str
    parameters: object
    trace: Callable[[], Function]


class _Object(NamedTuple):
    symbol: str
    code: bytes


def function(name: str, parameters: object, trace: Callable[[], Function]) -> int:
    return _addresses.get((name, parameters)) or functions([Request(name, parameters, trace)])[0]


def functions(requests: Sequence[Request]) -> list[int]:
    """Their addresses."""
    if missing := {request[:2]: request for request in requests if request[:2] not in _addresses}:
        with forks.postponed:
            _load([request for key, request in missing.items() if key not in _addresses])
    return [_addresses[request[:2]] for request in requests]


def _load(requests: Sequence[Request]) -> None:
    target, host = isa.current(), isa.runnable()
    objects = [_cached(request, target) for request in requests]
    new = [number for number, found in enumerate(objects) if found is None]
    for number, made in zip(new, _compile([requests[number] for number in new], target)):
        cache.write(*made)
        objects[number] = made
    loadable = filter(None, objects) if host == target else _compile(requests, host)
    for request, (symbol, code) in zip(requests, loadable):
        _addresses[request[:2]] = loader.load(symbol, code)


def _symbol(request: Request, target: isa.Isa) -> str:
    return cache.key(request.name, request.parameters, llvmlite.__version__, isa.TRIPLE, target)


def _cached(request: Request, target: isa.Isa) -> _Object | None:
    """Code for this very CPU, or else for any with its instruction set, as `stridewise cache warm` writes."""
    for candidate in dict.fromkeys([target, isa.portable(target)]):
        if code := cache.read(symbol := _symbol(request, candidate)):
            return _Object(symbol, code)
    return None


def _compile(requests: Sequence[Request], target: isa.Isa) -> list[_Object]:
    if not requests:
        return []
    from . import codegen

    def make(request: Request) -> _Object:
        symbol = _symbol(request, target)
        text = print_llvm(request.trace(), symbol, isa.ARCHITECTURE)
        return _Object(symbol, codegen.object_code(text, target))

    return compile_threads.side_by_side(make, requests, threads.get_num_threads())
