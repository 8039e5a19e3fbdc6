import pytest
import torch


@pytest.fixture(autouse=True)
def _on_kernels(kernels):
    """Every test here runs on the Triton kernels: natively on a GPU, and otherwise in the interpreter."""


@pytest.fixture(autouse=True)
def memory(_on_kernels, request):
    """Each interpreted launch has its memory accesses checked, and fresh tensors are full of NaN."""
    if torch.cuda.is_available() or request.node.get_closest_marker("unchecked"):
        yield
        return
    from tests.kernels.checked_memory import checked_memory

    with checked_memory():
        yield


@pytest.fixture
def gpu_tiles(monkeypatch):
    """Have the interpreter use a GPU's tiles, where it would use fewer and larger ones."""
    from gpt1_kernels.runtime import devices

    monkeypatch.setattr(devices, "INTERPRETER", devices.Hardware("hopper", 1, "interpreter"))
    devices.hardware.cache_clear()
    yield
    devices.hardware.cache_clear()


@pytest.fixture(params=["large tiles", "gpu tiles"])
def tiles(request):
    if request.param == "gpu tiles":
        request.getfixturevalue("gpu_tiles")
