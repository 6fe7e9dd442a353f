import copy
import dis
import enum
import gc
import itertools
import sys
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import pytest
import trio
from trio.lowlevel import currently_ki_protected
from trio.testing import assert_checkpoints, wait_all_tasks_blocked

from trio_abandon import CancelToken, TokenCancelled

from ..helpers import PATIENCE, logged, succeed


def test_the_first_reason_stays():
    token = CancelToken()
    assert (token.cancelled, token.reason, token.origin) == (False, None, None)
    assert "not cancelled" in repr(token)
    assert str(TokenCancelled(token)) == "cancelled"
    token.raise_if_cancelled()
    assert [token.cancel(0), token.cancel(0), token.cancel(1)] == [True, False, False]
    assert (token.cancelled, token.reason) == (True, 0)
    for _ in range(2):  # a catch-all does not use it up
        with pytest.raises(TokenCancelled, match="reason '0' by thread") as caught:
            token.raise_if_cancelled()
    assert (caught.value.reason, caught.value.token) == (0, token)


async def test_origin_names_the_task_or_thread_and_the_line():
    token = CancelToken()
    token.cancel()
    line = sys._getframe().f_lineno - 1
    task = trio.lowlevel.current_task().name
    assert token.origin == f"task {task!r} at {__file__}:{line}"
    assert token.reason == "unspecified"
    token = CancelToken()
    await trio.to_thread.run_sync(token.cancel, thread_name="ui")
    assert token.origin.startswith("thread 'ui' at ")


class Why(enum.Enum):
    ESC = 1


class Unprintable:
    def __str__(self):
        raise OSError


@pytest.mark.parametrize(
    ("reason", "text"), [(Why.ESC, "ESC"), (42, "42"), (Unprintable(), "Unprintable")]
)
async def test_trio_gets_the_reason_as_text(reason, text):
    token = CancelToken()
    with token.move_on_cancel():
        token.cancel(reason)
        with pytest.raises(trio.Cancelled) as caught:
            await trio.lowlevel.checkpoint()
    assert text in caught.value.reason
    assert "Why" not in caught.value.reason
    assert token.reason is reason


def test_callbacks_run_once_in_order_and_a_bad_one_is_logged(caplog):
    token, calls = CancelToken(), []
    token.on_cancel(partial(calls.append, "first"))
    token.on_cancel(lambda: 1 / 0)
    with token.on_cancel(partial(calls.append, "left the block")):
        pass
    token.on_cancel(lambda: disposed.dispose())
    disposed = token.on_cancel(partial(calls.append, "disposed"))
    token.on_cancel(lambda: calls.append(threading.current_thread().name))
    thread = threading.Thread(target=token.cancel, name="canceller")
    thread.start()
    thread.join()
    token.cancel()
    token.on_cancel(partial(calls.append, "at once")).dispose()
    assert calls == ["first", "canceller", "at once"]
    assert [(lvl, type(e)) for lvl, e in logged(caplog)] == [
        ("ERROR", ZeroDivisionError)
    ]


def test_an_exit_in_a_callback_comes_out_after_the_rest_have_run():
    token = CancelToken()
    token.on_cancel(partial(sys.exit, 1))
    token.on_cancel(partial(sys.exit, 2))
    child = CancelToken(token)
    with pytest.raises(SystemExit, match="1"):
        token.cancel()
    assert child.cancelled


def test_a_child_follows_any_parent_and_no_parent_follows_it():
    a, b = CancelToken(), CancelToken()
    child, loner = CancelToken(a, b), CancelToken(a, a)
    loner.cancel("own")
    assert not a.cancelled
    b.cancel("b")
    a.cancel("a")
    assert (child.reason, child.origin, loner.reason) == ("b", b.origin, "own")
    assert CancelToken(CancelToken(), a, b).reason == "a"


def test_a_chain_longer_than_the_recursion_limit():
    root = token = CancelToken()
    for _ in range(20_000):
        token = CancelToken(token)
    root.cancel("deep")
    assert token.reason == "deep"


