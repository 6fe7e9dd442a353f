"""The bugs, and what the sweep is known to make of each release.

The bugs were chosen from changelogs and trackers, before any was swept. One that the
sweep misses stays here, with `missed_because`.
"""

import ast
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

SEEDS = 10


class Search(NamedTuple):
    """Options of the sweep."""

    depth: int = 1
    stalls: bool = False

    def __str__(self):
        options = [f"depth={self.depth}"] if self.depth > 1 else []
        if self.stalls:
            options.append("stalls=True")
        return ", ".join(options) or "defaults"


DEFAULTS = Search()
STALLS = Search(stalls=True)
DEEP = Search(depth=2, stalls=True)


@dataclass(frozen=True)
class Bug:
    library: str
    buggy: str
    mended: str
    #: What went wrong in the `buggy` release.
    effect: str
    source: str
    scenario: str
    #: How the report must start, so that a failure for another reason does not count.
    finding: str
    #: What finds it. If that is not the defaults, they must miss it.
    search: Search = DEFAULTS
    missed_because: str | None = None


def failed(message, error="AssertionError"):
    return f"[failed] the scenario failed: {error}: {message}"


def swallowed(filename):
    return f"[swallowed] trio.Cancelled was swallowed ({filename}:"


LEAKED_SOCKET = "[leaked resource] a socket was left open"
LEFT_DIRECTORY = failed("the directory was left behind")
LOST_CONNECTION = failed("the pool has lost its connection")
STILL_ACTIVE = failed("it is still active")
SPARE_PERMITS = failed("semaphore released too many times", "ValueError")
SENT_WHILE_CLOSING = failed("Event TextMessage(", "LocalProtocolError")

