import os

import pytest
import torch


@pytest.fixture(autouse=True)
def gpu():
    """The variables that show a child process one GPU. Without one, the test skips, even in CI."""
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]}
