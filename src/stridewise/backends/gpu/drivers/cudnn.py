"""cuDNN as one more algorithm for a float32 convolution and its gradients, through nvidia-cudnn-frontend.

All groups are one call: cuDNN tells how many there are from the shapes of x and w.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NamedTuple

from ....ir.devices import DeviceArray
from ....ir.dtypes import FLOAT32
from ....ir.layout import Order, Shape, Strides, channels_last, dense_strides
from ....ir.node import Node, apply
from ....ir.plan import Expression, Step
from ....ir.symbolic import specialised
from ....primitives.contraction import Conv, ConvGradInput, ConvGradWeight, Convolution
from ....primitives.elementwise import in_order
from ....primitives.geometry import Window, Windows
from ... import forks
from ...shared.arguments import LibraryCall
from ...shared.steps import standing_for
from ..algorithm import GpuAlgorithm, is_channels_last
from .streams import StreamDriver, StreamQueue

MOST_WORKSPACE_BYTES = 256 << 20
# Engines with these notes round inputs to TF32 or less, add in an order that varies, or mix the elements of
# a tile, which costs digits and spreads a NaN.
REFUSED_NOTES = (
    "TENSOR_CORE",
    "DOWN_CONVERT_INPUTS",
    "REDUCED_PRECISION_REDUCTION",
    "NONDETERMINISTIC",
    "FFT",
    "WINOGRAD",
)
_ALIGNMENT = 16  # Bytes, which the frontend promises cuDNN of every array.
_MOST_ELEMENTS = 2**31 - 1  # Its convolutions count in 32 bits.
_MOST_GRAPHS = 1024

# The frontend's names for each operation, and for its inputs in our order.
_OPERATIONS = {
    Conv: ("conv_fprop", "image", "weight"),
    ConvGradInput: ("conv_dgrad", "loss", "filter"),
    ConvGradWeight: ("conv_wgrad", "loss", "image"),
}


class _Problem(NamedTuple):
    kind: type[Convolution]
    windows: Windows
    shapes: tuple[Shape, ...]  # Of the inputs and the result.
    order: Order  # Of all three.

    def layouts(self) -> tuple[Windows, list[tuple[Shape, Strides]]]:
        """cuDNN has no convolution along one axis, so that gets a height of 1."""
        if len(self.windows) > 1:
            return self.windows, [(shape, dense_strides(shape, self.order)) for shape in self.shapes]
        shapes = [(*shape[:2], 1, shape[2]) for shape in self.shapes]
        order = channels_last(4) if self.order[-1] == 1 else None
        return (Window(1, 1), *self.windows), [(shape, dense_strides(shape, order)) for shape in shapes]


class Cudnn:
    """It is loaded when a call first asks for it, since that takes longer than most plans."""

    name = "cudnn"
    api: Any

    def __init__(self, driver: StreamDriver) -> None:
        self.driver = driver
        self.lock = threading.Lock()  # A handle serves one thread at a time.
        self._graphs: dict[_Problem, _Graph | None] = {}

    def lower(self, node: Node) -> Node | None:
        conv, arrays = node.primitive, (*node.inputs, node)
        assert isinstance(conv, Convolution)
        if node.dtype != FLOAT32 or not all(0 < array.size <= _MOST_ELEMENTS for array in arrays):
            return None
        order = channels_last(node.ndim) if is_channels_last(node.inputs[0]) else (*range(node.ndim),)
        problem = _Problem(type(conv), conv.windows, tuple(x.shape for x in arrays), order)
        graph = self._graph(specialised(problem))  # cuDNN builds a graph for each shape.
        if graph is None:
            return None
        algorithm = _Call(*standing_for(node, order), self.driver.properties, graph)
        return apply(algorithm, *(in_order(x, order) for x in node.inputs))

    @functools.cached_property
    def handle(self) -> Any:
        """None if the frontend is not installed, or finds no cuDNN that runs on this GPU."""
        try:
            with forks.postponed:
                self.api = import_module("cudnn")
                # The frontend opens CUDA's runtime by its bare name, and finds a wheel's only if loaded.
                with contextlib.suppress(ImportError, RuntimeError):
                    import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cudart")
                return self.api.create_handle()
        except ModuleNotFoundError:
            return None
        except (ImportError, OSError, RuntimeError) as error:
            _warn(f"cuDNN does not start ({error})")
            return None

    def _graph(self, problem: _Problem) -> _Graph | None:
        with self.lock, self.driver.runtime.current():
            if self.handle is not None and problem not in self._graphs:
                if len(self._graphs) >= _MOST_GRAPHS:  # Plans keep those that they use.
                    self._graphs.clear()
                try:
                    self._graphs[problem] = _Graph(self, problem)
                except self.api.cudnnGraphNotSupportedError:
                    self._graphs[problem] = None
                except (RuntimeError, ValueError) as error:
                    # As for a geometry that it calls a bad parameter.
                    self._graphs[problem] = None
                    _warn(f"cuDNN fails on shapes {problem.shapes} ({error})")
            return self._graphs.get(problem)


def _warn(cause: str) -> None:
    warnings.warn(f"{cause}, so Stridewise's own kernels run", RuntimeWarning, stacklevel=2)


class _Graph:
    def __init__(self, library: Cudnn, problem: _Problem) -> None:
        api = library.api
        windows, layouts = problem.layouts()
        operation, *ports = _OPERATIONS[problem.kind]
        single = api.data_type.FLOAT
        graph = api.pygraph(
            io_data_type=single,
            intermediate_data_type=single,
            compute_data_type=single,
            handle=library.handle,
        )
        inputs = {
            port: graph.tensor(dim=[*shape], stride=[*strides], data_type=single, name=port)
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
        graph.deselect_numeric_notes([getattr(api.numerical_note, note) for note in REFUSED_NOTES])
        graph.deselect_workspace_greater_than(MOST_WORKSPACE_BYTES)
        graph.check_support()
        graph.build_plans()
        self._library, self._graph, self._workspace_bytes = library, graph, graph.get_workspace_size()
        self._uids = [tensor.get_uid() for tensor in (*inputs.values(), result)]

    def run(self, queue: StreamQueue, *arrays: DeviceArray) -> None:
        """On the inputs and the result. A misaligned one is copied through an aligned buffer."""
        library, allocate = self._library, self._library.driver.allocate
        given, sizes = [x.memory.address + x.offset for x in arrays], [len(x.span) for x in arrays]
        spares = {i: allocate(sizes[i]) for i, address in enumerate(given) if address % _ALIGNMENT}
        used = [spares[i].address if i in spares else address for i, address in enumerate(given)]
        workspace = allocate(max(self._workspace_bytes, 1))
        for i in spares.keys() & {0, 1}:
            queue.copy(used[i], given[i], sizes[i])
        with library.lock:
            library.api.set_stream(library.handle, queue.stream)
            self._graph.execute(dict(zip(self._uids, used)), workspace.address, handle=library.handle)
        if 2 in spares:
            queue.copy(given[2], used[2], sizes[2])


class _Call(GpuAlgorithm):
    graph: _Graph

    @property
    def name(self) -> str:
        return Cudnn.name

    def takes_epilogue(self, node: Node, operands: Sequence[Strides]) -> bool:
        return False

    def launch(self, step: Step, prologue: Expression, number: int) -> LibraryCall:
        return LibraryCall(self.graph.run, (*prologue.operands, *step.weights, *step.epilogue.results))
