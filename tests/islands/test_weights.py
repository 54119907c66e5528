"""What a round does to a model whose tensors are too large to be worked on whole."""

import pytest
import torch

from skerry.compress import codec
from skerry.compress.layout import Box
from skerry.compress.method import Method
from skerry.diloco.crew import Crew, SharedBundle
from skerry.diloco.weights import Weights
from skerry.link import bundle


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_model_gains_the_step_and_loses_what_was_sent(dtype):
    torch.manual_seed(0)
    model, crew = torch.nn.Linear(700, 999, bias=False, dtype=dtype), Crew()
    weight, weights = model.weight.detach(), Weights(model, crew)
    assert weight.numel() > 2 * codec.part_size(weight)
    weights.adopt(SharedBundle(crew, bundle.Reader(weights.pack({}))), keep=None)
    weight += torch.randn_like(weight)
    sent = weights.update([0], Method())
    step = codec.encode(torch.randn(weight.numel()), None, Method())
    change = codec.decode(step, weight.numel()) - codec.decode(sent[0][1], weight.numel())
    expected = weight + change.view(weight.shape)
    weights.advance([(Box(0), step)], sent, alone=False)
    torch.testing.assert_close(
        weight.float(), expected, rtol=0, atol=1e-5 if dtype == torch.float32 else 0.05
    )
