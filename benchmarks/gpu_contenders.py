"""The calls that the `gpu` suite times. Both sides take torch tensors that are on the GPU already.

Calls are queued back to back, as in a program, and timed by events between them. So a time is the GPU's,
unless the host cannot keep up. Results stay on the GPU until the harness compares them.
"""

import gc
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import memory, networks, operations
from benchmarks.rows import result_and_gradients
from benchmarks.training import RATE
from benchmarks.worker import Call, take_turn

Variant = operations.Variant | memory.Variant

CALLS_IN_A_BURST = 4  # After which the host waits for the GPU, to see whether the turn is over.
# Of each result, at most about this many elements are compared. More would spend the run in pipes.
MOST_COMPARED = 1 << 20


def torch_for(device: str, tf32: bool = False, searches: bool = True) -> tuple[Any, str]:
    """PyTorch, and its name for the device. It `searches` for cuDNN's fastest engines."""
    import torch

    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32
    torch.backends.cudnn.benchmark = searches
    return torch, place_of(device)


def place_of(device: str) -> str:
    return "cpu" if device == "cpu" else "cuda"


def describe(device: str) -> dict[str, str] | None:
    torch, place = torch_for(device)
    if place == "cpu":
        return {"GPU": "none"}
    if not torch.cuda.is_available():
        return None
    toolkit = f"HIP {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return {
        "GPU": torch.cuda.get_device_name(),
        "toolkit": toolkit,
        "cuDNN": str(torch.backends.cudnn.version()),
    }


