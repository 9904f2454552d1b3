"""Weights from files, folders and a hub, good and bad. The hub is a mock on the loopback interface."""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import timm_oracle as oracle
import torch
from PIL import Image
from timm_oracle import CAT, timm

from stridewise import models

pytestmark = pytest.mark.cpu

NAME = "mobilenetv2_100"  # The smallest, so the quickest to write and read.


@pytest.fixture(scope="module")
def theirs():
    return oracle.seeded(NAME, num_classes=3)


@pytest.fixture
def file(theirs, tmp_path):
    return oracle.save(theirs, tmp_path / "model.safetensors")


def rewrite(file, changes):
    """Replace arrays in a weights file; `None` removes one."""
    arrays = safetensors.numpy.load_file(file) | changes
    models.save(file, {key: array for key, array in arrays.items() if array is not None})


# Files


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_every_float_type_loads_as_float32(theirs, dtype, tmp_path):
    model = models.load(NAME, oracle.save(theirs, tmp_path / "w.safetensors", dtype))
    expected = theirs.state_dict()
    for key, array in (model.params | model.state).items():
        np.testing.assert_array_equal(array, expected[key].to(dtype).float().numpy(), strict=True)


def test_the_number_of_classes_comes_from_the_weights(file):
    model = models.load(NAME, str(file))
    assert model.labels == ("class 0", "class 1", "class 2")
    np.testing.assert_equal(models.load(NAME, file, num_classes=3).params, model.params)


def test_a_new_number_of_classes_changes_only_the_head(file):
    old, new = models.load(NAME, file), models.load(NAME, file, num_classes=1000)
    changed = {key for key in old.params if not np.array_equal(old.params[key], new.params[key])}
    assert changed == {"classifier.weight", "classifier.bias"}
    assert new.params["classifier.weight"].shape == (1000, 1280)
    assert new.params["classifier.weight"].std() > 0
    assert new.labels[281] == "class 281"


def test_weights_without_a_head_load_only_with_a_new_one(file):
    rewrite(file, {"classifier.weight": None, "classifier.bias": None})
    with pytest.raises(models.WeightsError, match=r"missing classifier\.weight"):
        models.load(NAME, file)
    assert models.load(NAME, file, num_classes=5).params["classifier.bias"].shape == (5,)


def test_saved_weights_load_here_and_in_timm(tmp_path):
    model = models.load(NAME, "random", num_classes=4)
    path = tmp_path / "tuned.safetensors"
    models.save(path, model.params | model.state)
    np.testing.assert_equal(models.load(NAME, path).params, model.params)
    theirs = timm.create_model(NAME, num_classes=4).eval()
    theirs.load_state_dict(safetensors.torch.load_file(path))
    x = oracle.images(1, 97, 131)
    oracle.assert_same_logits(model(x), oracle.logits(theirs, x))


def test_save_takes_any_strides(tmp_path):
    base = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    arrays = {
        "transposed": base.T,
        "reversed": base[:, ::-1, ::2],
        "broadcast": np.broadcast_to(base[0, 0], (5, 4)),
        "swapped": base.astype(">f4"),
        "scalar": np.float32(7),
    }
    models.save(tmp_path / "a.safetensors", arrays)
    stored = safetensors.numpy.load_file(tmp_path / "a.safetensors")
    np.testing.assert_equal(stored, arrays)
    assert stored["scalar"].shape == ()


def test_a_failed_save_keeps_the_old_file(file, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    before = file.read_bytes()
    with pytest.raises(TypeError, match="flat dict"):
        models.save(file, {"nested": {"x": np.ones(3)}})
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match=r"No space left.*model\.safetensors"):
        models.save(file, {"x": np.ones(3)})
    assert file.read_bytes() == before
    assert list(file.parent.iterdir()) == [file]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda file: file.unlink(), "No such file"),
        (lambda file: file.write_bytes(b""), "not a safetensors file"),
        (lambda file: torch.save({"x": torch.ones(3)}, file), "not a safetensors file"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "cut short"),
        (lambda file: rewrite(file, {"bn1.bias": None}), r"missing bn1\.bias$"),
        (lambda file: rewrite(file, {"blocks.7.0.w": np.ones(1)}), r"unexpected blocks\.7\.0\.w$"),
        (lambda file: rewrite(file, {"bn1.bias": np.ones(31)}), r"bn1\.bias is \(31,\), not \(32,\)"),
        (lambda file: rewrite(file, {"bn1.bias": np.ones(32, np.int8)}), r"bn1\.bias as I8"),
    ],
    ids=["missing", "empty", "pickle", "truncated", "lacks a key", "extra key", "shape", "integers"],
)
def test_a_wrong_file_is_named_with_the_cause(file, spoil, cause):
    spoil(file)
    with pytest.raises(models.WeightsError, match=cause) as caught:
        models.load(NAME, file)
    assert str(file) in str(caught.value)
    assert len(str(caught.value)) < len(str(file)) + 150


