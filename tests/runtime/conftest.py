import pytest

import tuner
from tests.runtime.answers import entry, write_lookup
from tests.runtime.training import BACKWARD, SHAPE
from tuner.runtime import catalog


@pytest.fixture(autouse=True)
def fresh_runtime(results):
    """As in a new process, but for the kernels that are loaded."""
    catalog._warned.clear()
    catalog.refresh()
    yield
    catalog._used.clear()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def ours_serve(monkeypatch):
    """As if every problem were tuned, and one of our kernels had won."""
    monkeypatch.setattr("tuner.runtime.pytorch.usual", lambda call, inputs: None)
    catalog.forget_routes()
    yield
    catalog.forget_routes()


@pytest.fixture
def tuned(results):
    """Our kernels won both passes of `SHAPE`."""
    backward = entry(BACKWARD, "cpu.backward", tile_q=64, vectors=2)
    write_lookup(results / "cpu.json", entry(SHAPE), backward)
    tuner.use()
