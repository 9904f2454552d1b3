"""Prints a `Function` as a GPU kernel in C.

The kernel takes one pointer for each of its parameters, and then one structure by value: for each
pointer an offset in elements, of 64 bits, and then the words that it reads. Pointer arithmetic
is done on an index, which takes half the registers. A vector of bools is one of ints that are 0 or -1.
"""

from __future__ import annotations

import itertools
import math
import struct

from . import program
from .dialects import Dialect
from .program import Branch, Function, Instruction, Literal, Loop, Operand, Register, Statement, Type
from .scalarize import scalarized

_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "remainder": "%"}
_OPERATORS |= {"and": "&", "or": "|", "xor": "^", "shift_left": "<<", "shift_right": ">>"}
_COMPARISONS = {"less": "<", "less_equal": "<=", "equal": "==", "not_equal": "!="}
_OVERFLOWING = ("add", "subtract", "multiply", "shift_left")
_READS = ("load", "load_aligned", "get")


def print_c(function: Function, name: str, dialect: Dialect, group: int, index: Type) -> str:
    """A kernel for work-groups of `group` work-items. The dialect's preamble must come before it."""
    function = function if dialect.has_vector_arithmetic else scalarized(function, index)
    printer, edges = _Printer(dialect, index), [0, *function.overlays, len(function.shared)]
    overlays = [function.shared[first:end] for first, end in itertools.pairwise(edges) if first < end]
    if len(overlays) > 1:
        printer.owners = {base: f"shared.s{i}." for i, arrays in enumerate(overlays) for base, _ in arrays}
    printer.block(function.body, "  ")
    spell, parameters = printer.spell, function.parameters

    def element(base: Register) -> str:
        type = spell(printer.elements.get(base, Type("uint8")))
        return type if base in printer.written else f"const {type}"

    def moved(base: Register, offset: str) -> str:
        return dialect.operations["advance"].format(f"m{base.number}", offset, type=element(base))

    shared = [[f"{spell(printer.elements[x])} m{x.number}[{t.lanes}];" for x, t in each] for each in overlays]
    if printer.owners:
        structures = " ".join(f"struct {{ {' '.join(arrays)} }} s{i};" for i, arrays in enumerate(shared))
        shared = [[f"union {{ {structures} }} shared;"]]
    offsets = f"{spell(Type('int64'))} offsets[{len(parameters)}];"
    words = f"{spell(index)} words[{max(printer.words, 1)}];"
    signature = [
        *(f"{dialect.pointer.format(type=element(base))} m{base.number}" for base in parameters),
        f"{name}_numbers numbers",
    ]
    return "\n".join([
        f"typedef struct {{ {offsets} {words} }} {name}_numbers;",
        f"{dialect.kernel.format(group=group, name=name)}({', '.join(signature)}) {{",
        *(f"  {moved(base, f'numbers.offsets[{i}]')};" for i, base in enumerate(parameters)),
        *(f"  {dialect.shared} {array}" for arrays in shared for array in arrays),
        *(f"  {spell(variable.type)} r{variable.number};" for variable in function.variables),
        *printer.lines,
        "}\n",
    ])  # fmt: skip


