"""cuDNN as one more algorithm for a convolution and its gradients, through nvidia-cudnn-frontend.

All groups are one call: cuDNN tells how many there are from the shapes of x and w. A plan holds the
*problem*, whose sizes may be symbols, and cuDNN builds a graph for each size when the plan is loaded.
"""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from ....errors import DeviceError
from ....ir.devices import DeviceArray
from ....ir.dtypes import FLOAT32
from ....ir.layout import Order, Shape, Strides, channels_last, dense_strides
from ....ir.nested import mapped
from ....ir.node import Node, apply
from ....ir.plan import Expression, Step
from ....ir.symbolic import hint
from ....primitives.contraction import Conv, ConvGradInput, ConvGradWeight, Convolution
from ....primitives.elementwise import in_order
from ....primitives.geometry import Window, Windows
from ....primitives.views import as_bfloat16, before_widening
from ... import forks
from ...shared.arguments import LibraryCall
from ...shared.steps import standing_for
from ..algorithm import GpuAlgorithm, is_channels_last, typical
from ..driver import Driver, LibraryProblem
from .protocols import current
from .streams import WARM_UP, StreamDriver, StreamQueue

MOST_WORKSPACE_BYTES = 256 << 20
# Engines with these notes round their inputs or sums, add in an order that varies, or mix the elements of a
# tile, which costs digits and spreads a NaN.
REFUSED_NOTES = ("DOWN_CONVERT_INPUTS", "REDUCED_PRECISION_REDUCTION", "NONDETERMINISTIC", "FFT", "WINOGRAD")
_ALIGNMENT = 16  # Bytes, which the frontend promises cuDNN of every array.
_MOST_ELEMENTS = 2**31 - 1  # Its convolutions count in 32 bits.
_MOST_GRAPHS = 1024

# When cuDNN must win, estimated for an H100 and not measured. In float32 it does about 35 TFLOP/s to our 15,
# which saves 38 fs an operation. Nothing fuses with it, which costs a write and a read of each element of the
# input and the result: 2.7 ps at 3 TB/s. So 70 operations an element break even, and twice that is safe.
# Tensor cores save 64 fs, on arrays of half the size.
_FEWEST_FLOPS_AN_ELEMENT = {"float32": 140, "float16": 64, "bfloat16": 64}
_FEWEST_CHANNELS = 32  # Fewer leave its tiles partly empty.
_FEWEST_FLOPS = 1 << 29  # Less work takes our kernels under 36 µs, about what a call of its frontend does.

_TYPES = {"float32": "FLOAT", "float16": "HALF", "bfloat16": "BFLOAT16"}
# The frontend's names for each operation, and for its inputs in our order.
_OPERATIONS = {
    Conv: ("conv_fprop", "image", "weight"),
    ConvGradInput: ("conv_dgrad", "loss", "filter"),
    ConvGradWeight: ("conv_wgrad", "loss", "image"),
}


@dataclass(frozen=True)
class _Problem(LibraryProblem):
    kind: type[Convolution]
    windows: Windows
    shapes: tuple[Shape, ...]  # Of the inputs and the result.
    order: Order  # Of all three.
    element: str  # Of the inputs. The sums and the result are float32.

    def layouts(self) -> tuple[Windows, list[tuple[Shape, Strides]]]:
        """cuDNN has no convolution along one axis, so that gets a height of 1."""
        if len(self.windows) > 1:
            return self.windows, [(shape, dense_strides(shape, self.order)) for shape in self.shapes]
        shapes = [(*shape[:2], 1, shape[2]) for shape in self.shapes]
        order = channels_last(4) if self.order[-1] == 1 else None
        return (Window(1, 1), *self.windows), [(shape, dense_strides(shape, order)) for shape in shapes]

    def load(self, driver: Driver) -> _Graph:
        """It was planned for a size that cuDNN took. At another, any workspace is better than no engine."""
        library = next(library for library in driver.libraries if isinstance(library, Cudnn))
        if graph := library.graph(self) or library.graph(self, driver.properties.memory_bytes):
            return graph
        if library.handle is None:
            raise LookupError("a stored plan needs cuDNN, which does not start")
        raise DeviceError(
            f"cuDNN declines a convolution of shapes {self.shapes}, which it took at other sizes: "
            'pass algorithm="matmul"'
        )


