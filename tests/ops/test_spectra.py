"""stft, istft, spectrogram and mel_filterbank."""

import threading
from functools import partial

import numpy as np
import pytest
import torch
from common import assert_close, assert_matches_reference, laid_out, normal, pick, tensor
from oracle import pulled_back
from terms import term_sizes

import stridewise as sw

pytestmark = [pytest.mark.kernels, pytest.mark.filterwarnings("ignore:A window was not provided")]


def their_stft(x, window, **options):
    return torch.view_as_real(torch.stft(x, window=window, return_complex=True, **options))


def their_istft(x, window, **options):
    return torch.istft(torch.view_as_complex(x.contiguous()), window=window, **options)


def assert_follows(rng, ours, theirs, *arrays):
    """Values and every gradient, against PyTorch and the reference."""
    tensors = [tensor(x).requires_grad_() for x in arrays]
    y = theirs(*tensors)
    dy = normal(rng, y.shape, arrays[0].dtype, None)
    want = (y.detach(), *torch.autograd.grad(y, tensors, tensor(dy)))
    assert_matches_reference(pulled_back(ours), dy, *arrays, want=want)


def framing(rng, points):
    size = pick(rng, points, points, points - 1, points // 2 + 1)
    options = {"n_fft": points, "hop_length": int(rng.integers(1, size + 1)), "win_length": size}
    options |= {"center": pick(rng, True, False), "normalized": pick(rng, True, False)}
    dtype = pick(rng, np.float32, np.float64)
    return options | {"onesided": pick(rng, True, True, False)}, rng.uniform(0.5, 2, size).astype(dtype)


# Even and odd, and past where a GPU factors its matrix: an even height, an odd one, and a prime.
POINTS = [2, 16, 21, pytest.param(521, marks=pytest.mark.slow), 528, 525]


@pytest.mark.draws(1)
@pytest.mark.parametrize("points", POINTS)
def test_stft_follows_pytorch(rng, points):
    options, window = framing(rng, points)
    options["pad_mode"] = pick(rng, "reflect", "reflect", "constant", "replicate", "circular")
    x = normal(rng, (*pick(rng, (), (1,), (3,)), points + int(rng.integers(1, 70))), window.dtype, None)
    assert_follows(
        rng, lambda x, w: sw.stft(x, window=w, **options), partial(their_stft, **options), x, window
    )


@pytest.mark.filterwarnings("ignore:The length of signal is shorter")
@pytest.mark.draws(1)
@pytest.mark.parametrize("points", POINTS)
def test_istft_follows_pytorch(rng, points):
    options, window = framing(rng, points)
    if options["win_length"] < points:  # Otherwise the ends would have no window.
        options |= {"center": True, "hop_length": pick(rng, 1, max(1, points // 5))}
    else:
        options["length"] = pick(rng, None, 3, 9 * points)
    shape = *pick(rng, (), (2,)), points // 2 + 1 if options["onesided"] else points, pick(rng, 2, 7), 2
    x = normal(rng, shape, window.dtype, None)
    assert_follows(
        rng, lambda x, w: sw.istft(x, window=w, **options), partial(their_istft, **options), x, window
    )


def test_the_defaults_are_pytorchs_and_any_axes_may_lead(rng):
    x = normal(rng, (2, 3, 100), np.float64)
    y, want = sw.stft(x, 16), their_stft(tensor(x[1]), None, n_fft=16)
    assert_close(y[1], want, sizes=16)
    assert y[1].strides == want.numpy().strides
    assert_close(sw.istft(y, 16), x, sizes=4)
    assert sw.stft(x[:0], 16).shape == (0, *y.shape[1:])
    assert sw.istft(y[:0], 16).shape == (0, 3, 100)
    for function, array, result in ((sw.stft, x, y), (sw.istft, y, x)):
        out = laid_out(rng, np.full_like(result, np.nan), "sliced")
        assert function(array, 16, out=out) is out
        assert_close(out, result, sizes=16)


def test_a_nan_spoils_only_the_frames_that_hold_it(rng):
    x = normal(rng, 64)
    x[20] = np.nan
    is_spoiled = np.isnan(sw.stft(x, 8, 4, center=False)[..., 0])
    assert (is_spoiled == np.isin(np.arange(15), [4, 5])).all()


def test_a_second_derivative(rng):
    x, v = normal(rng, (2, 40), np.float64)
    slope = sw.grad(lambda x: (sw.istft(sw.stft(x, 8) ** 2, 8) ** 2).sum())
    want = torch.autograd.functional.vhp(
        lambda x: (their_istft(their_stft(x, None, n_fft=8) ** 2, None, n_fft=8) ** 2).sum(),
        tensor(x),
        tensor(v),
    )[1]
    assert_close(sw.grad(lambda x: (slope(x) * v).sum())(x), want, 8 * float(want.abs().max()))


@pytest.mark.parametrize(
    ("power", "normalized"), [(2.0, False), (1.0, True), (0.3, "frame_length"), (None, "window")]
)
def test_spectrogram_follows_torchaudios_definition(rng, power, normalized):
    def theirs(x):
        window = torch.hann_window(12, dtype=torch.float64)
        options = {"hop_length": 6, "win_length": 12, "normalized": normalized == "frame_length"}
        y = their_stft(torch.nn.functional.pad(x, (3, 3)), window, n_fft=16, **options)
        y = y / window.norm() if normalized in (True, "window") else y
        return y if power is None else torch.view_as_complex(y).abs() ** power

    x = normal(rng, (2, 70))
    x[0, :40] *= power == 0.3  # In silence, PyTorch has a gradient for powers of 1 and over.
    ours = partial(sw.spectrogram, n_fft=16, win_length=12, pad=3, power=power, normalized=normalized)
    assert_follows(rng, ours, theirs, x)


def test_mel_filters_are_triangles_between_evenly_spaced_pitches():
    """With a bin for each hertz. 1,000 Hz is 1,000 mels on one scale, and 15 on the other."""
    htk = sw.mel_filterbank(8001, 0, 700 * ((17 / 7) ** 2 - 1), 1, 16000)[:, 0]
    assert htk.dtype == np.float32
    assert np.allclose(htk, np.interp(np.arange(8001), [0, 1000, 3428.5714], [0, 1, 0]), atol=1e-6)
    slaney = sw.mel_filterbank(8001, 0, 6400, 41, 16000, mel_scale="slaney")
    assert slaney.argmax(0)[[2, 14, 23, 32]].tolist() == [200, 1000, round(1000 * 6.4 ** (1 / 3)), 3447]
    assert np.allclose(slaney[67:5974].sum(1), 1)
    assert np.allclose(sw.mel_filterbank(8001, 20, 8000, 40, 16000, norm="slaney").sum(0), 1, atol=1e-3)
    with pytest.warns(UserWarning, match="hold none of the 9 bins"):
        sw.mel_filterbank(9, 0, 8000, 40, 16000)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: sw.stft(x, 64, center=False), "does not fit x's 40 samples"),
        (lambda x: sw.stft(x, 8, 0), "hop_length must be at least 1"),
        (lambda x: sw.stft(x, 8, win_length=9), "at most n_fft"),
        (lambda x: sw.stft(x, 8, window=x[:6]), "needs win_length, which is 8"),
        (lambda x: sw.stft(x, 8, pad_mode="mirror"), "pad_mode='mirror' is unknown"),
        (lambda x: sw.istft(x.reshape(4, 5, 2), 8), r"needs \(..., 5 or 8, frames, 2\)"),
        (lambda x: sw.istft(x.reshape(5, 4, 2), 8, 9), "leaves gaps"),
        (lambda x: sw.istft(x.reshape(5, 4, 2), 8, window=np.hanning(8), center=False), "every window is 0"),
        (
            lambda x: sw.compile(lambda x: sw.istft(x, 8, window=np.zeros(8)))(x.reshape(5, 4, 2)),
            "window is 0",
        ),
        (lambda x: sw.spectrogram(x, 8, power=0), "must be positive"),
        (lambda x: sw.spectrogram(x, 8, normalized="energy"), "is unknown"),
        (lambda x: sw.mel_filterbank(9, 100, 100, 2, 8000), "f_min < f_max"),
    ],
)
def test_errors_name_their_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.ones(40, np.float32))


