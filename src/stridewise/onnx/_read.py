"""From a file to a `Model`. Nothing in the file is trusted: it is held against the operators' schemas."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, defs

from stridewise.frontend import Budget
from stridewise.onnx._errors import ModelError, ParseError
from stridewise.onnx._graph import Graph, Model, Node, Port, TypeRule, connect
from stridewise.onnx._inline import declare_loop_results, inline_functions
from stridewise.onnx._limits import DEFAULT_BYTES, DEFAULT_COPIES, check_size, current_budget, limited_to
from stridewise.onnx._schemas import schema_of
from stridewise.onnx._survey import (
    DOMAINS,
    TYPE_ATTRIBUTES,
    check_support,
    operator_of,
    plain_value,
    text,
    unwrapped,
)
from stridewise.onnx._tensors import dtype_of, external_file, read_tensor

_OPTION = defs.OpSchema.FormalParameterOption


def read_model(
    data: bytes, path: Path | None, size_limit: int | None
) -> tuple[Model, list[np.ndarray] | None]:
    """Also gives its arrays in the order of the file, unless some lie outside that."""
    proto, opset = _parse(data, repr(str(path)) if path else "the data")
    budget = Budget(size_limit or DEFAULT_BYTES + DEFAULT_COPIES * len(data), [0])
    reader = _Reader(opset, path, grows_limit=size_limit is None)
    check_support(proto.graph, opset, inline_functions(proto, opset, _checked_names))
    declare_loop_results(proto, opset, _checked_names)
    with limited_to(budget):
        graph = reader.graph(proto.graph)
    inputs = {port.name: port for port in graph.inputs}
    if untyped := [name for name, port in inputs.items() if port.dtype is None]:
        raise ModelError(f"the graph's input {untyped[0]!r} has no type")
    if undefined := graph.free_names:
        raise ModelError(f"the graph reads {undefined[0]!r}, which no node, input or initializer defines")
    model = Model(graph, inputs, list(graph.results), budget.limit, _metadata(proto))
    return model, None if reader.files else reader.arrays


def _metadata(proto: ModelProto) -> tuple[tuple[str, Any], ...]:
    def shown(value: str | bytes) -> str:
        return value if isinstance(value, str) else value.decode(errors="replace")

    return (
        ("producer_name", shown(proto.producer_name)),
        ("graph_name", shown(proto.graph.name)),
        ("domain", shown(proto.domain)),
        ("description", shown(proto.doc_string)),
        ("graph_description", shown(proto.graph.doc_string)),
        ("version", proto.model_version if proto.HasField("model_version") else 2**63 - 1),
        ("custom_metadata_map", {shown(entry.key): shown(entry.value) for entry in proto.metadata_props}),
    )


def _parse(data: bytes, what: str) -> tuple[ModelProto, int]:
    proto = ModelProto()
    try:
        proto.ParseFromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise ParseError(f"{what} is truncated, damaged or not an ONNX model") from None
    imports = [
        [x.version for x in owner.opset_import if x.domain in DOMAINS] for owner in (proto, *proto.functions)
    ]
    opsets = imports[0] or list(itertools.chain(*imports))
    if not proto.graph.output or not proto.opset_import or min(opsets, default=1) < 1:
        missing = "opset" if proto.graph.output else "graph with outputs"
        raise ParseError(f"{what} is truncated or not an ONNX model: it has no {missing}")
    return proto, max(opsets, default=1)


def _port(proto: ValueInfoProto) -> Port:
    name, (containers, inner) = text(proto.name), unwrapped(proto.type)
    tensor = inner.tensor_type
    shape = [
        axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else text(axis.dim_param) or None
        for axis in tensor.shape.dim
    ]
    dtype = dtype_of(tensor.elem_type) if tensor.elem_type else None
    if dtype is not None:
        check_size([length if isinstance(length, int) else 1 for length in shape], dtype, repr(name))
    return Port(name, shape if tensor.HasField("shape") else None, dtype, containers)


@dataclass
class _Reader:
    opset: int
    path: Path | None
    grows_limit: bool  # With each file of external data.
    arrays: list[np.ndarray] = field(default_factory=list)
    files: set[Path] = field(default_factory=set)

    def tensor(self, proto: TensorProto) -> np.ndarray:
        budget = current_budget()
        if (file := external_file(proto, self.path)) and file not in self.files:
            self.files.add(file)
            budget.limit += self.grows_limit * DEFAULT_COPIES * file.stat().st_size
        self.arrays.append(array := read_tensor(proto, file))
        budget.held += array.nbytes
        return array

    def graph(self, proto: GraphProto) -> Graph:
        nodes = list(map(self.node, proto.node))
        constants = {text(tensor.name): self.tensor(tensor) for tensor in proto.initializer}
        inputs, outputs = (list(map(_port, ports)) for ports in (proto.input, proto.output))
        return _with_inference_dropouts(_with_constants(connect(nodes, constants, inputs, outputs)))

    def node(self, proto: NodeProto) -> Node:
        schema = schema_of(operator := operator_of(proto), self.opset)
        assert schema, "the survey refuses an operator that has none"
        inputs, outputs = _checked_names(proto, schema)
        attributes = {attribute.name: self.attribute(attribute) for attribute in proto.attribute}
        types = _type_rules(schema, len(inputs))
        return Node(operator, schema.since_version, text(proto.name), inputs, outputs, attributes, types)

    def attribute(self, proto: AttributeProto) -> Any:
        if proto.type == AttributeProto.TENSOR:
            return self.tensor(proto.t)
        if proto.type == AttributeProto.GRAPH:
            return _as_subgraph(self.graph(proto.g))
        if proto.name in TYPE_ATTRIBUTES:
            return dtype_of(proto.i) if proto.i else None
        return plain_value(proto)


def _as_subgraph(graph: Graph) -> Graph:
    """It captures only what its results need. Old files list its initializers as inputs, too."""
    inputs = [port for port in graph.inputs if port.name not in graph.constants]
    return connect(graph.nodes_for(graph.outputs), graph.constants, inputs, graph.results)


def _with_constants(graph: Graph) -> Graph:
    """A `Constant` node's tensor is as good as an initializer, which the host can read with no step."""
    nodes = []
    for node in graph.nodes:
        if node.operator == "Constant" and node.attributes.keys() == {"value"}:
            graph.constants[node.outputs[0]] = node.attributes["value"]
        else:
            nodes.append(node)
    return graph._replace(nodes=nodes)


