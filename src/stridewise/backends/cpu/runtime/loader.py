"""From object code to an address that can be called.

LLVM takes 50 MB and 50 ms to load. On x86-64 Linux a process that finds every kernel cached does without it.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import struct
import sys
from typing import Any, NamedTuple, TypeVar

from .. import isa

T = TypeVar("T")

# As ELF's specification names them.
_SHF_WRITE, _SHF_ALLOC, _SHT_SYMTAB, _SHT_RELA, _R_X86_64_PC32, _STT_FUNC = 1, 2, 2, 4, 2, 2


class _Section(NamedTuple):
    """The header of one in an ELF object."""

    type: int
    flags: int
    offset: int
    size: int
    patched: int  # For a table of relocations, the section that they are in.
    alignment: int


def load(symbol: str, code: bytes) -> int:
    image = _link(code) if (sys.platform, isa.ARCHITECTURE) == ("linux", "x86_64") else None
    return _map(image) if image else _load_with_llvm(symbol, code)


def immortal(value: T) -> T:
    """Keeps `value` past the interpreter's exit, when the pool's threads may still be running."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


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

    machine = codegen.target_machine(isa.runnable())
    return immortal(llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine, use_lmm=True))
