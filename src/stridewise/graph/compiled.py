"""`compile`: traces a function once for each class of sizes, and runs its plan from then on."""

from __future__ import annotations

import contextlib
import functools
import inspect
import time
import types
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, overload

import numpy as np

from ..autodiff.forward_backward import Planner
from ..autodiff.stages import Stages
from ..backends import forks
from ..errors import DTypeError, TracingError
from ..interop.arrays import as_argument, is_plain, kind_of
from ..interop.kind import ArrayKind, wrap_result
from ..interop.tracked import Tensors, outside_dynamo
from ..ir.budget import check_budget, is_budget_tight
from ..ir.devices import Device, device_of
from ..ir.node import Argument, Host, Spec, apply
from ..runtime.program import Program, ReferenceProgram, native_program, result_spec
from ..runtime.size_classes import PlanCache, SizeClasses, Store
from ..trace import tracing, trees
from ..trace.capture import Captures
from ..trace.precision import checked_precision, in_precision, with_precision
from ..trace.tracing import Trace, Traced
from .gradients import Gradient
from .retracing import History, TracedCall, users_stacklevel
from .shortcuts import Shortcuts
from .wrapper import Wrapper

if TYPE_CHECKING:
    from ..runtime.plan_store import Weights

_STATIC = (int, str, type(None), np.integer, np.bool_, np.dtype, type, types.FunctionType, Gradient)

# How many different values, or shapes, of one argument earn a warning.
_MANY_VALUES, _MANY_SHAPES = 8, 32


class _Static(NamedTuple):
    type: type
    value: Any


class Size(int):
    """An argument that a pure function gets as a symbol, so that a new value is not traced again."""


class _Call(NamedTuple):
    """The leaves of a call's arguments. A key is `float`, a `_Static`, a `Size` or an array's layout."""

    structure: trees.Structure
    keys: tuple[Any, ...]
    arrays: list[Host]
    kind: ArrayKind | None
    tensors: Tensors

    @property
    def specs(self) -> list[Spec]:
        return list(map(Spec.of, self.arrays))


class _Entry(NamedTuple):
    program: Program | Stages
    structure: trees.Structure
    leaves: list[int | _Static]  # For an array, its position among the program's results.

    def tree_of(self, results: Sequence[Any]) -> Any:
        leaves = [results[i] if isinstance(i, int) else i.value for i in self.leaves]
        return trees.unflatten(self.structure, iter(leaves))


@dataclass(frozen=True)
class _Tracer:
    """A function with arguments that have no values."""

    fn: Callable[..., Any]
    structure: trees.Structure
    keys: tuple[Any, ...]
    specs: tuple[Spec, ...]
    device: Device | None
    is_pure: bool
    is_tracked: bool = False  # By another library's autograd, which may ask for the gradient of a result.

    def __call__(self, captures: Captures) -> TracedCall:
        """In `h = pad(x); return h, conv(h, w)`, the gradient of `h` needs a graph that shows who reads it.

        Tracing merges equal work, and lets the convolution skip the padding. So once the results are known,
        the function runs again with a marker on each. That can renumber the later ones, for another run.
        """
        traced, results = self._run(captures, set())
        if not self.is_tracked or len(results) < 2:
            return traced
        for _ in range(len(results) + 1):
            traced, results = self._run(captures, marked := results)
            if results == marked:
                return traced
        raise TracingError("the function does other work each time that it runs on the same arguments")

    def _run(self, captures: Captures, marked: set[int]) -> tuple[TracedCall, set[int]]:
        """Also gives the serial numbers of the results that are not constant."""
        trace = Trace(captures, self.device, any(spec.shape for spec in self.specs), marked)
        trace.specialises, specs = not self.is_pure, iter(self.specs)
        traced = (
            k.value if isinstance(k, _Static) else trace.argument(next(specs), k is float) for k in self.keys
        )
        args, kwargs = trees.unflatten(self.structure, traced)
        returned: list[Any] = []
        outputs: list[Traced] = []
        leaves: list[int | _Static] = []
        with trace.running():
            structure = trees.flatten(self.fn(*args, **kwargs), returned)
            for leaf in returned:
                if isinstance(leaf, (*_STATIC, float)):
                    leaves.append(_Static(type(leaf), leaf))
                else:
                    leaves.append(len(outputs))
                    outputs.append(trace.array(leaf, "a result"))
        serials = {y.serial for y in outputs if not y.node.is_constant}
        return TracedCall(trace, [y.node for y in outputs], (structure, leaves)), serials


