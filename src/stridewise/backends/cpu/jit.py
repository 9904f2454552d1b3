"""From a program to the address of its machine code, by way of the disk cache.

LLVM takes 50 MB and 50 ms to load. On x86-64 Linux a process that finds every kernel cached does without it.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import llvmlite

from ...lang.llvm import print_llvm
from ...lang.program import Program
from .. import cache, forks
from . import helpers, isa, threads

T = TypeVar("T")

# As ELF's specification names them.
_SHF_WRITE, _SHF_ALLOC, _SHT_SYMTAB, _SHT_RELA, _R_X86_64_PC32, _STT_FUNC = 1, 2, 2, 4, 2, 2

_addresses: dict[object, int] = {}


class Request(NamedTuple):
    """A function that `name` and the repr of `parameters` determine. It is traced only on a cache miss."""

    name: str
    parameters: object
    trace: Callable[[], Program]


class _Object(NamedTuple):
    symbol: str
    code: bytes


class _Section(NamedTuple):
    """The header of one in an ELF object."""

    type: int
    flags: int
    offset: int
    size: int
    patched: int  # For a table of relocations, the section that they are in.
    alignment: int


def function(name: str, parameters: object, trace: Callable[[], Program]) -> int:
    return _addresses.get((name, parameters)) or functions([Request(name, parameters, trace)])[0]


def functions(requests: Sequence[Request]) -> list[int]:
    """Their addresses."""
    if missing := {request[:2]: request for request in requests if request[:2] not in _addresses}:
        with forks.postponed:
            _load([request for key, request in missing.items() if key not in _addresses])
    return [_addresses[request[:2]] for request in requests]


def immortal(value: T) -> T:
    """Keeps `value` past the interpreter's exit, when the pool's threads may still be running."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def _load(requests: Sequence[Request]) -> None:
    target, host = isa.current(), isa.runnable()
    objects = [_cached(request, target) for request in requests]
    new = [number for number, found in enumerate(objects) if found is None]
    for number, made in zip(new, _compile([requests[number] for number in new], target)):
        cache.write(*made)
        objects[number] = made
    loadable = filter(None, objects) if host == target else _compile(requests, host)
    for request, (symbol, code) in zip(requests, loadable):
        image = _link(code) if (sys.platform, isa.ARCHITECTURE) == ("linux", "x86_64") else None
        _addresses[request[:2]] = _map(image) if image else _load_with_llvm(symbol, code)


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

    return helpers.side_by_side(make, requests, threads.get_num_threads())


def _link(code: bytes) -> bytearray | None:
    """An x86-64 ELF object as bytes that run from the start of any page: its function, then its constants.

    All that a kernel lacks is the distance to each constant. An object that needs more gives None.
    """
    start, count = struct.unpack_from("<40xQ12xH", code)
    sections = [_Section(*struct.unpack_from("<4xIQ8xQQ4xIQ", code, start + 64 * n)) for n in range(count)]

    def contents(section: _Section) -> bytes:
        return code[section.offset : section.offset + section.size]

    image, places = bytearray(), dict[int, int]()
    for number, section in enumerate(sections):
        if section.flags & (_SHF_ALLOC | _SHF_WRITE) == _SHF_ALLOC:
            image += bytes(-len(image) % max(section.alignment, 1))
            places[number] = len(image)
            image += contents(section)
    (table,) = (section for section in sections if section.type == _SHT_SYMTAB)
    symbols = list(struct.iter_unpack("<4xBxHQ8x", contents(table)))
    if [places[home] + value for kind, home, value in symbols if kind & 15 == _STT_FUNC] != [0]:
        return None
    for table in (section for section in sections if section.type == _SHT_RELA):
        for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", contents(table)):
            _, home, value = symbols[symbol]
            if kind != _R_X86_64_PC32 or not {home, table.patched} <= places.keys():
                return None
            at = places[table.patched] + offset
            struct.pack_into("<i", image, at, places[home] + value + addend - at)
    return image


def _map(image: bytearray) -> int:
    """The address of a copy that can run, and can no longer be written."""
    pages = mmap.mmap(-1, len(image), mmap.MAP_PRIVATE)
    pages.write(image)
    address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    if _mprotect()(address, len(image), mmap.PROT_READ | mmap.PROT_EXEC):
        number = ctypes.get_errno()
        raise OSError(number, f"the system refuses to let a kernel's memory run: {os.strerror(number)}")
    immortal(pages)
    return address


@functools.cache
def _mprotect() -> Any:
    mprotect = ctypes.CDLL(None, use_errno=True).mprotect
    mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return mprotect


def _load_with_llvm(symbol: str, code: bytes) -> int:
    import llvmlite.binding as llvm

    _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
    _engine().finalize_object()
    return int(_engine().get_function_address(symbol))


@functools.cache
def _engine() -> Any:
    """One engine serves all kernels: an object loads 25 times faster than into a new one."""
    import llvmlite.binding as llvm

    from . import codegen

    return immortal(
        llvm.create_mcjit_compiler(
            llvm.parse_assembly(""), codegen.target_machine(isa.runnable()), use_lmm=True
        )
    )
