"""ONNX Runtime's Python interface, on top of `Session`. These are the names of `import onnxruntime`."""

from stridewise.onnx._interface.binding import IOBinding
from stridewise.onnx._interface.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from stridewise.onnx._interface.process import (
    disable_telemetry_events,
    enable_telemetry_events,
    get_build_info,
    get_version_string,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_global_thread_pool_sizes,
    set_seed,
)
from stridewise.onnx._interface.providers import (
    get_all_providers,
    get_available_providers,
    get_device,
    preload_dlls,
)
from stridewise.onnx._interface.session import InferenceSession, ModelMetadata, NodeArg
from stridewise.onnx._interface.values import OrtValue

__all__ = [  # noqa: RUF022
    "InferenceSession", "ModelMetadata", "NodeArg", "IOBinding", "OrtValue",
    "SessionOptions", "RunOptions", "ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel",
    "get_all_providers", "get_available_providers", "get_device", "preload_dlls",
    "get_build_info", "get_version_string", "set_global_thread_pool_sizes", "set_seed",
    "set_default_logger_severity", "set_default_logger_verbosity",
    "disable_telemetry_events", "enable_telemetry_events",
]  # fmt: skip
