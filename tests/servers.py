"""Fixtures that run a real PostgreSQL, Redis and nginx on loopback, and give URLs.

A test that takes one is skipped where the program is missing, unless the environment
has ``TRIO_ABANDON_REQUIRE_SERVERS=1``. Mark it ``@pytest.mark.servers``.
"""

import contextlib
import glob
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from .helpers import PATIENCE


def find_program(name, package, folders=()):
    path = os.pathsep.join([os.environ.get("PATH", ""), *folders])
    if os.name == "posix" and (program := shutil.which(name, path=path)):
        return Path(program).resolve()
    why = f"needs {name} on POSIX: install {package} from Debian or conda-forge"
    if os.environ.get("TRIO_ABANDON_REQUIRE_SERVERS") == "1":
        pytest.fail(why, pytrace=False)
    pytest.skip(why)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


@contextlib.contextmanager
def serving(command_for, folder, *, ready, stop, **options):
    """Run ``command_for(port)`` until the block ends. Enter once it logs `ready`."""
    log = Path(folder, "server.log")
    for _ in range(3):  # another process may take the port before the server does
        port = free_port()
        with log.open("wb") as output:
            server = subprocess.Popen(
                command_for(port),
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                **options,
            )
        try:
            deadline = time.monotonic() + PATIENCE
            while server.poll() is None and time.monotonic() < deadline:
                if ready in log.read_bytes():
                    yield port
                    return
                time.sleep(0.01)
        finally:
            server.send_signal(stop)
            server.wait(PATIENCE)
    pytest.fail(f"the server did not start:\n{log.read_text(errors='replace')}")


@pytest.fixture(scope="session")
def postgres():
    """The URL of an empty database, for its superuser."""
    debian = sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)
    initdb = find_program("initdb", "postgresql", debian)
    options = {"env": {**os.environ, "LC_ALL": "C"}}
    # Not under `tmp_path`, which only its owner may enter.
    with tempfile.TemporaryDirectory(prefix="postgres-") as folder:
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            shutil.chown(folder, "nobody")
            options["user"] = "nobody"
        done = subprocess.run(
            [initdb, "-Ddata", "-Upostgres", "-Atrust", "-EUTF8", "--no-sync"],
            cwd=folder,
            capture_output=True,
            text=True,
            timeout=100,
            **options,
        )
        assert done.returncode == 0, done.stderr
        command = [initdb.with_name("postgres"), "-Ddata", "-F", "-h127.0.0.1"]
        with serving(
            lambda port: [*command, f"-p{port}", "--unix_socket_directories="],
            folder,
            ready=b"ready to accept connections",
            stop=signal.SIGQUIT,  # ends the sessions too, and saves nothing
            **options,
        ) as port:
            yield f"postgresql://postgres@127.0.0.1:{port}/postgres"


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    """The URL of an empty Redis, for ``redis.Redis.from_url``."""
    with running_redis(tmp_path_factory.mktemp("redis")) as url:
        yield url


@contextlib.contextmanager
def running_redis(folder):
    find_program("redis-server", "redis-server")
    # By name: on Debian it is a link to a program that acts on the name it is run by.
    command = ["redis-server", "--bind", "127.0.0.1", "--save", ""]
    with serving(
        lambda port: [*command, "--port", str(port)],
        folder,
        ready=b"Ready to accept connections",
        stop=signal.SIGTERM,
    ) as port:
        yield f"redis://127.0.0.1:{port}"


# Beyond the cache, these are the defaults: nginx 1.22 speaks HTTP/1.0 to its upstream.
NGINX_CONF = """
daemon off; master_process off; pid nginx.pid; error_log stderr notice;
events {}
http {
    access_log off;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
    uwsgi_temp_path temp; scgi_temp_path temp;
    proxy_cache_path cache keys_zone=cache:1m;
    server {
        listen 127.0.0.1:%(port)d;
        add_header X-Cache $upstream_cache_status always;
        location / {
            proxy_pass http://127.0.0.1:%(upstream)d;
            proxy_http_version %(version)s;
            proxy_cache cache;
        }
    }
}
"""


@pytest.fixture
def nginx(tmp_path_factory):
    """``nginx(port)`` starts a caching proxy for that port, and gives the proxy's URL.

    Each response says in ``X-Cache`` whether it came from the cache.
    """
    program = find_program("nginx", "nginx", ["/usr/sbin"])

    def start(upstream, version="1.0"):
        folder = tmp_path_factory.mktemp("nginx")

        def command_for(port):
            fields = {"port": port, "upstream": upstream, "version": version}
            (folder / "nginx.conf").write_text(NGINX_CONF % fields)
            return [program, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]

        # It logs its version once it listens.
        proxy = serving(command_for, folder, ready=b"nginx/", stop=signal.SIGTERM)
        return f"http://127.0.0.1:{running.enter_context(proxy)}"

    with contextlib.ExitStack() as running:
        yield start
