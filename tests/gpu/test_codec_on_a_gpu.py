import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from skerry.compress import codec


class Downloads(TorchDispatchMode):
    """Counts the bytes that torch brings from a GPU to the host."""

    count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **(options or {}))
        if torch.is_tensor(result) and result.is_cpu and any(getattr(a, "is_cuda", 0) for a in arguments):
            self.count += result.nbytes
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("bits", [1.5, 3, 8, 32])
@pytest.mark.parametrize("numel", [0, 1, 257, 20_000, 2**21 + 77])
def test_a_gpu_and_a_cpu_agree(numel, bits, dtype):
    torch.manual_seed(0)
    base = torch.randn(numel)
    local = (base + torch.randn(numel) * torch.rand(numel) ** 4).to(dtype)
    data = codec.encode(local.cuda(), base, bits)
    decoded = codec.decode(data, numel)
    assert torch.equal(codec.decode(data, numel, "cuda").cpu(), decoded)
    # The two encoders sum in different orders, and so may give a rare block different levels.
    assert (codec.decode(codec.encode(local, base, bits), numel) != decoded).sum() <= numel / 200
    there = local.cuda()
    for target in (local, there):
        codec.add_into(target, data, 0.3)
    assert torch.equal(there.cpu(), local)


def test_only_compressed_bytes_reach_the_host():
    base = torch.randn(1500, 2000)
    local = base.cuda() + 0.01 * torch.randn(base.shape, device="cuda")
    with Downloads() as downloads:
        data = codec.encode(local, base, 3)
        codec.add_into(local, data, -1.0)
    assert len(data) - 8 == downloads.count < base.nbytes / 7


@pytest.mark.parametrize("fault", [math.nan, math.inf])
def test_one_bad_value_shows_in_the_norm(fault):
    values = torch.randn(5000, device="cuda")
    values[-1] = fault
    assert not math.isfinite(codec.norm(codec.encode(values, torch.zeros(5000), 3), 5000))
