"""`HedgedTransport(replicas=...)` over simulated servers, in virtual time."""

import collections

import pytest
import trio

from trio_abandon import Hedger, RateLimiter, Replicas
from trio_abandon._http._exchange import READ_AHEAD_LIMIT

from .tools import hedged

A, B, C = ORIGINS = ["http://a.invalid", "https://b.invalid:8443", "http://[::1]:81"]


@pytest.fixture
def fleet(httpx):
    """Makes a client of `A`, whose servers are ``await handler(request, origin)``."""

    def fleet(handler, origins=ORIGINS, *, options=(), **replicas_options):
        async def route(request):
            origin = f"{request.url.scheme}://{request.url.netloc.decode()}"
            client.seen.append(origin)
            result = await handler(request, origin)
            return httpx.Response(result) if type(result) is int else result

        replicas = Replicas(origins, **replicas_options)
        inner = httpx.MockTransport(route)
        transport = hedged(httpx, inner, replicas=replicas, **dict(options))
        client = httpx.AsyncClient(transport=transport, base_url=A)
        client.seen, client.replicas = [], replicas
        return client

    return fleet


def rows(client, field):
    return [getattr(row, field) for row in client.replicas.statistics()]


@pytest.mark.parametrize("method", ["GET", "POST"])
@pytest.mark.parametrize("asked", [*ORIGINS, "http://A.invalid:80"])
async def test_requests_for_any_origin_are_spread_over_all(httpx, fleet, method, asked):
    async def handler(request, origin):
        assert request.headers.get_list("host") == [origin.partition("//")[2]]
        assert (request.url.raw_path, request.content) == (b"/a%2Fb%20?q=%26+", b"x")
        return 200

    client, url = fleet(handler), httpx.URL(asked + "/a%2Fb%20?q=%26+")
    for _ in range(6):
        response = await client.request(method, url, content=b"x")
        assert response.url == url
        assert response.request.headers["host"] == url.netloc.decode()
    assert client.seen == ORIGINS * 2


async def test_a_host_and_a_tls_name_of_the_users_own_are_kept(fleet):
    async def handler(request, origin):
        assert request.headers["host"] == request.extensions["sni_hostname"] == "own"
        return 200

    client = fleet(handler)
    for _ in ORIGINS:
        await client.get(
            "/", headers={"Host": "own"}, extensions={"sni_hostname": "own"}
        )
    assert client.seen == ORIGINS


async def test_a_hedge_goes_to_another_replica_with_the_time_left(
    fleet, autojump_clock
):
    left = []

    async def handler(request, origin):
        left.append(request.headers["x-left"])
        await trio.sleep(99 if origin == A else 1)
        return 200

    client = fleet(
        handler, hedger=Hedger(delay=2), options={"timeout_header": "X-Left"}
    )
    with trio.fail_after(10):
        await client.get("/")
    assert (client.seen, left, trio.current_time()) == ([A, B], ["10000", "8000"], 3)


@pytest.mark.parametrize(
    "other",
    [
        "http://other.invalid",
        "https://a.invalid",
        "http://a.invalid:8443",
        "http://sub.a.invalid",
    ],
)
async def test_another_origin_passes_through_also_after_a_redirect(
    httpx, fleet, autojump_clock, other
):
    async def handler(request, origin):
        if origin in ORIGINS:
            return httpx.Response(302, headers={"Location": other})
        assert "authorization" not in request.headers or other == "https://a.invalid"
        await trio.sleep(99)
        return httpx.Response(503, headers={"Retry-After": "60"})

    client = fleet(handler, hedger=Hedger(delay=1))
    for _ in ORIGINS:
        response = await client.get("/", auth=("me", "pw"), follow_redirects=True)
        assert (response.status_code, response.url.host) == (503, httpx.URL(other).host)
    assert client.seen == [A, other, B, other, C, other]
    assert all(rows(client, "healthy"))