def test_a_child_that_is_listened_to_survives_its_last_reference():
    root, calls = CancelToken(), []
    CancelToken(CancelToken(root)).on_cancel(partial(calls.append, "called"))
    gc.collect()
    root.cancel()
    assert calls == ["called"]


def dropped(parent, done):
    CancelToken(CancelToken(parent))


def cancelled(parent, done):
    child = CancelToken(parent)
    child.on_cancel(lambda: child)
    child.cancel()


def disposed_late(parent, done):
    CancelToken(CancelToken(parent)).on_cancel(int).dispose()


def born_cancelled(parent, done):
    child = CancelToken(done, parent)
    child.on_cancel(lambda: child)


@pytest.mark.parametrize("finish", [dropped, cancelled, disposed_late, born_cancelled])
@pytest.mark.slow
def test_100_000_finished_children_leave_memory_flat(finish):
    parent, done = CancelToken(), CancelToken()
    done.cancel()
    gc.collect()
    before = sys.getallocatedblocks()
    for _ in range(100_000):
        finish(parent, done)
    gc.collect()
    assert sys.getallocatedblocks() - before < 2000


def test_cancel_future():
    token, release = CancelToken(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(release.wait, PATIENCE)
        queued = token.cancel_future(pool.submit(int))
        token.cancel()
        assert queued.cancelled()
        release.set()
    assert running.result() is True
    assert token.cancel_future(Future()).cancelled()


def test_the_token_lets_go_of_a_future_that_is_done():
    token = CancelToken()
    future = token.cancel_future(Future())
    future.set_result(1)
    ref = weakref.ref(future)
    del future
    assert ref() is None


def test_a_future_that_cannot_be_cancelled_is_logged(caplog):
    class Broken(Future):
        def cancel(self):
            raise OSError

    token = CancelToken()
    token.cancel_future(Broken())
    assert token.cancel()
    assert [(lvl, type(e)) for lvl, e in logged(caplog)] == [("ERROR", OSError)]


async def test_waiting_in_a_task():
    token = CancelToken()

    async def cancel_from_a_thread():
        await wait_all_tasks_blocked()
        await trio.to_thread.run_sync(token.cancel, Why.ESC)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(cancel_from_a_thread)
        assert await token.wait_cancelled() is Why.ESC
    with assert_checkpoints():
        assert await token.wait_cancelled() is Why.ESC


def test_waiting_in_a_thread():
    token = CancelToken()
    assert token.wait_cancelled_sync(0) is False
    with ThreadPoolExecutor(2) as pool:
        waits = [
            pool.submit(token.wait_cancelled_sync, t) for t in [None, float("inf")]
        ]
        token.cancel()
    assert [wait.result() for wait in waits] == [True, True]
    assert token.wait_cancelled_sync(0) is True


def test_bad_arguments():
    token = CancelToken()
    for call, error, match in [
        (partial(CancelToken, [token]), TypeError, "parents must"),
        (partial(token.cancel, None), ValueError, "^reason must"),
        (partial(token.on_cancel, succeed), TypeError, "^callback must be a sync"),
        (partial(token.on_cancel, None), TypeError, "^callback must"),
        (partial(token.cancel_future, 3), TypeError, "^future must"),
        (partial(token.wait_cancelled_sync, -1), ValueError, "^timeout must"),
        (partial(token.move_on_cancel, grace=float("nan")), ValueError, "^grace must"),
        (partial(token.fail_on_cancel, grace=None), TypeError, "^grace must"),
        (partial(copy.copy, token), TypeError, "cannot be copied"),
        (token.move_on_cancel().__enter__, RuntimeError, "needs Trio"),
    ]:
        with pytest.raises(error, match=match):
            call()
    assert not token.cancelled


def test_the_token_lets_go_of_a_callback_that_has_run():
    token, callback = CancelToken(), partial(int)
    token.on_cancel(callback)
    ref = weakref.ref(callback)
    del callback
    token.cancel()
    gc.collect()
    assert ref() is None


async def test_a_wait_that_gave_up_leaves_no_listener(autojump_clock):
    token = CancelToken()
    assert not token.wait_cancelled_sync(0)
    with trio.move_on_after(1):
        await token.wait_cancelled()
    assert not token._state._listeners


def test_parents_let_go_of_a_cancelled_child_that_is_still_held():
    first, second = CancelToken(), CancelToken()
    child = CancelToken(first, second)
    first.cancel()
    assert child.cancelled
    assert not second._state._listeners


def test_a_token_stays_linked_when_one_of_its_users_leaves():
    root, calls = CancelToken(), []
    held, dropped = CancelToken(root), CancelToken(root)
    dropped.on_cancel(partial(calls.append, "stays"))
    leaves = dropped.on_cancel(partial(calls.append, "leaves"))
    child = CancelToken(held, dropped)
    del dropped
    gc.collect()
    leaves.dispose()
    child.cancel()
    root.cancel()
    assert held.cancelled
    assert calls == ["stays"]


async def test_ctrl_c_during_cancel_never_strands_a_listener():
    def ctrl_c(frame, event, arg):
        if not trio.lowlevel.currently_ki_protected() and next(calls) == point:
            raise KeyboardInterrupt

    earlier = sys.gettrace()
    for point in itertools.count():  # noqa: B007 (ctrl_c reads it)
        token, calls = CancelToken(), itertools.count()
        with token.move_on_cancel() as scope:
            sys.settrace(ctrl_c)
            try:
                token.cancel()
                break
            except KeyboardInterrupt:
                assert scope.cancel_called == token.cancelled
            finally:
                sys.settrace(earlier)
    assert point > 0


def test_a_cancel_from_a_thread_reaches_a_future_before_it_returns():
    token = CancelToken()
    future = token.cancel_future(Future())
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: token.cancel() and future.cancelled()).result()


