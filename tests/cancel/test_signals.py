"""Tokens under real signals."""

import itertools
import queue
import random
import signal
import sys
import threading
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import pytest
import trio

from trio_abandon import CancelToken, TokenCancelled, cancel_on_signals, open_scope

from ..helpers import PATIENCE, posix_only, run_script

pytestmark = posix_only


@contextmanager
def handling(number, handler):
    earlier = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(number, earlier)


def alarm_soon(rng):
    signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 3e-4))


def test_the_first_signal_cancels_and_the_second_meets_the_earlier_handler():
    token, before = CancelToken(), signal.getsignal(signal.SIGTERM)
    with handling(signal.SIGINT, signal.default_int_handler):
        with cancel_on_signals(token):
            signal.raise_signal(signal.SIGTERM)
            assert token.reason is signal.SIGTERM
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert signal.getsignal(signal.SIGTERM) is before


def test_a_second_signal_with_a_fatal_default_kills():
    done = run_script("""
        import signal, trio_abandon
        with trio_abandon.cancel_on_signals(trio_abandon.CancelToken()):
            signal.raise_signal(signal.SIGTERM)
            print("survived one", flush=True)
            signal.raise_signal(signal.SIGTERM)
    """)
    assert (done.returncode, done.stdout) == (-signal.SIGTERM, "survived one\n")


@pytest.mark.parametrize("earlier", [signal.SIG_IGN, signal.SIG_DFL])
def test_nested_blocks_take_one_signal_each(earlier):
    outer, inner = CancelToken(), CancelToken()
    with handling(signal.SIGURG, earlier):  # whose default is to do nothing
        with cancel_on_signals(outer, signal.SIGURG, signal.SIGURG):
            with cancel_on_signals(inner, int(signal.SIGURG)):
                signal.raise_signal(signal.SIGURG)
                assert (inner.cancelled, outer.cancelled) == (True, False)
                signal.raise_signal(signal.SIGURG)
                assert outer.cancelled
                signal.raise_signal(signal.SIGURG)
        assert signal.getsignal(signal.SIGURG) is earlier


def test_bad_arguments_leave_the_handlers_alone():
    token, before = CancelToken(), signal.getsignal(signal.SIGINT)
    with pytest.raises(ValueError, match="SIGKILL, which cannot be caught"):
        with cancel_on_signals(token, signal.SIGINT, signal.SIGKILL):
            pass
    assert signal.getsignal(signal.SIGINT) is before
    with pytest.raises(TypeError, match=r"^signals must"):
        cancel_on_signals(token, "SIGINT")
    with pytest.raises(ValueError, match="unknown signal 999"):
        cancel_on_signals(token, 999)
    with pytest.raises(TypeError, match=r"^token must"):
        cancel_on_signals(signal.SIGINT)
    with (
        ThreadPoolExecutor(1) as pool,
        pytest.raises(RuntimeError, match="main thread"),
    ):
        pool.submit(cancel_on_signals(token).__enter__).result()


def test_a_signal_during_on_cancel_dispose_or_cancel():
    rng, wins = random.Random(0), []
    with handling(signal.SIGALRM, lambda *_: wins.append(token.cancel("signal"))):
        for _ in range(3000):
            token, calls, added = CancelToken(), [], 0
            wins.clear()
            alarm_soon(rng)
            for added in range(1, rng.randrange(2, 40)):
                token.on_cancel(partial(calls.append, added))
                token.on_cancel(int).dispose()
            wins.append(token.cancel("main"))
            while len(wins) < 2:
                pass
            assert sorted(wins) == [False, True]
            assert sorted(calls) == list(range(1, added + 1))


async def test_signals_that_land_anywhere_in_a_busy_run():
    async def spin():
        while True:
            with trio.move_on_after(60), token.move_on_cancel():
                await trio.lowlevel.checkpoint()
            await trio.lowlevel.checkpoint()

    rng = random.Random(0)
    with handling(signal.SIGALRM, lambda *_: token.cancel("signal")):
        for _ in range(2000):
            token = CancelToken()
            alarm_soon(rng)
            with pytest.raises(TokenCancelled), trio.fail_after(PATIENCE):
                async with open_scope(token=token) as scope:
                    scope.fork(spin)
                    scope.fork(token.wait_cancelled)
                    scope.fork(spin, token=CancelToken(token))
                    await trio.sleep_forever()


