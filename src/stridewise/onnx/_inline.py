"""Replaces each call of a function by the function's body, before a model is surveyed and read.

A function is either the model's own, or the body by which ONNX defines a *composite*: an operator, such as
`Attention`, for which we have no rule. The `onnx` package copies whatever it is handed, so it gets only the
model's *outline*, which has no weights.
"""

from __future__ import annotations

import contextlib
import graphlib
import itertools
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import (
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    TypeProto,
    defs,
    helper,
    inliner,
)
from onnx.checker import ValidationError
from onnx.shape_inference import InferenceError, infer_shapes

from stridewise.onnx._errors import ModelError, UnsupportedError
from stridewise.onnx._limits import MOST_CALL_DEPTH, MOST_INLINED_NODES, MOST_NESTING
from stridewise.onnx._operators import OPERATORS
from stridewise.onnx._survey import DOMAINS, text

_NODE_BYTES = 1024  # So many bytes of names and attributes count as one more node.
_SMALL_BYTES = 1024  # A tensor up to this size may be a shape, so the outline keeps its values.
_BODIES = "stridewise.bodies"  # The domain in which a composite's body becomes one of the model's functions.

_Key: TypeAlias = tuple[str, str, str]
_Check: TypeAlias = Callable[[NodeProto, defs.OpSchema], object]
_Functions: TypeAlias = Mapping[_Key, FunctionProto]


def inline_functions(model: ModelProto, opset: int, check: _Check) -> list[str]:
    """Changes the model, and names what it could not inline. `check` raises if a node breaks its schema."""
    if not model.functions and not any(_composite(node, opset) for node in _nodes(model.graph)):
        return []
    outline = _outline(model, opset)
    lacking = [what for function in _called(outline).values() for what in _mismatches(function, opset)]
    try:
        for _ in range(2 * MOST_NESTING):  # A body may hold further composites.
            outline = _inlined(outline)
            if not _call_bodies(outline, opset, check):
                break
    except ModelError:
        raise
    except (ValidationError, InferenceError, DecodeError, RuntimeError, ValueError) as error:
        raise ModelError(f"the model's functions cannot be inlined: {error}") from None
    for position in reversed(range(len(model.graph.node))):
        if not _is_weight(model.graph.node[position]):
            del model.graph.node[position]
    model.graph.node.extend(outline.graph.node)
    left = (node.op_type for node in _nodes(model.graph) if _composite(node, opset))
    return lacking + [f"the types of {name}'s inputs, which the model does not give" for name in left]


def declare_loop_results(model: ModelProto, opset: int, check: _Check) -> None:
    """Fills in what loops' bodies leave open of their outputs. After no turns, nothing else would tell."""

    def results(graph: GraphProto) -> list[Any]:
        loops = (node for node in _nodes(graph) if node.op_type in ("Loop", "Scan"))
        return [port.type for node in loops for body in _subgraphs(node) for port in body.output]

    declared = results(model.graph)
    if all(result.tensor_type.HasField("shape") for result in declared):
        return
    for node in _nodes(model.graph):
        if node.domain in DOMAINS and (schema := _schema(text(node.op_type), opset)):
            check(node, schema)
    with contextlib.suppress(ValidationError, InferenceError, RuntimeError, ValueError):
        for result, inferred in zip(declared, results(infer_shapes(_outline(model, opset)).graph)):
            if inferred.HasField("tensor_type") and not result.tensor_type.HasField("shape"):
                result.CopyFrom(inferred)


def _subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g, *attribute.graphs] if attribute.HasField("g") else attribute.graphs


def _nodes(*graphs: GraphProto | FunctionProto) -> Iterator[NodeProto]:
    """Those in their subgraphs too."""
    for node in (node for graph in graphs for node in graph.node):
        yield node
        yield from _nodes(*_subgraphs(node))


def _schema(operator: str, opset: int) -> defs.OpSchema | None:
    opset = min(max(opset, 0), defs.onnx_opset_version())
    return defs.get_schema(operator, opset) if defs.has(operator, opset) else None


# The outline


def _is_weight(node: NodeProto) -> bool:
    is_constant = node.op_type == "Constant" and node.domain in DOMAINS
    return is_constant and len(node.output) == 1 and [x.name for x in node.attribute] == ["value"]