def test_a_new_length_plans_and_compiles_nothing(rng, on_cpu):
    """A GPU has more classes of sizes, as for any operation."""
    window = np.hanning(21)[:-1].astype(np.float32)

    def filtered(x):
        return sw.istft(sw.tanh(sw.stft(x, 20, 8, window=window)), 20, 8, window=window)

    def loss(x):
        return (filtered(x) ** 2).mean() + sw.spectrogram(x, 16).mean()

    def calls(samples):
        x = normal(rng, (2, samples))
        return x, filtered(x), sw.grad(loss)(x), compiled(x)

    compiled = sw.compile(sw.grad(loss))
    for samples in (1500, 1711):
        calls(samples)
    with sw.profile() as profile:
        results = [calls(samples) for samples in (1600, 1607, 1920)]
    assert (profile.plans, profile.kernels_compiled, profile.kernels_loaded) == (0, 0, 0) or not on_cpu
    for x, *got in results[1:2]:
        for value, function in zip(got, (filtered, sw.grad(loss), sw.grad(loss))):
            assert_close(value, sw.compile(function, reference=True)(x), term_sizes(function, x))


@pytest.mark.cpu
def test_threads_share_a_long_signal_and_give_the_same_bits(rng, request, monkeypatch):
    request.addfinalizer(partial(sw.set_num_threads, sw.get_num_threads()))
    x, outcomes, rfft, rows = normal(rng, 100_003), set(), np.fft.rfft, []
    monkeypatch.setattr(np.fft, "rfft", lambda x, **options: (rows.append(len(x)), rfft(x, **options))[1])
    for threads in (1, 3):
        sw.set_num_threads(threads)
        y = sw.stft(x, 60)
        outcomes.add((y.tobytes(), sw.istft(y, 60).tobytes()))
    assert len(outcomes) == 1
    assert len(rows) == 4
    assert sum(rows) == 2 * y.shape[1]


@pytest.mark.cpu
def test_an_error_on_another_thread_reaches_the_caller(request, monkeypatch):
    request.addfinalizer(partial(sw.set_num_threads, sw.get_num_threads()))
    caller, has_failed = threading.get_ident(), threading.Event()

    def rfft(x, **options):
        if threading.get_ident() != caller:
            has_failed.set()
            raise MemoryError
        has_failed.wait(10)

    monkeypatch.setattr(np.fft, "rfft", rfft)
    sw.set_num_threads(2)
    with pytest.raises(MemoryError):
        sw.stft(np.ones(100_003, np.float32), 60)
