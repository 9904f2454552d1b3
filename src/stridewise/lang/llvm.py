"""Prints a `Function` as LLVM IR. The text calls no library function, so its object needs no linking."""

from __future__ import annotations

import struct
from collections.abc import Iterable

from ..ir.dots import BFLOAT16, INT8, INT16, MIXED_INT8
from . import program
from .program import ANY_LANE, Instruction, Literal, Operand, Register, Type

# For floats, signed and unsigned integers. Dividing integers is defined for non-negative ones only.
_BINARY = {
    "add": ("fadd", "add", "add"),
    "subtract": ("fsub", "sub", "sub"),
    "multiply": ("fmul", "mul", "mul"),
    "divide": ("fdiv", "udiv", "udiv"),
    "remainder": (None, "urem", "urem"),
    "and": (None, "and", "and"),
    "or": (None, "or", "or"),
    "xor": (None, "xor", "xor"),
    "shift_left": (None, "shl", "shl"),
    "shift_right": (None, "ashr", "lshr"),
    "less": ("fcmp olt", "icmp slt", "icmp ult"),
    "less_equal": ("fcmp ole", "icmp sle", "icmp ule"),
    "equal": ("fcmp oeq", "icmp eq", "icmp eq"),
    "not_equal": ("fcmp une", "icmp ne", "icmp ne"),
}
_INTRINSICS = {"fma": "fmuladd", "sqrt": "sqrt", "absolute": "fabs"}
_ELEMENTS = {"float32": "float", "float64": "double", "pointer": "ptr"}
# The intrinsic of each widening dot product, and the elements in which it takes its words.
_DOTS = {
    ("x86_64", MIXED_INT8): ("x86.avx512.vpdpbusd.{bits}", "i32"),  # Also for AVX-VNNI.
    ("x86_64", BFLOAT16): ("x86.avx512bf16.dpbf16ps.{bits}", "bfloat"),
    ("aarch64", INT8): ("aarch64.neon.sdot.v4i32.v16i8", "i8"),
    ("aarch64", BFLOAT16): ("aarch64.neon.bfdot.v4f32.v8bf16", "bfloat"),
}
_MATRIX_DOTS = {MIXED_INT8: "x86.tdpbusd", BFLOAT16: "x86.tdpbf16ps"}


def print_llvm(function: program.Function, name: str, architecture: str) -> str:
    """A module that defines `void name(parameters)`, for "x86_64", "aarch64" or any other architecture."""
    printer = _Printer(architecture)
    printer.block(function.body)
    parameters = ", ".join(map(_typed, function.parameters))
    slots = [f"{_name(variable)} = alloca {_type(variable.type)}" for variable in function.variables]
    slots += [f"{_name(address)} = alloca {_type(type)}, align 64" for address, type in function.arrays]
    head = f"define void @{name}({parameters}) nounwind {{"
    body = "%mode = alloca i32", *slots, *printer.lines, "ret void"
    return "\n".join([*printer.declarations, head, *body, "}"])


def _type(type: Type) -> str:
    element = _ELEMENTS.get(type.element) or f"i{type.bits}"
    return element if type.lanes == 1 else f"<{type.lanes} x {element}>"


def _suffix(type: Type) -> str:
    """How an overloaded intrinsic's name spells a type."""
    return f"{f'v{type.lanes}' if type.lanes > 1 else ''}{'f' if type.is_float else 'i'}{type.bits}"


def _name(operand: Operand) -> str:
    if isinstance(operand, Register):
        return f"%r{operand.number}"
    type, value = operand
    if type.lanes > 1:
        return _vector([_typed(Literal(Type(type.element), value))] * type.lanes)
    if type.element == "float32":
        (value,) = struct.unpack("f", struct.pack("f", value))
    return f"0x{struct.pack('>d', value).hex()}" if type.is_float else str(value)


def _typed(operand: Operand) -> str:
    return f"{_type(operand.type)} {_name(operand)}"


def _vector(lanes: Iterable[str]) -> str:
    return f"<{', '.join(lanes)}>"