def _outline(model: ModelProto, opset: int) -> ModelProto:
    """A large weight becomes an input of its type and shape."""
    whole, outline = model.graph, ModelProto(ir_version=max(model.ir_version, 8), functions=model.functions)
    imports = [entry for owner in (*model.functions, model) for entry in owner.opset_import]
    versions = {text(entry.domain): entry.version for entry in imports} | {"": opset, _BODIES: 1}
    outline.opset_import.extend(itertools.starmap(helper.make_opsetid, versions.items()))
    nodes = (node for node in whole.node if not _is_weight(node))
    graph = outline.graph
    graph.CopyFrom(
        GraphProto(node=nodes, input=whole.input, output=whole.output, value_info=whole.value_info)
    )
    weights = {node.output[0]: node.attribute[0].t for node in whole.node if _is_weight(node)}
    weights |= {tensor.name: tensor for tensor in whole.initializer}
    for name in weights.keys() - {port.name for port in whole.input}:
        tensor = weights[name]
        if tensor.data_location != TensorProto.EXTERNAL and tensor.ByteSize() <= _SMALL_BYTES:
            graph.initializer.append(tensor)
            graph.initializer[-1].name = text(name)
        else:
            graph.input.append(helper.make_tensor_value_info(text(name), tensor.data_type, tensor.dims))
    return outline


# The model's own functions


def _callee(node: NodeProto) -> _Key:
    return "" if node.domain in DOMAINS else node.domain, node.op_type, node.overload


def _called(model: ModelProto) -> _Functions:
    """The functions that the graph can reach, each after those that it calls."""
    defined = {("" if f.domain in DOMAINS else f.domain, f.name, f.overload): f for f in model.functions}
    if len(defined) < len(model.functions):
        raise ModelError("the model defines a function twice")

    def callees(caller: GraphProto | FunctionProto) -> list[_Key]:
        return [key for key in map(_callee, _nodes(caller)) if key in defined]

    calls, pending = dict[_Key, list[_Key]](), callees(model.graph)
    while pending:
        if (key := pending.pop()) not in calls:
            calls[key] = callees(defined[key])
            pending += calls[key]
    try:
        return {key: defined[key] for key in graphlib.TopologicalSorter(calls).static_order()}
    except graphlib.CycleError as error:
        raise ModelError(
            f"the model's function {error.args[1][0][1]!r} calls itself, which ONNX forbids"
        ) from None


def _mismatches(function: FunctionProto, opset: int) -> Iterator[str]:
    """Its nodes are read in the model's opset, so they must mean the same there as in its own."""
    own = max((entry.version for entry in function.opset_import if entry.domain in DOMAINS), default=opset)
    for name in sorted({text(node.op_type) for node in _nodes(function) if node.domain in DOMAINS}):
        ours, theirs = (_schema(name, version) for version in (opset, own))
        if ours and (not theirs or ours.since_version != theirs.since_version):
            yield f"{name} of opset {own}, in function {function.name} of a model with opset {opset}"


def _check_growth(graph: GraphProto, functions: _Functions) -> None:
    """Bounds the inlined graph from above. A name or attribute that a call passes counts as the longest."""
    nodes = list(_nodes(graph, *functions.values()))
    passed = [attribute for node in nodes if _callee(node) in functions for attribute in node.attribute]
    passed += [attribute for function in functions.values() for attribute in function.attribute_proto]
    if any(attribute.HasField("g") or attribute.graphs for attribute in passed):
        raise UnsupportedError("the model passes a subgraph to a function, which Stridewise does not support")
    name_bytes = max((len(name) for node in nodes for name in (*node.input, *node.output)), default=0)
    attribute_bytes = max((attribute.ByteSize() for attribute in passed), default=0)
    sizes, depths = dict[_Key, int](), dict[_Key, int]()

    def added(node: NodeProto) -> int:
        references = sum(bool(attribute.ref_attr_name) for attribute in node.attribute)
        own = _NODE_BYTES + (len(node.input) + len(node.output)) * name_bytes + references * attribute_bytes
        return own + sizes.get(_callee(node), 0)

    for key, function in functions.items():
        sizes[key] = function.ByteSize() + sum(map(added, _nodes(function)))
        depths[key] = 1 + max((depths.get(_callee(node), 0) for node in _nodes(function)), default=0)
        if depths[key] > MOST_CALL_DEPTH:
            raise UnsupportedError(
                f"the model nests its functions deeper than the limit of {MOST_CALL_DEPTH}"
            )
    if sum(map(added, _nodes(graph))) > MOST_INLINED_NODES * _NODE_BYTES:
        raise UnsupportedError(
            f"the model's functions expand to more than the limit of {MOST_INLINED_NODES:,} nodes"
        )


