"""RNN, LSTM and GRU, against ONNX Runtime, PyTorch and the NumPy reference."""

import numpy as np
import pytest
from common import assert_matches_reference, laid_out, normal, pick, run_python
from onnx_support import assert_matches_oracle, assert_same_outputs, floats, load, model, oracle
from recurrent_layers import CELLS, layer

import stridewise as sw
from stridewise.backends.gpu.recurrence import schedule as gpu_schedule
from stridewise.frontend import recurrence
from stridewise.ops import recurrence as composition

KINDS = {
    "lstm": ("LSTM", {}),
    "gru": ("GRU", {"linear_before_reset": 1}),
    "gru in two stages": ("GRU", {}),
    "rnn": ("RNN", {}),
}
DIRECTIONS = ("forward", "reverse", "bidirectional")
OPTIONAL = ("b", "lengths", "h0", "c0", "p")
TERMS = 16  # A gate sums a few terms of size 1, and ONNX Runtime's activations err by a few roundings.


def arrays_for(rng, kind, steps, batch, hidden, direction="bidirectional", optional=OPTIONAL):
    gates, directions = {"lstm": 4, "rnn": 1}.get(kind, 3), 1 + (direction == "bidirectional")
    arrays = {
        "x": floats(rng, steps, batch, 5),
        "w": floats(rng, directions, gates * hidden, 5) / 3,
        "r": floats(rng, directions, gates * hidden, hidden) / (2 * hidden**0.5),
        "b": floats(rng, directions, 2 * gates * hidden) / 3,
        "lengths": rng.integers(steps + 1, size=batch).astype(np.int32),
        "h0": floats(rng, directions, batch, hidden),
    }
    if kind == "lstm":
        arrays |= {"c0": floats(rng, directions, batch, hidden), "p": floats(rng, directions, 3 * hidden) / 3}
    return {name: x for name, x in arrays.items() if name in optional or name not in OPTIONAL}


def model_of(kind, arrays, direction="bidirectional", fed=("x", "lengths", "h0", "c0"), **attributes):
    """The model and its feed. The arrays that are not `fed` are its weights."""
    operator, own = KINDS[kind]
    attributes |= own | {"direction": f'"{direction}"', "hidden_size": arrays["r"].shape[2]}
    feed, outputs = {name: arrays[name] for name in fed if name in arrays}, "yhc"[: 2 + (kind == "lstm")]
    types = {"float16": "float16", "float32": "float", "float64": "double", "int32": "int32"}
    inputs = ", ".join(name if name in arrays else "" for name in ("x", "w", "r", *OPTIONAL)).rstrip(", ")
    graph = f"""({", ".join(f"{types[x.dtype.name]}[] {name}" for name, x in feed.items())})
        => ({", ".join(f"{types[arrays['x'].dtype.name]}[] {name}" for name in outputs)}) {{
        {", ".join(outputs)} = {operator}<{", ".join(f"{k} = {v}" for k, v in attributes.items())}>({inputs})
    }}"""
    return model(graph, **{name: x for name, x in arrays.items() if name not in feed}), feed


def outputs_of(proto, feed):
    return load(proto).run(None, feed)


@pytest.mark.kernels
@pytest.mark.draws(6)
@pytest.mark.parametrize("kind", KINDS)
def test_random_layers(rng, kind):
    direction, optional = pick(rng, *DIRECTIONS), [name for name in OPTIONAL if rng.integers(3)]
    sizes = pick(rng, 2, 3, 8), pick(rng, 1, 2, 3, 4, 5, 10), pick(rng, 1, 7, 16, 33, 48, 70)
    arrays = arrays_for(rng, kind, *sizes, direction, optional)
    proto, feed = model_of(
        kind, arrays, direction, [name for name in arrays if name == "x" or rng.integers(2)]
    )
    ours = outputs_of(proto, {name: laid_out(rng, x) for name, x in feed.items()})
    assert_same_outputs(ours, oracle(proto).run(None, feed), TERMS)


