"""`HedgedTransport(timeout_header=...)` tells the server the caller's time left."""

import math

import pytest
import trio

from .tools import URL, hedged

NAME = "X-Timeout-Ms"


def sent(inner):
    return [request.headers.get(NAME) for request in inner.requests]


async def test_each_attempt_tells_what_is_left_then(scripted, autojump_clock):
    inner = scripted((99, 200), (0.5, 503), (0, 200))
    client = inner.client(timeout_header=NAME, max_attempts=3)
    with trio.fail_after(60), trio.fail_after(10):
        response = await client.get(URL)
    assert sent(inner) == ["10000", "8000", "7500"]
    assert NAME not in response.request.headers


@pytest.mark.parametrize("method", ["GET", "POST"])
@pytest.mark.parametrize(
    ("seconds", "given", "expected"),
    [
        (0.3, None, "300"),
        (0.0001, None, "1"),
        (math.inf, None, None),
        (1e300, None, None),
        (math.inf, "700", "700"),
        (1, "700", "700"),
        (0.3, "700", "300"),
        (0.3, "soon", "300"),
    ],
)
async def test_the_value(scripted, autojump_clock, method, seconds, given, expected):
    inner = scripted((0, 200))
    headers = {NAME.lower(): given} if given else {}
    with trio.fail_after(seconds):
        await inner.client(timeout_header=NAME).request(method, URL, headers=headers)
    assert sent(inner) == [expected]


async def test_a_deadline_behind_a_shield_is_not_the_callers(scripted, autojump_clock):
    inner = scripted((0, 200))
    with trio.fail_after(1), trio.fail_after(5, shield=True):
        await inner.client(timeout_header=NAME).get(URL)
    assert sent(inner) == ["5000"]


@pytest.mark.parametrize("name", ["", "X Timeout", "X:\r\n", "é", b"X"])
def test_a_bad_name_is_refused(httpx, name):
    with pytest.raises((TypeError, ValueError), match="timeout_header"):
        hedged(httpx, timeout_header=name)