class _Printer:
    """Each `_print_*` method returns the expression of one operation."""

    def __init__(self, dialect: Dialect, index: Type) -> None:
        self.dialect, self.index = dialect, index
        self.lines: list[str] = []
        self.words = 0
        self.elements: dict[Register, Type] = {}  # What is stored at each base.
        self.written: set[Register] = set()
        self.owners: dict[Register, str] = {}  # The path to each shared array that lies in a union.
        self._bases: dict[Operand, Register] = {}  # Of each pointer that has moved from its own.
        self._data: set[Operand] = set()  # What may come from memory, and so may overflow. An index cannot.

    def spell(self, type: Type) -> str:
        if type.element == "pointer":
            return self.spell(self.index)
        if type.lanes == 1:
            return self.dialect.types[type.element]
        element = self.dialect.types["int32" if type.element == "bool" else type.element]
        return self.dialect.vector.format(type=element, lanes=type.lanes)

    def block(self, statements: list[Statement], indent: str) -> None:
        for statement in statements:
            match statement:
                case Instruction(result):
                    target = f"const {self.spell(result.type)} r{result.number} = " if result else ""
                    self.lines.append(f"{indent}{target}{self._expression(statement)};")
                case Loop(counter, start, stop, step, body):
                    i, first, end, stride = map(self._name, (counter, start, stop, step))
                    head = f"for ({self.spell(counter.type)} {i} = {first}; {i} < {end}; {i} += {stride})"
                    operations = (x.operation for x in program.walk(body) if isinstance(x, Instruction))
                    if "shuffle_xor" in operations:  # It runs a few times, and copies take registers.
                        self.lines.append("#pragma unroll 1")
                    self._nested(head, body, indent)
                case Branch(condition, body, otherwise):
                    self._nested(f"if ({self._name(condition)})", body, indent)
                    if otherwise:
                        self._nested("else", otherwise, indent)
                case _:
                    raise NotImplementedError("a GPU kernel has only loops with bounds")

    def _nested(self, head: str, body: list[Statement], indent: str) -> None:
        self.lines.append(f"{indent}{head} {{")
        self.block(body, indent + "  ")
        self.lines.append(f"{indent}}}")

    def _name(self, operand: Operand) -> str:
        if isinstance(operand, Register):
            return f"r{operand.number}"
        type, value = operand
        if type.lanes > 1:
            is_mask = type.element == "bool"
            lane = Literal(Type("int32"), -value) if is_mask else Literal(Type(type.element), value)
            return f"(({self.spell(type)})({self._name(lane)}))"
        if type.is_float:
            return self._float(type, value)
        if type == Type("int32") and abs(value) < 2**31:
            return f"({value})" if value < 0 else str(value)
        return f"(({self.spell(type)}){int(value) % 2**type.bits}{'UL' if type.bits == 64 else 'U'})"

    def _float(self, type: Type, value: float) -> str:
        code, unsigned = ("f", "I") if type.bits == 32 else ("d", "Q")
        packed = struct.pack(code, value)
        if math.isfinite(value):
            return f"({struct.unpack(code, packed)[0]!r}{'f' * (type.bits == 32)})"
        bits = Literal(Type(f"uint{type.bits}"), struct.unpack(unsigned, packed)[0])
        return self._template("bitcast", type, self._name(bits))

    def _template(self, operation: str, type: Type, *operands: str) -> str:
        template = self.dialect.operations[operation]
        return template.format(*operands, type=self.spell(type), f="f" * (type.bits == 32))

    def _expression(self, instruction: Instruction) -> str:
        result, operation, operands, _ = instruction
        if result and (operation in _READS or not self._data.isdisjoint(operands)):
            self._data.add(result)
        if operation in _OPERATORS:
            return self._arithmetic(operation, *operands)
        if operation in _COMPARISONS:
            return self._comparison(operation, *operands)
        if method := getattr(self, f"_print_{operation}", None):
            text: str = method(instruction, *operands)
            return text
        return self._template(operation, result.type if result else self.index, *map(self._name, operands))

    # Arithmetic and lanes

    def _arithmetic(self, operation: str, a: Operand, b: Operand) -> str:
        type, left, right = a.type, self._name(a), self._name(b)
        symbol = "&" if (type.element, operation) == ("bool", "multiply") else _OPERATORS[operation]
        is_index = type == self.index and operation != "shift_left" and self._data.isdisjoint((a, b))
        if type.is_float or type.element == "bool" or operation not in _OVERFLOWING or is_index:
            return f"{left} {symbol} {right}"
        # C leaves a signed overflow undefined, and widens short scalars to a signed type.
        if type.lanes == 1:
            unsigned = self.spell(Type(f"uint{max(type.bits, 32)}"))
            return f"({self.spell(type)})(({unsigned}){left} {symbol} ({unsigned}){right})"
        as_unsigned = Type(f"uint{type.bits}", type.lanes)
        left, right = (self._template("bitcast", as_unsigned, x) for x in (left, right))
        return self._template("bitcast", type, f"{left} {symbol} {right}")

    def _comparison(self, operation: str, a: Operand, b: Operand) -> str:
        if a.type.lanes > 1 and a.type.element == "bool":  # In a vector True is -1, so the order is reversed.
            a, b = b, a
        text = f"{self._name(a)} {_COMPARISONS[operation]} {self._name(b)}"
        return text if a.type.lanes == 1 or a.type.bits in (1, 32) else f"convert_int{a.type.lanes}({text})"

    def _print_negative(self, _: Instruction, x: Operand) -> str:
        return f"-{self._name(x)}"

    def _print_select(self, instruction: Instruction, condition: Operand, *choices: Operand) -> str:
        type, test, (chosen, other) = instruction.type, self._name(condition), map(self._name, choices)
        if condition.type.lanes > 1 and type.bits not in (1, 32):
            test = f"convert_{self.spell(Type(f'int{type.bits}', type.lanes))}({test})"
        return f"{test} ? {chosen} : {other}"

    def _print_cast(self, instruction: Instruction, x: Operand) -> str:
        old, new, value = x.type, instruction.type, self._name(x)
        saturates = old.is_float and not new.is_float
        if new.lanes > 1:
            return f"convert_{self.spell(new)}{'_sat' * saturates}({'-' * (old.element == 'bool')}{value})"
        if not saturates:
            return f"({self.spell(new)}){value}"
        end = 2 ** (new.bits - new.is_signed)
        low = -end * new.is_signed
        least, most = (self._name(Literal(new, n)) for n in (low, end - 1))
        below, above = (self._name(Literal(old, float(n))) for n in (low, end))
        inside = f"({self.spell(new)})({value} == {value} ? {value} : 0)"
        return f"{value} <= {below} ? {least} : {value} >= {above} ? {most} : {inside}"

    def _lane(self, x: Operand) -> str:
        """A scalar as a vector holds it."""
        return f"-(int){self._name(x)}" if x.type == Type("bool") else self._name(x)

    def _print_splat(self, instruction: Instruction, x: Operand) -> str:
        return f"({self.spell(instruction.type)})({self._lane(x)})"

    def _print_join(self, instruction: Instruction, *parts: Operand) -> str:
        return f"({self.spell(instruction.type)})({', '.join(map(self._lane, parts))})"

    def _print_shuffle(self, instruction: Instruction, a: Operand, _: Operand) -> str:
        lanes = (f"{0 if lane == program.ANY_LANE else lane:x}" for lane in instruction.detail)
        return f"{self._name(a)}.s{''.join(lanes)}"

    def _print_lane(self, instruction: Instruction, vector: Operand) -> str:
        return f"{self._name(vector)}.lanes[{instruction.detail}]"

    def _print_pack(self, _: Instruction, *lanes: Operand) -> str:
        return "{{" + ", ".join(map(self._name, lanes)) + "}}"

    # Variables and memory

    def _print_get(self, instruction: Instruction) -> str:
        return self._name(instruction.detail)

    def _print_set(self, instruction: Instruction, value: Operand) -> str:
        return f"{self._name(instruction.detail)} = {self._name(value)}"

    def _print_word(self, _: Instruction) -> str:
        self.words += 1
        return f"numbers.words[{self.words - 1}]"

    def _print_offset(self, instruction: Instruction, address: Register, elements: Operand) -> str:
        assert instruction.result
        self._bases[instruction.result] = self._bases.get(address, address)
        offset = self._name(elements)
        return f"{self._name(address)} + {offset}" if address in self._bases else offset

    def _place(self, address: Register, type: Type, is_written: bool = False) -> tuple[str, str]:
        base = self._bases.get(address, address)
        self.elements[base] = Type(type.element)
        self.written |= {base} if is_written else set()
        return f"{self.owners.get(base, '')}m{base.number}", "0" if base is address else self._name(address)

    def _print_load(self, instruction: Instruction, address: Register) -> str:
        (base, at), lanes = self._place(address, instruction.type), instruction.type.lanes
        return f"{base}[{at}]" if lanes == 1 else f"vload{lanes}(0, {base} + {at})"

    def _print_store(self, _: Instruction, address: Register, value: Operand) -> str:
        (base, at), lanes, text = self._place(address, value.type, True), value.type.lanes, self._name(value)
        return f"{base}[{at}] = {text}" if lanes == 1 else f"vstore{lanes}({text}, 0, {base} + {at})"

    def _print_load_aligned(self, instruction: Instruction, address: Register) -> str:
        return self._template("load_aligned", instruction.type, *self._place(address, instruction.type))

    def _print_store_aligned(self, _: Instruction, address: Register, value: Operand) -> str:
        place = self._place(address, value.type, True)
        return self._template("store_aligned", value.type, *place, self._name(value))

    def _print_address(self, instruction: Instruction, parameter: Register) -> str:
        return self._template("address", instruction.type, f"m{parameter.number}")

    def _print_claim(self, instruction: Instruction, address: Register, mark: Operand) -> str:
        pointer = " + ".join(self._place(address, mark.type, True))
        return self._template("claim", instruction.type, pointer, self._name(mark))
