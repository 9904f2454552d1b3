"""ONNX Runtime's interface. A test that takes `ort` runs on the real one too, which holds it to that."""

import inspect
import pickle
import queue
import sys
import textwrap

import numpy as np
import onnx
import pytest
from common import run_python
from onnx_support import model, onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as their_errors

import stridewise as sw
import stridewise.onnx as ours
from stridewise.backends.cpu.runtime import pool
from stridewise.onnx import _execute, _interface
from stridewise.onnx._interface import errors as our_errors

pytestmark = pytest.mark.cpu

CPU = "CPUExecutionProvider"
X, W, INDICES = np.arange(6, dtype=np.float32).reshape(3, 2), np.float32([1, 2]), np.int64([2, 0])
FEED, WANT = {"x": X, "i": INDICES}, [X + W, X[INDICES]]
MODEL = model(
    """(float[n, 2] x, float[2] w, int64[?] i) => (float[n, 2] y, float[?, 2] z) {
        y = Add(x, w)
        z = Gather(x, i)
    }""",
    w=W,
).SerializeToString()
ENDLESS = model("""(float[1] x, bool on) => (float[1] y) {
    y = Loop("", on, x) <body = step (int64 i, bool go, float[1] a) => (bool more, float[1] b) {
        more = Identity(go)
        b = Neg(a)
    }>
}""").SerializeToString()


@pytest.fixture(params=[ours, onnxruntime], ids=["stridewise", "onnxruntime"])
def ort(request):
    return request.param


@pytest.fixture
def errors(ort):
    return our_errors if ort is ours else their_errors


def options_with(ort, **values):
    options = ort.SessionOptions()
    for name, value in values.items():
        setattr(options, name, value)
    return options


def described(arguments):
    return [(x.name, x.type, x.shape) for x in arguments]


def assert_equal(got, want):
    assert len(got) == len(want)
    for y, expected in zip(got, want):
        np.testing.assert_array_equal(y, expected, strict=True)


def public(value):
    return {name for name in dir(value) if not name.startswith("_")}


# Names and defaults


def test_every_name_and_parameter_is_one_of_theirs():
    assert set(_interface.__all__) <= public(onnxruntime)
    assert set(our_errors.__all__) <= public(their_errors)
    for kind in ("InferenceSession", "IOBinding", "OrtValue"):
        for name in public(getattr(ours, kind)):
            mine, theirs = (inspect.signature(getattr(getattr(x, kind), name)) for x in (ours, onnxruntime))
            assert list(mine.parameters) == list(theirs.parameters)[: len(mine.parameters)], name


@pytest.mark.parametrize("name", ["ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel"])
def test_the_enums_have_their_members(name):
    mine, theirs = ({k: int(v) for k, v in getattr(x, name).__members__.items()} for x in (ours, onnxruntime))
    assert theirs.items() <= mine.items()


@pytest.mark.parametrize("kind", ["SessionOptions", "RunOptions"])
def test_the_options_have_their_fields_and_defaults(kind):
    def fields(options):
        values = {name: getattr(options, name) for name in public(options)}
        return {name: getattr(x, "value", x) for name, x in values.items() if not callable(x)}

    assert fields(getattr(ours, kind)()) == fields(getattr(onnxruntime, kind)())


def test_options_keep_entries_and_reject_a_misspelled_name(ort):
    options, run_options = ort.SessionOptions(), ort.RunOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    assert run_options.get_run_config_entry("memory.enable_memory_arena_shrinkage") == "cpu:0"
    assert_equal(ort.InferenceSession(MODEL, options).run(None, FEED, run_options), WANT)
    with pytest.raises(RuntimeError, match="absent"):
        options.get_session_config_entry("absent")
    with pytest.raises(AttributeError, match="intra_op_threads"):
        options.intra_op_threads = 1


def test_the_queries_and_the_logging_calls(ort):
    assert ort.get_device() == "CPU"
    assert ort.get_available_providers()[-1] == ort.get_all_providers()[-1] == CPU
    ort.set_default_logger_severity(4)
    ort.set_default_logger_verbosity(0)
    ort.disable_telemetry_events()
    with pytest.raises(RuntimeError, match="severity"):
        ort.set_default_logger_severity(7)


# Sessions