class Pure(NamedTuple):
    """A front end's promise that its function takes symbols, and closes over nothing that can change."""

    varying: Sequence[Collection[int]] = ()  # For each array, the axes that are expected to vary.
    weights: Weights | None = None  # If it has some, its plans are stored,
    name: object = None  # under these weights and this name's repr.

    def store(self, precision: str) -> Store | None:
        if self.weights is None:
            return None
        with forks.postponed:
            from ..runtime.plan_store import PlanStore
        return PlanStore(self.name, self.weights, precision, lambda entry: entry.program.load())


class Explanation(str):
    """Text that shows as it is at the interactive prompt too."""

    __repr__ = str.__str__


class _Method(NamedTuple):
    """Keeps its instance alive, as a bound method does."""

    instance: object
    compiled: Compiled

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.compiled(*args, **kwargs)

    def explain(self, *args: Any, **kwargs: Any) -> Explanation:
        text: Explanation = self.compiled.explain(*args, **kwargs)
        return text

    def __reduce__(self) -> tuple[Any, ...]:
        self.compiled._history.check()
        return getattr, (self.instance, self.compiled.__name__)


class Compiled(Wrapper):
    """A function that runs as fused native steps. See `compile`."""

    def __init__(
        self,
        fn: Callable[..., Any],
        tune: bool,
        reference: bool,
        precision: str = "float32",
        pure: Pure | None = None,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"compile takes a function, not {type(fn).__name__}")
        super().__init__(fn)
        self._tune, self._reference, self._pure = tune, reference, pure
        self._precision = checked_precision(precision)
        self._history = History(getattr(fn, "__name__", "the function"), pure is not None)
        self._bound: dict[int, Compiled] = {}
        self._entries = PlanCache[_Entry]()
        self._classes = SizeClasses[_Entry](pure and pure.store(precision))
        self._shortcuts = Shortcuts[_Entry](counts_memory=True)
        self._seen: defaultdict[str, set[Any]] | None = None if pure else defaultdict(set)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        """As a method, it is compiled for each instance, whose arrays are then its constants."""
        if instance is None:
            return self
        if (bound := self._bound.get(id(instance))) is None:
            # Held here and weakly, so that copying or pickling the instance never meets it.
            reference, fn = weakref.ref(instance), self._fn
            method = functools.wraps(fn)(lambda *args, **kwargs: fn(reference(), *args, **kwargs))
            method.__signature__ = inspect.signature(types.MethodType(fn, instance))  # type: ignore[attr-defined]
            bound = self._bound[id(instance)] = Compiled(method, self._tune, self._reference, self._precision)
            weakref.finalize(instance, self._bound.pop, id(instance), None)
        return _Method(instance, bound)

    def __reduce__(self) -> str | tuple[Any, ...]:
        self._history.check()
        return self._reduced("compiled", self._tune, self._reference, self._precision)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return outside_dynamo(self._call)(args, kwargs)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_nested = tracing.current.get() is not None
        if self._shortcuts.forms and not is_nested:
            given: list[Any] = []
            self._history.captures.check()
            if found := self._shortcuts.run(trees.flatten((args, kwargs), given), given):
                return found[1].tree_of(found[0])
        call = self._read(args, kwargs)
        if call is None or (is_nested and self._history.closes_over_traced(self._tracer(call, call.specs))):
            # It is then just more of the enclosing graph. As ever, its arguments and results are its own.
            self._history.check()
            args, kwargs = _own_arrays((args, kwargs))
            trace = tracing.current.get()
            with trace.keeping_symbols() if trace and self._pure else contextlib.nullcontext():
                return _own_arrays(in_precision(self._precision, self._fn, *args, **kwargs))
        program = (entry := self._entry(call)).program
        self._history.captures.check()
        if isinstance(program, Stages):
            results = program.run(call.tensors, call.arrays)
        else:
            check_budget(program.nbytes, "its buffers and results")
            results = program.allocate_for(call.kind)
            program.run(call.arrays, results)
            results = list(map(call.kind.wrap if call.kind else wrap_result, results))
            if program.device and not is_nested:
                trees.flatten((args, kwargs), given := [])
                positions = [i for i, key in enumerate(call.keys) if key is float or type(key) is tuple]
                self._shortcuts.note(call.structure, given, positions, call.arrays, program, entry)
        return entry.tree_of(results)

    def explain(self, *args: Any, **kwargs: Any) -> Explanation:
        """Prints the steps that a call with these arguments runs, and returns that text."""
        print(text := Explanation(self.steps_text(*args, **kwargs)))
        return text

    def steps_text(self, *args: Any, **kwargs: Any) -> str:
        call = self._read(args, kwargs)
        if call is None:
            raise TypeError("explain takes real arrays, not traced ones: call it outside compile")
        return self._entry(call).program.explain()

    def _read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
        leaves: list[Any] = []
        structure = trees.flatten((args, kwargs), leaves)
        keys: list[Any] = []
        arrays: list[Host] = []
        kind, tensors = None, Tensors()
        for leaf in leaves:
            if is_plain(leaf):
                keys.append((leaf.shape, leaf.strides, leaf.dtype))
                arrays.append(leaf)
            elif isinstance(leaf, Traced):
                return None
            elif type(leaf) is Size:
                keys.append(leaf)
            elif isinstance(leaf, _STATIC):
                keys.append(_Static(type(leaf), leaf))
            elif isinstance(leaf, (float, np.floating)):
                keys.append(float)
                arrays.append(np.array(leaf, np.float64))
            else:
                leaf = tensors.note(len(arrays), leaf)
                try:
                    array = as_argument(leaf, "an argument")
                except DTypeError:  # Finding its name is slow, so it is done only now.
                    array = as_argument(leaf, self._names(structure)[len(keys)])
                keys.append((array.shape, array.strides, array.dtype, array.device))
                arrays.append(array)
                kind = kind or kind_of(leaf)
        return _Call(structure, tuple(keys), arrays, kind, tensors)

    def _entry(self, call: _Call) -> _Entry:
        key = call.structure, call.keys, call.tensors.wanted
        if entry := self._entries.get(key):
            return entry
        if is_budget_tight():  # Each entry holds the tables for its sizes.
            self._entries.clear()
            self._shortcuts.forms.clear()
        return self._entries.keep(key, self._new_entry(call))

    def _new_entry(self, call: _Call) -> _Entry:
        if self._reference:
            return self._trace(call, call.specs)
        # Of an array's key, all that stays is its device.
        keys = (key[3:] if type(key) is tuple else Size if type(key) is Size else key for key in call.keys)
        kind, varying = (call.structure, *keys, call.tensors.wanted), self._pure.varying if self._pure else ()
        plan, sizes = functools.partial(self._trace, call), [int(n) for n in call.keys if type(n) is Size]
        return self._classes.for_arrays(kind, call.specs, plan, varying, sizes)

    def _trace(self, call: _Call, arguments: Sequence[Spec], *sizes: int) -> _Entry:
        started, left = time.perf_counter(), iter(sizes)
        call = call._replace(
            keys=tuple(_Static(int, next(left)) if type(k) is Size else k for k in call.keys)
        )
        fixed = call.structure, *(key for key in call.keys if isinstance(key, _Static))
        trace, outputs, (structure, leaves) = self._history.trace(self._tracer(call, arguments), fixed)
        self._notice_retracing(call, trace.has_shown_shape)
        sources = [apply(Argument(position, spec)) for position, spec in enumerate(arguments)]
        outputs = with_precision(outputs, sources, self._precision)
        if wanted := call.tensors.wanted:
            stages = Stages.of(outputs, arguments, wanted, Planner(self._tune, self._reference, trace.device))
            return _Entry(stages, structure, leaves)
        specs = list(map(result_spec, outputs))
        if self._reference:
            return _Entry(ReferenceProgram(outputs, specs, trace.device), structure, leaves)
        program = native_program(outputs, specs, len(call.arrays), started, self._tune, trace.device)
        return _Entry(program, structure, leaves)

    def _tracer(self, call: _Call, specs: Sequence[Spec]) -> _Tracer:
        keys = zip(self._names(call.structure), call.keys)
        names = (name for name, key in keys if not isinstance(key, _Static))
        device = device_of({f"`{name}`": array for name, array in zip(names, call.arrays)})
        is_pure, is_tracked = self._pure is not None, bool(call.tensors.wanted)
        return _Tracer(self._fn, call.structure, call.keys, tuple(specs), device, is_pure, is_tracked)

    def _names(self, structure: Any) -> list[str]:
        """What the user calls each leaf of the arguments."""
        (_, _, positional), (_, keywords, named) = structure[2]
        try:
            parameters = list(inspect.signature(self._fn).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        roots = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD][: len(positional)]
        roots += [f"argument {i}" for i in range(len(roots), len(positional))]
        return [
            path
            for root, tree in zip([*roots, *keywords], positional + named)
            for path in trees.paths(tree, root)
        ]

    def _notice_retracing(self, call: _Call, reads_shapes: bool) -> None:
        if (seen := self._seen) is None:
            return
        for name, key in zip(self._names(call.structure), call.keys):
            if (is_static := isinstance(key, _Static)) or reads_shapes:
                seen[name].add(key)
            if len(seen[name]) >= (_MANY_VALUES if is_static else _MANY_SHAPES):
                self._seen = None
                cause, remedy = (
                    ("values", "pass it as a 0-d array or a float, which are read afresh on every call")
                    if is_static
                    else (
                        "shapes or layouts",
                        "reading a `shape` or `len` ties a trace to it, so use -1 in a reshape",
                    )
                )
                function = getattr(self, "__name__", "a compiled function")
                message = f"{function} has been traced for {len(seen[name])} {cause} of `{name}`: {remedy}"
                warnings.warn(message, RuntimeWarning, stacklevel=users_stacklevel())
                return


