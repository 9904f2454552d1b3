"""A graph's forward and backward plans as one node of PyTorch's autograd. It is imported at first need.

The backward pass reads saved inputs again. PyTorch raises if one has been edited in place, but an edit
through `.data` or NumPy escapes it. For an operand of a convolution or a matrix product, PyTorch's own
operations then use the new values, and so do ours. From any other input we recompute results that PyTorch
would have stored, so its checksum must be what it was. On a GPU, where a comparison would have to be waited
for, the backward pass reads a copy instead.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, Protocol

import torch

from ..ir.devices import DeviceArray
from ..ir.node import Host
from .arrays import as_argument, gpu_tensor_view
from .torch import TORCH


class Plans(Protocol):
    """What is needed of `autodiff/forward_backward.py`, which describes each member."""

    saved: list[int]
    recomputed_from: set[int]
    has_gradient: list[bool]

    def forward(self, arrays: Any, kind: Any, apart: bool, /) -> tuple[list[Host], list[Host], Any]: ...
    def residuals_in(self, block: Any, /) -> list[Host]: ...
    def backward(self, kept: Any, cotangents: Any, kind: Any, spent: Any, /) -> dict[int, Host]: ...
    def derivative(self, saved: Any, cotangents: Any, wanted: Any, /) -> tuple[list[int], Plans]: ...
    def watch(self, array: Host, /) -> Callable[[Host], bool]: ...


def run(
    plans: Plans,
    arrays: Sequence[Host],
    tensors: Mapping[int, torch.Tensor],
    private: Container[int] = (),
    finish: Callable[[Sequence[torch.Tensor]], None] | None = None,
) -> list[torch.Tensor]:
    """The outputs. `tensors` holds, by position, the tensors that some of `arrays` show.

    Those at the positions `private` are out of the user's reach, and need no checksum. `finish` gets the
    outputs even where this does not return, as when a checkpoint stops recomputing at its last saved tensor.
    """
    outputs = _Stridewise.apply(plans, arrays, private, finish, list(tensors), *tensors.values())  # type: ignore[no-untyped-call]
    return list(outputs)


class _Stridewise(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        plans: Plans,
        arrays: Sequence[Host],
        private: Container[int],
        finish: Callable[[Sequence[torch.Tensor]], None] | None,
        positions: list[int],
        *tensors: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        context.has_hooks = _has_hooks()
        results, residuals, memory = plans.forward(arrays, TORCH, context.has_hooks)
        context.saves_block = isinstance(memory, DeviceArray)
        if context.saves_block:
            residuals, memory = [memory], None
        elif memory is not None and context.has_hooks:
            # Hooks may compress the large ones, and a small one must not then keep the whole block alive.
            residuals, memory = [x.copy(order="K") if x.nbytes < 1 << 20 else x for x in residuals], None
        outputs, given = tuple(map(TORCH.wrap, results)), dict(zip(positions, tensors))
        # Under autocast PyTorch saves converted copies of all operands.
        checked = plans.saved if _is_autocast(tensors) else plans.recomputed_from
        saved, context.checksums, context.copied = [], {}, []
        for number, position in enumerate(plans.saved):
            if (tensor := given.get(position)) is None:  # Nobody would notice an edit to another array.
                tensor = _own_copy(arrays[position])
            elif tensor.is_inference():  # It has no version, so PyTorch refuses to save it.
                tensor = tensor.clone()
            elif position in checked and position not in private and tensor.is_cuda:
                context.copied.append(number)
            elif position in checked and position not in private:
                storage = weakref.ref(tensor.untyped_storage())
                context.checksums[number] = plans.watch(arrays[position]), storage
            saved.append(tensor)
        copies = _copies([saved[number] for number in context.copied])
        context.save_for_backward(*saved, *map(TORCH.wrap, residuals), *copies)
        context.mark_non_differentiable(*(y for y, has in zip(outputs, plans.has_gradient) if not has))
        context.set_materialize_grads(False)
        context.plans, context.positions, context.is_spent = plans, positions, False
        context.memory = None if memory is None else weakref.ref(memory)
        if finish:
            finish(outputs)
        return outputs

    # Where a function under torch.compile calls `backward()`, Dynamo would go on to trace our own Python.
    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(context: Any, *given: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        plans: Plans = context.plans
        cotangents = [dy if has else None for dy, has in zip(given, plans.has_gradient)]
        saved = list(context.saved_tensors)
        copies = {number: saved.pop() for number in reversed(context.copied)}
        kept = [_read(copies.get(number, tensor)) for number, tensor in enumerate(saved)]
        if context.saves_block:
            kept += plans.residuals_in(kept.pop())
        _check_unchanged(context, saved, kept)
        if torch.is_grad_enabled():  # As under create_graph=True, which needs the inputs themselves.
            for number in copies:
                if not plans.watch(kept[number])(_read(saved[number])):
                    raise _modified(kept[number])
            gradients = _recorded(plans, saved[: len(plans.saved)], cotangents)
        else:
            arrays = plans.backward(kept, _read_some(cotangents), TORCH, _spend(context))
            gradients = {position: TORCH.wrap(array) for position, array in arrays.items()}
        return None, None, None, None, None, *map(gradients.get, context.positions)


def _check_unchanged(context: Any, saved: Sequence[torch.Tensor], arrays: Sequence[Host]) -> None:
    for number, (is_unchanged, storage) in context.checksums.items():
        is_hooks_copy = context.has_hooks and saved[number].untyped_storage() is not storage()
        if not is_hooks_copy and not is_unchanged(arrays[number]):
            raise _modified(arrays[number])


def _modified(array: Host) -> RuntimeError:
    return RuntimeError(
        f"a tensor of shape {array.shape} that the gradient needs has been modified by an inplace operation, "
        "through .data or NumPy: pass a clone, or edit it after the backward pass"
    )


def _is_autocast(tensors: Sequence[torch.Tensor]) -> bool:
    return torch.is_autocast_enabled("cuda" if any(tensor.is_cuda for tensor in tensors) else "cpu")


def _copies(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """On a GPU, in a few launches for all."""
    copies = list(map(torch.empty_like, tensors))
    if copies:
        torch._foreach_copy_(copies, tensors)
    return copies


def _own_copy(array: Any) -> torch.Tensor:
    """On a GPU it shows a tensor, since the arrays of one call have one owner."""
    if isinstance(array, DeviceArray):
        return _copies([array.memory.holder.detach()])[0]
    copy: torch.Tensor = TORCH.wrap(array.copy(order="K"))
    return copy


def _has_hooks() -> bool:
    """Whether saved tensors go through the user's hooks, if this PyTorch tells."""
    top = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    return top is not None and top(True) is not None


