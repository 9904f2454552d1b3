"""The architectures against timm, and what a `Model` offers."""

import tracemalloc

import numpy as np
import pytest
import timm_oracle as oracle
import torch
from PIL import Image
from timm_oracle import CAT, COFFEE, assert_same_logits, timm

import stridewise as sw
from stridewise import models
from stridewise.errors import DTypeError, ShapeError

pytestmark = pytest.mark.large

# These have the blocks of EfficientNet-B0 or of ResNeXt-50, at other sizes.
SCALED = ["resnet50", *(f"efficientnet_b{number}" for number in range(1, 5))]
NAMES = [pytest.param(name, marks=[pytest.mark.slow] * (name in SCALED)) for name in models.names()]


@pytest.fixture(scope="module", params=NAMES)
def pair(request, tmp_path_factory):
    """Our model and timm's, with the same seeded weights."""
    theirs = oracle.seeded(request.param)
    path = oracle.save(theirs, tmp_path_factory.mktemp("weights") / "model.safetensors")
    ours = models.load(request.param, path)
    path.unlink()
    return ours, theirs


@pytest.fixture(scope="module")
def resnet():
    return models.load("resnet18", "random")


@pytest.mark.parametrize("size", [(224, 224), (97, 131)], ids=["224x224", "97x131"])
def test_logits_match_timm(pair, size):
    ours, theirs = pair
    x = oracle.images(3, *size)
    expected = oracle.logits(theirs, x)
    # The comparison means something only if the logits depend on the image by far more than its tolerance.
    assert np.abs(expected[0] - expected[1]).max() > 1e-2 * np.abs(expected).max()
    assert_same_logits(ours(x), expected)
    assert_same_logits(ours(x[:1]), expected[:1])


def test_params_and_state_are_timms(pair):
    ours, theirs = pair
    params = {key: t.shape for key, t in theirs.named_parameters()}
    state = {key: t.shape for key, t in theirs.named_buffers() if "num_batches" not in key}
    assert {key: array.shape for key, array in ours.params.items()} == params
    assert {key: array.shape for key, array in ours.state.items()} == state


def test_preprocessing_is_timms(pair):
    ours, theirs = pair
    cat = Image.open(CAT)
    for image in (cat, cat.transpose(Image.Transpose.ROTATE_90), cat.resize((61, 47))):
        x = ours.preprocess(image)
        assert x.dtype == np.float32
        assert x.shape == (1, *ours.input_shape)
        np.testing.assert_array_equal(x[0], oracle.preprocess(theirs.pretrained_cfg, image))


@pytest.mark.parametrize("name", models.names())
def test_default_weights_are_timms(name):
    assert models._catalog.find(name).repo == timm.get_pretrained_cfg(name).hf_hub_id


@pytest.mark.parametrize("name", NAMES)
def test_random_weights_keep_the_signal_alive(name):
    model = models.load(name, "random")
    cat, coffee = model(model.preprocess([CAT, COFFEE])[:, :, :97, :131])
    assert 0.01 < cat.std() < 100
    assert (cat - coffee).std() > 0.02 * cat.std()


def test_random_weights_repeat(resnet):
    np.testing.assert_equal(models.load("resnet18", "random").params, resnet.params)


def test_pretrained_resnet18_knows_a_cat_and_a_coffee():
    model = models.load("resnet18")
    x = model.preprocess([CAT, COFFEE])
    cat, coffee = logits = model(x)
    assert " cat" in model.labels[cat.argmax()]
    assert model.labels[coffee.argmax()] == "espresso"
    assert_same_logits(logits, oracle.logits(timm.create_model("resnet18", pretrained=True).eval(), x))


def test_apply_is_pure_and_agrees_with_the_call(resnet):
    x = oracle.images(1, 97, 131)
    for apply in (resnet.apply, sw.compile(resnet.apply)):
        logits, state = apply(resnet.params, resnet.state, x)
        assert_same_logits(logits, resnet(x))
        np.testing.assert_equal(state, resnet.state)
        shifted = resnet.params | {"fc.bias": resnet.params["fc.bias"] + 1}
        assert_same_logits(apply(shifted, resnet.state, x)[0], logits + 1)


def last_stage(layer):
    return layer.startswith("layer4.")