def test_another_architectures_weights_are_recognised(file):
    with pytest.raises(models.WeightsError, match=f"holds weights for {NAME}, not efficientnet_b0"):
        models.load("efficientnet_b0", file)


@pytest.mark.parametrize("path", ["runs/best.safetensors", "runs/best.pt", "./best", "best", "a/b/c"])
def test_a_missing_file_is_not_taken_for_a_repository(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(models.WeightsError, match="No such file"):
        models.load(NAME, path)


@pytest.mark.parametrize(
    ("package", "weights"), [("safetensors", "w.safetensors"), ("huggingface_hub", None)]
)
def test_a_missing_extra_says_what_to_install(package, weights, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf'needs {package}: run pip install "\.\[models\]"'):
        models.load(NAME, weights)


# Folders with a config.json


def configure(file, **fields):
    (file.parent / "config.json").write_text(json.dumps(fields))
    return file.parent


@pytest.mark.parametrize(
    "changes",
    [
        {"input_size": [3, 160, 160], "crop_pct": 1.0, "mean": [0.1, 0.2, 0.3], "std": [1, 2, 3]},
        {"input_size": [3, 96, 200], "interpolation": "bilinear"},
        {"crop_mode": "squash", "interpolation": "lanczos"},
    ],
)
def test_a_config_sets_the_preprocessing(theirs, file, changes):
    model = models.load(NAME, configure(file, architecture=NAME, pretrained_cfg=changes))
    expected = oracle.preprocess(theirs.pretrained_cfg | changes, Image.open(CAT))
    np.testing.assert_array_equal(model.preprocess(CAT)[0], expected)


@pytest.mark.parametrize(
    "fields",
    [
        {"pretrained_cfg": {}},
        {"pretrained_cfg": {"mean": [0.5], "std": [0.25], "test_input_size": [3, 288, 288]}},
        {"pretrained_cfg": {"crop_pct": 0.9}, "mean": [0, 0, 0], "trained_by": "me"},
        {"input_size": [3, 100, 100], "interpolation": "nearest"},
    ],
)
def test_a_config_is_read_as_timm_reads_it(fields, tmp_path):
    """ResNet-18's default weights have another crop_pct than timm gives a config that leaves it out."""
    file = oracle.save(timm.create_model("resnet18"), tmp_path / "model.safetensors")
    folder = configure(file, architecture="resnet18.a1_in1k", **fields)
    expected = oracle.preprocess(timm.create_model(f"local-dir:{folder}").pretrained_cfg, Image.open(CAT))
    np.testing.assert_array_equal(models.load("resnet18", folder).preprocess(CAT)[0], expected)


def test_a_folder_that_timm_exported_gives_timms_logits(theirs, tmp_path):
    config = {"label_names": ["cat", "dog", "fox"]}
    timm.models._hub.save_for_hf(theirs, tmp_path, config, {"output_stride": 32}, safe_serialization=True)
    model, x = models.load(NAME, tmp_path), oracle.images(1, 97, 131)
    assert model.labels == ("cat", "dog", "fox")
    oracle.assert_same_logits(model(x), oracle.logits(theirs, x))


def test_a_drop_rate_is_refused_only_in_training(theirs, file):
    model = models.load(NAME, configure(file, model_args={"drop_rate": 0.2, "drop_path_rate": 0}))
    x = oracle.images(1, 97, 131)
    oracle.assert_same_logits(model(x), oracle.logits(theirs, x))
    with pytest.raises(models.WeightsError, match="sets drop_rate, and"):
        model.apply(model.params, model.state, x, train=True)


@pytest.mark.parametrize("key", ["label_names", "labels"])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (["n1", "dog", "fox"], ("cat", "dog", "fox")),
        ({"2": "fox", "0": "n1", "1": "dog"}, ("cat", "dog", "fox")),
        ({"2": "fox", "0": "n1"}, ("cat", "class 1", "fox")),
        ({"0": "n1"}, ("cat", "class 1", "class 2")),
    ],
)
def test_a_config_names_the_classes(file, key, nested, names, labels):
    fields = {key: names, "label_descriptions": {"n1": "cat"}}
    folder = configure(file, pretrained_cfg=fields) if nested else configure(file, **fields)
    assert models.load(NAME, folder).labels == labels


