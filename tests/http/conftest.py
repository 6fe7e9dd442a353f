import importlib
import ssl
from functools import partial

import pytest
import trustme

from .tools import script


@pytest.fixture(params=["httpx", "httpx2"])
def httpx(request):
    """Each library in turn: the transport's tests are one suite for both."""
    return importlib.import_module(request.param)


@pytest.fixture
def scripted(httpx):
    return partial(script, httpx)


@pytest.fixture(scope="session")
def authority():
    return trustme.CA()


@pytest.fixture(scope="session")
def server_tls(authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    return context


@pytest.fixture(scope="session")
def client_tls(authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(context)
    return context