async def test_ctrl_c_at_any_step_of_a_cancel_skips_no_callback_and_repeats_none():
    def ctrl_c(frame, event, arg):
        ours = frame.f_code is not callback.__code__
        frame.f_trace_opcodes = ours
        # CPython runs signal handlers after a call instruction, and not before it.
        calling = "CALL" in dis.opname[frame.f_code.co_code[frame.f_lasti]]
        open_to_it = ours and not calling and not currently_ki_protected()
        if event in ("call", "opcode") and open_to_it and next(steps) == point:
            raise KeyboardInterrupt
        return ctrl_c if ours else None

    def callback():
        calls.append("Python")

    earlier = sys.gettrace()
    for point in itertools.count():
        token, steps, calls = CancelToken(), itertools.count(), []
        token.on_cancel(callback)
        token.on_cancel(partial(calls.append, "C"))
        sys.settrace(ctrl_c)
        try:
            token.cancel()
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(earlier)
        assert calls == ["Python", "C"] * token.cancelled, point
    assert point > 10


def test_many_futures_side_by_side_are_cancelled_on_the_cancelling_thread():
    token, threads = CancelToken(), []
    for _ in range(100):
        future = token.cancel_future(Future())
        future.add_done_callback(lambda _: threads.append(threading.get_ident()))
    token.cancel()
    assert threads == [threading.get_ident()] * 100


def test_a_callback_that_hides_a_generator_is_logged(caplog):
    token = CancelToken()
    token.on_cancel(lambda: (each for each in ()))
    token.cancel()
    assert [(level, type(error)) for level, error in logged(caplog)] == [
        ("ERROR", TypeError)
    ]


def test_a_reason_whose_text_is_an_odd_str_still_prints():
    class Text(str):
        def __str__(self):
            return self

        def __repr__(self):
            raise ZeroDivisionError

    token = CancelToken()
    token.cancel(Text("stop"))
    assert repr(token).endswith("cancelled: 'stop'>")