def _inlined(outline: ModelProto) -> ModelProto:
    functions = _called(outline)
    _check_growth(outline.graph, functions)
    for function in functions.values():
        function.ClearField("opset_import")
        function.opset_import.extend(outline.opset_import)
    for node in _nodes(outline.graph, *functions.values()):
        if (key := _callee(node)) in functions:
            # The inliner knows no defaults, and takes a name's last value. They go first, and so also stand
            # in for a reference to an attribute that the caller was not given.
            for default in functions[key].attribute_proto:
                node.attribute.insert(0, default)
    fields = {"ir_version": outline.ir_version, "opset_import": outline.opset_import, "graph": outline.graph}
    return inliner.inline_local_functions(ModelProto(**fields, functions=functions.values()))


# Composites


def _composite(node: NodeProto, opset: int) -> defs.OpSchema | None:
    if node.domain not in DOMAINS or node.op_type in OPERATORS:
        return None
    schema: Any = _schema(text(node.op_type), opset)
    return schema if schema and (schema.has_function or schema.has_context_dependent_function) else None


def _input_types(graph: GraphProto, outer: Mapping[str, TypeProto]) -> Iterator[list[TypeProto | None]]:
    """For each of `_nodes`. An input that is left out has the empty type, and one of unknown type None."""
    own = {x.name: helper.make_tensor_type_proto(x.data_type, x.dims) for x in graph.initializer}
    own |= {x.name: x.type for x in (*graph.output, *graph.value_info, *graph.input) if x.type.ByteSize()}
    types = ChainMap(own, outer)  # type: ignore[arg-type]
    for node in graph.node:
        yield [types.get(name) if name else TypeProto() for name in node.input]
        for subgraph in _subgraphs(node):
            yield from _input_types(subgraph, types)


def _body(node: NodeProto, schema: defs.OpSchema, opset: int, types: list[TypeProto | None]) -> bytes:
    """Empty if there is none. Most depend on their context: the node's attributes and its inputs' types."""
    bodies: Any = schema
    if versions := [version for version in bodies.function_opset_versions if version <= opset]:
        return bytes(bodies.get_function_with_opset_version(max(versions)))
    versions = [version for version in bodies.context_dependent_function_opset_versions if version <= opset]
    known = [x.SerializeToString() for x in types if x is not None]
    if not versions or len(known) < len(types):
        return b""
    build = bodies.get_context_dependent_function_with_opset_version
    return bytes(build(max(versions), node.SerializeToString(), known))


def _call_bodies(outline: ModelProto, opset: int, check: _Check) -> bool:
    """Turns composites into calls of new functions, and says whether there were any."""
    nodes = list(_nodes(outline.graph))
    schemas = [_composite(node, opset) for node in nodes]
    if not any(schemas):
        return False
    for node, schema in zip(nodes, schemas):
        if schema:
            check(node, schema)
    typed = list(zip(nodes, schemas, _input_types(infer_shapes(outline).graph, {})))
    for node, schema, types in typed:
        if schema and (body := _body(node, schema, opset, types)):
            function = outline.functions.add()
            function.ParseFromString(body)
            defaults = (x.default_value for x in schema.attributes.values())
            function.attribute_proto.extend(default for default in defaults if default.name)
            node.domain = function.domain = _BODIES
            node.op_type = function.name = f"{schema.name}{len(outline.functions)}"
            for attribute in [x for x in node.attribute if x.HasField("g")]:  # The body holds it.
                node.attribute.remove(attribute)
    return bool(outline.functions)
