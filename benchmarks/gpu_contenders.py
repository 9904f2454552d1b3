"""The calls that the `gpu` suite times. Both sides take torch tensors that are on the GPU already.

A call ends when the GPU has finished, and its results stay there until the harness compares them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import memory, networks, operations
from benchmarks.rows import result_and_gradients
from benchmarks.training import RATE
from benchmarks.worker import Call, Contender

Variant = operations.Variant | memory.Variant


def strict_torch(device: str, searches: bool = True) -> tuple[Any, str]:
    """PyTorch with no TF32, and its name for the device. It `searches` for cuDNN's fastest engines."""
    import torch

    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark = searches
    return torch, "cpu" if device == "cpu" else "cuda"


def describe(device: str) -> dict[str, str] | None:
    torch, place = strict_torch(device)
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
    """A tensor that becomes a NumPy array when it is pickled."""

    tensor: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self.tensor.detach().cpu().numpy(),)


def finished(work: Callable[[], Any], device: str) -> Call:
    torch, place = strict_torch(device)

    def call() -> tuple[Resident, ...]:
        results = work()
        if place == "cuda":
            torch.cuda.synchronize()
        return tuple(map(Resident, results if isinstance(results, tuple) else [results]))

    return call


def on_device(arrays: Sequence[np.ndarray], device: str) -> list[Any]:
    """They keep their memory order."""
    torch, place = strict_torch(device)
    return [torch.from_numpy(array).to(place) for array in arrays]


def arrays_of(variant: Variant) -> tuple[list[np.ndarray], np.ndarray | None]:
    """The arguments, and dy if the row has gradients."""
    if isinstance(variant, operations.Variant):
        x, w, dy = variant.arrays()
        return [x, variant.layout.lay_out(w)], dy if variant.gradients else None
    is_chain = isinstance(variant.operation, memory.Chain)
    return [variant.x(), *(variant.operation.operands() if is_chain else [])], variant.dy()


def our_operation(variant: Variant, device: str, tune: bool, threads: int) -> Call:
    import stridewise as sw

    (arrays, dy), is_compiled = arrays_of(variant), False
    if isinstance(variant, operations.Variant):
        convolution, algorithm = variant.convolution, "fastest" if tune else "auto"
        function = partial(
            getattr(sw, convolution.function_name), **convolution.arguments, algorithm=algorithm
        )
    elif is_compiled := isinstance(variant.operation, memory.Chain):
        function = memory.Chain.formula(sw.sigmoid)
    else:
        function = memory.our_function(variant.operation)
    if dy is not None:
        function, arrays = partial(result_and_gradients, function), [dy, *arrays]
    return finished(
        partial(sw.compile(function) if is_compiled else function, *on_device(arrays, device)), device
    )


def pytorch_operation(variant: Variant, device: str, threads: int) -> Call:
    (torch, _), (arrays, dy) = strict_torch(device), arrays_of(variant)
    if isinstance(variant, operations.Variant):
        convolution = variant.convolution
        name = f"{convolution.function_name}{convolution.rank}d"
        function = partial(getattr(torch.nn.functional, name), **convolution.arguments)
    elif isinstance(operation := variant.operation, memory.Chain):
        torch.compiler.reset()
        function = torch.compile(memory.Chain.formula(torch.sigmoid), dynamic=False)
    else:
        function = partial(getattr(torch.nn.functional, operation.pytorch_name), **operation.arguments)
    tensors = [tensor.requires_grad_(dy is not None) for tensor in on_device(arrays, device)]
    if dy is None:
        return finished(partial(function, *tensors), device)
    (cotangent,) = on_device([dy], device)

    def forward_and_backward() -> tuple[Any, ...]:
        y = function(*tensors)
        return y, *torch.autograd.grad(y, tensors, cotangent)

    return finished(forward_and_backward, device)


def batch_of(size: int, device: str) -> list[Any]:
    return on_device([networks.images(size), np.random.default_rng(1).integers(1000, size=size)], device)


def our_training(name: str, weights: Path, batch: int, device: str, tune: bool, threads: int) -> Call:
    """Forward, backward and SGD as one plan. The loss and the head's gradient are compared."""
    import stridewise as sw
    import stridewise.models

    model = stridewise.models.load(name, weights=str(weights))
    trees = [dict(zip(tree, on_device([*tree.values()], device))) for tree in (model.params, model.state)]
    data = batch_of(batch, device)

    def loss(params: Any, state: Any, images: Any, labels: Any) -> Any:
        logits, state = model.apply(params, state, images, train=True)
        return sw.cross_entropy(logits, labels), state

    @sw.compile(tune=tune)
    def update(params: Any, *others: Any) -> Any:
        (value, state), gradients = sw.value_and_grad(loss, has_aux=True)(params, *others)
        params = sw.tree_map(lambda weight, gradient: weight - RATE * gradient, params, gradients)
        return (params, state), (value, gradients["classifier.weight"])

    def step() -> Any:
        trees[:], compared = update(*trees, *data)
        return compared

    return finished(step, device)


def pytorch_training(name: str, weights: Path, batch: int, device: str, layout: str, threads: int) -> Call:
    torch, place = strict_torch(device)
    memory_format = getattr(torch, layout)
    network = networks.load(name, weights).train().to(place, memory_format=memory_format)
    optimizer, (images, labels) = torch.optim.SGD(network.parameters(), RATE), batch_of(batch, device)

    def step() -> Any:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(
            network(images.contiguous(memory_format=memory_format)), labels
        )
        loss.backward()
        optimizer.step()
        return loss, network.get_classifier().weight.grad

    return finished(step, device)


def peak_bytes(contender: Contender) -> int:
    """The most that torch's allocator, which serves both sides, holds during a warm step."""
    import torch

    step = contender(1)
    step()
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated()
