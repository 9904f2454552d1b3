"""From a file to a `Model`. Nothing in the file is trusted: it is held against ONNX's own schemas."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, ValueInfoProto, defs

from stridewise.onnx._errors import ModelError
from stridewise.onnx._graph import Graph, Model, Node, Port, TypeRule, connect
from stridewise.onnx._limits import check_size, limited_to
from stridewise.onnx._survey import DOMAINS, check_support, plain_value, text
from stridewise.onnx._tensors import dtype_of, read_tensor

_LARGEST_FILE = 1 << 31  # Protobuf's own limit. Larger models keep their weights in external data.
_OPTION = defs.OpSchema.FormalParameterOption


def read_model(source: Path | bytes, size_limit: int) -> Model:
    path = source if isinstance(source, Path) else None
    proto, opset = _parse(source)
    check_support(proto.graph, opset)
    with limited_to(size_limit):
        graph = _Reader(opset, path).graph(proto.graph)
        inputs = {port.name: port for port in map(_port, proto.graph.input)}
        outputs = list(map(_port, proto.graph.output))
    if untyped := [name for name, port in inputs.items() if port.dtype is None]:
        raise ModelError(f"the graph's input {untyped[0]!r} has no type")
    if undefined := [name for name in graph.free_names if name not in inputs]:
        raise ModelError(f"the graph reads {undefined[0]!r}, which no node, input or initializer defines")
    return Model(graph, inputs, outputs, size_limit)


def _parse(source: Path | bytes) -> tuple[ModelProto, int]:
    what, proto = repr(str(source)) if isinstance(source, Path) else "the data", ModelProto()
    size = source.stat().st_size if isinstance(source, Path) else len(source)
    if size >= _LARGEST_FILE:
        raise ModelError(f"{what} has {size:,} bytes, and an ONNX file has under 2 GiB")
    if isinstance(source, Path) and not source.is_file():
        raise ModelError(f"{what} is not a file")
    try:
        proto.ParseFromString(source.read_bytes() if isinstance(source, Path) else source)
    except (DecodeError, UnicodeDecodeError):
        raise ModelError(f"{what} is truncated, damaged or not an ONNX model") from None
    opsets = [entry.version for entry in proto.opset_import if entry.domain in DOMAINS]
    if not proto.graph.output or not proto.opset_import or min(opsets, default=1) < 1:
        missing = "opset" if proto.graph.output else "graph with outputs"
        raise ModelError(f"{what} is truncated or not an ONNX model: it has no {missing}")
    return proto, max(opsets, default=1)


def _port(proto: ValueInfoProto) -> Port:
    name, tensor = text(proto.name), proto.type.tensor_type
    shape = [
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else text(axis.dim_param) or None
        for axis in tensor.shape.dim
    ]
    dtype = dtype_of(tensor.elem_type) if tensor.elem_type else None
    if dtype is not None:
        check_size([length if isinstance(length, int) else 1 for length in shape], dtype, repr(name))
    return Port(name, shape if tensor.HasField("shape") else None, dtype)


@dataclass(frozen=True)
class _Reader:
    opset: int
    path: Path | None

    def graph(self, proto: GraphProto) -> Graph:
        constants = {text(tensor.name): read_tensor(tensor, self.path) for tensor in proto.initializer}
        inputs, outputs = ([text(port.name) for port in ports] for ports in (proto.input, proto.output))
        return connect(list(map(self.node, proto.node)), constants, set(inputs), outputs)

    def node(self, proto: NodeProto) -> Node:
        schema = defs.get_schema(proto.op_type, self.opset)
        inputs, outputs = tuple(map(text, proto.input)), tuple(map(text, proto.output))
        what = f"{proto.op_type} node {proto.name or next(iter(outputs), '')!r}"
        _check_ports(inputs, schema.inputs, schema.min_input, schema.max_input, f"{what} has", "input")
        _check_ports(outputs, schema.outputs, schema.min_output, schema.max_output, f"{what} has", "output")
        _check_attributes(proto, schema, what)
        attributes = {attribute.name: self.attribute(attribute) for attribute in proto.attribute}
        types = _type_rules(proto.op_type, self.opset, len(inputs))
        return Node(proto.op_type, schema.since_version, text(proto.name), inputs, outputs, attributes, types)

    def attribute(self, proto: AttributeProto) -> Any:
        if proto.type == AttributeProto.TENSOR:
            return read_tensor(proto.t, self.path)
        if proto.type == AttributeProto.GRAPH:
            return self.graph(proto.g)
        if proto.name == "to":
            return dtype_of(proto.i)
        return plain_value(proto)


def _check_ports(names: tuple[str, ...], formal: Any, least: int, most: int, has: str, kind: str) -> None:
    if not max(least, kind == "output") <= len(names) <= most:
        allowed = f"at least {max(least, 1)}" if len(names) <= most else f"at most {most}"
        raise ModelError(f"{has} {len(names)} {kind}s, and takes {allowed}")
    for position, name in enumerate(names):
        parameter = formal[min(position, len(formal) - 1)]
        if not name and parameter.option != _OPTION.Optional:
            raise ModelError(f"{has} no name for its {kind} {parameter.name}")


def _check_attributes(proto: NodeProto, schema: defs.OpSchema, what: str) -> None:
    formal: Any = schema.attributes
    for attribute in proto.attribute:
        if attribute.name not in formal:
            raise ModelError(f"{what} has attribute {attribute.name}, which its opset does not define")
        if attribute.type != (wanted := formal[attribute.name].type).value or attribute.ref_attr_name:
            raise ModelError(f"{what} has attribute {attribute.name}, which must hold {wanted.name.lower()}")
    given = {attribute.name for attribute in proto.attribute}
    if missing := [name for name, attribute in formal.items() if attribute.required and name not in given]:
        raise ModelError(f"{what} lacks its attribute {missing[0]}")


@functools.lru_cache(maxsize=256)
def _type_rules(operator: str, opset: int, count: int) -> tuple[TypeRule, ...]:
    formal = list(defs.get_schema(operator, opset).inputs)
    parameters = [*formal, *formal[-1:] * count][:count]  # The last may stand for many.
    return tuple(TypeRule(parameter.type_str, frozenset(parameter.types)) for parameter in parameters)