BUGS = [
    Bug(
        library="anyio",
        buggy="4.2.0",
        mended="4.3.0",
        effect="`Process.aclose()` left the process and its pipes",
        source="docs/versionhistory.rst of anyio 4.16.0, under 4.3.0",
        scenario="process_is_cleaned_up",
        finding="[leaked resource] a subprocess was never waited for",
    ),
    Bug(
        library="anyio",
        buggy="4.3.0",
        mended="4.4.0",
        effect="A memory stream dropped the item it was handing over",
        source="docs/versionhistory.rst of anyio 4.16.0, #728",
        scenario="stream_keeps_item",
        finding=failed("the item was lost"),
    ),
    Bug(
        library="anyio",
        buggy="4.12.1",
        mended="4.13.0",
        effect="`Condition.wait()` used up a notification",
        source="docs/versionhistory.rst of anyio 4.16.0, under 4.13.0",
        scenario="condition_passes_notification",
        finding=failed("the notification woke nobody"),
    ),
    Bug(
        library="anyio",
        buggy="4.14.2",
        mended="4.15.0",
        effect="Leaving a `TemporaryDirectory` did not remove it",
        source="docs/versionhistory.rst of anyio 4.16.0, #1304",
        scenario="directory_is_removed_on_exit",
        finding=LEFT_DIRECTORY,
    ),
    Bug(
        library="anyio",
        buggy="4.15.1",
        mended="4.16.0",
        effect="A socket's `aclose()` was no checkpoint",
        source="docs/versionhistory.rst of anyio 4.16.0, #1288",
        scenario="closing_is_a_checkpoint",
        finding=failed("aclose() was no checkpoint"),
    ),
    Bug(
        library="anyio",
        buggy="4.15.1",
        mended="4.16.0",
        effect="`AsyncFile` stayed open",
        source="docs/versionhistory.rst of anyio 4.16.0, #1314",
        scenario="file_is_closed",
        finding="[leaked resource] a file was left open",
    ),
    Bug(
        library="anyio",
        buggy="4.15.1",
        mended="4.16.0",
        effect="`TemporaryDirectory.cleanup()` did nothing",
        source="docs/versionhistory.rst of anyio 4.16.0, #1316",
        scenario="directory_is_removed_by_cleanup",
        finding=LEFT_DIRECTORY,
    ),
    Bug(
        library="anyio",
        buggy="4.15.1",
        mended="4.16.0",
        effect="`FileWriteStream` stayed open and unflushed",
        source="docs/versionhistory.rst of anyio 4.16.0, #1318",
        scenario="file_stream_is_flushed",
        finding="[leaked resource] a file was left open",
    ),
    Bug(
        library="anyio",
        buggy="4.15.1",
        mended="4.16.0",
        effect="`connect_tcp()` leaked a connected socket",
        source="docs/versionhistory.rst of anyio 4.16.0, #1364",
        scenario="tcp_socket_is_closed",
        finding=LEAKED_SOCKET,
    ),
    Bug(
        library="anyio",
        buggy="4.15.1",
        mended="4.16.0",
        effect="A TLS stream went on to send what nobody could decrypt",
        source="docs/versionhistory.rst of anyio 4.16.0, #1385",
        scenario="tls_sends_no_garbage",
        finding=failed("the peer could not read what was sent"),
    ),
    Bug(
        library="anyio",
        buggy="4.15.1",
        mended="4.16.0",
        effect="`create_udp_socket()` leaked its socket",
        source="docs/versionhistory.rst of anyio 4.16.0, #1400",
        scenario="udp_socket_is_closed",
        finding=LEAKED_SOCKET,
    ),
    Bug(
        library="anyio",
        buggy="4.15.1",
        mended="4.16.0",
        effect="Entering a `TemporaryDirectory` left it behind",
        source="docs/versionhistory.rst of anyio 4.16.0, #1403",
        scenario="directory_is_removed_on_entry",
        finding=LEFT_DIRECTORY,
    ),
    Bug(
        library="anyio",
        buggy="4.15.1",
        mended="4.16.0",
        effect="`SpooledTemporaryFile.rollover()` lost the contents",
        source="docs/versionhistory.rst of anyio 4.16.0, #1404",
        scenario="rollover_keeps_contents",
        finding=failed("the contents were lost"),
    ),
    Bug(
        library="httpcore",
        buggy="0.16.2",
        mended="0.16.3",
        effect="Closing the pool afterwards raised `RuntimeError`",
        source="the changelog of httpcore 1.0.9, #631",
        scenario="pool_closes_quietly",
        finding=failed("The connection pool was closed while", "RuntimeError"),
    ),
    Bug(
        library="httpcore",
        buggy="0.17.2",
        mended="0.17.3",
        effect="A half-read response kept its connection for ever",
        source="https://github.com/encode/httpcore/pull/726",
        scenario="pool_survives_a_response",
        finding=LOST_CONNECTION,
    ),
    Bug(
        library="httpcore",
        buggy="1.0.2",
        mended="1.0.3",
        effect="A request kept its place in the pool for ever",
        source="the changelog of httpcore 1.0.9, #880",
        scenario="pool_survives_a_request",
        finding=LOST_CONNECTION,
    ),
    Bug(
        library="httpcore2",
        buggy="2.5.0",
        mended="2.6.0",
        effect="A queued request orphaned its new connection",
        source="the changelog of httpcore2 2.18.2, #983",
        scenario="pool_survives_a_queue",
        finding=LOST_CONNECTION,
    ),
    Bug(
        library="httpcore2",
        buggy="2.18.1",
        mended="2.18.2",
        effect="A TLS handshake leaked its socket",
        source="the changelog of httpcore2 2.18.2, under 2.18.2",
        scenario="handshake_closes_its_socket",
        finding=LEAKED_SOCKET,
    ),
    Bug(
        library="httpx",
        buggy="0.22.0",
        mended="0.23.0",
        effect="A half-read response stayed open",
        source="CHANGELOG.md of httpx, #2156",
        scenario="response_is_closed",
        finding=failed("the response was left open"),
    ),
    Bug(
        library="hypercorn",
        buggy="0.14.4",
        mended="0.15.0",
        effect="A request whose client gave up was not logged",
        source="CHANGELOG.rst of Hypercorn, under 0.15.0",
        scenario="request_is_logged",
        finding=failed("a request was not logged"),
    ),
    Bug(
        library="hypercorn",
        buggy="0.17.3",
        mended="0.18.0",
        effect="The lifespan task swallowed `Cancelled`",
        source="https://github.com/pgjones/hypercorn/issues/238, and the diff",
        scenario="lifespan_passes_cancellation_on",
        finding=swallowed("lifespan.py"),
    ),
    # 0.9.0 has the mend too, but written with `trio.MultiError`, which is gone.
    Bug(
        library="trio-websocket",
        buggy="0.8.1",
        mended="0.10.0",
        effect="Closing a connection dropped the error in flight",
        source="CHANGELOG.md of trio-websocket, under 0.9.0",
        scenario="closing_keeps_the_error",
        finding=failed("the body's error was lost"),
    ),
    Bug(
        library="httpcore",
        buggy="0.16.1",
        mended="0.16.2",
        effect="A request that came as another ended was given two connections",
        source="the changelog of httpcore 1.0.9, #627",
        scenario="request_meets_a_closing_response",
        finding="[failed] the scenario failed: AssertionError",
        search=STALLS,
    ),
    Bug(
        library="httpcore",
        buggy="0.17.0",
        mended="0.17.1",
        effect="A request timed out in an empty pool, and blocked it for ever",
        source="the changelog of httpcore 1.0.9, #688",
        scenario="pool_survives_its_timeout",
        finding=LOST_CONNECTION,
        search=STALLS,
    ),
    Bug(
        library="hypercorn",
        buggy="0.15.0",
        mended="0.16.0",
        effect="A WebSocket's `send()` raised wsproto's error as the client closed",
        source="https://github.com/pgjones/hypercorn/issues/177, and the diff",
        scenario="sending_meets_the_clients_close",
        finding=failed("send() raised LocalProtocolError("),
        search=STALLS,
    ),
    Bug(
        library="mcp",
        buggy="1.27.0",
        mended="2.0.0",
        effect="The server stopped answering if a request was cancelled as it finished",
        source="https://github.com/modelcontextprotocol/python-sdk/issues/2610",
        scenario="server_outlives_a_cancelled_request",
        finding=failed("the server has stopped answering"),
        search=DEEP,
    ),
    Bug(
        library="sse-starlette",
        buggy="1.6.5",
        mended="1.8.1",
        effect="A ping was sent after the end of the response",
        source="https://github.com/sysid/sse-starlette/pull/55, and the diff",
        scenario="nothing_follows_the_end",
        finding=failed("a message was sent after the response had ended"),
        search=STALLS,
    ),
    Bug(
        library="trio-websocket",
        buggy="0.10.0",
        mended="0.10.1",
        effect="`send_message()` raised wsproto's error as the peer closed",
        source="CHANGELOG.md of trio-websocket, #175",
        scenario="sending_meets_the_peers_close",
        finding=SENT_WHILE_CLOSING,
        search=STALLS,
    ),
    Bug(
        library="trio-websocket",
        buggy="0.10.1",
        mended="0.10.2",
        effect="`send_message()` raised wsproto's error as another task closed",
        source="CHANGELOG.md of trio-websocket, #158",
        scenario="sending_meets_our_own_close",
        finding=SENT_WHILE_CLOSING,
        search=STALLS,
    ),
    Bug(
        library="trio-websocket",
        buggy="0.10.3",
        mended="0.10.4",
        effect="`get_message()` hung if the peer hung up just after its close frame",
        source="CHANGELOG.md of trio-websocket, under 0.10.4",
        scenario="reader_learns_of_the_close",
        finding=failed("get_message() hangs on a closed connection"),
        search=STALLS,
    ),
]