@dataclass(frozen=True)
class Resident:
    """A tensor that becomes a NumPy array when it is pickled: all its elements, or an even sample."""

    tensor: Any

    def __reduce__(self) -> tuple[Any, ...]:
        flat = self.tensor.detach().reshape(-1)
        # An odd step meets every channel and column, unless it divides their number.
        return np.asarray, (flat[:: len(flat) // MOST_COMPARED | 1].cpu().numpy(),)


@dataclass(frozen=True)
class Queued:
    """Work that nobody waits for, with a clock of its own.

    Whenever the harness moves on, it gives back its idle memory: all contenders' would not fit one GPU.
    """

    work: Callable[[], Any]
    device: str

    def __call__(self) -> tuple[Resident, ...]:
        import torch

        results = self.work()
        torch.cuda.empty_cache()
        return tuple(map(Resident, results if isinstance(results, tuple) else [results]))

    def take_turn(self, seconds: float) -> list[float]:
        import torch

        if self.device == "cpu":
            return take_turn(self.work, seconds)
        self._burst()
        times, deadline = [], time.perf_counter() + seconds
        while not times or time.perf_counter() < deadline:
            times += self._burst()
        torch.cuda.empty_cache()
        return times

    def _burst(self) -> list[float]:
        """The first call is not timed, since it starts on an idle GPU."""
        import torch

        events = [torch.cuda.Event(enable_timing=True) for _ in range(CALLS_IN_A_BURST + 1)]
        for event in events:
            self.work()
            event.record()
        events[-1].synchronize()
        return [start.elapsed_time(end) / 1e3 for start, end in pairwise(events)]


def on_device(arrays: Sequence[np.ndarray], device: str) -> list[Any]:
    """They keep their memory order."""
    import torch

    return [torch.from_numpy(array).to(place_of(device)) for array in arrays]


def tensors_of(variant: Variant, device: str) -> tuple[list[Any], Any]:
    """The arguments, and dy if the row has gradients. A convolution's are drawn on the GPU, being large."""
    import torch

    if isinstance(variant, operations.Variant):
        c, layout, place = variant.convolution, variant.layout, place_of(device)
        draw = partial(torch.randn, generator=torch.Generator(place).manual_seed(0), device=place)
        x, w, dy = (
            draw([shape[axis] for axis in layout.to_memory_order]).permute(layout.from_memory_order)
            for shape in (c.x_shape, c.w_shape, c.y_shape)
        )
        return [x, w], dy if variant.gradients else None
    is_chain, dy = isinstance(variant.operation, memory.Chain), variant.dy()
    arrays = on_device([variant.x(), *(variant.operation.operands() if is_chain else [])], device)
    return arrays, None if dy is None else on_device([dy], device)[0]


def our_operation(variant: Variant, device: str, tune: bool, threads: int) -> Call:
    """With gradients it is compiled: outside `compile` a gradient waits for the GPU."""
    import stridewise as sw

    (tensors, dy), is_chain = tensors_of(variant, device), False
    if isinstance(variant, operations.Variant):
        convolution, algorithm = variant.convolution, "fastest" if tune else "auto"
        function = partial(
            getattr(sw, convolution.function_name), **convolution.arguments, algorithm=algorithm
        )
    elif is_chain := isinstance(variant.operation, memory.Chain):
        function = memory.Chain.formula(sw.sigmoid)
    else:
        function = memory.our_function(variant.operation)
    if dy is not None:
        function, tensors = partial(result_and_gradients, function), [dy, *tensors]
    return Queued(partial(sw.compile(function) if is_chain or dy is not None else function, *tensors), device)


def pytorch_operation(variant: Variant, device: str, tf32: bool, threads: int) -> Call:
    (torch, _), (tensors, dy) = torch_for(device, tf32), tensors_of(variant, device)
    if isinstance(variant, operations.Variant):
        convolution = variant.convolution
        name = f"{convolution.function_name}{convolution.rank}d"
        function = partial(getattr(torch.nn.functional, name), **convolution.arguments)
    elif isinstance(operation := variant.operation, memory.Chain):
        torch.compiler.reset()
        function = torch.compile(memory.Chain.formula(torch.sigmoid), dynamic=False)
    else:
        function = partial(getattr(torch.nn.functional, operation.pytorch_name), **operation.arguments)
    if dy is None:
        return Queued(partial(function, *tensors), device)
    tensors = [tensor.requires_grad_() for tensor in tensors]

    def forward_and_backward() -> tuple[Any, ...]:
        y = function(*tensors)
        return y, *torch.autograd.grad(y, tensors, dy)

    return Queued(forward_and_backward, device)


def batch_of(size: int, device: str) -> list[Any]:
    return on_device([networks.images(size), np.random.default_rng(1).integers(1000, size=size)], device)


def our_step(name: str, weights: Path | str, batch: int, device: str, tune: bool) -> Callable[[], Any]:
    """Forward, backward and SGD as one plan. It gives the loss and the head's gradient, to be compared."""
    import stridewise as sw
    import stridewise.models

    model = stridewise.models.load(name, weights=str(weights))
    trees = [dict(zip(tree, on_device([*tree.values()], device))) for tree in (model.params, model.state)]
    data, head = batch_of(batch, device), "fc.weight" if "fc.weight" in model.params else "classifier.weight"

    def loss(params: Any, state: Any, images: Any, labels: Any) -> Any:
        logits, state = model.apply(params, state, images, train=True)
        return sw.cross_entropy(logits, labels), state

    @sw.compile(tune=tune)
    def update(params: Any, *others: Any) -> Any:
        (value, state), gradients = sw.value_and_grad(loss, has_aux=True)(params, *others)
        params = sw.tree_map(lambda weight, gradient: weight - RATE * gradient, params, gradients)
        return (params, state), (value, gradients[head])

    def step() -> Any:
        trees[:], compared = update(*trees, *data)
        return compared

    return step


def our_training(name: str, weights: Path, batch: int, device: str, tune: bool, threads: int) -> Call:
    return Queued(our_step(name, weights, batch, device, tune), device)


def pytorch_training(
    name: str,
    weights: Path,
    batch: int,
    device: str,
    layout: str,
    tf32: bool,
    backend: str | None,
    threads: int,
) -> Call:
    torch, place = torch_for(device, tf32)
    memory_format = getattr(torch, layout)
    network = networks.load(name, weights).train().to(place, memory_format=memory_format)
    optimizer, (images, labels) = torch.optim.SGD(network.parameters(), RATE), batch_of(batch, device)
    if backend == "stridewise":  # Its entry point exists only where the package is installed.
        from stridewise.torch import backend
    torch.compiler.reset()
    run = torch.compile(network, backend=backend) if backend else network

    def step() -> Any:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(run(images.contiguous(memory_format=memory_format)), labels)
        loss.backward()
        optimizer.step()
        return loss, network.get_classifier().weight.grad

    return Queued(step, device)


def peak_bytes(call: Call) -> int:
    """The most that torch's allocator, which serves both sides, has handed out during a warm call."""
    import torch

    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated()
