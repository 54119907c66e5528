"""How a model's tensors are described, and what a round does to them."""

import pytest
import torch
from torch import nn

from skerry.compress import codec
from skerry.compress.layout import Box
from skerry.diloco.crew import Crew, SharedBundle
from skerry.diloco.model import tensors
from skerry.diloco.weights import Weights
from skerry.link import bundle


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_model_gains_the_step_and_loses_what_was_sent(dtype):
    torch.manual_seed(0)
    model, crew = nn.Linear(700, 999, bias=False, dtype=dtype), Crew()
    weight, weights = model.weight.detach(), Weights(model, crew)
    assert weight.numel() > 2 * codec.part_size(weight)
    weights.adopt(SharedBundle(crew, bundle.Reader(weights.pack({}))), keep=None)
    weight += torch.randn_like(weight)
    sent = weights.update([0], 3)
    step = codec.encode(torch.randn(weight.numel()), None, 3)
    change = codec.decode(step, weight.numel()) - codec.decode(sent[0][1], weight.numel())
    expected = weight + change.view(weight.shape)
    weights.advance([(Box(0), step)], sent, alone=False)
    torch.testing.assert_close(
        weight.float(), expected, rtol=0, atol=1e-5 if dtype == torch.float32 else 0.05
    )


@pytest.mark.parametrize(
    ("layers", "edges"),
    [
        ([nn.Conv2d(1, 4, 3), nn.Linear(4, 3), nn.LayerNorm(3)], ["1.weight"]),
        ([nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9)], ["0.weight", "2.weight"]),
        # The output layer is tied to the table, so the last matrix is a hidden one.
        ([nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 4)], ["0.weight"]),
        ([nn.Embedding(1025, 4), nn.Embedding(1024, 4), nn.Linear(4, 4), nn.Linear(4, 1025)], ["1.weight"]),
        ([nn.LayerNorm(3)], []),
    ],
)
def test_small_tables_and_output_layers_are_told_from_the_rest(layers, edges):
    assert [name for name, (_, spec) in tensors(nn.Sequential(*layers)).items() if spec.edge] == edges
