import contextlib
import ssl
import sys

import pytest
import trustme

from trio_abandon.to_thread._sockets import _audit, _frames, _procfs, _search, _watcher

from ..tools import settle, wait_for
from .tools import HAS_GIL, Server


@pytest.fixture(autouse=True)
def direct_and_measured(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    # Tracers skip an audit hook unless it asks for them.
    monkeypatch.setattr(_audit._HOOKS[0], "__cantrace__", True, raising=False)
    yield
    settle()
    assert (_audit._owners, _audit.workers) == ({}, {})
    wait_for(lambda: _watcher._watcher is None)


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    """Tests that need the real timing override this."""
    monkeypatch.setattr(_watcher, "QUICK_PERIOD", 0.004)
    monkeypatch.setattr(_watcher, "MIN_SLOW_PAUSE", 0.002)
    monkeypatch.setattr(_watcher, "MAX_SLOW_PAUSE", 0.005)
    monkeypatch.setattr(_search, "LINGER", 0.01)
    monkeypatch.setattr(_search, "SEND_STAY", 0.01)
    monkeypatch.setattr(_search, "READ_STAY", 0.002)


@pytest.fixture(params=["both", "kernel", "portable"])
def method(request, monkeypatch):
    """The evidence that there is: on Linux, on Linux with no GIL, and elsewhere."""
    if request.param != "portable" and sys.platform != "linux":
        pytest.skip("needs Linux")
    if request.param != "kernel" and not HAS_GIL:
        pytest.skip("needs the GIL")
    if request.param == "kernel":
        monkeypatch.setattr(_frames, "can_read_variables", lambda: False)
    if request.param == "portable":
        monkeypatch.setattr(_procfs, "_kinds", dict)
    return request.param


@pytest.fixture(scope="session")
def tls(tmp_path_factory):
    ca = trustme.CA()
    server = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    ca.issue_cert("127.0.0.1").configure_cert(server)
    path = str(tmp_path_factory.mktemp("ca") / "ca.pem")
    ca.cert_pem.write_to_path(path)
    return server, ssl.create_default_context(cafile=path), path


@pytest.fixture
def server():
    with contextlib.ExitStack() as stack:
        yield Server(stack)
