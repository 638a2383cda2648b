import pytest


@pytest.fixture(autouse=True)
def for_inference():
    import torch

    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield
