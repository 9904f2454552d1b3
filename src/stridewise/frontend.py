"""What the front ends (`models`, `onnx`, `torch`, `jax` and `cli`) need beyond the public operations.

A front end works on traced arrays, with NumPy's functions and `stridewise`'s. Whatever needs a node, a
primitive or a plan is done here, so that those can change without it. This module is not for users.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from .backends.forks import postponed as forks_postponed

with forks_postponed:  # Some of these load only now, and a forked child's first operation needs them too.
    from .autodiff.forward_backward import ForwardBackward, Planner
    from .backends import cache
    from .backends.cpu.runtime.threads import call_threads, checked_threads
    from .backends.gpu.drivers import vendors
    from .errors import DeviceError
    from .graph import devices
    from .graph.compiled import Compiled, Explanation, Pure, Size
    from .graph.devices import place_of
    from .interop.arrays import as_argument, gpu_tensor_view, host_view, is_plain
    from .interop.torch import TORCH, is_tracked, view_tensor
    from .ir.budget import Budget, BudgetError, budget
    from .ir.devices import device_of
    from .ir.dtypes import FLOAT32, FLOAT64, check_dtype, compute_dtype, is_float
    from .ir.layout import Shape, broadcast_shapes, order_of
    from .ir.node import Argument, Array, Host, Spec, apply
    from .ir.symbolic import deferred, is_static, specialised
    from .ir.templates import fill, with_holes
    from .ops.conv import conv_primitive
    from .ops.dropout import uniform
    from .ops.windows import padding_pair, sizes, spatial_shape
    from .passes.fold_sizes import SMALL, elements_of, specialised_value
    from .primitives.contraction import Conv, Matmul
    from .primitives.elementwise import Elementwise
    from .primitives.gather import Sample, Scatter
    from .primitives.interpolation import cubic_filter
    from .primitives.quantization import Dequantize, IntegerProduct, Quantize
    from .primitives.reduction import Kind
    from .primitives.resample import Resample
    from .primitives.sizes import FromSizes, counting, listed
    from .primitives.taps import Taps, repeated
    from .primitives.views import Reshape, base_of
    from .runtime import profiling
    from .runtime.encoding import decode, encode
    from .runtime.parameters import Kept, ParameterPlan, Parameters
    from .runtime.plan_store import Weights, digest, read_with_digest
    from .runtime.profiling import table
    from .runtime.program import native_program
    from .runtime.size_classes import PlanCache, SizeClasses, integers_in, with_integers
    from .trace import trees
    from .trace.gathering import checked_indices, flat_indices, scattered
    from .trace.gathering import gathered as take_along_axis
    from .trace.indexing import axes_of
    from .trace.precision import PRECISIONS, checked_precision, in_precision
    from .trace.tracing import Trace, Traced, current, placeholder
    from .trace.ufuncs import SIMPLE_POWERS, product

__all__ = [  # noqa: RUF022
    # Arrays and their types
    "Array", "Traced", "axes_of", "compute_dtype", "host_view", "is_float", "order_of", "place_of",
    # Tracing
    "tracing", "placeholder", "before_reshape", "is_argument_view",
    "PRECISIONS", "checked_precision", "in_precision",
    # Constants
    "Weights", "weight", "constant", "is_known", "known",
    # Sizes, which may be symbols
    "sizes_in", "is_listed", "from_sizes", "arange", "broadcast_shapes", "shape_of", "deferred",
    "specialised", "integers_in", "with_integers",
    # Operations that have no public form
    "elementwise", "take_along_axis", "resample", "cubic_filter", "checked_window", "SIMPLE_POWERS",
    "uniform", "recurrence", "Cell", "Gru", "Lstm", "Rnn", "Activation", "ACTIVATIONS",
    "scatter_along_axis", "scattered", "checked_indices", "flat_indices", "sample", "repeated",
    "quantize", "dequantize", "integer_conv", "integer_matmul",
    # Running
    "compile_pure", "compile_into", "TorchPlan", "PlanCache", "SizeClasses", "Spec", "forks_postponed",
    "TorchInference", "Kept", "Parameters",
    "Size", "Explanation", "Budget", "BudgetError", "budget", "call_threads", "checked_threads",
    # Profiles and reports
    "is_profiling", "step_recorder", "table",
    # Plain data, and the disk cache
    "with_holes", "fill", "encode", "digest", "read_with_digest", "remember", "recall",
    # The machine and the cache
    "find_device", "describe_machine", "compile_for", "cache_state", "clear_cache",
]  # fmt: skip

if TYPE_CHECKING:
    from .ops.recurrence import recurrence
    from .primitives.cells import ACTIVATIONS, Activation, Cell, Gru, Lstm, Rnn
else:

    def __getattr__(name: str) -> Any:
        """Those names take 4 ms to load, and a stored plan seldom needs them."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        with forks_postponed:
            from .ops.recurrence import recurrence
            from .primitives import cells
        return recurrence if name == "recurrence" else getattr(cells, name)