@pytest.mark.parametrize(
    ("name", "train", "transform"),
    [
        pytest.param("resnet18", True, sw.compile, id="resnet18", marks=pytest.mark.slow),
        pytest.param("resnet18", last_stage, lambda fn: fn, id="resnet18-last-stage-eager"),
        pytest.param("mobilenetv2_100", True, sw.compile, id="mobilenetv2_100"),
        pytest.param("efficientnet_b0", True, sw.compile, id="efficientnet_b0", marks=pytest.mark.slow),
    ],
)
def test_training_matches_timm(name, train, transform):
    """In float64: statistics of a dozen values magnify float32's rounding, and rectifiers flip on it."""
    ours, theirs = models.load(name, "random", num_classes=5), timm.create_model(name, num_classes=5).double()
    params, state = sw.tree_map(lambda array: array.astype(np.float64), (ours.params, ours.state))
    x, labels = oracle.images(3, 40, 56).astype(np.float64), np.array([4, 0, 2])
    theirs.load_state_dict(sw.tree_map(torch.from_numpy, params | state))
    for layer, module in theirs.named_modules():
        module.training = train is True or train(layer)
    expected = torch.nn.functional.cross_entropy(theirs(torch.from_numpy(x)), torch.from_numpy(labels))
    expected.backward()

    def loss(params, state, x, seed):
        logits, state = ours.apply(params, state, x, train=train, seed=seed)
        return sw.cross_entropy(logits, labels), state

    (value, new_state), grads = transform(sw.value_and_grad(loss, has_aux=True))(
        params, state, x, np.array(7)
    )
    np.testing.assert_allclose(value, expected.item(), rtol=1e-12)
    # A bias that a later batch norm cancels has a gradient of mere rounding, hence the absolute bound.
    for key, tensor in theirs.named_parameters():
        np.testing.assert_allclose(grads[key], tensor.grad.numpy(), rtol=1e-7, atol=1e-9, err_msg=key)
    for key in state:
        np.testing.assert_allclose(new_state[key], theirs.get_buffer(key).numpy(), atol=1e-9, err_msg=key)
    np.testing.assert_equal(state, ours.state)


def test_train_is_not_a_layer_name(resnet):
    with pytest.raises(TypeError, match="function of a layer's name, not 'layer4'"):
        resnet.apply(resnet.params, resnet.state, oracle.images(1, 32, 32), train="layer4")


def test_apply_names_what_is_missing(resnet):
    with pytest.raises(models.WeightsError, match=r"missing bn1\.running_mean \(and 39 more\)"):
        resnet.apply(resnet.params, {}, oracle.images(1, 32, 32))


def test_editing_params_leaves_the_call_as_loaded(resnet):
    edited = models.load("resnet18", "random")
    edited.params["fc.weight"][...] = 0
    x = oracle.images(1, 97, 131)
    np.testing.assert_array_equal(edited(x), resnet(x))


@pytest.mark.cpu
def test_a_call_keeps_packed_weights_and_no_other_copy():
    images = np.zeros((1, 3, 32, 32), np.float32)
    models.load("resnet18", "random")(images)  # Loads the kernels.
    model = models.load("resnet18", "random")
    tracemalloc.start()
    text = model.explain(images)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    packed = float(text.split()[-4]) * 1e6
    assert packed < kept < packed + sum(w.nbytes for w in model.params.values()) / 2


def test_channels_last_and_empty_batches(resnet):
    x = oracle.images(1, 97, 131)
    channels_last = np.ascontiguousarray(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    assert_same_logits(resnet(channels_last), resnet(x))
    assert resnet(resnet.preprocess([])).shape == (0, 1000)


def test_explain_shows_convolutions(resnet):
    assert resnet.explain(oracle.images(1, 97, 131)).count("conv") >= 20


@pytest.mark.parametrize(
    ("shape", "remedy"),
    [((3, 32, 32), "batch axis"), ((1, 32, 32, 3), "transpose"), ((1, 1, 32, 32), "preprocess")],
)
def test_a_wrong_input_shape_gets_a_remedy(resnet, shape, remedy):
    with pytest.raises(ShapeError, match=rf"\(batch, 3, height, width\).*{remedy}"):
        resnet(np.zeros(shape, np.float32))


def test_an_image_is_not_an_input(resnet):
    with pytest.raises(DTypeError, match="preprocess"):
        resnet(Image.open(CAT))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "efficientnet-b0"}, "Did you mean 'efficientnet_b0'"),
        ({"name": "ResNet50"}, "Did you mean 'resnet50'"),
        ({"name": "vgg"}, "unknown model 'vgg'. The models are efficientnet_b0"),
        ({"name": "resnet18", "device": "abacus"}, "device 'abacus' is unknown"),
        ({"name": "resnet18", "num_classes": 0}, "num_classes must be at least 1"),
    ],
)
def test_bad_arguments_to_load(arguments, message):
    with pytest.raises(ValueError, match=message):
        models.load(weights="random", **arguments)


@pytest.mark.parametrize("name", ["resnet18", "mobilenetv2_100", "efficientnet_b0"])
def test_apply_pins_no_size_of_the_images(name):
    model, seen = models.load(name, "random"), []

    def traced(images):
        logits, _ = model.apply(model.params, model.state, images, train=True)
        seen.append([type(n) is not int and n.low < n.high for n in images.node.shape])
        raise LookupError(logits.ndim)  # Nothing need be planned.

    compiled = sw.compile(traced)
    for shape in (2, 3, 64, 72), (3, 3, 80, 88):
        with pytest.raises(LookupError, match="2"):
            compiled(np.zeros(shape, np.float32))
    assert seen[1] == [True, False, True, True]