def _spend(context: Any) -> Host | None:
    """The residuals' memory, unless PyTorch has been told to keep them for another backward pass."""
    if context.is_spent:
        raise RuntimeError(
            "a backward pass that was cut short has used up the saved arrays: run the forward pass again"
        )
    keeps_graph = getattr(torch._C._autograd, "_get_current_graph_task_keep_graph", lambda: True)
    if context.memory is None or keeps_graph():
        return None
    memory: Host | None = context.memory()
    context.is_spent = memory is not None
    return memory


def _recorded(
    plans: Plans, saved: Sequence[torch.Tensor], cotangents: Sequence[torch.Tensor | None]
) -> dict[int, torch.Tensor]:
    """The gradients, as another node of the autograd graph."""
    tensors = dict(enumerate([*saved, *(dy for dy in cotangents if dy is not None)]))
    arrays = list(map(_read, tensors.values()))
    wanted = tuple(position for position, tensor in tensors.items() if tensor.requires_grad)
    positions, derivative = plans.derivative(arrays[: len(saved)], _read_some(cotangents), wanted)
    return dict(zip(positions, run(derivative, arrays, tensors))) if positions else {}


def _read(tensor: torch.Tensor) -> Host:
    """PyTorch's own gradients may be sparse, have their negation pending, or be zeros with no memory."""
    if getattr(tensor, "_is_zerotensor", bool)():
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if tensor.is_cuda and tensor.layout is torch.strided and not tensor.is_neg():
        return gpu_tensor_view(tensor, "a tensor of the backward pass")
    return as_argument(tensor.detach().to_dense().resolve_neg(), "a tensor of the backward pass")


def _read_some(tensors: Sequence[torch.Tensor | None]) -> list[Host | None]:
    return [None if tensor is None else _read(tensor) for tensor in tensors]