Run = Callable[[Iterable[Host], Sequence[Host]], None]  # Reads the arguments, and writes into the results.

# Tracing


@contextmanager
def tracing() -> Iterator[Callable[[Any], Traced]]:
    """`with tracing() as argument: y = f(argument(x), argument(w))` traces `f` on arrays like those.

    An example is a float, or anything with a shape and a type. The strides of a spec or a NumPy array count.
    """
    trace = Trace()

    def argument(like: Any) -> Traced:
        if isinstance(like, float):
            return trace.argument(Spec.dense((), FLOAT64), weak=True)
        if isinstance(like, (np.ndarray, Spec)):
            return trace.argument(like if isinstance(like, Spec) else Spec.of(like))
        return trace.argument(Spec.dense(like.shape, check_dtype(np.dtype(like.dtype), "an argument")))

    with trace.running():
        yield argument


def before_reshape(x: Traced) -> Traced | None:
    """The array that `x` is a reshape of, if it is one."""
    return x.with_node(x.node.inputs[0]) if isinstance(x.node.primitive, Reshape) else None


def is_argument_view(x: Traced) -> bool:
    """Whether `x` is an argument or a view of one, and so has no memory of its own."""
    return isinstance(base_of(x.node).primitive, Argument)


# Constants


def _current_trace() -> Trace:
    trace = current.get()
    assert trace is not None, "constants are made only while a function is traced"
    return trace


def weight(weights: Weights, array: Host, beside: Traced | None = None) -> Traced:
    """One of the weights, as an array of the same trace as `beside`, or of the running one."""
    return Traced(_current_trace() if beside is None else beside.trace, weights.node(array))


def constant(value: Any, dtype: Any = None) -> Array:
    """A copy of `value` in the running trace. With no axes it is a scalar, which kernels take as a literal.

    A small known traced array is computed now, as far as that needs no real sizes.
    """
    if not isinstance(value, Traced):
        array = np.asarray(value, dtype)
        return _current_trace().array(array if array.ndim else array[()])
    if not (value.node.inputs and is_known(value) and is_static(value.shape) and value.size <= SMALL):
        return value
    if value.node.is_constant:
        return constant(known(value))
    elements = elements_of(value.node)
    return value if elements is None else from_sizes(elements, value.shape, value.dtype)


def is_known(x: Traced) -> bool:
    """Whether it depends on no argument's values, as a weight or a shape does."""
    return x.node.is_known


def known(x: Traced) -> Host:
    """The values of a known array, computed by NumPy. This specialises the sizes that they depend on."""
    assert is_known(x), "it depends on an argument's values"
    return specialised_value(x.node)


# Sizes, which may be symbols (`ir/symbolic.py`)


def sizes_in(x: Traced) -> list[Any]:
    """The values of a known array as a flat list, with symbols where it is made from such sizes."""
    elements = elements_of(x.node) if is_known(x) and not x.node.is_constant else None
    return list(np.ravel(known(x)).tolist() if elements is None else elements)


def is_listed(x: Traced) -> bool:
    """Whether `sizes_in` can give its values, and specialises nothing."""
    return x.node.is_constant or (is_known(x) and elements_of(x.node) is not None)


def from_sizes(numbers: Sequence[Any], shape: Shape, dtype: Any) -> Array:
    """`constant`, for numbers that may be symbols."""
    table = FromSizes(listed, tuple(numbers), shape, np.dtype(dtype))
    return constant(table.reference()) if is_static(table) else Traced(_current_trace(), apply(table))


def arange(count: int, dtype: Any = np.int64) -> Array:
    return constant(0).table(counting, (count,), (count,), dtype)


def shape_of(x: Any) -> Any:
    """Any array's shape, or None. Inside a function of the user's, `x.shape` would specialise it."""
    return x.node.shape if isinstance(x, Traced) else getattr(x, "shape", None)


# Operations that have no public form


def elementwise(name: Literal["erf"], x: Traced) -> Array:
    """C's function of that name, on floats."""
    return x.apply(Elementwise(name))


def quantize(steps: Traced, zero_point: Traced, dtype: Any) -> Array:
    """The integers of 8 or 16 bits that are nearest to so many steps from the zero point."""
    return steps.astype(FLOAT32).apply(Quantize(np.dtype(dtype)), constant(zero_point.astype(FLOAT32)))


