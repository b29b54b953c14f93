import pytest

import minitensor as flow
from tests.ops.table import row


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch):
    """Where the table puts its inputs. TF32 is off, and the emulator does not pool memory, so overruns show."""
    if request.param == "cuda":
        request.getfixturevalue("cuda")
        monkeypatch.setattr(flow.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(row, "DEVICE", request.param)
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.slow)])
def place(request):
    """Each device in turn, for a test that compiles too many of CUDA's kernels to run them every time."""
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"


@pytest.hookimpl(tryfirst=True)  # before `-m` looks at the marks
def pytest_collection_modifyitems(items):
    for item in items:
        if hasattr(item, "callspec") and getattr(item.callspec.params.get("row"), "slow", False):
            item.add_marker(pytest.mark.slow)
