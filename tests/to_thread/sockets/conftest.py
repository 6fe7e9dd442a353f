import contextlib
import ssl

import pytest
import trustme

from trio_abandon.to_thread._sockets import _linux, _watch, _wrappers

from ..tools import leaves_no_call  # noqa: F401
from .tools import Server


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch, tmp_path_factory):
    nowhere = str(tmp_path_factory.getbasetemp() / "none")
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_DEFAULTS_MODE", "legacy")
    monkeypatch.setenv("AWS_CONFIG_FILE", nowhere)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", nowhere)
    monkeypatch.delenv("AWS_PROFILE", raising=False)


@pytest.fixture(autouse=True)
def wrapped():
    """As after the option's first use, whichever test a process happens to run first.

    A method that was saved before then, as in ``partial(sock.recv, 1)``, is unwrapped.
    """
    _wrappers.wrap_methods()


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(_watch, "PAUSE", 0.001)
    monkeypatch.setattr(_watch, "MAX_PAUSE", 0.002)


@pytest.fixture
def no_proc(monkeypatch):
    def refuse(path):
        raise PermissionError(path)

    monkeypatch.setattr(_linux, "_opened", refuse)


def make_tls(folder, protocol):
    """The server's context, the client's, and the file that the client trusts."""
    ca, path = trustme.CA(), str(folder / "ca.pem")
    server = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    ca.issue_cert("127.0.0.1").configure_cert(server)
    ca.cert_pem.write_to_path(path)
    client = ssl.create_default_context(cafile=path)
    for context in server, client:
        context.set_alpn_protocols([protocol])
    return server, client, path


@pytest.fixture(scope="session")
def tls(tmp_path_factory):
    return make_tls(tmp_path_factory.mktemp("ca"), "http/1.1")


@pytest.fixture(scope="session")
def tls_for_http2(tmp_path_factory):
    return make_tls(tmp_path_factory.mktemp("ca"), "h2")


@pytest.fixture
def server():
    with contextlib.ExitStack() as stack:
        yield Server(stack)