def dequantize(q: Traced, zero_point: Traced) -> Array:
    """`q - zero_point` as float32, for integers of 8 or 16 bits."""
    return q.apply(Dequantize(), constant(zero_point.astype(FLOAT32)))


def integer_conv(x: Traced, w: Traced, zeros_and_bias: Sequence[Traced], **options: Any) -> Array:
    """`conv(x - x_zero, w - w_zero) + bias`, for 8-bit x and w. The int32 sums are exact."""
    return _integer_product(conv_primitive(x.shape, w.shape, **options), x, w, zeros_and_bias)


def integer_matmul(a: Traced, b: Traced, zeros_and_bias: Sequence[Traced]) -> Array:
    """The same for `a @ b`, where both have at least two axes."""
    product(a.node, b.node)  # Raises unless their shapes fit.
    return _integer_product(Matmul(), a, b, zeros_and_bias)


def _integer_product(primitive: Conv | Matmul, x: Traced, w: Traced, others: Sequence[Traced]) -> Array:
    return x.apply(IntegerProduct(primitive), w, *(constant(other.astype(np.int32)) for other in others))


def scatter_along_axis(x: Traced, indices: Traced, axis: int, length: int, kind: Kind, what: str) -> Array:
    """Reduces `x` into `length` places. Those that no index names hold the identity."""
    return x.apply(Scatter(axis, length, what, kind=kind), indices.astype(np.int64))


def sample(x: Traced, pixels: Traced, weights: Traced) -> Array:
    """`y[n, c, p] = sum over t of weights[n, 0, t, p] * x[n, c, pixels[n, 0, t, p]]`, for pixels in x."""
    return x.apply(Sample(), pixels, weights)


def resample(x: Traced, axes: Mapping[int, tuple[int, Callable[..., Any], tuple[Any, ...]]]) -> Array:
    """`y[i] = sum over t of x[indices[i, t]] * weights[i, t]`, along some axes.

    Each has (outputs, rule, arguments), and `rule(*arguments)` gives a column of the numbers i, the indices
    and the weights.
    """
    taps = tuple(Taps(length, *axes[a]) if a in axes else None for a, length in enumerate(x.shape))
    return x.apply(Resample("sum", taps))


def checked_window(shape: Shape, padding: Sequence[Any], odd_first: bool, **named: Any) -> list[Any]:
    """A window's size, stride, dilation and (before, after) padding, each as a list over the spatial axes.

    `named` holds the first three, under their names in errors. `odd_first` is for "same" padding.
    """
    lengths = spatial_shape(shape, "it")
    size, stride, dilation = (sizes(value, name, len(lengths)) for name, value in named.items())
    axes = zip(padding, lengths, [(n - 1) * gap for n, gap in zip(size, dilation)], stride)
    return [size, stride, dilation, [padding_pair(*axis, odd_first) for axis in axes]]


# Running


def compile_pure(
    fn: Callable[..., Any],
    weights: Weights,
    name: object,
    precision: str,
    varying: Sequence[Collection[int]] = (),
) -> Compiled:
    """`stridewise.compile`, for a function that takes symbols as sizes and closes over nothing that changes.

    Its plans are stored, so the weights and the repr of `name` must determine it. `varying` has each array's
    axes that are expected to vary.
    """
    return Compiled(fn, tune=False, reference=False, precision=precision, pure=Pure(varying, weights, name))


def compile_into(fn: Callable[..., Sequence[Any]], arguments: Sequence[Spec], results: Sequence[Spec]) -> Run:
    """Compiles `fn` for buffers with these shapes, types and strides, which it then uses with no copy."""
    started = time.perf_counter()
    with tracing() as argument:
        nodes = [y.astype(result.dtype).node for y, result in zip(fn(*map(argument, arguments)), results)]
    return native_program(nodes, results, len(arguments), started).run


