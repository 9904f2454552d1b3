"""ONNX Runtime's queries and settings for the whole process."""

import operator

import stridewise as sw
from stridewise.onnx import _execute


def get_version_string() -> str:
    """The release of ONNX Runtime whose interface this follows."""
    return "1.32.0"


def get_build_info() -> str:
    return f"Stridewise {sw.__version__}, standing in for ONNX Runtime {get_version_string()}"


def set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    if intra_op_num_threads > 0:
        sw.set_num_threads(intra_op_num_threads)


def set_seed(seed: int, /) -> None:
    """For the random operators that have no seed of their own, in the sessions that first run after this."""
    _execute.default_seed = operator.index(seed)


def set_default_logger_severity(severity: int, /) -> None:
    """Stridewise writes no log, at any severity."""
    if severity not in range(5):
        raise RuntimeError(f"a severity is from 0, for verbose, to 4, for fatal, not {severity!r}")


def set_default_logger_verbosity(verbosity: int, /) -> None:
    """Stridewise writes no log, at any verbosity."""


def disable_telemetry_events() -> None:
    """Stridewise has no telemetry."""


def enable_telemetry_events() -> None:
    """Stridewise has no telemetry, and this starts none."""
