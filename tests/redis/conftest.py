import gc
import secrets

import coredis
import pytest

from .server import Proxy, Server


@pytest.fixture(autouse=True)
def collect_garbage(request):
    """So that the warning that `MARKS` ignores does not come in a later test."""
    yield
    if request.node.get_closest_marker("servers"):
        gc.collect()


@pytest.fixture
def key():
    return secrets.token_hex(4)


@pytest.fixture
async def client(redis_server):
    async with coredis.Redis.from_url(redis_server) as client:
        yield client


@pytest.fixture
async def other_client(redis_server):
    """It has its own connections and inbox, as another process would."""
    async with coredis.Redis.from_url(redis_server, decode_responses=True) as client:
        yield client


@pytest.fixture
def own_server(tmp_path):
    server = Server(tmp_path)
    server.start()
    yield server
    server.stop()


@pytest.fixture
async def proxy(redis_server, nursery):
    proxy = Proxy(redis_server)
    await nursery.start(proxy.serve)
    return proxy