class TorchPlan(NamedTuple):
    """A tree of traced arrays as one node of PyTorch's autograd: a forward plan and a backward plan."""

    structure: trees.Structure
    passes: ForwardBackward

    @staticmethod
    def of(
        tree: Any,
        specs: Sequence[Spec],
        arrays: Sequence[Host],
        wanted: Sequence[int],
        tune: bool,
        wrap: Callable[[Run], Run],
    ) -> TorchPlan:
        """It runs where `arrays` are. Those at the positions `wanted` get gradients.

        On the CPU each plan runs as `wrap(run)`.
        """
        outputs: list[Traced] = []
        structure = trees.flatten(tree, outputs)
        nodes = [y.node for y in outputs]
        device = device_of({f"input {number}": array for number, array in enumerate(arrays)})
        planner, wrap = Planner(tune, device=device), (lambda run: run) if device else wrap
        return TorchPlan(structure, ForwardBackward.of(nodes, specs, wanted, planner, None, wrap))

    @staticmethod
    def is_tracked(tensor: Any) -> bool:
        return is_tracked(tensor)

    @staticmethod
    def array_of(tensor: Any) -> Host:
        """A tensor as one of `arrays`. A network brings hundreds to each call, so most take a fast path."""
        if tensor.is_cuda:
            return gpu_tensor_view(tensor.resolve_neg() if tensor.is_neg() else tensor, "a tensor")
        if tensor.is_neg() or not is_plain(array := view_tensor(tensor)):
            return as_argument(tensor.detach().resolve_neg(), "a tensor")
        return array

    def run(
        self, arrays: Sequence[Host], tensors: Mapping[int, Any], private: Container[int], finish: Any
    ) -> Any:
        """The tree, as tensors. The arguments are those of `interop.torch_autograd.run`."""
        if self.passes.shared.wanted:
            from .interop import torch_autograd  # It imports torch.

            results = torch_autograd.run(self.passes, arrays, tensors, private, finish)
        else:
            finish(results := list(map(TORCH.wrap, self.passes.forward(arrays, TORCH)[0])))
        return trees.unflatten(self.structure, iter(results))


class TorchInference(NamedTuple):
    """A tree of traced arrays on the CPU, with no gradients, as a plan that keeps its packed weights."""

    structure: trees.Structure
    plan: ParameterPlan
    wrapped: Callable[..., bool]

    @staticmethod
    def of(
        tree: Any, specs: Sequence[Spec], weights: Sequence[int], tune: bool, assumes: bool, wrap: Any
    ) -> TorchInference:
        """See `ParameterPlan.of`. It runs as `wrap(run)`."""
        outputs: list[Traced] = []
        structure = trees.flatten(tree, outputs)
        plan = ParameterPlan.of([y.node for y in outputs], specs, weights, tune, assumes)
        return TorchInference(structure, plan, wrap(Kept.run))

    def run(self, kept: Kept, weights: Parameters, others: Sequence[Host], finish: Any) -> Any:
        """The tree, as tensors, which `finish` also gets. None if it assumes what these weights belie."""
        outputs = self.plan.program.allocate_for(TORCH)
        if not self.wrapped(kept, self.plan, weights, others, outputs):
            return None
        finish(results := list(map(TORCH.wrap, outputs)))
        return trees.unflatten(self.structure, iter(results))


# Profiles and reports


def is_profiling() -> bool:
    return bool(profiling.active)


def step_recorder(name: str, shape: Shape, library: str) -> Callable[[float, float], None]:
    """Gives `record(start, end)`, which adds one call of another library's step to the open profiles."""
    record = profiling.recorder([profiling.StepSummary(name, shape, library, 0, 0)])
    return lambda start, end: record(0, start, end)


# Plain data (`ir/nested.py`), and the disk cache


def remember(key: object, tree: Any) -> None:
    cache.write(cache.plan_key("model", key), encode(tree), cache.PLAN)


def recall(key: object) -> Any:
    """What this package, in any process, has remembered under a key with that repr, or None."""
    data = cache.read(cache.plan_key("model", key), cache.PLAN)
    return data and decode(data)


# The machine and the cache. Only the command uses the CPU back end and the tuning records, so they load late.


def find_device(device: str) -> str | None:
    """The full name of the GPU that "cuda", say, stands for, or None for "cpu". A missing device raises."""
    return found.name if (found := devices.find(device)) else None


def describe_machine() -> tuple[dict[str, str], dict[str, str]]:
    """Facts about the CPU by title, and for each kind of GPU its model or why there is none."""
    from .backends import cpu

    gpus = {}
    for name in vendors.NAMES:
        try:
            status = vendors.default(name).properties.name
        except DeviceError as error:
            status = f"unavailable, as {error}"
        gpus[name] = ". ".join(filter(None, (status, vendors.CAVEATS.get(name))))
    return cpu.describe(), gpus


def compile_for(instruction_set: str | None) -> str:
    """Compiles for that instruction set from now on, even if this CPU lacks it, and returns its name."""
    from .backends.cpu import isa

    isa.assume(instruction_set or isa.current().name)
    return isa.current().name


class CacheState(NamedTuple):
    folder: str
    files: int
    bytes: int
    tuning_records: int
    compiled: int  # Kernels that this process has compiled,
    loaded: int  # and that it has loaded from the folder.


def cache_state() -> CacheState:
    from .runtime import records

    return CacheState(str(cache.folder()), *cache.usage(), records.count(), *cache.counts())


def clear_cache() -> int:
    """Removes the kernels, the plans and the tuning records, and returns how many files that was."""
    from .runtime import records

    return cache.clear() + records.clear()