class Cudnn:
    """It is loaded when a call first asks for it, since that takes longer than most plans."""

    name = "cudnn"
    api: Any

    def __init__(self, driver: StreamDriver) -> None:
        self.driver = driver
        self.lock = threading.Lock()  # A handle serves one thread at a time.
        self.has_cublas = False
        self._graphs: dict[tuple[_Problem, int], _Graph | None] = {}

    @functools.cached_property
    def is_installed(self) -> bool:
        return find_spec("cudnn") is not None

    def is_faster(self, node: Node) -> bool:
        conv = node.primitive
        assert isinstance(conv, Convolution)
        if not self.is_installed or conv.groups > 1 or node.dtype != FLOAT32:
            return False
        outputs, channels = (node if isinstance(conv, ConvGradWeight) else node.inputs[1]).shape[:2]
        # For each pixel of the output.
        flops = 2 * outputs * channels * conv.taps
        elements = outputs + channels * math.prod(window.stride for window in conv.windows)
        fewest = _FEWEST_FLOPS_AN_ELEMENT[_choices(node)[0][0]]
        if min(outputs, channels) < _FEWEST_CHANNELS or flops < fewest * elements:
            return False
        pixels = node.inputs[0].shape[0] * math.prod(window.outputs for window in conv.windows)
        return typical(pixels) * flops >= _FEWEST_FLOPS

    def lower(self, node: Node) -> Node | None:
        conv, arrays = node.primitive, (*node.inputs, node)
        assert isinstance(conv, Convolution)
        if node.dtype != FLOAT32 or not all(0 < array.size <= _MOST_ELEMENTS for array in arrays):
            return None
        for element, inputs in _choices(node):
            is_last = element != "float32" or is_channels_last(inputs[0])  # Tensor cores need that.
            order = channels_last(node.ndim) if is_last else (*range(node.ndim),)
            shapes = tuple(x.shape for x in arrays)
            problem = _Problem(type(conv), conv.windows, shapes, order, element)
            if self.graph(mapped(problem, hint)):
                algorithm = _Call(*standing_for(node, order), self.driver.properties, problem)
                return apply(algorithm, *(in_order(x, order) for x in inputs))
        return None

    @functools.cached_property
    def handle(self) -> Any:
        """None if the frontend is not installed, or finds no cuDNN that runs on this GPU."""
        if not self.is_installed:
            return None
        try:
            with forks.postponed:
                self.api = import_module("cudnn")
                _preload("cudart")
                self.has_cublas = _preload("cublasLt")
                return self.api.create_handle()
        except (ImportError, OSError, RuntimeError) as error:
            _warn(f"cuDNN does not start ({error})")
            return None

    def graph(self, problem: _Problem, most_bytes: int = MOST_WORKSPACE_BYTES) -> _Graph | None:
        """None if cuDNN has no engine for it within that workspace."""
        key = problem, most_bytes
        with self.lock, current(self.driver.runtime):
            if key not in self._graphs and self.is_installed:
                self.driver.refuse_capture(f"has cuDNN choose an engine: {WARM_UP}")
                if len(self._graphs) >= _MOST_GRAPHS:  # Plans keep those that they use.
                    self._graphs.clear()
                self._graphs[key] = None if self.handle is None else self._build(problem, most_bytes)
            return self._graphs.get(key)

    def _build(self, problem: _Problem, most_bytes: int) -> _Graph | None:
        try:
            return _Graph(self, problem, most_bytes)
        except self.api.cudnnGraphNotSupportedError:
            return None
        except (RuntimeError, ValueError) as error:  # As for a geometry that it calls a bad parameter.
            _warn(f"cuDNN fails on shapes {problem.shapes} ({error})")
            return None