def _indices(lanes: Iterable[int]) -> str:
    names = ["i32 poison" if lane == ANY_LANE else f"i32 {lane}" for lane in lanes]
    return f"<{len(names)} x i32> {_vector(names)}"


def _alignment(type: Type) -> int:
    return type.bits // 8


class _Printer:
    """Each `_print_*` method returns the text of one operation, after any lines that it needs first."""

    def __init__(self, architecture: str) -> None:
        self.architecture = architecture
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self._names = 0
        self._exits: list[str] = []

    def block(self, statements: list[program.Statement]) -> None:
        for statement in statements:
            match statement:
                case Instruction():
                    text = self._instruction(statement)
                    self.lines.append(f"{_name(statement.result)} = {text}" if statement.result else text)
                case program.Loop():
                    self._loop(statement)
                case program.Branch():
                    self._branch(statement)
                case program.Repeat():
                    self._repeat(statement)

    def _fresh(self) -> str:
        self._names += 1
        return f"t{self._names}"

    def _let(self, text: str) -> str:
        name = f"%{self._fresh()}"
        self.lines.append(f"{name} = {text}")
        return name

    def _loop(self, loop: program.Loop) -> None:
        """Tests once before and then at the bottom, which is the form that LLVM's code generator wants."""
        entry, body, latch, done, following = (self._fresh() for _ in range(5))
        counter, start, stop = _name(loop.counter), _name(loop.start), _name(loop.stop)
        entered = self._let(f"icmp slt i64 {start}, {stop}")
        self.lines += [f"br i1 {entered}, label %{entry}, label %{done}", f"{entry}:", f"br label %{body}"]
        self.lines += [f"{body}:", f"{counter} = phi i64 [{start}, %{entry}], [%{following}, %{latch}]"]
        self.block(loop.body)
        self.lines += [f"br label %{latch}", f"{latch}:"]
        self.lines.append(f"%{following} = add nsw i64 {counter}, {_name(loop.step)}")
        again = self._let(f"icmp slt i64 %{following}, {stop}")
        self.lines += [f"br i1 {again}, label %{body}, label %{done}", f"{done}:"]

    def _branch(self, branch: program.Branch) -> None:
        body, otherwise, done = (self._fresh() for _ in range(3))
        self.lines.append(f"br {_typed(branch.condition)}, label %{body}, label %{otherwise}")
        for label, statements in ((body, branch.body), (otherwise, branch.otherwise)):
            self.lines.append(f"{label}:")
            self.block(statements)
            self.lines.append(f"br label %{done}")
        self.lines.append(f"{done}:")

    def _repeat(self, repeat: program.Repeat) -> None:
        body, done = self._fresh(), self._fresh()
        self.lines += [f"br label %{body}", f"{body}:"]
        self._exits.append(done)
        self.block(repeat.body)
        self._exits.pop()
        self.lines += [f"br label %{body}", f"{done}:"]

    def _instruction(self, instruction: Instruction) -> str:
        result, operation, operands, _ = instruction
        if operation in _BINARY:
            a, b = operands
            spelling = _BINARY[operation][0 if a.type.is_float else 1 if a.type.is_signed else 2]
            return f"{spelling} {_typed(a)}, {_name(b)}"
        if operation in _INTRINSICS and result:
            name = f"{_INTRINSICS[operation]}.{_suffix(result.type)}"
            return self._intrinsic(_type(result.type), name, *map(_typed, operands))
        text: str = getattr(self, f"_print_{operation}")(instruction, *operands)
        return text

    def _intrinsic(self, result: str, name: str, *arguments: str) -> str:
        types = (a[: a.index(">") + 1] if a.startswith("<") else a.split()[0] for a in arguments)
        self.declarations[f"declare {result} @llvm.{name}({', '.join(types)})"] = None
        return f"call {result} @llvm.{name}({', '.join(arguments)})"

    # Arithmetic and lanes

    def _print_negative(self, _: Instruction, x: Operand) -> str:
        return f"fneg {_typed(x)}"

    def _print_select(self, _: Instruction, *operands: Operand) -> str:
        return f"select {', '.join(map(_typed, operands))}"

    def _print_all_lanes(self, _: Instruction, x: Operand) -> str:
        return self._intrinsic("i1", f"vector.reduce.and.{_suffix(x.type)}", _typed(x))

    def _print_opaque(self, _: Instruction, x: Operand) -> str:
        return self._intrinsic(_type(x.type), f"arithmetic.fence.{_suffix(x.type)}", _typed(x))

    def _print_bitcast(self, instruction: Instruction, x: Operand) -> str:
        return f"bitcast {_typed(x)} to {_type(instruction.type)}"

    def _print_cast(self, instruction: Instruction, x: Operand) -> str:
        old, new = x.type, instruction.type
        if old.is_float and not new.is_float:
            name = f"fpto{'s' if new.is_signed else 'u'}i.sat.{_suffix(new)}.{_suffix(old)}"
            return self._intrinsic(_type(new), name, _typed(x))
        if old.is_float:
            spelling = "fpext" if new.bits > old.bits else "fptrunc"
        elif new.is_float:
            spelling = "sitofp" if old.is_signed else "uitofp"
        elif new.bits > old.bits:
            spelling = "sext" if old.is_signed else "zext"
        else:
            spelling = "trunc" if new.bits < old.bits else "bitcast"
        return f"{spelling} {_typed(x)} to {_type(new)}"

    def _print_splat(self, instruction: Instruction, x: Operand) -> str:
        return self._splat(instruction.type, _typed(x))

    def _splat(self, type: Type, scalar: str) -> str:
        vector = _type(type)
        first = self._let(f"insertelement {vector} poison, {scalar}, i32 0")
        return f"shufflevector {vector} {first}, {vector} poison, <{type.lanes} x i32> zeroinitializer"

    def _print_shuffle(self, instruction: Instruction, a: Operand, b: Operand) -> str:
        if instruction.type.lanes == 1:
            source, lane = divmod(instruction.detail[0], a.type.lanes)
            return f"extractelement {_typed((a, b)[source])}, i32 {lane}"
        return f"shufflevector {_typed(a)}, {_typed(b)}, {_indices(instruction.detail)}"

    def _print_permute(self, instruction: Instruction, vector: Operand, lanes: Operand) -> str:
        """Lane by lane, which LLVM makes one instruction where there is one."""
        type, element, whole = _type(instruction.type), _type(Type(vector.type.element)), "poison"
        for lane in range(lanes.type.lanes):
            source = self._let(f"extractelement {_typed(lanes)}, i32 {lane}")
            value = self._let(f"extractelement {_typed(vector)}, i{lanes.type.bits} {source}")
            whole = self._let(f"insertelement {type} {whole}, {element} {value}, i32 {lane}")
        return f"bitcast {type} {whole} to {type}"

    def _print_widen_half(self, instruction: Instruction, bits: Operand) -> str:
        halves = _type(bits.type).replace("i16", "half")
        value = self._let(f"bitcast {_typed(bits)} to {halves}")
        return f"fpext {halves} {value} to {_type(instruction.type)}"

    def _print_narrow_half(self, instruction: Instruction, x: Operand) -> str:
        halves = _type(instruction.type).replace("i16", "half")
        value = self._let(f"fptrunc {_typed(x)} to {halves}")
        return f"bitcast {halves} {value} to {_type(instruction.type)}"

    def _print_narrow_bfloat16(self, instruction: Instruction, x: Operand) -> str:
        halves = _type(instruction.type).replace("i16", "bfloat")
        value = self._let(f"fptrunc {_typed(x)} to {halves}")
        return f"bitcast {halves} {value} to {_type(instruction.type)}"

    def _print_dot(self, instruction: Instruction, total: Operand, *words: Operand) -> str:
        type, dot = instruction.type, instruction.detail
        if dot == INT16:
            return self._pairwise_products(total, words)
        name, element = _DOTS[self.architecture, dot]
        members = f"<{type.lanes * (1 if element == 'i32' else dot.group)} x {element}>"
        factors = (f"{members} {self._let(f'bitcast {_typed(x)} to {members}')}" for x in words)
        return self._intrinsic(_type(type), name.format(bits=32 * type.lanes), _typed(total), *factors)

    def _pairwise_products(self, total: Operand, words: Iterable[Operand]) -> str:
        """LLVM knows this form, and makes it `pmaddwd`, or VNNI's `vpdpwssd`."""
        type, count = _type(total.type), 2 * total.type.lanes
        short, wide = f"<{count} x i16>", f"<{count} x i32>"
        shorts = [self._let(f"bitcast {_typed(x)} to {short}") for x in words]
        a, b = (self._let(f"sext {short} {x} to {wide}") for x in shorts)
        products = self._let(f"mul {wide} {a}, {b}")
        even, odd = (
            self._let(f"shufflevector {wide} {products}, {wide} poison, {_indices(range(first, count, 2))}")
            for first in (0, 1)
        )
        return f"add {_typed(total)}, {self._let(f'add {type} {even}, {odd}')}"

    def _print_join(self, instruction: Instruction, *parts: Operand) -> str:
        type, lanes = _type(instruction.type), range(instruction.type.lanes)
        whole, start = "poison", 0
        for part in parts:
            here = range(start, start + part.type.lanes)
            if len(here) == 1:
                whole = self._let(f"insertelement {type} {whole}, {_typed(part)}, i32 {start}")
            else:
                widened = _indices(lane % len(here) for lane in lanes)
                wide = self._let(f"shufflevector {_typed(part)}, {_type(part.type)} poison, {widened}")
                merged = _indices(len(lanes) + lane - start if lane in here else lane for lane in lanes)
                whole = self._let(f"shufflevector {type} {whole}, {type} {wide}, {merged}")
            start = here.stop
        return f"bitcast {type} {whole} to {type}"

    # Variables and memory

    def _print_get(self, instruction: Instruction) -> str:
        return f"load {_type(instruction.type)}, ptr {_name(instruction.detail)}"

    def _print_set(self, instruction: Instruction, value: Operand) -> str:
        return f"store {_typed(value)}, ptr {_name(instruction.detail)}"

    def _print_offset(self, instruction: Instruction, address: Operand, elements: Operand) -> str:
        return f"getelementptr {_type(Type(instruction.detail))}, {_typed(address)}, {_typed(elements)}"

    def _print_load(self, instruction: Instruction, address: Operand) -> str:
        return f"load {_type(instruction.type)}, {_typed(address)}, align {_alignment(instruction.type)}"

    def _print_store(self, _: Instruction, address: Operand, value: Operand) -> str:
        return f"store {_typed(value)}, {_typed(address)}, align {_alignment(value.type)}"

    def _print_stream(self, instruction: Instruction, address: Operand, value: Operand) -> str:
        alignment = instruction.detail
        return f"store {_typed(value)}, {_typed(address)}, align {alignment}, !nontemporal !{{i32 1}}"

    def _print_address(self, _: Instruction, address: Operand) -> str:
        return f"ptrtoint {_typed(address)} to i64"

    # LLVM 22 dropped the alignment argument of these three, and still reads this older form.
    def _print_gather(self, instruction: Instruction, base: Operand, offsets: Operand, mask: Operand) -> str:
        type = instruction.type
        places = self._let(f"getelementptr {_type(Type(type.element))}, {_typed(base)}, {_typed(offsets)}")
        pointers = f"<{type.lanes} x ptr> {places}"
        arguments = pointers, f"i32 {_alignment(type)}", _typed(mask), _typed(Literal(type, 0))
        return self._intrinsic(_type(type), f"masked.gather.{_suffix(type)}.v{type.lanes}p0", *arguments)

    def _print_load_first(self, instruction: Instruction, address: Operand, count: Operand) -> str:
        type = instruction.type
        arguments = f"i32 {_alignment(type)}", self._first_lanes(type, count), _typed(Literal(type, 0))
        return self._intrinsic(_type(type), f"masked.load.{_suffix(type)}.p0", _typed(address), *arguments)

    def _print_store_first(self, _: Instruction, address: Operand, value: Operand, count: Operand) -> str:
        type = value.type
        arguments = _typed(address), f"i32 {_alignment(type)}", self._first_lanes(type, count)
        return self._intrinsic("void", f"masked.store.{_suffix(type)}.p0", _typed(value), *arguments)

    def _first_lanes(self, type: Type, count: Operand) -> str:
        narrow = self._let(f"trunc {_typed(count)} to i32")
        counts = self._let(self._splat(Type("int32", type.lanes), f"i32 {narrow}"))
        return f"<{type.lanes} x i1> {self._let(f'icmp slt {_indices(range(type.lanes))}, {counts}')}"

    def _print_prefetch(self, instruction: Instruction, address: Operand) -> str:
        to_write, once = instruction.detail
        hints = f"i32 {to_write:d}", f"i32 {0 if once else 2}"
        return self._intrinsic("void", "prefetch.p0", _typed(address), *hints, "i32 1")

    # AMX

    def _print_matrix_configure(self, _: Instruction, layout: Operand) -> str:
        return self._intrinsic("void", "x86.ldtilecfg", _typed(layout))

    def _print_matrix_release(self, _: Instruction) -> str:
        return self._intrinsic("void", "x86.tilerelease")

    def _print_matrix_clear(self, instruction: Instruction) -> str:
        return self._intrinsic("void", "x86.tilezero", f"i8 {instruction.detail}")

    def _print_matrix_load(self, instruction: Instruction, *rows: Operand) -> str:
        return self._intrinsic("void", "x86.tileloadd64", f"i8 {instruction.detail}", *map(_typed, rows))

    def _print_matrix_store(self, instruction: Instruction, *rows: Operand) -> str:
        return self._intrinsic("void", "x86.tilestored64", f"i8 {instruction.detail}", *map(_typed, rows))

    def _print_matrix_dot(self, instruction: Instruction) -> str:
        dot, *registers = instruction.detail
        return self._intrinsic("void", _MATRIX_DOTS[dot], *(f"i8 {number}" for number in registers))

    # What the thread pool needs

    def _print_leave(self, _: Instruction) -> str:
        return f"br label %{self._exits[-1]}\n{self._fresh()}:"

    def _print_atomic_load(self, _: Instruction, address: Operand) -> str:
        return f"load atomic i64, {_typed(address)} seq_cst, align 8"

    def _print_atomic_store(self, _: Instruction, address: Operand, value: Operand) -> str:
        return f"store atomic {_typed(value)}, {_typed(address)} release, align 8"

    def _print_atomic_update(self, instruction: Instruction, address: Operand, value: Operand) -> str:
        return f"atomicrmw {instruction.detail} {_typed(address)}, {_typed(value)} seq_cst"

    def _print_compare_exchange(self, _: Instruction, *operands: Operand) -> str:
        outcome = self._let(f"cmpxchg {', '.join(map(_typed, operands))} seq_cst seq_cst")
        return f"extractvalue {{i64, i1}} {outcome}, 1"

    def _print_call(self, _: Instruction, function: Operand, *arguments: Operand) -> str:
        return f"call void {_name(function)}({', '.join(map(_typed, arguments))})"

    def _print_pause(self, _: Instruction) -> str:
        if self.architecture == "x86_64":
            return self._intrinsic("void", "x86.sse2.pause")
        if self.architecture == "aarch64":  # `yield` does nothing on most cores; a barrier takes time.
            return self._intrinsic("void", "aarch64.isb", "i32 15")
        return self._intrinsic("void", "donothing")

    def _print_get_float_mode(self, _: Instruction) -> str:
        if self.architecture == "x86_64":
            self.lines.append(self._intrinsic("void", "x86.sse.stmxcsr", "ptr %mode"))
            return f"zext i32 {self._let('load i32, ptr %mode')} to i64"
        if self.architecture == "aarch64":
            return self._intrinsic("i64", "aarch64.get.fpcr")
        return "add i64 0, 0"

    def _print_set_float_mode(self, _: Instruction, mode: Operand) -> str:
        if self.architecture == "x86_64":
            self.lines.append(f"store i32 {self._let(f'trunc {_typed(mode)} to i32')}, ptr %mode")
            return self._intrinsic("void", "x86.sse.ldmxcsr", "ptr %mode")
        if self.architecture == "aarch64":
            return self._intrinsic("void", "aarch64.set.fpcr", _typed(mode))
        return self._intrinsic("void", "donothing")