def test_top_level_fields_override_those_of_the_source_weights(file):
    source = {"num_classes": 1000, "label_names": list("wxyz")}
    folder = configure(file, num_classes=3, label_names=list("abc"), pretrained_cfg=source)
    assert models.load(NAME, folder).labels == ("a", "b", "c")


def test_a_broken_link_is_not_a_missing_config(file):
    (file.parent / "config.json").symlink_to("gone")
    with pytest.raises(models.WeightsError, match=r"config\.json: No such file"):
        models.load(NAME, file.parent)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"architecture": "tf_mobilenetv2"}, f"holds weights for tf_mobilenetv2, not {NAME}"),
        ({"pretrained_cfg": {"crop_mode": "border"}}, "crop_mode 'border'"),
        ({"pretrained_cfg": {"input_size": [1, 28, 28]}}, "1 channels"),
        ({"pretrained_cfg": {"std": [0, 0, 0]}}, "std"),
        ({"model_args": {"act_layer": "gelu"}}, "sets act_layer to 'gelu'"),
        ({"model_args": {"bn_eps": 0.001}, "pretrained_cfg": {}}, "sets bn_eps"),
        ({"model_args": {"pad_type": "same"}}, "sets pad_type"),
        ({"model_args": {"output_stride": 8}}, "output_stride is 8, and only 32"),
        ({"model_args": {"global_pool": "max"}}, "global_pool is 'max'"),
        ({"global_pool": "max", "pretrained_cfg": {}}, "global_pool is 'max'"),
        ({"model_args": ["act_layer"]}, "model_args must be a JSON object"),
        ({"pretrained_cfg": {"label_offset": 1}}, "label_offset is 1"),
        ({"pretrained_cfg": {"hf_hub_filename": "ema.safetensors"}}, "hf_hub_filename"),
        ({"pretrained_cfg": {"crop_border_pixels": 4}}, "sets crop_border_pixels"),
        ({"input_size": ["3", "64", "64"]}, r'input_size must be three integers.*not \["3", "64", "64"\]'),
        ({"input_size": [3, 64.5, 64]}, "input_size must be three integers"),
        ({"input_size": 64}, "input_size must be three integers"),
        ({"mean": "123"}, 'mean has "123" where a finite number belongs'),
        ({"std": [1, float("nan"), 1]}, "std has NaN"),
        ({"crop_pct": 0}, "crop_pct 0"),
        ({"num_classes": 1000}, r"for 3 classes, but its config\.json sets num_classes to 1000"),
        ({"num_classes": 3, "model_args": {"num_classes": 4}}, "num_classes is 3, but 4 in model_args"),
        ({"label_names": list("abcd")}, "for 3 classes, but .* label_names for classes up to index 3"),
        ({"label_names": {"cat": 0}}, "keys are class indices"),
        ({"label_names": "abc"}, "label_names must be a list"),
        ({"pretrained_cfg": 5}, r"cannot use .*config\.json"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_an_error(file, fields, cause):
    with pytest.raises(models.WeightsError, match=cause):
        models.load(NAME, configure(file, **fields))


# The hub

COMMIT = "1" * 40


class Hub(BaseHTTPRequestHandler):
    """Serves `server.files`, keyed by (repository, file name), with the headers that the client reads.

    `server.failures` gives a status to answer with instead, keyed by (method, file name).
    """

    def do_HEAD(self):
        self.server.requests.append(self.path)
        repo, _, name = self.path[1:].partition("/resolve/main/")
        if failure := self.server.failures.get((self.command, name)):
            self.send_error(failure)
            return b""
        content = self.server.files.get((repo, name), b"")
        self.send_response(503 if repo == "mock/down" else 200 if content else 404)
        if not content and repo != "mock/down":
            known = any(repo == known for known, _ in self.server.files)
            self.send_header("X-Error-Code", "EntryNotFound" if known else "RepoNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(file):
    config = {"architecture": NAME, "label_names": list("abc"), "pretrained_cfg": {"input_size": [3, 64, 64]}}
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, server.failures = [], {}
        server.files = {
            ("mock/pets", "model.safetensors"): file.read_bytes(),
            ("mock/pets", "config.json"): json.dumps(config).encode(),
            ("mock/bare", "model.safetensors"): file.read_bytes(),
            (f"timm/{NAME}.ra_in1k", "model.safetensors"): file.read_bytes(),
            ("mock/pickled", "pytorch_model.bin"): b"old",
        }
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


LOAD = f"""
import sys
from stridewise import models
try:
    model = models.load("{NAME}", sys.argv[1])
    print(model.input_shape, *model.labels)
except models.WeightsError as error:
    print(error)
print(*sorted({{"PIL", "tqdm", "huggingface_hub.file_download"}} & set(sys.modules)))
"""


def load_in_new_process(repo, port, home, **variables):
    """What `load` gave, the slow modules that it imported, and stderr. The client reads its settings once."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(home / "hub"), **variables}
    environment |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    command = [sys.executable, "-c", LOAD, repo]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60, check=True)
    return *done.stdout.splitlines(), done.stderr


def test_a_download_is_reused_with_no_request_and_no_slow_import(hub, tmp_path):
    result, _, _ = load_in_new_process("mock/pets", hub.server_port, tmp_path)
    assert result == "(3, 64, 64) a b c"
    hub.requests.clear()
    assert load_in_new_process("mock/pets", hub.server_port, tmp_path) == (result, "", "")
    assert hub.requests == []


def test_a_repository_without_a_config_warns(hub, tmp_path):
    result, _, stderr = load_in_new_process("mock/bare", hub.server_port, tmp_path)
    assert result == "(3, 224, 224) class 0 class 1 class 2"
    assert "found no config.json for mock/bare" in stderr
    hub.requests.clear()
    assert load_in_new_process("mock/bare", hub.server_port, tmp_path)[0] == result
    assert hub.requests == []


@pytest.mark.parametrize(("method", "status"), [("HEAD", 500), ("HEAD", 429), ("HEAD", 404), ("GET", 403)])
def test_a_failure_to_get_the_config_is_not_cached(hub, method, status, tmp_path):
    """This 404 is a proxy's: it lacks the error code with which the hub says that a file is absent."""
    hub.failures[method, "config.json"] = status
    result, _, _ = load_in_new_process("mock/pets", hub.server_port, tmp_path)
    assert result.startswith("cannot download mock/pets: ")
    assert f"status {status}" in result
    hub.failures.clear()
    assert load_in_new_process("mock/pets", hub.server_port, tmp_path)[0] == "(3, 64, 64) a b c"


def cache_weights_alone(repo, file, home):
    """Leave in the cache what timm does for its default weights, and 0.1.0 did after a failed request."""
    folder = home / "hub" / "hub" / f"models--{repo.replace('/', '--')}"
    for part in ("refs", f"snapshots/{COMMIT}"):
        (folder / part).mkdir(parents=True)
    (folder / "refs" / "main").write_text(COMMIT)
    shutil.copy(file, folder / "snapshots" / COMMIT)


def test_cached_weights_do_not_imply_that_there_is_no_config(hub, file, tmp_path):
    cache_weights_alone("mock/pets", file, tmp_path)
    offline, _, _ = load_in_new_process("mock/pets", hub.server_port, tmp_path, HF_HUB_OFFLINE="1")
    assert "config.json is not in the cache" in offline
    assert load_in_new_process("mock/pets", hub.server_port, tmp_path)[0] == "(3, 64, 64) a b c"


def test_the_default_weights_need_no_config(hub, file, tmp_path):
    cache_weights_alone(f"timm/{NAME}.ra_in1k", file, tmp_path)
    result, _, stderr = load_in_new_process(f"timm/{NAME}.ra_in1k", hub.server_port, tmp_path)
    assert (result, stderr, hub.requests) == ("(3, 224, 224) class 0 class 1 class 2", "", [])


@pytest.mark.parametrize(
    ("repo", "variables", "cause"),
    [
        ("mock/absent", {}, "no such repository"),
        ("mock/pickled", {}, "has no model.safetensors"),
        ("mock/down", {}, "status 503"),
        ("mock/pets", {"HF_HUB_OFFLINE": "1"}, "HF_HUB_OFFLINE is set"),
    ],
)
def test_a_failed_download_names_the_cause(hub, repo, variables, cause, tmp_path):
    result, _, _ = load_in_new_process(repo, hub.server_port, tmp_path, **variables)
    assert result.startswith(f"cannot download {repo}: ")
    assert cause in result


@pytest.mark.parametrize("silent", [False, True], ids=["refuses", "never answers"])
def test_an_unreachable_hub_fails_promptly(silent, tmp_path):
    with socket.socket() as endpoint:
        endpoint.bind(("127.0.0.1", 0))
        if silent:
            endpoint.listen()
        port = endpoint.getsockname()[1]
        start = time.monotonic()
        result, _, stderr = load_in_new_process("mock/pets", port, tmp_path, HF_HUB_ETAG_TIMEOUT="1")
    assert f"the hub at http://127.0.0.1:{port} is unreachable" in result
    assert stderr == ""
    assert time.monotonic() - start < 15  # The client's own retries take over 20 s.
