"""From a program to the address of its machine code, by way of the disk cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import llvmlite

from ....lang.program import Function
from ... import cache, forks
from .. import isa
from . import compile_threads, loader, threads

# A function's name is the same for every target. Its symbol, which is its key in the cache, is not.
_names: dict[object, str] = {}
_addresses: dict[str, int] = {}


class Request(NamedTuple):
    """A function that `name` and the repr of `parameters` determine. It is traced only on a cache miss."""

    name: str
    parameters: object
    trace: Callable[[], Function]


class _Object(NamedTuple):
    symbol: str
    code: bytes


def function(name: str, parameters: object, trace: Callable[[], Function]) -> int:
    return _addresses[names([Request(name, parameters, trace)])[0]]


def names(requests: Sequence[Request]) -> list[str]:
    """Loads the functions, and gives the names that `address` takes."""
    found = list(map(_name, requests))
    if missing := {name: request for name, request in zip(found, requests) if name not in _addresses}:
        with forks.postponed:
            _load([request for name, request in missing.items() if name not in _addresses])
    return found


def address(name: str) -> int:
    """Raises LookupError if the function is neither loaded nor in the cache."""
    if name not in _addresses:
        with forks.postponed:
            if name not in _addresses and isa.current() == isa.runnable() and (found := _cached(name)):
                _addresses[name] = loader.load(*found)
    return _addresses[name]


def _name(request: Request) -> str:
    if (name := _names.get(request[:2])) is None:
        name = _names[request[:2]] = cache.key(request.name, request.parameters)
    return name


def _load(requests: Sequence[Request]) -> None:
    target, host = isa.current(), isa.runnable()
    objects = [_cached(_name(request)) for request in requests]
    new = [number for number, found in enumerate(objects) if found is None]
    for number, made in zip(new, _compile([requests[number] for number in new], target)):
        cache.write(*made)
        objects[number] = made
    loadable = filter(None, objects) if host == target else _compile(requests, host)
    for request, (symbol, code) in zip(requests, loadable):
        _addresses[_name(request)] = loader.load(symbol, code)


def _symbol(name: str, target: isa.Isa) -> str:
    return cache.key(name.rpartition("_")[0], name, llvmlite.__version__, isa.TRIPLE, target)


def _cached(name: str) -> _Object | None:
    """Code for this very CPU, or else for any with its instruction set, as `stridewise cache warm` writes."""
    for candidate in dict.fromkeys([isa.current(), isa.portable(isa.current())]):
        if code := cache.read(symbol := _symbol(name, candidate)):
            return _Object(symbol, code)
    return None


def _compile(requests: Sequence[Request], target: isa.Isa) -> list[_Object]:
    if not requests:
        return []
    from ....lang.llvm import print_llvm
    from . import codegen

    def make(request: Request) -> _Object:
        symbol = _symbol(_name(request), target)
        text = print_llvm(request.trace(), symbol, isa.ARCHITECTURE)
        return _Object(symbol, codegen.object_code(text, target))

    return compile_threads.side_by_side(make, requests, threads.get_num_threads())
