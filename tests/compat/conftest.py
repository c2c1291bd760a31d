import pytest
import torch


@pytest.fixture
def real_deepspeed():
    """Its profiler assigns to torch.Tensor, and does not take those attributes off again."""
    before = set(vars(torch.Tensor))
    yield pytest.importorskip("deepspeed.profiling.flops_profiler.profiler")
    for name in set(vars(torch.Tensor)) - before:
        delattr(torch.Tensor, name)