def _with_inference_dropouts(graph: Graph) -> Graph:
    """A `training_mode` that is always false is left out, so that its `Dropout` needs no random state."""
    fixed = graph.constants.keys() - {port.name for port in graph.inputs}

    def is_off(node: Node) -> bool:
        mode = node.inputs[2] if node.operator == "Dropout" and len(node.inputs) > 2 else None
        return mode in fixed and not graph.constants[mode].any()

    return graph._replace(nodes=[x._replace(inputs=x.inputs[:2]) if is_off(x) else x for x in graph.nodes])


def _checked_names(proto: NodeProto, schema: defs.OpSchema) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Those of its inputs and outputs. It raises if the node breaks its schema."""
    inputs, outputs = _names(proto.input, schema.max_input), _names(proto.output, schema.max_output)
    what = f"{operator_of(proto)} node {proto.name or next(iter(outputs), '')!r}"
    _check_ports(inputs, schema.inputs, schema.min_input, schema.max_input, f"{what} has", "input")
    _check_ports(outputs, schema.outputs, schema.min_output, schema.max_output, f"{what} has", "output")
    _check_attributes(proto, schema, what)
    return inputs, outputs


def _names(given: Sequence[str], most: int) -> tuple[str, ...]:
    """Exporters may list, with no name, ports that a later release of an operator has."""
    return tuple(map(text, given if any(given[most:]) else given[:most]))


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
def _type_rules(schema: defs.OpSchema, count: int) -> tuple[TypeRule, ...]:
    formal = list(schema.inputs)
    parameters = [*formal, *formal[-1:] * count][:count]  # The last may stand for many.
    return tuple(TypeRule(x.type_str * x.is_homogeneous, frozenset(x.types)) for x in parameters)