@pytest.mark.parametrize("location", ["/b?q", "b?q", "{}/b?q", "//{host}/b?q"])
async def test_cookies_and_credentials_survive_a_replicas_redirect_to_itself(
    httpx, fleet, location
):
    async def handler(request, origin):
        if request.url.path == "/a":
            to = location.format(origin, host=request.headers["host"])
            return httpx.Response(307, headers={"Location": to, "Set-Cookie": "n=1"})
        assert request.headers["cookie"] == "n=1"
        assert "authorization" in request.headers
        return 200

    client = fleet(handler)
    for _ in ORIGINS:
        client.cookies.clear()
        response = await client.get("/a", auth=("me", "pw"), follow_redirects=True)
        assert (response.status_code, response.url) == (200, A + "/b?q")
    assert client.seen == ORIGINS * 2


async def test_a_redirect_that_is_no_url_is_the_clients_to_report(httpx, fleet):
    async def handler(request, origin):
        return httpx.Response(302, headers={"Location": "http://b:port/"})

    with pytest.raises(httpx.RemoteProtocolError, match="location"):
        await fleet(handler, [B, A]).get("/", follow_redirects=True)


@pytest.mark.parametrize("status", [429, 503, 529])
async def test_retry_after_pauses_its_origin_and_no_other(
    httpx, fleet, autojump_clock, status
):
    async def handler(request, origin):
        if origin == A and trio.current_time() == 0:
            return httpx.Response(status, headers={"Retry-After": "20"})
        await trio.sleep(1)
        return 503 if origin == B and request.url.path == "/flaky" else 200

    client = fleet(handler, in_order=True)
    for path in ["/", "/flaky", "/"]:
        assert (await client.get(path)).status_code == 200
    assert client.seen == [A, B, B, C, B]
    assert rows(client, "sits_out_for") == [pytest.approx(16), 0, 0]
    await trio.sleep(16)
    await client.get("/")
    assert client.seen[-1] == A


@pytest.mark.parametrize("in_order", [False, True])
@pytest.mark.parametrize("status", [429, 500, 503, 529])
async def test_a_replica_that_refuses_requests_costs_no_get(
    fleet, autojump_clock, status, in_order
):
    async def handler(request, origin):
        await trio.sleep(0.1)
        return status if origin == A else 200

    client = fleet(handler, in_order=in_order)
    for _ in range(40):
        assert (await client.get("/")).status_code == 200
    assert 5 <= client.seen.count(A) <= 10  # three strikes, and then the trials


@pytest.mark.parametrize("status", [429, 500])
async def test_if_all_refuse_the_load_does_not_double(fleet, autojump_clock, status):
    async def handler(request, origin):
        await trio.sleep(0.01)
        return status

    client = fleet(handler)
    for _ in range(200):
        assert (await client.get("/")).status_code == status
    assert len(client.seen) < 250


@pytest.mark.parametrize("in_order", [False, True])
async def test_a_replica_sits_out_if_posts_to_it_run_out_of_time(
    fleet, autojump_clock, in_order
):
    async def handler(request, origin):
        await trio.sleep(99 if origin == A else 0.1)
        return 200

    client = fleet(handler, in_order=in_order)
    for _ in range(30):
        with trio.move_on_after(2):
            await client.post("/")
    assert (client.seen.count(A), len(client.seen)) == (3, 30)


@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_a_shared_deadline_puts_no_replica_out(fleet, autojump_clock, method):
    async def handler(request, origin):
        await trio.sleep(3)
        return 200

    client = fleet(handler)
    with trio.move_on_after(2):
        async with trio.open_nursery() as nursery:
            for _ in range(30):
                nursery.start_soon(client.request, method, "/")
    assert rows(client, "failures") == [1, 1, 1]
    assert all(rows(client, "healthy"))


async def test_a_post_that_is_cancelled_early_is_not_held_against_its_replica(
    fleet, autojump_clock
):
    async def handler(request, origin):
        await trio.sleep(0.9)
        scope.cancel()
        await trio.sleep_forever()

    client = fleet(handler, hedger=Hedger(delay=0.1))
    with trio.move_on_after(2) as scope:
        await client.post("/")
    assert (client.seen, rows(client, "failures")) == ([A], [0, 0, 0])


