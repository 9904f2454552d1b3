"""What the passes and the runtime ask of a back end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import field
from typing import Any, Protocol

from .dots import Dot
from .layout import Strides
from .node import Host, Node, Primitive
from .plan import Plan


class Algorithm(Primitive):
    """A back end's way to compute a primitive, on inputs that are laid out and packed as it likes.

    It is a step's main op, and says what may be fused with it. Strides are given broadcast to the shape of
    the first input for a prologue, and to that of the result for an epilogue.
    """

    foldable = False
    # Lowering sets it on a reduction that it has cut to fit another algorithm's tasks. Fusion then puts the
    # reduction into that algorithm's step, if its input is computed there.
    fuses_into: Algorithm | None = field(default=None, kw_only=True)

    @property
    def name(self) -> str:
        """What a profile calls the algorithm."""
        raise NotImplementedError

    def takes_prologue(self, node: Node, operations: Sequence[str], operands: Sequence[Strides]) -> bool:
        """Whether computing its first input as it is loaded beats storing that input first."""
        return False

    def repeats_prologue(self, node: Node) -> bool:
        """Whether at this size so many tasks would compute the same prologue that it is better stored."""
        return False

    def takes_epilogue(self, node: Node, operands: Sequence[Strides]) -> bool:
        """Whether it can read such operands where it stores its result."""
        return False

    def takes_producers(self, node: Node, chain: Sequence[Node]) -> bool:
        """Whether its tasks can run the steps of those algorithms, in that order, to make its first input."""
        return False

    def iteration_space(self, node: Node) -> object | None:
        """For a reduction: a value that is equal for those that can share one loop over their input."""
        return None


class Executable(Protocol):
    """A plan with its kernels. Any number of threads may run it at once."""

    def run(self, arrays: tuple[Any, ...]) -> None:
        """`arrays` holds the plan's arguments and then its results, with just the specs planned for."""

    def run_timed(self, arrays: tuple[Any, ...], record: Callable[[int, float, float], None]) -> None:
        """Also calls `record(step number, start, end)`, with times on the `perf_counter` clock."""


class Backend(Protocol):
    has_float64: bool
    memory_bytes: int
    prefers_fused_attention: bool  # To the products and the softmax that a graph spells out.
    joined_argument_bytes: int  # The most for elementwise steps and reductions that share a launch, or 0.

    def identity(self) -> str:
        """Differs between devices on which different algorithms may be the fastest."""

    def target(self, is_narrow: bool) -> object:
        """All that its plans depend on. A stored plan serves any device with an equal one.

        Only a plan that `is_narrow` is expected to have a use for widening dot products.
        """

    def algorithms(self, node: Node) -> list[str]:
        """The names of those that can run a convolution or one of its gradients. The last is "reference"."""

    def gains_by(self, node: Node, dot: Dot) -> bool:
        """Whether a float32 contraction would run sooner with that widening dot product.

        Every back end can also run `INT16` in a forward convolution or a product, at whatever speed.
        """

    def lower(self, node: Node, keep_order: bool) -> Node:
        """A node that is neither elementwise nor a view nor empty, in terms of algorithms.

        With `keep_order`, a result in another memory order than the first input's would be copied back.
        """

    def link(self, plan: Plan) -> Any:
        """Compiles its kernels. Gives plain data (`nested.py`) that names them, and may hold symbols."""

    def load(self, linked: Any, constants: Sequence[Host]) -> Executable:
        """What `link` gave and the plan's constants, with numbers and arrays for the symbols.

        Raises LookupError if it was linked by another process, and a kernel has left the cache since.
        """

    def trial(self, plan: Plan, arrays: tuple[Host, ...]) -> Callable[[], float | None]:
        """A run of the plan on arrays like these, for timing. It returns when the work is done.

        A device with a clock of its own gives the seconds that it took.
        """

    def kernel_counts(self) -> tuple[int, int]:
        """How many kernels this process has compiled, and how many it has loaded from the disk cache."""
