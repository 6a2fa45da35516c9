import pytest

from lowtide.compiler import fusing
from lowtide.fuse import building, kernels


@pytest.fixture
def interpreted(monkeypatch):
    """Regions run op by op, as they are spelled for Inductor, which takes a second for each."""
    monkeypatch.setattr(kernels, "_operators", kernels.BoundedCache(1024))
    monkeypatch.setattr(fusing.Fusing, "_has_failed", False)

    def build(waiting):
        for kernel in waiting:
            kernel.holds_for = lambda sizes: False
            kernel.compiled = lambda given, kernel=kernel: [
                kernel.region.outputs[0].type.empty().copy_(kernel.spelled(kernel.region, given))
            ]

    monkeypatch.setattr(building, "_build", build)
    monkeypatch.setattr(kernels, "_VERSION", "interpreted")