async def test_with_all_paused_the_caller_gets_the_refusal(httpx, fleet):
    async def handler(request, origin):
        return httpx.Response(429, headers={"Retry-After": "20"})

    client = fleet(handler, [A, B])
    for _ in range(3):
        assert (await client.get("/")).status_code == 429
    assert len(client.seen) == 4


async def test_x_should_retry_holds_for_the_other_replicas_too(httpx, fleet):
    async def handler(request, origin):
        headers = {"Retry-After": "20", "x-should-retry": "false"}
        return httpx.Response(503, headers=headers)

    client = fleet(handler)
    assert (await client.get("/")).status_code == 503
    assert client.seen == [A]


@pytest.mark.parametrize(
    ("status", "failures"), [(404, 0), (409, 0), (429, 1), (500, 1), (503, 1)]
)
async def test_which_statuses_to_a_hedge_count_against_its_replica(
    fleet, autojump_clock, status, failures
):
    async def handler(request, origin):
        await trio.sleep(9 if origin == A else 0)
        return 200 if origin == A else status

    client = fleet(handler, hedger=Hedger(delay=1))
    assert (await client.get("/")).status_code == 200
    assert rows(client, "failures") == [0, failures, 0]


@pytest.mark.parametrize(
    "trouble", ["slow", 500, 503, 429, "ReadError", "ReadTimeout", "WriteError"]
)
async def test_a_post_is_never_sent_twice(httpx, fleet, autojump_clock, trouble):
    async def handler(request, origin):
        if trouble == "slow":
            await trio.sleep(99)
            return 200
        if type(trouble) is str:
            raise getattr(httpx, trouble)("no")
        return httpx.Response(trouble, headers={"Retry-After": "1"})

    client = fleet(handler, hedger=Hedger(delay=1))
    if hasattr(httpx, str(trouble)):
        with pytest.raises(getattr(httpx, trouble)):
            await client.post("/")
    else:
        response = await client.post("/")
        assert response.status_code == (200 if trouble == "slow" else trouble)
    assert client.seen == [A]
    assert rows(client, "failures") == [trouble != "slow", 0, 0]


@pytest.mark.parametrize("error", ["ConnectError", "ConnectTimeout", "ProxyError"])
async def test_a_post_that_could_not_connect_moves_on(httpx, fleet, error):
    async def handler(request, origin):
        if origin == A:
            raise getattr(httpx, error)("no")
        return 422

    client = fleet(handler)
    assert (await client.post("/", content=b"x")).status_code == 422
    assert client.seen == [A, B]


@pytest.mark.parametrize("before", ["sent it", "read its body"])
async def test_but_not_if_the_inner_transport_had_used_it(httpx, fleet, before):
    async def handler(request, origin):
        if before == "sent it":
            await request.extensions["trace"]("http11.send_request_headers.started", {})
        raise httpx.ConnectError("no")

    async def chunks():
        yield b"once"

    client = fleet(handler)
    with pytest.raises(httpx.ConnectError):
        await client.post("/", content=b"x" if before == "sent it" else chunks())
    assert client.seen == [A]


async def test_a_replica_that_refuses_to_connect_costs_no_call(
    httpx, fleet, autojump_clock
):
    async def handler(request, origin):
        if origin == B:
            raise httpx.ConnectError("refused")
        await trio.sleep(0.02)
        return 200

    client = fleet(handler)
    for method in ["GET", "POST"] * 100:
        assert (await client.request(method, "/")).status_code == 200
    assert collections.Counter(client.seen)[B] < 12