OPTIONS = [
    ("lstm", {"clip": 0.4, "input_forget": 1}),
    ("gru in two stages", {"clip": 0.4}),
    ("rnn", {"clip": 0.4, "activations": '["Relu", "Sigmoid"]'}),
    ("lstm", {"activations": '["HardSigmoid", "Elu", "Softsign", "Sigmoid", "LeakyRelu", "Softplus"]'}),
    (
        "gru",
        {
            "activations": '["ScaledTanh", "ThresholdedRelu", "Sigmoid", "Affine"]',
            "activation_alpha": [0.9, 0.25, 0.5],
            "activation_beta": [0.7, 0.1],
        },
    ),
]


@pytest.mark.kernels
@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize(("kind", "options"), OPTIONS)
def test_activations_clips_and_coupled_gates(rng, kind, options, steps):
    proto, feed = model_of(kind, arrays_for(rng, kind, steps, 3, 9), **options)
    assert_matches_oracle(proto, TERMS, **feed)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activations": '["Tanh", "Swish"]'}, "'swish' is none of"),
        ({"activations": '["Tanh"]'}, "1 activations for each direction"),
        ({"clip": -1.0}, "clip must be positive"),
    ],
)
def test_wrong_options_are_refused(rng, options, message):
    with pytest.raises(ValueError, match=message):
        outputs_of(*model_of("rnn", arrays_for(rng, "rnn", 2, 3, 4), **options))