#: Each scenario of a library is also swept on this release.
CURRENT = {
    "anyio": "4.16.0",
    "httpcore": "1.0.9",
    "httpcore2": "2.18.2",
    "httpx": "0.29.0",
    "hypercorn": "0.18.0",
    "mcp": "2.4.1",
    "sse-starlette": "5.0.0",
    "tricycle": "0.4.1",
    "trio": "0.35.0",
    "trio-util": "0.8.0",
    "trio-websocket": "0.12.2",
}

#: What the sweep finds in those. open_bugs.py shows each one without a sweep.
OPEN_BUGS = {
    ("anyio", "portal_passes_cancellation_on"): swallowed("from_thread.py"),
    ("httpcore", "pool_survives_a_queue"): LOST_CONNECTION,
    ("httpcore", "handshake_closes_its_socket"): LEAKED_SOCKET,
    ("httpcore", "http2_survives_a_request"): SPARE_PERMITS,
    ("httpcore2", "http2_survives_a_request"): SPARE_PERMITS,
    ("httpcore", "http2_goes_idle"): STILL_ACTIVE,
    ("httpcore2", "http2_goes_idle"): STILL_ACTIVE,
    ("trio-websocket", "client_closes"): LEAKED_SOCKET,
}


def kind_of(finding):
    return finding[1:].partition("]")[0]


def module_of(library):
    name = library.replace("-", "_").removesuffix("2")
    return f"{__package__}.scenarios.{name}"


def scenarios_of(library):
    """The functions that take a `trial`. The library need not be installed."""
    module = ast.parse(Path(find_spec(module_of(library)).origin).read_bytes())
    return [
        node.name
        for node in module.body
        if isinstance(node, ast.AsyncFunctionDef) and ast.unparse(node.args) == "trial"
    ]
