"""The ways to run a network inside PyTorch, which the suites of inference and training share."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from benchmarks.harness import OURS

if TYPE_CHECKING:
    import torch


class Setup(NamedTuple):
    backend: str | None  # Of torch.compile. None is eager mode.
    layout: str

    def prepare(self, network: "torch.nn.Module", threads: int) -> Callable[["torch.Tensor"], "torch.Tensor"]:
        """Lays the network out, and gives its call on images that are channels-first."""
        import torch

        torch.set_num_threads(threads)
        layout = getattr(torch, self.layout)
        network.to(memory_format=layout)
        run = torch.compile(network, backend=self.backend) if self.backend else network
        return lambda images: run(images.contiguous(memory_format=layout))


# Ours gets the network as timm makes it. Which layout suits eager PyTorch depends on the network, so that
# enters once in each.
EAGER = {"pytorch": Setup(None, "contiguous_format"), "pytorch-last": Setup(None, "channels_last")}
SETUPS = {OURS: Setup("stridewise", "contiguous_format"), **EAGER}