@pytest.mark.parametrize("optional", [(), OPTIONAL], ids=["bare", "full"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_lone_step_needs_no_loop(rng, kind, optional):
    proto, feed = model_of(kind, arrays_for(rng, kind, 1, 6, 9, optional=optional))
    assert not {"lstm", "gru", "rnn"} & set(assert_matches_oracle(proto, TERMS, **feed))


@pytest.mark.parametrize("kind", KINDS)
def test_thousands_of_steps_are_one_loop(rng, kind):
    proto, feed = model_of(kind, arrays_for(rng, kind, 5625, 1, 16, optional=["b"]))
    names = assert_matches_oracle(proto, 2 * TERMS, **feed)
    assert names.count(CELLS[kind].name) == 1
    proto, feed = model_of(kind, arrays_for(rng, kind, 25, 1, 16, optional=["b"]))
    assert len(names) == len(assert_matches_oracle(proto, 2 * TERMS, **feed))


@pytest.mark.parametrize("optional", [(), OPTIONAL], ids=["bare", "full"])
@pytest.mark.parametrize(("kind", "direction"), list(zip(KINDS, 2 * DIRECTIONS[::-1])))
def test_a_sequence_that_is_cut_into_several_loops_gives_the_same_bits(
    rng, monkeypatch, forget_plans, kind, direction, optional
):
    proto, feed = model_of(kind, arrays_for(rng, kind, 11, 6, 7, direction, optional), direction)
    whole = outputs_of(proto, feed)
    forget_plans()
    monkeypatch.setattr(composition, "_MOST_WEIGHT_READS", 4 * composition._LEAST_WEIGHTS)
    with sw.profile() as profile:
        np.testing.assert_equal(outputs_of(proto, feed), whole)
    assert [step.name for step in profile.steps].count(CELLS[kind].name) == 4


@pytest.mark.parametrize("steps", [1, 4])
@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_the_batch_may_come_first(rng, kind, steps):
    arrays = arrays_for(rng, kind, steps, 3, 7)
    proto, feed = model_of(kind, arrays)
    y, *last = oracle(proto).run(None, feed)
    swapped = {name: x.swapaxes(0, 1) if name in ("x", "h0", "c0") else x for name, x in arrays.items()}
    expected = [y.transpose(2, 0, 1, 3), *(part.swapaxes(0, 1) for part in last)]
    assert_same_outputs(outputs_of(*model_of(kind, swapped, layout=1)), expected, TERMS)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@pytest.mark.parametrize(("kind", "order"), [("lstm", [0, 2, 3, 1]), ("gru", [1, 0, 2])])
def test_other_types_against_pytorch(rng, kind, order, dtype):
    torch = pytest.importorskip("torch")
    arrays = {name: x.astype(dtype) for name, x in arrays_for(rng, kind, 9, 5, 11, optional=["b"]).items()}
    module = getattr(torch.nn, KINDS[kind][0])(5, 11, bidirectional=True).double().requires_grad_(False)
    for d, parameters in enumerate(module.all_weights):
        for parameter, x in zip(parameters, (arrays["w"][d], arrays["r"][d], *np.split(arrays["b"][d], 2))):
            parameter.copy_(torch.from_numpy(np.concatenate(np.array(np.split(x, len(order)))[order])))
    y, last = module(torch.from_numpy(arrays["x"]).double())
    expected = [y.reshape(9, 5, 2, 11).swapaxes(1, 2), *(last if kind == "lstm" else [last])]
    ours = outputs_of(*model_of(kind, arrays))
    assert_same_outputs(
        ours, [x.numpy().astype(dtype) for x in expected], 1 if dtype is np.float16 else TERMS
    )


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("cell", CELLS)
def test_kernels_match_the_reference_at_lengths_in_and_out_of_range(rng, cell, dtype):
    assert_matches_reference(
        layer(CELLS[cell], 37, [4, -3, 0, 2**31 - 1, 1, 3]), normal(rng, (4, 6, 3), dtype)
    )


@pytest.mark.kernels
def test_a_wide_layer_sums_in_blocks(rng, monkeypatch):
    """On a GPU its state also passes through shared memory in several turns."""
    monkeypatch.setattr(gpu_schedule, "_SHARED_BYTES", 2048)
    assert_matches_reference(layer(CELLS["gru"], 1040), normal(rng, (3, 1, 3)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_nan_stays_in_its_sequence_and_padding_is_not_read(rng, kind):
    arrays = arrays_for(rng, kind, 5, 3, 7) | {"lengths": np.int32([5, 2, 5])}
    clean, *_ = outputs_of(*model_of(kind, arrays))
    arrays["x"][2, :2] = np.nan
    clean[2:, 0, 0] = clean[:3, 1, 0] = np.nan
    np.testing.assert_array_equal(outputs_of(*model_of(kind, arrays))[0], clean)


def test_a_layer_of_constants_is_folded(rng):
    proto, feed = model_of("lstm", arrays_for(rng, "lstm", 4, 3, 7), fed=())
    assert "lstm" not in assert_matches_oracle(proto, TERMS, **feed)


@pytest.mark.parametrize("name", ["w", "r", *OPTIONAL])
def test_an_input_of_the_wrong_shape_is_refused(rng, name):
    arrays = arrays_for(rng, "lstm", 2, 3, 4)
    with pytest.raises(sw.ShapeError, match="must have shape"):
        outputs_of(*model_of("lstm", arrays | {name: arrays[name][:1]}))


def test_the_loop_has_no_gradient():
    def loss(x):
        r = x.constant(np.ones((1, 3, 1), np.float32))
        return recurrence(CELLS["gru"], x, r, None, [None], [], 1)[0].sum()

    with pytest.raises(NotImplementedError, match="gru has no gradient"):
        sw.grad(loss)(np.ones((2, 1, 1, 3), np.float32))


@pytest.mark.cpu
def test_signals_are_heard_during_one_long_sequence():
    """Time is the process's own CPU time. It leaves after 1.5 s, of a call that takes several times that."""
    code = """
    import os, signal, time
    from stridewise.frontend import Lstm, recurrence
    x, r = np.broadcast_to(np.ones(4096, "f4"), (20000, 1, 1, 4096)), np.zeros((1, 4096, 1024), "f4")
    run = sw.compile(lambda x, r: recurrence(Lstm(), x, r, None, [None] * 2, [], 1)[1])
    run.explain(x, r)
    heard = [time.process_time()]
    def listen(*_):
        heard.append(time.process_time())
        if heard[-1] - heard[0] > 1.5:
            print(np.diff(heard).max(), flush=True)
            os._exit(0)
    signal.signal(signal.SIGALRM, listen)
    signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
    run(x, r)
    """
    assert float(run_python(code).stdout.split()[-1]) < 1
