"""Tokens under racing threads."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from trio_abandon import CancelToken

from ..helpers import PATIENCE


@pytest.fixture
def together():
    """Run functions on threads that start at once and switch as often as can be."""

    def run(*fns):
        barrier = threading.Barrier(len(fns))

        def start(fn):
            barrier.wait(PATIENCE)
            return fn()

        return list(pool.map(start, fns, timeout=PATIENCE))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor(6) as pool:
        yield run
    sys.setswitchinterval(interval)


def listen(token, calls):
    children = []
    for number in range(20):
        token.on_cancel(partial(calls.append, number))
        token.on_cancel(int).dispose()
        CancelToken(token).on_cancel(partial(calls.append, 20 + number))
        children.append(CancelToken(token))
    return children


def test_one_winner_and_each_callback_once(together):
    for _ in range(500):
        token, calls = CancelToken(), []
        *won, woken, first, second = together(
            *[partial(token.cancel, number) for number in range(3)],
            token.wait_cancelled_sync,
            *[partial(listen, token, calls)] * 2,
        )
        assert won == [number == token.reason for number in range(3)]
        assert sorted(calls) == sorted([*range(40)] * 2)
        assert {child.reason for child in first + second} == {token.reason}
        assert woken


def test_callbacks_that_dispose_of_each_other_both_return(together):
    both_running, registrations = threading.Barrier(2), []

    def dispose_of(index):
        both_running.wait(PATIENCE)
        registrations[index].dispose()

    a, b = CancelToken(), CancelToken()
    registrations += [
        a.on_cancel(partial(dispose_of, 1)),
        b.on_cancel(partial(dispose_of, 0)),
    ]
    assert together(a.cancel, b.cancel) == [True, True]
    assert not both_running.broken