def _preload(name: str) -> bool:
    """cuDNN and its frontend open other libraries by their bare names, and find a wheel's only if loaded."""
    with contextlib.suppress(ImportError, RuntimeError):
        import_module("cuda.pathfinder").load_nvidia_dynamic_lib(name)
        return True
    return False


def _warn(cause: str) -> None:
    warnings.warn(f"{cause}, so Stridewise's own kernels run", RuntimeWarning, stacklevel=2)


def _choices(node: Node) -> list[tuple[str, Sequence[Node]]]:
    """Types of the inputs, best first, each with the inputs in that type."""
    assert isinstance(node.primitive, Convolution)
    plain = "float32", node.inputs
    for element in ("float16", "bfloat16"):
        first, second = (before_widening(x, element) for x in node.inputs)
        if first and second:
            return [(element, (first, second)), plain]
    if node.primitive.precision == "bfloat16":
        return [("bfloat16", [as_bfloat16(x) for x in node.inputs]), plain]
    return [plain]


class _Graph:
    def __init__(self, library: Cudnn, problem: _Problem, most_bytes: int) -> None:
        api = library.api
        windows, layouts = problem.layouts()
        operation, *ports = _OPERATIONS[problem.kind]
        single, element = api.data_type.FLOAT, getattr(api.data_type, _TYPES[problem.element])
        graph = api.pygraph(
            io_data_type=element,
            intermediate_data_type=single,
            compute_data_type=single,
            handle=library.handle,
        )
        inputs = {
            port: graph.tensor(dim=[*shape], stride=[*strides], data_type=element, name=port)
            for port, (shape, strides) in zip(ports, layouts)
        }
        result = getattr(graph, operation)(
            **inputs,
            pre_padding=[window.before for window in windows],
            post_padding=[window.after for window in windows],
            stride=[window.stride for window in windows],
            dilation=[window.dilation for window in windows],
        )
        shape, strides = layouts[-1]
        result.set_output(True).set_data_type(single).set_dim([*shape]).set_stride([*strides])
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([api.heur_mode.A, api.heur_mode.FALLBACK])
        # Tensor cores multiply 16-bit floats exactly, and would round float32 to TF32.
        refused = [*REFUSED_NOTES, *["TENSOR_CORE"] * (problem.element == "float32")]
        graph.deselect_numeric_notes([getattr(api.numerical_note, note) for note in refused])
        if not library.has_cublas:  # An engine that misses it aborts the process.
            graph.deselect_behavior_notes([api.behavior_note.CUBLASLT_DEPENDENCY])
        graph.deselect_workspace_greater_than(most_bytes)
        graph.check_support()
        graph.build_plans()
        self._library, self._graph, self.workspace_bytes = library, graph, max(graph.get_workspace_size(), 1)
        self._uids = [tensor.get_uid() for tensor in (*inputs.values(), result)]

    def __call__(self, queue: StreamQueue, *arrays: DeviceArray) -> None:
        """On the inputs and the result. A misaligned one is copied through an aligned buffer."""
        library, given = self._library, [x.memory.address + x.offset for x in arrays]
        sizes = {i: len(arrays[i].span) for i, address in enumerate(given) if address % _ALIGNMENT}
        used = [queue.allocate(sizes[i]) if i in sizes else address for i, address in enumerate(given)]
        for i in sizes.keys() & {0, 1}:
            queue.copy(used[i], given[i], sizes[i])
        with library.lock:
            library.api.set_stream(library.handle, queue.stream)
            self._graph.execute(dict(zip(self._uids, used)), queue.workspace, handle=library.handle)
        if 2 in sizes:
            queue.copy(given[2], used[2], sizes[2])


class _Call(GpuAlgorithm):
    problem: _Problem

    @property
    def name(self) -> str:
        return Cudnn.name

    def takes_epilogue(self, node: Node, operands: Sequence[Strides]) -> bool:
        return False

    def launch(self, step: Step, prologue: Expression, number: int) -> LibraryCall:
        return LibraryCall(self.problem, (*prologue.operands, *step.weights, *step.epilogue.results))
