"""The options of a session and of a run.

Most steer ONNX Runtime's own optimiser, allocator or log. Those are kept, and have no effect.
"""

from __future__ import annotations

import operator
import os
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NoReturn

import numpy as np

from stridewise import frontend
from stridewise.onnx._interface.errors import InvalidArgument, refusal
from stridewise.onnx._interface.values import OrtValue

NO_ORT_FORMAT = "it reads only ONNX files, so load the one that this was converted from"
_NO_FILE = "it writes no model, and keeps its plans in its own cache"
_NO_PROFILE = "use `with stridewise.profile()` around the runs"

# The entries that promise something, each with the values that turn it off, and why it is refused.
_REFUSED_ENTRIES = {
    "session.load_model_format": (("", "ONNX"), NO_ORT_FORMAT),
    "session.optimized_model_filepath": (("",), _NO_FILE),
    "session.compile_only": (("", "0"), _NO_FILE),
    "ep.context_enable": (("", "0"), _NO_FILE),
    "session.enable_profiling": (("", "0"), _NO_PROFILE),
    "session.collect_node_memory_stats_to_file": (("",), _NO_PROFILE),
    "session.disable_cpu_ep_fallback": (("", "0"), "the CPU is its only provider"),
    "session.intra_op_thread_affinities": (("",), "sessions share threads, so set the process's affinity"),
}


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


@dataclass(slots=True, eq=False)  # With slots, a misspelled option raises.
class _Options:
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    _entries: dict[str, str] = field(default_factory=dict)

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"these {type(self).__name__} have no entry {key!r}")
        return self._entries[key]


@dataclass(slots=True, eq=False)
class RunOptions(_Options):
    """While `terminate` is true, the runs that were given these options end with an error."""

    terminate: bool = False
    only_execute_path_to_fetches: bool = False

    def add_run_config_entry(self, key: str, value: str, /) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str, /) -> str:
        return self._entry(key)

    def add_active_adapter(self, adapter: object, /) -> NoReturn:
        raise refusal("add_active_adapter", "feed the adapter's weights as inputs")


@dataclass(slots=True, eq=False)
class SessionOptions(_Options):
    """`intra_op_num_threads` is the threads of the session's runs. With 0 the process's count holds."""

    intra_op_num_threads: int = 0
    use_per_session_threads: bool = True
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    optimized_model_filepath: str = ""
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    _lengths: dict[str, int] = field(default_factory=dict)
    _initializers: dict[str, np.ndarray] = field(default_factory=dict)

    def add_session_config_entry(self, key: str, value: str, /) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str, /) -> str:
        return self._entry(key)

    def add_free_dimension_override_by_name(self, name: str, length: int, /) -> None:
        if operator.index(length) < 0:
            raise InvalidArgument(f"the axis {name!r} cannot have the negative length {length}")
        self._lengths[name] = operator.index(length)

    def add_initializer(self, name: str, value: OrtValue, /) -> None:
        """The value is copied as a session is made."""
        if not isinstance(value, OrtValue):
            raise TypeError(f"add_initializer takes an OrtValue, not {type(value).__name__}")
        self._initializers[name] = value.numpy()

    def has_providers(self) -> bool:
        return False

    def add_free_dimension_override_by_denotation(self, denotation: str, length: int, /) -> NoReturn:
        raise refusal("add_free_dimension_override_by_denotation", "override the axis by its name")

    def add_external_initializers(self, names: object, values: object, /) -> NoReturn:
        raise refusal("add_external_initializers", "keep the data beside the model, and load that by path")

    def register_custom_ops_library(self, path: str, /) -> NoReturn:
        raise refusal(f"register_custom_ops_library({path!r})", "such operators run only in ONNX Runtime")


def check_honoured(options: SessionOptions) -> None:
    if options.optimized_model_filepath:
        raise refusal("optimized_model_filepath", _NO_FILE)
    if options.enable_profiling:
        raise refusal("enable_profiling", _NO_PROFILE)
    for key, (off, reason) in _REFUSED_ENTRIES.items():
        if (value := options._entries.get(key, "")) not in off:
            raise refusal(f"{key} = {value!r}", reason)


def threads_of(options: SessionOptions) -> int:
    """0 stands for the process's count."""
    count = options.intra_op_num_threads
    if not count and (text := os.environ.get("ORT_INTRA_OP_NUM_THREADS", "").strip()):
        if not text.isdecimal():
            raise ValueError(f"ORT_INTRA_OP_NUM_THREADS={text} must be a whole number")
        count = int(text)
    return frontend.checked_threads(count) if count > 0 and options.use_per_session_threads else 0
