"""Finds everything in a model that Stridewise lacks, before any weight is read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from onnx import AttributeProto, GraphProto, NodeProto, TypeProto, defs, helper

from stridewise.onnx._errors import ModelError, UnsupportedError
from stridewise.onnx._limits import MOST_NESTING
from stridewise.onnx._operators import OPERATORS
from stridewise.onnx._operators.table import Operator, Refused
from stridewise.onnx._schemas import schema_of
from stridewise.onnx._tensors import element_name, is_supported

# The operators follow every version of their definitions that is current in one of these opsets.
OLDEST_OPSET, NEWEST_OPSET = 7, 29
DOMAINS = ("", "ai.onnx")
# Their number stands for an element type. All but the first may be 0, which leaves it open.
TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "precision")


def check_support(graph: GraphProto, opset: int, also_lacking: Iterable[str] = ()) -> None:
    if opset > defs.onnx_opset_version():
        raise UnsupportedError(
            f"the model has opset {opset}, and the installed onnx package knows up to "
            f"{defs.onnx_opset_version()}: upgrade that, or export to an earlier opset"
        )
    if lacking := Counter([*_lacking_in_graph(graph, opset), *also_lacking]):
        listed = (what if uses == 1 else f"{what} ({uses} times)" for what, uses in sorted(lacking.items()))
        raise UnsupportedError(f"the model needs what Stridewise does not support: {'; '.join(listed)}")


def text(value: str | bytes) -> str:
    """Protobuf hands out as bytes a name that is not UTF-8, and the value of any string attribute."""
    try:
        return value if isinstance(value, str) else value.decode()
    except UnicodeDecodeError:
        raise ModelError(f"the model is damaged: {value[:40]!r} is not UTF-8 text") from None


def operator_of(node: NodeProto) -> str:
    """Its name in the table, which starts with its domain if that is not the default one."""
    return text(node.op_type) if node.domain in DOMAINS else f"{text(node.domain)}.{text(node.op_type)}"


def plain_value(attribute: AttributeProto) -> Any:
    """The value of an attribute that holds numbers or strings, and None for any other."""
    match attribute.type:
        case AttributeProto.INT | AttributeProto.FLOAT | AttributeProto.INTS | AttributeProto.FLOATS:
            return None if attribute.ref_attr_name else helper.get_attribute_value(attribute)
        case AttributeProto.STRING:
            return text(attribute.s)
        case AttributeProto.STRINGS:
            return list(map(text, attribute.strings))
    return None


def unwrapped(declared: TypeProto) -> tuple[tuple[str, ...], TypeProto]:
    """The containers around a type, which may be an optional and then a sequence, and that type."""
    containers = []
    for name, field in (("optional", "optional_type"), ("seq", "sequence_type")):
        if declared.HasField(field):
            declared = getattr(declared, field).elem_type
            containers.append(name)
    return tuple(containers), declared


def _lacking_in_graph(graph: GraphProto, opset: int, depth: int = 0) -> Iterator[str]:
    if depth > MOST_NESTING:
        raise UnsupportedError(f"the model nests its subgraphs deeper than the limit of {MOST_NESTING}")
    for _, declared in (unwrapped(port.type) for port in (*graph.input, *graph.output)):
        if (kind := declared.WhichOneof("value")) == "tensor_type":
            if code := declared.tensor_type.elem_type:  # It is 0 if the type is left open.
                yield from _lacking_type(code)
        elif kind:
            yield f"inputs or outputs of {kind.replace('_', ' ')}"
    for tensor in graph.initializer:
        yield from _lacking_type(tensor.data_type)
    if graph.sparse_initializer:
        yield "sparse tensors"
    for node in graph.node:
        yield from _lacking_in_node(node, opset)
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                yield from _lacking_in_graph(attribute.g, opset, depth + 1)


def _lacking_in_node(node: NodeProto, opset: int) -> Iterator[str]:
    if (name := operator_of(node)) not in OPERATORS:
        yield name
        return
    schema, oldest = schema_of(name, opset), schema_of(name, OLDEST_OPSET)
    if not schema or not (oldest.since_version if oldest else 0) <= schema.since_version <= NEWEST_OPSET:
        yield f"{name} in opset {opset}"
        return
    operator = OPERATORS[name]
    if not defs.has(name, opset):
        yield from (f"{name} with {port}" for port in _lacking_ports(node, operator))
    for attribute in node.attribute:
        key, value = text(attribute.name), plain_value(attribute)
        if not operator.takes(key):
            yield f"{name} with attribute {key}"
        elif key in operator.choices and value not in operator.choices[key]:
            yield f"{name} with {key}={value!r}"
        elif attribute.type == AttributeProto.TENSOR:
            yield from _lacking_type(attribute.t.data_type)
        elif key in TYPE_ATTRIBUTES and (attribute.i or key == "to"):
            yield from _lacking_type(attribute.i)


def _lacking_ports(node: NodeProto, operator: Operator) -> Iterator[str]:
    """Of a contrib operator, which gains inputs and outputs with no new version."""
    taken = [p for p in operator.parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    yield from (f"input {p.name}" for p, name in zip(taken, node.input) if name and p.annotation == Refused)
    is_variadic = any(p.kind is p.VAR_POSITIONAL for p in operator.parameters)
    for kind, names, most in (
        ("input", node.input, len(node.input if is_variadic else taken)),
        ("output", node.output, operator.contrib_outputs),
    ):
        yield from (f"{kind} number {n}" for n, name in enumerate(names, 1) if name and n > most)


def _lacking_type(code: int) -> Iterator[str]:
    if not is_supported(code):
        yield f"tensors of type {element_name(code)}"
