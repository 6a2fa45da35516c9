import threading

import pytest
import torch

from lowtide.cost import table
from lowtide.cost.estimate import likely
from lowtide.cost.measure import measure


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOWTIDE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True, scope="session")
def estimated_times():
    """Kernels' memory is measured and their times are estimated, so plans do not vary with load."""

    def measure_memory(op, *args, **kwargs):
        cost = measure(op, *args, **kwargs)
        seconds = cost.seconds and likely(op).seconds  # Zero means that it was not timed.
        return cost._replace(seconds=seconds, seconds_in_place=seconds)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(table, "measure", measure_memory)
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def interpreted():
    """Fused regions run op by op. It is the list of those so far."""
    from conformance.interpreted import interpreted

    with interpreted() as regions:
        yield regions


@pytest.fixture
def another_thread():
    """An idle thread, as most programs have."""
    done = threading.Event()
    threading.Thread(target=done.wait).start()
    yield
    done.set()
