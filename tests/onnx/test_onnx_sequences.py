"""Sequences and optionals, against ONNX Runtime."""

import numpy as np
import pytest
from onnx_support import floats, load, model, oracle

from stridewise.onnx import ModelError
from stridewise.onnx._limits import bytes_in
from stridewise.onnx._sequence import TensorSequence


def assert_same(proto, **feed):
    def described(value):
        is_tensor = isinstance(value, np.ndarray)
        return (
            (value.dtype, value.shape, value.tolist()) if is_tensor else value and list(map(described, value))
        )

    assert described(load(proto).run(None, feed)) == described(oracle(proto).run(None, feed))


@pytest.mark.parametrize("place", [0, 1, -1, -2])
def test_editing_a_sequence_leaves_it_as_it_was(rng, place):
    graph = """(seq(float[n]) s, float[2] x, int64 i) =>
        (seq(float[n]) a, seq(float[n]) b, seq(float[n]) c, seq(float[n]) d,
         seq(float[n]) same, float[n] y, int64 count) {
        minus = Neg(x)
        a = SequenceInsert(s, minus, i)
        b = SequenceInsert(s, x)
        c = SequenceErase(s, i)
        d = SequenceErase(s)
        same = Identity(s)
        picked = SequenceAt(s, i)
        y = Relu(picked)
        count = SequenceLength(a)
    }"""
    assert_same(model(graph), s=[floats(rng, 3), floats(rng, 1)], x=floats(rng, 2), i=np.array(place))


@pytest.mark.parametrize(
    ("split", "join"),
    [
        ("(x)", "axis = 1"),
        ("<axis = -1, keepdims = 0> (x)", "axis = -1, new_axis = 1"),
        ("<axis = 1> (x, two)", "axis = 1"),
        ("<axis = 1> (x, uneven)", "axis = -1"),
    ],
)
def test_splitting_and_joining(rng, split, join):
    graph = f"""(float[3, 5] x) => (seq(float[]) s, float[] y) {{
        s = SplitToSequence {split}
        y = ConcatFromSequence <{join}> (s)
    }}"""
    assert_same(model(graph, two=2, uneven=[1, 0, 4]), x=floats(rng, 3, 5))


GATHERING = """(float[n] x, int64 turns, bool keeps) => (seq(float[n]) y) {
    empty = SequenceEmpty()
    all = Loop(turns, "", empty) <body = b (int64 i, bool go, seq(float[n]) s)
                                         => (bool on, seq(float[n]) more) {
        on = Identity(go)
        factor = Cast <to = 1> (i)
        scaled = Mul(x, factor)
        more = SequenceInsert(s, scaled)
    }>
    y = If(keeps) <then_branch = t () => (seq(float[n]) kept) { kept = Identity(all) },
                   else_branch = e () => (seq(float[n]) pair) { pair = SequenceConstruct(x, x) }>
}"""


@pytest.mark.parametrize(("turns", "keeps"), [(0, True), (3, True), (3, False)])
def test_sequences_pass_through_loops_and_branches(rng, turns, keeps):
    assert_same(model(GATHERING), x=floats(rng, 4), turns=np.array(turns), keeps=np.array(keeps))


@pytest.mark.parametrize("length", [0, 1000])
def test_a_loop_that_inserts_for_ever_meets_the_size_limit(rng, length):
    feed = {"x": floats(rng, length), "turns": np.array(2**62), "keeps": np.array(True)}
    with pytest.raises(ModelError, match="the limit is 100,000"):
        load(model(GATHERING), size_limit=100_000).run(None, feed)


def test_an_insertion_or_erasure_measures_only_its_own_tensor():
    class Measured(np.ndarray):
        times = 0

        @property
        def nbytes(self):
            Measured.times += 1
            return 8

    sequence = TensorSequence.of(())
    for count in range(100):
        sequence = sequence.inserted(count // 2, np.zeros(1).view(Measured))
        assert bytes_in(sequence) == (count + 1) * bytes_in(np.zeros(1))
    assert bytes_in(sequence.erased(3)) == 99 * bytes_in(np.zeros(1))
    assert Measured.times == 101


@pytest.mark.parametrize("is_given", [False, True])
def test_optionals(rng, is_given):
    graph = """(optional(float[2]) maybe, float[2] x)
        => (float[2] y, optional(seq(float[2])) full, optional(float[2]) same) {
        has = OptionalHasElement(maybe)
        y = If(has) <then_branch = t () => (float[2] a) { got = OptionalGetElement(maybe) a = Add(got, x) },
                     else_branch = e () => (float[2] b) { b = Neg(x) }>
        s = SequenceConstruct(x, y)
        full = Optional(s)
        same = Identity(maybe)
    }"""
    assert_same(model(graph, 18), maybe=floats(rng, 2) if is_given else None, x=floats(rng, 2))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = SequenceAt(s, two)", "position 2 is out of range for a sequence of 1"),
        ("y = SequenceInsert(s, two)", "cannot insert a tensor of int64"),
        ("e = SequenceErase(s) y = SequenceErase(e)", "out of range for a sequence of 0"),
        ("e = SequenceErase(s) y = ConcatFromSequence <axis = 0> (e)", "sequence is empty"),
        ("y = SplitToSequence(x, pair)", "cannot split an axis of length 9000"),
        ("y = SplitToSequence(x)", "a sequence of 9,000 tensors"),
        ("e = Optional <type = float[1]> () y = OptionalGetElement(e)", "optional is empty"),
    ],
)
def test_errors_name_their_cause(rng, nodes, message):
    proto = model(f"(float[n] x) => (y) {{ s = SequenceConstruct(x) {nodes} }}", two=2, pair=[1, 2])
    with pytest.raises(ValueError, match=message):
        load(proto, size_limit=10**6).run(None, {"x": floats(rng, 9000)})
