"""From a file to a `Model`. Nothing in the file is trusted: it is held against ONNX's own schemas."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, defs

from stridewise.onnx._errors import ModelError
from stridewise.onnx._graph import Graph, Model, Node, Port, TypeRule, connect
from stridewise.onnx._limits import check_size, limited_to
from stridewise.onnx._survey import DOMAINS, check_support, plain_value, text
from stridewise.onnx._tensors import dtype_of, read_tensor

_OPTION = defs.OpSchema.FormalParameterOption


def read_model(data: bytes, path: Path | None, size_limit: int) -> tuple[Model, list[np.ndarray] | None]:
    """Also gives its arrays in the order of the file, unless some lie outside that."""
    proto, opset = _parse(data, repr(str(path)) if path else "the data")
    reader = _Reader(opset, path)
    check_support(proto.graph, opset)
    with limited_to(size_limit):
        graph = reader.graph(proto.graph)
        inputs = {port.name: port for port in map(_port, proto.graph.input)}
        outputs = list(map(_port, proto.graph.output))
    if untyped := [name for name, port in inputs.items() if port.dtype is None]:
        raise ModelError(f"the graph's input {untyped[0]!r} has no type")
    if undefined := [name for name in graph.free_names if name not in inputs]:
        raise ModelError(f"the graph reads {undefined[0]!r}, which no node, input or initializer defines")
    return Model(graph, inputs, outputs, size_limit), None if reader.is_external else reader.arrays


def _parse(data: bytes, what: str) -> tuple[ModelProto, int]:
    proto = ModelProto()
    try:
        proto.ParseFromString(data)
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


@dataclass
class _Reader:
    opset: int
    path: Path | None
    arrays: list[np.ndarray] = field(default_factory=list)
    is_external: bool = False

    def tensor(self, proto: TensorProto) -> np.ndarray:
        self.arrays.append(read_tensor(proto, self.path))
        self.is_external |= proto.data_location == TensorProto.EXTERNAL
        return self.arrays[-1]

    def graph(self, proto: GraphProto) -> Graph:
        nodes = list(map(self.node, proto.node))
        constants = {text(tensor.name): self.tensor(tensor) for tensor in proto.initializer}
        inputs, outputs = ([text(port.name) for port in ports] for ports in (proto.input, proto.output))
        return connect(nodes, constants, set(inputs), outputs)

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
            return self.tensor(proto.t)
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