@pytest.mark.parametrize("varargs", [False, True])
def test_a_signal_just_before_a_future_waits_still_wakes_it(varargs):
    """The handler runs where `result()` has seen no result and is not yet waiting."""
    token = CancelToken()
    future = token.cancel_future(Future())
    sent = itertools.count()

    def profile(frame, event, arg):
        if frame.f_code is threading.Condition.wait.__code__ and next(sent) == 0:
            signal.raise_signal(signal.SIGUSR1)

    handler = (lambda *_: token.cancel()) if varargs else (lambda n, f: token.cancel())
    with handling(signal.SIGUSR1, handler):
        sys.setprofile(profile)
        try:
            with pytest.raises(CancelledError):
                future.result(timeout=1000)  # a lost wake-up trips the hang guard
        finally:
            sys.setprofile(None)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_overlapping_blocks_may_end_in_any_order(order):
    heard = []
    with handling(signal.SIGUSR1, lambda *_: heard.append("earlier")):
        tokens = [CancelToken() for _ in order]
        blocks = [cancel_on_signals(token, signal.SIGUSR1) for token in tokens]
        for block in blocks:
            block.__enter__()
        for index in order[:2]:
            blocks[index].__exit__(None, None, None)
        signal.raise_signal(signal.SIGUSR1)
        assert [i for i, token in enumerate(tokens) if token.cancelled] == [order[2]]
        assert heard == []
        blocks[order[2]].__exit__(None, None, None)
        signal.raise_signal(signal.SIGUSR1)
        assert heard == ["earlier"]


def test_one_block_cannot_be_open_twice():
    before = signal.getsignal(signal.SIGTERM)
    block = cancel_on_signals(CancelToken())
    with block, pytest.raises(RuntimeError, match="already open"), block:
        pass
    assert signal.getsignal(signal.SIGTERM) is before


def test_overlapping_blocks_on_different_signals_restore_their_own():
    numbers = [signal.SIGUSR1, signal.SIGUSR2]
    before = [*map(signal.getsignal, numbers)]
    first, second = (cancel_on_signals(CancelToken(), each) for each in numbers)
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert signal.getsignal(signal.SIGUSR1) is before[0]
    assert [*map(signal.getsignal, numbers)] == before


def test_a_harmless_default_action_leaves_the_handler_in_place():
    with handling(signal.SIGURG, signal.SIG_DFL):
        with cancel_on_signals(CancelToken(), signal.SIGURG):
            handler = signal.getsignal(signal.SIGURG)
            signal.raise_signal(signal.SIGURG)
            signal.raise_signal(signal.SIGURG)
            assert signal.getsignal(signal.SIGURG) is handler


def test_a_handler_with_star_args_cancels_a_future_through_another_thread():
    token, future, threads = CancelToken(), Future(), queue.SimpleQueue()
    future.add_done_callback(lambda _: threads.put(threading.current_thread()))
    token.cancel_future(future)
    with handling(signal.SIGUSR1, lambda *_: token.cancel()):
        signal.raise_signal(signal.SIGUSR1)
    assert threads.get(timeout=PATIENCE) is not threading.main_thread()


def test_an_ignored_signal_stays_so_unless_it_is_named():
    token = CancelToken()
    with handling(signal.SIGINT, signal.SIG_IGN):
        with cancel_on_signals(token):
            signal.raise_signal(signal.SIGINT)
            assert signal.getsignal(signal.SIGINT) is signal.SIG_IGN
        assert not token.cancelled
        with cancel_on_signals(token, signal.SIGINT):
            signal.raise_signal(signal.SIGINT)
        assert signal.getsignal(signal.SIGINT) is signal.SIG_IGN
    assert token.reason is signal.SIGINT


def test_one_signal_over_many_futures_takes_few_threads():
    token, threads, left = CancelToken(), set(), threading.Semaphore(0)
    stuck = threading.Event()

    def done(_):
        threads.add(threading.get_ident())
        left.release()

    token.cancel_future(Future()).add_done_callback(lambda _: stuck.wait(PATIENCE * 2))
    for _ in range(5000):
        CancelToken(token).cancel_future(Future()).add_done_callback(done)
    with cancel_on_signals(token, signal.SIGUSR1):
        signal.raise_signal(signal.SIGUSR1)
    assert all(left.acquire(timeout=PATIENCE) for _ in range(5000))
    stuck.set()
    assert len(threads) <= 4