async def test_hedges_that_crowd_calls_out_stop_for_a_minute_but_failovers_go_on(
    fleet, autojump_clock
):
    async def handler(request, origin):
        if request.url.path == "/full":
            return 429
        if request.url.path == "/down once":
            return 503 if len(client.seen) == 1 else 200
        await trio.sleep(2)
        return 200

    async def attempts_at(path):
        client.seen.clear()
        await client.get(path)
        return len(client.seen)

    client = fleet(handler, hedger=Hedger(delay=1, budget=1))
    for _ in range(6):
        async with trio.open_nursery() as nursery:
            for _ in range(2):
                nursery.start_soon(client.get, "/slow")
            await trio.sleep(1.5)
            await client.get("/full")
    await client.get("/slow")  # this one tries the replica that the 429s put out
    assert all(rows(client, "healthy"))
    assert [await attempts_at(path) for path in ("/slow", "/down once")] == [1, 2]
    await trio.sleep(60)
    assert await attempts_at("/slow") == 2


@pytest.mark.parametrize(
    ("method", "status", "headers", "waits"),
    [
        ("GET", 200, {"Content-Length": "4"}, True),
        ("GET", 404, {"Content-Length": "4"}, True),
        ("GET", 200, {}, False),
        ("GET", 200, {"Content-Length": "4, 4"}, False),
        ("GET", 200, {"Content-Length": str(READ_AHEAD_LIMIT + 1)}, False),
        ("GET", 200, {"Content-Length": "4", "Transfer-Encoding": "chunked"}, False),
        ("GET", 101, {"Content-Length": "0"}, False),
        ("GET", 409, {"Content-Length": "4"}, False),
        ("POST", 200, {"Content-Length": "4"}, False),
    ],
)
async def test_only_the_short_body_of_a_repeatable_answer_is_waited_for(
    httpx, fleet, autojump_clock, method, status, headers, waits
):
    class Body(httpx.AsyncByteStream):
        closes = 0

        async def __aiter__(self):
            yield b"bo"
            await trio.sleep(1)
            yield b"dy"

        async def aclose(self):
            self.closes += 1

    async def handler(request, origin):
        return httpx.Response(status, headers=headers, stream=body)

    body = Body()
    async with fleet(handler).stream(method, "/") as response:
        assert trio.current_time() == (1 if waits else 0)
        assert await response.aread() == b"body"
    assert body.closes == 1


async def test_an_extra_attempt_needs_the_limiters_token(httpx, fleet, autojump_clock):
    async def handler(request, origin):
        return 503 if len(client.seen) == 1 else 200

    async def status():
        client.seen.clear()
        return (await client.get("/")).status_code

    client = fleet(handler, hedger=Hedger(limiter=RateLimiter(1, burst=1)))
    assert [await status(), await status()] == [200, 503]
    await trio.sleep(1)
    assert await status() == 200


async def test_the_targets_can_change(httpx, fleet):
    async def handler(request, origin):
        if origin == B:
            client.replicas.targets = [A, httpx.URL(C)]
            return httpx.Response(503, headers={"Retry-After": "1"})
        return 200

    client = fleet(handler, [B, A], in_order=True, max_attempts=2)
    client.replicas.pause(A, 60)
    assert (await client.get("/")).status_code == 200
    assert (await client.get(B)).status_code == 503
    assert client.seen == [B, C, B]

    client.replicas.targets = [A, "nonsense"]
    with pytest.raises(ValueError, match=r"must be an origin.*'nonsense'"):
        await client.get("/")


@pytest.mark.parametrize(
    "target",
    [
        *["a.invalid", "a.invalid:80", "ftp://a.invalid", "http://", "http://a:port"],
        *[A + "/v1", A + "?q", A + "#f", "http://me:pw@a.invalid", b"http://a", []],
    ],
)
def test_a_target_that_is_no_origin_is_refused(httpx, target):
    error = ValueError if type(target) is str else TypeError
    with pytest.raises(error, match="must be an origin"):
        hedged(httpx, replicas=Replicas([A, target]))


@pytest.mark.parametrize("option", [{"hedger": Hedger()}, {"max_attempts": 3}])
def test_options_that_belong_to_the_replicas_are_refused(httpx, option):
    with pytest.raises(ValueError, match=r"to Replicas\(\)"):
        hedged(httpx, replicas=Replicas([A]), **option)


def test_a_list_is_no_replicas(httpx):
    with pytest.raises(TypeError, match="replicas"):
        hedged(httpx, replicas=ORIGINS)
