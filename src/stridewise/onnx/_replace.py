"""Makes `import onnxruntime` give our interface."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, NoReturn

import stridewise as sw
from stridewise.onnx import _interface
from stridewise.onnx._interface import errors

_NAME = "onnxruntime"
_PUBLIC = {name: getattr(_interface, name) for name in _interface.__all__}
_NATIVE = _PUBLIC | {name: getattr(errors, name) for name in errors.__all__}
_MODULES: dict[str, dict[str, Any]] = {
    _NAME: _PUBLIC | {"__version__": _interface.get_version_string(), "__all__": _interface.__all__},
    f"{_NAME}.capi": {},
    f"{_NAME}.capi.onnxruntime_pybind11_state": _NATIVE,
    f"{_NAME}.capi._pybind_state": _NATIVE,
    f"{_NAME}.capi.onnxruntime_inference_collection": _PUBLIC | {"Session": _interface.InferenceSession},
}


def install() -> None:
    if _Finder in sys.meta_path:
        return
    if sys.modules.get(_NAME) is not None:
        warnings.warn(
            "onnxruntime was imported before replace_onnxruntime(), and the modules that imported it "
            "still run the real one: call replace_onnxruntime() before importing them",
            RuntimeWarning,
            stacklevel=3,
        )
    for name in [name for name in sys.modules if name.partition(".")[0] == _NAME]:
        del sys.modules[name]
    sys.meta_path.insert(0, _Finder)
    for name in _MODULES:  # Packages reach the submodules as attributes, without importing them.
        __import__(name)
    # This settles the count before a package sets OMP_NUM_THREADS, which ONNX Runtime would not heed.
    sw.get_num_threads()


class _Finder:
    """Finds and loads the modules, and describes their distribution to `importlib.metadata`."""

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _MODULES:
            return None
        loader: Any = cls
        spec = ModuleSpec(name, loader, origin=_interface.__file__, is_package=name.count(".") < 2)
        spec.has_location = True
        if name == _NAME and (real := PathFinder.find_spec(name)):
            # Its tools in Python, such as `quantization`, stay importable. Its engine lies in `capi`.
            spec.submodule_search_locations = real.submodule_search_locations or []
        return spec

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        def missing(name: str) -> NoReturn:
            raise AttributeError(f"Stridewise stands in for {module.__name__}, and has no {name!r}")

        vars(module).update(_MODULES[module.__name__], __getattr__=missing)

    @staticmethod
    def find_distributions(context: Any = None) -> Iterator[Any]:
        """Only when asked by name, so that lists of what is installed stay true."""
        from importlib import metadata
        from pathlib import Path

        class Distribution(metadata.Distribution):
            def read_text(self, filename: str) -> str | None:
                text = f"Metadata-Version: 2.1\nName: {_NAME}\nVersion: {_interface.get_version_string()}\n"
                return f"{text}Summary: {_interface.get_build_info()}\n" if filename == "METADATA" else None

            def locate_file(self, path: Any) -> Any:
                return Path(_interface.__file__).parent / path

        if (getattr(context, "name", None) or "").lower() == _NAME:
            yield Distribution()
