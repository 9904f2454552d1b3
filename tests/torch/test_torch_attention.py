"""Transformers under `torch.compile`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_support import assert_same_story, compiled, fresh  # noqa: F401

import stridewise as sw
import stridewise.torch

pytestmark = pytest.mark.cpu


class Encoder(nn.Module):
    """As BERT is written: it makes its mask, with operations that stay in PyTorch, after its embeddings."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(20, 16, padding_idx=0), nn.Embedding(12, 16)
        self.norm, self.qkv = nn.RMSNorm(16), nn.Linear(16, 48)
        self.register_buffer("positions", torch.arange(12)[None])

    def forward(self, ids):
        x = self.norm(self.words(ids) + self.places(self.positions[:, : ids.shape[1]]))
        sees = torch.arange(ids.shape[1])[None] != 2
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4).unbind()
        return x + F.scaled_dot_product_attention(q, k, v, sees).transpose(1, 2).flatten(2)


def with_gradients(module, *args, **kwargs):
    def story(run):
        y = run(*args, **kwargs)
        return y, torch.autograd.grad(y, list(module.parameters()), torch.randn(y.shape))

    return story


def test_an_encoder_is_one_region():
    encoder, ids = Encoder(), torch.tensor([[3, 0, 19, 3, 7], [1, 2, 0, 0, 0]])
    assert_same_story(with_gradients(encoder, ids), encoder)
    report = stridewise.torch.explain(encoder, ids)
    assert (report.regions, [x.name for x in report.pytorch]) == (1, ["arange", "ne"])


@pytest.mark.parametrize("index", [-1, 4])
def test_an_embedding_refuses_an_index_outside_its_table(index):
    with pytest.raises(IndexError, match="embedding"):
        compiled(lambda ids, table: F.embedding(ids, table) * 2)(torch.tensor([0, index]), torch.ones(4, 3))


@pytest.mark.parametrize("mode", ["train", "eval", pytest.param("causal", marks=pytest.mark.slow)])
def test_pytorchs_own_layers(mode):
    layer = nn.TransformerEncoderLayer(16, 2, 24, 0.0, "gelu", batch_first=True, norm_first=mode == "train")
    x, options = torch.randn(2, 5, 16), {"src_key_padding_mask": torch.arange(5) >= torch.tensor([[5], [3]])}
    if mode == "causal":
        options = {"src_mask": nn.Transformer.generate_square_subsequent_mask(5), "is_causal": True}
    story = (lambda run: run(x, **options)) if mode == "eval" else with_gradients(layer, x, **options)
    with torch.set_grad_enabled(mode != "eval"), sw.profile() as profile:
        assert_same_story(story, layer.train(mode != "eval"))
    assert any(step.algorithm == "attention" for step in profile.steps)


def test_attention_with_dropout_stays_in_pytorch():
    def fn(x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5) * 2

    x = torch.randn(1, 2, 5, 8)
    assert_same_story(lambda run: run(x), fn)
    assert [x.reason for x in stridewise.torch.explain(fn, x).pytorch] == [
        "it draws from PyTorch's generator"
    ]