def test_a_session_describes_itself_and_runs(ort, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(MODEL)
    level, mode = ort.GraphOptimizationLevel.ORT_DISABLE_ALL, ort.ExecutionMode.ORT_PARALLEL
    options = options_with(ort, graph_optimization_level=level, execution_mode=mode, enable_mem_pattern=False)
    providers = [(CPU, {"arena_extend_strategy": "kSameAsRequested"})]
    session = ort.InferenceSession(path, sess_options=options, providers=providers, unheard_of=1)
    floats = "tensor(float)"
    assert described(session.get_inputs()) == [("x", floats, ["n", 2]), ("i", "tensor(int64)", [None])]
    assert described(session.get_outputs()) == [("y", floats, ["n", 2]), ("z", floats, [None, 2])]
    assert described(session.get_overridable_initializers()) == [("w", floats, [2])]
    assert (session.get_providers(), session.get_provider_options()) == ([CPU], {CPU: {}})
    assert session.get_session_options().graph_optimization_level == level
    assert (session._model_path, session.end_profiling()) == (str(path), "")
    assert_equal(session.run([], FEED), WANT)
    assert_equal(session.run(output_names=["z", "y"], input_feed=FEED | {"w": -W}), [X[INDICES], X - W])
    assert_equal(session.run(None, {"x": X.tolist(), "i": ort.OrtValue.ortvalue_from_numpy(INDICES)}), WANT)


@pytest.mark.parametrize("shape", [(), (1,), (2, 3)])
def test_a_scalar_input_takes_any_shape(ort, shape):
    session = ort.InferenceSession(model("(float x) => (float y) {y = Neg(x)}").SerializeToString())
    assert described(session.get_inputs()) == [("x", "tensor(float)", [])]
    assert_equal(session.run(None, {"x": np.ones(shape, np.float32)}), [np.full(shape, -1, np.float32)])


@pytest.mark.parametrize(
    "fields", [{}, {"producer_name": "p", "domain": "d", "doc_string": "é", "model_version": 3}]
)
def test_the_metadata_is_theirs(fields):
    proto = onnx.load_from_string(MODEL)
    proto.MergeFrom(onnx.ModelProto(**fields))
    onnx.helper.set_model_props(proto, {"character": "a\nb"})
    theirs = onnxruntime.InferenceSession(proto.SerializeToString()).get_modelmeta()
    for _ in range(2):  # Parsed, and then from the disk cache.
        mine = ours.InferenceSession(proto.SerializeToString()).get_modelmeta()
        assert vars(mine) == {name: getattr(theirs, name) for name in public(theirs)}


def test_a_provider_that_is_not_available_is_skipped_with_a_warning(ort):
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = ort.InferenceSession(MODEL, None, ["CUDAExecutionProvider", CPU], [{"device_id": 0}, {}])
    assert session.get_providers() == [CPU]
    session.set_providers([CPU])
    assert_equal(session.run(None, FEED), WANT)


@pytest.mark.parametrize("arguments", [([3],), ({CPU},), ([CPU], [{}, {}])])
def test_malformed_providers_are_refused(ort, arguments):
    with pytest.raises(ValueError, match="provider"):
        ort.InferenceSession(MODEL, None, *arguments, enable_fallback=0)


def test_a_bad_file_raises_their_exception(ort, errors, tmp_path):
    with pytest.raises(errors.NoSuchFile, match="absent"):
        ort.InferenceSession(tmp_path / "absent.onnx")
    with pytest.raises(errors.InvalidProtobuf):
        ort.InferenceSession(MODEL[:-9])
    with pytest.raises(errors.InvalidGraph, match="Relu"):
        ort.InferenceSession(model("(float[2] x) => (float[2] y) {y = Relu(x, x)}").SerializeToString())
    with pytest.raises(TypeError, match="int"):
        ort.InferenceSession(3)


@pytest.mark.parametrize("change", [{"x": np.float64(X)}, {"x": X.T}, {"other": X}, {"i": INDICES + 9}])
def test_a_bad_input_raises_their_exception(ort, errors, change):
    with pytest.raises(errors.InvalidArgument):
        ort.InferenceSession(MODEL).run(None, FEED | change)


def test_a_free_dimension_is_overridden(ort, errors):
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("n", 3)
    session = ort.InferenceSession(MODEL, options)
    assert session.get_inputs()[0].shape == session.get_outputs()[0].shape == [3, 2]
    assert_equal(session.run(None, FEED), WANT)
    with pytest.raises(errors.InvalidArgument):
        session.run(None, FEED | {"x": np.tile(X, (2, 1))})


def test_an_initializer_is_overridden_for_that_session_alone(ort):
    for w in (W, -W, 3 * W):
        options, value = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(w)
        options.add_initializer("w", value)
        options.add_initializer("of_another_model", value)
        assert_equal(ort.InferenceSession(MODEL, options).run(["y"], FEED), [X + w])
        assert_equal(ort.InferenceSession(MODEL).run(["y"], FEED), [X + W])


def test_an_initializer_of_another_shape_is_refused():
    options = ours.SessionOptions()
    options.add_initializer("w", ours.OrtValue.ortvalue_from_numpy(X))
    with pytest.raises(our_errors.InvalidArgument, match=r"'w' is float32 of shape \(2,\)"):
        ours.InferenceSession(MODEL, options)


def test_a_seed_repeats_the_random_numbers_of_new_sessions(ort, monkeypatch):
    monkeypatch.setattr(_execute, "default_seed", None)
    source = model("(float[3, 2] x) => (float[3, 2] y) {y = RandomNormalLike(x)}").SerializeToString()

    def draws(seed):
        ort.set_seed(seed)
        session = ort.InferenceSession(source)
        return [session.run(None, {"x": X})[0].tobytes() for _ in range(2)]

    assert draws(1) == draws(1)
    assert len({*draws(1), *draws(2)}) == 4


REFUSED = {
    "register_custom_ops_library": lambda x: x.register_custom_ops_library("libcustom.so"),
    "add_external_initializers": lambda x: x.add_external_initializers([], []),
    "by_denotation": lambda x: x.add_free_dimension_override_by_denotation("DATA_BATCH", 1),
    "optimized_model_filepath": lambda x: setattr(x, "optimized_model_filepath", "out.onnx"),
    "enable_profiling": lambda x: setattr(x, "enable_profiling", True),
    "session.load_model_format": lambda x: x.add_session_config_entry("session.load_model_format", "ORT"),
    "ep.context_enable": lambda x: x.add_session_config_entry("ep.context_enable", "1"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_honoured_is_refused_by_name(name):
    def session():
        REFUSED[name](options := ours.SessionOptions())
        return ours.InferenceSession(MODEL, options)

    with pytest.raises(ours.UnsupportedError, match=name):
        session()


@pytest.mark.parametrize("source", ["model.ort", b"\x14\0\0\0ORTM"])
def test_their_own_format_is_refused_by_name(source):
    with pytest.raises(our_errors.NotImplemented, match=r"\.ort format"):
        ours.InferenceSession(source)


def test_the_real_options_are_not_mistaken_for_ours():
    with pytest.raises(TypeError, match="Stridewise's SessionOptions"):
        ours.InferenceSession(MODEL, onnxruntime.SessionOptions())


def test_a_session_pickles():
    session = ours.InferenceSession(MODEL, options_with(ours, intra_op_num_threads=1))
    assert_equal(pickle.loads(pickle.dumps(session)).run(None, FEED), WANT)


def test_each_session_runs_on_its_own_number_of_threads(monkeypatch):
    teams, current, usual = [], pool.current, sw.get_num_threads()
    monkeypatch.setattr(pool, "current", lambda: teams.append(team := current()) or team)
    counts = {1: 1, 3: 3, 0: usual, -1: usual}
    sessions = {n: ours.InferenceSession(MODEL, options_with(ours, intra_op_num_threads=n)) for n in counts}
    for count in [*counts, *counts]:
        teams.clear()
        assert_equal(sessions[count].run(None, FEED), WANT)
        assert {team.size for team in teams} == {counts[count]}
        assert current().size == usual
    monkeypatch.setenv("ORT_INTRA_OP_NUM_THREADS", "5")
    ours.InferenceSession(MODEL).run(None, FEED)
    assert teams[-1].size == 5


# Runs


def test_terminate_ends_runs_until_it_is_cleared(ort, errors):
    session, options = ort.InferenceSession(MODEL), ort.RunOptions()
    options.terminate = True
    with pytest.raises(errors.Fail, match="terminate flag"):
        session.run(None, FEED, options)
    options.terminate = False
    assert_equal(session.run(None, FEED, options), WANT)


@pytest.mark.skipif(sys.platform != "linux", reason="sets Linux's limits")
@pytest.mark.parametrize(
    ("stop", "error"),
    [("options.terminate = True", "Fail"), ("os.kill(os.getpid(), signal.SIGINT)", "KeyboardInterrupt")],
)
def test_an_endless_loop_can_be_stopped(stop, error):
    code = f"""
    import os, resource, signal, threading
    import stridewise.onnx as ort
    resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    session, options, is_looping = ort.InferenceSession({ENDLESS!r}), ort.RunOptions(), threading.Event()

    class Watched:
        looks = 0
        @property
        def terminate(self):
            self.looks += 1
            if self.looks == 1000:
                is_looping.set()
            return options.terminate

    def stop():
        is_looping.wait()
        {stop}

    threading.Thread(target=stop, daemon=True).start()
    try:
        session.run(None, dict(x=[1.0], on=True), Watched())
    except BaseException as error:
        print(type(error).__name__, *session.run(None, dict(x=[1.0], on=False)))
    """
    assert run_python(code, STRIDEWISE_NUM_THREADS=2, OPENBLAS_NUM_THREADS=1).stdout == f"{error} [1.]\n"


def test_run_async_calls_back_with_the_outputs_or_the_error(ort):
    session, calls = ort.InferenceSession(MODEL, options_with(ort, intra_op_num_threads=2)), queue.Queue()
    session.run_async(None, FEED, lambda *arguments: calls.put(arguments), "mine")
    outputs, *rest = calls.get(timeout=60)
    assert_equal(outputs, WANT)
    assert rest == ["mine", ""]
    beyond = FEED | {"i": 9 * INDICES}
    session.run_async(None, beyond, lambda *arguments: calls.put(arguments), None)
    outputs, _, message = calls.get(timeout=60)
    assert outputs == []
    assert "18" in message


@pytest.mark.parametrize("dtype", "? u1 i1 u2 i2 u4 i4 u8 i8 f2 f4 f8".split())  # noqa: SIM905
def test_a_value_describes_and_shares_its_array(ort, dtype):
    array = np.zeros((3, 2), dtype)
    value, code = ort.OrtValue.ortvalue_from_numpy(array), onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    assert (value.shape(), value.element_type(), value.device_name()) == ([3, 2], code, "cpu")
    assert value.data_type() == f"tensor({onnx.TensorProto.DataType.Name(code).lower()})"
    assert (value.data_ptr(), value.tensor_size_in_bytes()) == (array.ctypes.data, array.nbytes)
    assert (value.is_tensor(), value.is_tensor_sequence(), value.is_sparse_tensor()) == (True, False, False)
    value.update_inplace(X.astype(dtype))
    assert_equal([array, value.numpy(), np.asarray(value)], [X.astype(dtype)] * 3)
    assert ort.OrtValue.ortvalue_from_shape_and_type([4], code).numpy().dtype == dtype


def test_a_value_refuses_another_device_or_size(ort):
    with pytest.raises(RuntimeError):
        ort.OrtValue.ortvalue_from_numpy(X, "cuda", 0)
    with pytest.raises(RuntimeError):
        ort.OrtValue.ortvalue_from_numpy(W.copy()).update_inplace(X)


def test_values_go_in_and_come_out(ort):
    feed = {"x": ort.OrtValue.from_dlpack(X), "i": ort.OrtValue.ortvalue_from_numpy(INDICES)}
    assert_equal([y.numpy() for y in ort.InferenceSession(MODEL).run_with_ort_values(None, feed)], WANT)


def test_a_binding_reads_and_writes_the_callers_memory(ort):
    session, x, y = ort.InferenceSession(MODEL), X.copy(), np.zeros_like(X)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("z")
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
    binding.bind_cpu_input("i", INDICES)
    for _ in range(2):
        x += 1
        session.run_with_iobinding(binding)
        assert_equal([y], [x + W])
        assert_equal(binding.copy_outputs_to_cpu(), [x[INDICES], y])
        assert binding.get_outputs()[1].data_ptr() == y.ctypes.data
    binding.clear_binding_outputs()
    binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(X))
    binding.bind_ortvalue_output("y", value := ort.OrtValue.ortvalue_from_shape_and_type([3, 2], np.float32))
    session.run_with_iobinding(binding)
    assert_equal([value.numpy(), *binding.copy_outputs_to_cpu()], [X + W] * 2)


def test_a_binding_names_what_does_not_fit(ort):
    session = ort.InferenceSession(MODEL)
    binding = session.io_binding()
    with pytest.raises(RuntimeError, match="other"):
        binding.bind_cpu_input("other", X)
    for name, value in FEED.items():
        binding.bind_cpu_input(name, value)
    with pytest.raises(RuntimeError, match="output"):
        session.run_with_iobinding(binding)
    binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(W.copy()))
    with pytest.raises(RuntimeError, match=r"output:? '?y"):
        session.run_with_iobinding(binding)


# Replacing


def run_replaced(before, after):
    code = [before, "import stridewise.onnx; stridewise.onnx.replace_onnxruntime()", after]
    return run_python("import sys\n" + "\n".join(map(textwrap.dedent, code)))


HIDDEN = """
    import importlib.metadata, importlib.util, pathlib, tempfile, atexit, shutil
    site = pathlib.Path(importlib.util.find_spec("onnxruntime").origin).parents[1]
    atexit.register(shutil.rmtree, others := pathlib.Path(tempfile.mkdtemp()))
    for entry in site.iterdir():
        if not entry.name.startswith("onnxruntime"):
            (others / entry.name).symlink_to(entry)
    sys.path[sys.path.index(str(site))] = str(others)
    assert importlib.util.find_spec("onnxruntime") is None
"""


@pytest.mark.parametrize(
    "before", ["", HIDDEN, "sys.modules['onnxruntime'] = None"], ids=["installed", "missing", "barred"]
)
def test_importing_gives_our_interface_whether_or_not_theirs_is_installed(before):
    after = f"""
    import importlib.metadata, importlib.util
    import onnxruntime
    from onnxruntime.capi.onnxruntime_pybind11_state import InvalidProtobuf
    from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
    stridewise.onnx.replace_onnxruntime()
    assert sys.modules["onnxruntime"] is onnxruntime
    assert onnxruntime.InferenceSession is InferenceSession is stridewise.onnx.InferenceSession
    assert onnxruntime.capi._pybind_state.InvalidProtobuf is InvalidProtobuf
    assert importlib.util.find_spec("onnxruntime").name == "onnxruntime"
    assert importlib.metadata.version("onnxruntime") == onnxruntime.__version__
    assert importlib.metadata.version("numpy") == np.__version__
    assert not hasattr(onnxruntime, "SparseTensor")
    print(*InferenceSession({MODEL!r}).run(["y"], dict(x=[[1, 1]], i=[0])))
    assert not any("onnxruntime" in str(getattr(x, "__file__", "")) for x in list(sys.modules.values()))
    """
    done = run_replaced(before, after)
    assert (done.stdout, done.stderr) == ("[[2. 3.]]\n", "")


def test_their_tools_in_python_import_without_their_engine():
    after = """
    from onnxruntime.quantization import quantize_dynamic
    files = [str(getattr(x, "__file__", "")) for x in list(sys.modules.values())]
    print([x for x in files if "onnxruntime" in x and "capi" in x])
    """
    assert run_replaced("", after).stdout == "[]\n"


def test_replacing_after_the_real_one_was_imported_says_so():
    after = "import onnxruntime; print(onnxruntime.InferenceSession is stridewise.onnx.InferenceSession)"
    done = run_replaced("import onnxruntime", after)
    assert done.stdout == "True\n"
    assert "RuntimeWarning: onnxruntime was imported before replace_onnxruntime()" in done.stderr


def test_a_package_that_sets_omp_num_threads_does_not_take_the_cores_away(monkeypatch):
    for name in ("STRIDEWISE_NUM_THREADS", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    after = "import os; os.environ['OMP_NUM_THREADS'] = '1'; print(sw.get_num_threads())"
    assert run_replaced("", after).stdout == run_python("print(sw.get_num_threads())").stdout


def test_nothing_is_replaced_or_loaded_unasked():
    code = """
    import sys
    finders = list(sys.meta_path)
    import stridewise.onnx
    assert "stridewise.onnx._interface" not in sys.modules
    stridewise.onnx.InferenceSession
    print(sys.meta_path == finders, "onnxruntime" in sys.modules)
    """
    assert run_python(code).stdout == "True False\n"
