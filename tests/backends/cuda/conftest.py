"""These tests need CUDA. On the mock, `test_mock.py` runs them in a process of their own."""

import sys

import pytest
import torch

collect_ignore_glob = [] if torch.cuda.is_available() else ["*.py"]


@pytest.fixture
def mock():
    return sys.modules.get("conformance.mockcuda") or pytest.skip("only the mock can show this")


@pytest.fixture(params=[0, 1])
def device(request):
    if request.param >= torch.cuda.device_count():
        pytest.skip("needs a second device")
    with torch.cuda.device(request.param):
        yield torch.device("cuda", request.param)
