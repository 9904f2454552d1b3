"""The schema that a node is held against: ONNX's own, or one that follows from its rule's signature."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from inspect import Parameter
from typing import Any, Literal, get_args, get_origin

from onnx import defs

from stridewise.onnx._operators import OPERATORS
from stridewise.onnx._operators.table import AnyType, Integers, Ints

_OPTION, _TYPE = defs.OpSchema.FormalParameterOption, defs.OpSchema.AttrType
_ATTRIBUTE_TYPES = {
    int: _TYPE.INT,
    float: _TYPE.FLOAT,
    str: _TYPE.STRING,
    Ints: _TYPE.INTS,
    Sequence[float]: _TYPE.FLOATS,
    Sequence[str]: _TYPE.STRINGS,
}
_FLOATS = [f"tensor({name})" for name in ("float16", "bfloat16", "float", "double")]
_INTEGERS = [f"tensor({kind}{bits})" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]


@functools.lru_cache(maxsize=1024)
def schema_of(operator: str, opset: int) -> defs.OpSchema | None:
    if defs.has(operator, opset):
        return defs.get_schema(operator, opset)
    if not (outputs := OPERATORS[operator].contrib_outputs):
        return None
    parameters = OPERATORS[operator].parameters
    inputs = [p for p in parameters if p.kind is not p.KEYWORD_ONLY]
    results = [_port(f"Y{n}", "T", _OPTION.Optional if n else _OPTION.Single) for n in range(outputs)]
    return defs.OpSchema(
        operator,
        "",
        1,
        inputs=[_port(p.name, _variable(p), _option(p)) for p in inputs],
        outputs=results,
        type_constraints=[
            ("T", _FLOATS, ""),
            *((p.name, _types(p), "") for p in inputs if _variable(p) != "T"),
        ],
        attributes=[_attribute(p) for p in parameters if p.kind is p.KEYWORD_ONLY and p.name != "node"],
    )


def _port(name: str, variable: str, option: Any) -> defs.OpSchema.FormalParameter:
    return defs.OpSchema.FormalParameter(
        name, variable, param_option=option, is_homogeneous=option != _OPTION.Variadic
    )


def _option(parameter: Parameter) -> Any:
    if parameter.kind is parameter.VAR_POSITIONAL:
        return _OPTION.Variadic
    return _OPTION.Single if parameter.default is parameter.empty else _OPTION.Optional


def _variable(parameter: Parameter) -> str:
    """Unmarked inputs share one float type."""
    return parameter.name if parameter.annotation in (Integers, Ints, AnyType) else "T"


def _types(parameter: Parameter) -> list[str]:
    return [*_FLOATS, *_INTEGERS, "tensor(bool)"] if parameter.annotation == AnyType else _INTEGERS


def _attribute(parameter: Parameter) -> defs.OpSchema.Attribute:
    mark = parameter.annotation
    kind = _ATTRIBUTE_TYPES[type(get_args(mark)[0]) if get_origin(mark) is Literal else mark]
    return defs.OpSchema.Attribute(parameter.name, kind, required=parameter.default is parameter.empty)