# The helpers' queue and slots belong to the process. The next two tests each take a new
# process, since a helper of an earlier test may still be ending, and would take their
# futures or free a slot under them.


def test_a_helper_that_is_just_ending_sees_a_later_signal():
    done = run_script("""
        import signal
        from concurrent.futures import Future
        from trio_abandon import CancelToken, cancel_on_signals
        from trio_abandon._cancel import _futures

        def cancel_by_signal():
            token = CancelToken()
            future = token.cancel_future(Future())
            with cancel_on_signals(token, signal.SIGUSR1):
                signal.raise_signal(signal.SIGUSR1)
            return future

        helpers = []
        _futures._free_slots = [True]
        _futures.start_thread_soon = lambda *a: helpers.append(a)
        cancel_by_signal()
        helpers[0][0]()  # it finds the queue empty, and has yet to free its slot
        late = cancel_by_signal()
        helpers[0][1](None)
        helpers[-1][0]()
        print(len(helpers), late.cancelled())
    """)
    assert (done.stdout, done.stderr) == ("2 True\n", "")


def test_a_future_is_cancelled_when_no_thread_can_be_had():
    done = run_script("""
        import signal
        from concurrent.futures import Future
        from trio_abandon import CancelToken, cancel_on_signals
        from trio_abandon._cancel import _futures

        def refuse(*args):
            raise RuntimeError("can't start new thread")

        _futures.start_thread_soon = refuse
        token = CancelToken()
        futures = [token.cancel_future(Future()) for _ in range(10)]
        with cancel_on_signals(token, signal.SIGUSR1):
            signal.raise_signal(signal.SIGUSR1)
        print(sum(future.cancelled() for future in futures))
    """)
    assert (done.stdout, done.stderr) == ("10\n", "")


def test_a_wait_on_the_main_thread_notices_a_signal_that_does_not_interrupt_it():
    """One that lands on another thread here, and any on Windows before Python 3.14."""

    def signal_this_thread():
        while not token._state._listeners:
            pass
        signal.raise_signal(signal.SIGUSR1)

    token = CancelToken()
    thread = threading.Thread(target=signal_this_thread)
    with cancel_on_signals(token, signal.SIGUSR1):
        thread.start()
        assert token.wait_cancelled_sync()  # a missed signal trips the hang guard
    thread.join()


@pytest.mark.parametrize("first", ["SIGHUP", "SIGINT"])
def test_a_closing_terminal_cancels_and_its_second_sighup_spares_the_cleanup(first):
    done = run_script(f"""
        import signal, trio_abandon
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        with trio_abandon.cancel_on_signals(token := trio_abandon.CancelToken()):
            signal.raise_signal(signal.{first})
            signal.raise_signal(signal.SIGHUP)
            print(token.reason.name, flush=True)
        signal.raise_signal(signal.SIGHUP)
    """)
    assert (done.returncode, done.stdout) == (-signal.SIGHUP, f"{first}\n")


def test_sighup_is_left_to_nohup_and_to_a_program_that_reloads_on_it():
    stop, reload, reloads = CancelToken(), CancelToken(), []
    for handler in [signal.SIG_IGN, lambda *_: reloads.append(1)]:
        with handling(signal.SIGHUP, handler), cancel_on_signals(stop):
            assert signal.getsignal(signal.SIGHUP) is handler
            signal.raise_signal(signal.SIGHUP)
    with cancel_on_signals(reload, signal.SIGHUP), cancel_on_signals(stop):
        signal.raise_signal(signal.SIGHUP)
    assert (stop.reason, reload.reason, reloads) == (None, signal.SIGHUP, [1])


def test_nested_default_blocks_take_one_sighup_each():
    outer, inner = CancelToken(), CancelToken()
    with handling(signal.SIGHUP, signal.SIG_DFL):
        with cancel_on_signals(outer), cancel_on_signals(inner):
            signal.raise_signal(signal.SIGHUP)
            assert (inner.cancelled, outer.cancelled) == (True, False)
            signal.raise_signal(signal.SIGHUP)
            assert outer.cancelled