def _own_arrays(tree: Any) -> Any:
    leaves: list[Any] = []
    structure = trees.flatten(tree, leaves)
    return trees.unflatten(structure, (x.copy() if isinstance(x, Traced) else x for x in leaves))


@overload
def compile(
    fn: Callable[..., Any], *, tune: bool = False, reference: bool = False, precision: str = "float32"
) -> Compiled: ...
@overload
def compile(
    *, tune: bool = False, reference: bool = False, precision: str = "float32"
) -> Callable[[Callable[..., Any]], Compiled]: ...
def compile(
    fn: Callable[..., Any] | None = None,
    *,
    tune: bool = False,
    reference: bool = False,
    precision: str = "float32",
) -> Any:
    """Traces `fn`, fuses its operations and runs them in one native call. It also works as a decorator.

    Arguments and results may be nested dicts, lists and tuples. Arrays and floats are read afresh on every
    call; ints, bools, strings and None are fixed, and a new value traces `fn` again. One trace serves many
    sizes, unless `fn` reads them.
    Arrays that `fn` closes over are copied at first use, and later edits to them are not seen. Where one
    would be, as through `w * 2` in a new trace, the call raises RuntimeError.

    With `tune=True` each convolution that names no algorithm takes the fastest.
    With `reference=True` the same graph runs through the plain NumPy formulas.
    With `precision="bfloat16"`, convolutions and matrix products round their float32 factors to bfloat16
    wherever the device multiplies those faster. Their sums, and all other work, stay in float32.
    """
    wrap = functools.partial(Compiled, tune=tune, reference=reference, precision=checked_precision(precision))
    return wrap if fn is None else wrap(fn)
