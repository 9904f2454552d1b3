"""`InferenceSession`: a `Session` with ONNX Runtime's arguments, descriptions and exceptions."""

from __future__ import annotations

import copy
import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import stridewise as sw
from stridewise.frontend import call_threads
from stridewise.onnx._graph import Port
from stridewise.onnx._interface.binding import IOBinding
from stridewise.onnx._interface.errors import AT_LOAD, AT_RUN, refusal, translated
from stridewise.onnx._interface.options import (
    NO_ORT_FORMAT,
    RunOptions,
    SessionOptions,
    check_honoured,
    threads_of,
)
from stridewise.onnx._interface.overrides import with_initializers, with_lengths
from stridewise.onnx._interface.providers import CPU, ProviderOptions, Providers, check_providers
from stridewise.onnx._interface.values import OrtValue
from stridewise.onnx._session import Session, load

if TYPE_CHECKING:
    from concurrent.futures import Executor

Source = str | os.PathLike[str] | bytes


@dataclass(frozen=True)
class NodeArg:
    """An input or output. A length that is left open is a name or None, and an open rank gives `[]`."""

    name: str
    type: str | None
    shape: list[int | str | None]


@dataclass
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """A model that runs on the CPU, called as ONNX Runtime's class of this name is.

    `size_limit` is that of `load`. As in ONNX Runtime, unknown keywords are passed over.
    """

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: ProviderOptions | None = None,
        *,
        size_limit: int | None = None,
        **kwargs: Any,
    ) -> None:
        options = SessionOptions() if sess_options is None else sess_options
        if not isinstance(options, SessionOptions):
            raise TypeError(f"sess_options must be Stridewise's SessionOptions, not {type(options)}")
        if int(kwargs.get("read_config_from_model", 0)):
            raise refusal("read_config_from_model", "set the SessionOptions yourself")
        check_honoured(options)
        check_providers(providers, provider_options)
        self._threads = threads_of(options)
        self._session = _load(path_or_bytes, options, size_limit)
        # ONNX Runtime has these too, and packages read them.
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._sess_options = options
        self._providers, self._provider_options = [CPU], {CPU: dict[str, str]()}

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The outputs of those names, or all for None, as new NumPy arrays."""
        should_stop: Callable[[], bool] = bool if run_options is None else lambda: run_options.terminate
        token = call_threads.set(self._threads)
        try:
            return self._session._run(output_names, input_feed, should_stop)
        except tuple(AT_RUN) as error:
            raise translated(error, AT_RUN) from error
        finally:
            call_threads.reset(token)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        feed = {name: value._value for name, value in input_dict_ort_values.items()}
        return list(map(OrtValue, self.run(output_names, feed, run_options)))

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Another thread runs, and then calls `callback(outputs, user_data, the error's message or "")`."""

        def work(feed: Mapping[str, Any]) -> None:
            try:
                outputs, message = self.run(output_names, feed, run_options), ""
            except Exception as error:
                outputs, message = [], str(error) or repr(error)
            try:
                callback(outputs, user_data, message)
            except Exception:  # No caller is there to catch it.
                sys.excepthook(*sys.exc_info())

        _background(os.getpid()).submit(work, dict(input_feed))

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        iobinding._run(functools.partial(self.run, run_options=run_options))

    def get_inputs(self) -> list[NodeArg]:
        return list(map(_described, self._session.get_inputs()))

    def get_outputs(self) -> list[NodeArg]:
        return list(map(_described, self._session.get_outputs()))

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default."""
        model = self._session._model
        return [_described(port) for name, port in model.inputs.items() if name in model.graph.constants]

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata(**copy.deepcopy(dict(self._session._model.metadata)))

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return self._providers

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider_options

    def set_providers(
        self, providers: Providers | None = None, provider_options: ProviderOptions | None = None
    ) -> None:
        check_providers(providers, provider_options)

    def enable_fallback(self) -> None:
        """With one provider there is none to fall back on."""

    def disable_fallback(self) -> None:
        """With one provider there is none to fall back on."""

    def end_profiling(self) -> str:
        """The name of the profile's file, which is empty when profiling is off."""
        return ""


def _load(source: Source, options: SessionOptions, size_limit: int | None) -> Session:
    is_path = isinstance(source, str | os.PathLike)
    if str(source).endswith(".ort") if is_path else isinstance(source, bytes) and source[4:8] == b"ORTM":
        raise refusal("a model in the .ort format", NO_ORT_FORMAT)
    try:
        session = load(source, size_limit=size_limit)
    except tuple(AT_LOAD) as error:
        raise translated(error, AT_LOAD) from error
    model = with_lengths(session._model, options._lengths)
    if options._initializers:  # The file no longer determines the weights, nor the stored plans.
        return Session(with_initializers(model, options._initializers), "cpu")
    return Session(model, "cpu", session._weights)


def _described(port: Port) -> NodeArg:
    return NodeArg(port.name, port.type, list(port.shape or ()))


@functools.cache
def _background(process: int) -> Executor:
    """The threads of `run_async`. A forked child has none of its parent's, so each process has its own."""
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(sw.get_num_threads(), "stridewise-run-async")
