"""Execution providers, as in ONNX Runtime's build for the CPU.

Many packages ask for every provider that is listed. So listing a GPU would choose it unasked.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

CPU = "CPUExecutionProvider"

Providers = Sequence[str | tuple[str, Mapping[Any, Any]]]
ProviderOptions = Sequence[Mapping[Any, Any]]


def get_available_providers() -> list[str]:
    return [CPU]


def get_all_providers() -> list[str]:
    return [CPU]


def get_device() -> str:
    return "CPU"


def preload_dlls(
    cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None
) -> None:
    """The CPU needs no library, so there is nothing to load."""


def check_providers(providers: Providers | None, options: ProviderOptions | None) -> None:
    """Warns of each that is skipped. The CPU's own options only steer ONNX Runtime's allocator."""
    if providers is None:
        return
    if isinstance(providers, str) or not isinstance(providers, Sequence):
        raise ValueError(f"providers must be a list, such as [{CPU!r}], not {providers!r}")
    if options is not None and len(options) != len(providers):
        raise ValueError(f"there are {len(providers)} providers, and provider_options for {len(options)}")
    for provider in providers:
        match provider:
            case str(name) | (str(name), Mapping()):
                if name != CPU:
                    message = f"{name} is not available in Stridewise, so the session runs on {CPU}"
                    warnings.warn(message, stacklevel=3)
            case _:
                raise ValueError(f"a provider is a name, or a name and a dict of options, not {provider!r}")


def check_device(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise RuntimeError(f"values cannot lie on {device_type!r}, since the only provider is {CPU}")
