import pytest

from lowtide.compiler import fusing
from lowtide.fuse import building, kernels


@pytest.fixture
def interpreted(monkeypatch):
    """The regions so far. They run op by op as they are spelled: Inductor takes a second each."""
    monkeypatch.setattr(kernels, "_operators", kernels.BoundedCache(1024))
    monkeypatch.setattr(fusing.Fusing, "_has_failed", False)

    regions = []

    def build(waiting):
        regions.extend(kernel.region for kernel in waiting)
        for kernel in waiting:
            kernel.holds_for = lambda sizes: False
            kernel.compiled = lambda given, kernel=kernel: [
                kernel.region.outputs[0].type.empty().copy_(kernel.spelled(kernel.region, given))
            ]

    monkeypatch.setattr(building, "_build", build)
    monkeypatch.setattr(kernels, "_VERSION", "interpreted")
    return regions
