import gc
import weakref
from functools import partial

import pytest
import trio

from trio_abandon import ScopeFailed, gather, race, unwrap_failure

from ..helpers import fail, logged, succeed
from .odd_objects import ODD_ERRORS, raised_by


async def test_the_earliest_failure_is_raised_and_the_rest_logged(
    caplog, autojump_clock
):
    first, second, third, fourth = errors = [OSError(n) for n in range(4)]
    a, b, c, d = (partial(fail, error, 1 + n) for n, error in enumerate(errors))
    with pytest.raises(OSError) as caught, unwrap_failure():
        await race(partial(race, partial(race, b, a)), partial(race, d, c, a))
    assert caught.value is first
    assert logged(caplog) == [("WARNING", each) for each in (second, third, fourth)]


async def test_the_failure_keeps_its_own_cause_context_and_traceback():
    async def lookup():
        try:
            raise KeyError
        except KeyError as missing:
            raise OSError from missing

    with pytest.raises(OSError) as caught, unwrap_failure():
        await gather(lookup)
    assert type(caught.value.__context__) is type(caught.value.__cause__) is KeyError
    assert caught.traceback[-1].name == "lookup"


@pytest.mark.parametrize(
    "error",
    [
        OSError(),
        KeyboardInterrupt(),
        ExceptionGroup("", [OSError()]),
        ExceptionGroup("", [ScopeFailed("", [OSError()]), KeyError()]),
        BaseExceptionGroup("", [ScopeFailed("", [OSError()]), KeyboardInterrupt()]),
    ],
)
def test_anything_else_passes_unchanged(error, caplog):
    with pytest.raises(type(error)) as caught, unwrap_failure():
        raise error
    assert (caught.value, logged(caplog)) == (error, [])


async def test_success_and_cancellation_pass(autojump_clock):
    with unwrap_failure():
        assert await gather(succeed) == (None,)
    with trio.move_on_after(1) as outer, unwrap_failure():
        await gather(trio.sleep_forever, trio.sleep_forever)
    assert outer.cancelled_caught


async def test_a_subtasks_own_group_is_one_failure():
    group = ExceptionGroup("mine", [OSError(), KeyError()])
    with pytest.raises(ExceptionGroup) as caught, unwrap_failure():
        await gather(partial(fail, group))
    assert caught.value is group


async def test_a_cancellation_beside_the_failure_comes_at_the_next_checkpoint():
    async def cancel_and_fail():
        try:
            await trio.sleep_forever()
        finally:
            raise error

    error = OSError()
    with trio.CancelScope() as outer:
        outer.cancel()
        with pytest.raises(OSError) as caught, unwrap_failure():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(gather, trio.sleep_forever)
                await gather(cancel_and_fail)
        await trio.lowlevel.checkpoint()
    assert (caught.value, outer.cancelled_caught) == (error, True)


def test_the_group_that_a_cancel_scope_leaves_around_it_is_looked_through():
    error = OSError()
    inner = ExceptionGroup("", [ScopeFailed("", [error])])
    with pytest.raises(OSError) as caught, unwrap_failure():
        raise ExceptionGroup("", [ScopeFailed("", [inner])])
    assert caught.value is error


@pytest.mark.parametrize("kind", ODD_ERRORS)
async def test_unusual_errors(kind, caplog):
    async def unwrap():
        with unwrap_failure():
            raise ScopeFailed("", [first, second])

    first, second = kind(), kind()
    assert await raised_by(unwrap) is first
    [(_, error)] = logged(caplog)
    assert error is second


async def test_the_error_is_freed_without_the_collector():
    class Failure(Exception):
        pass

    def group():
        return ScopeFailed("", [Failure()])

    gc.disable()
    try:
        with unwrap_failure():
            raise group()
    except Failure as error:
        ref = weakref.ref(error)
    finally:
        gc.enable()
    assert ref() is None


def test_nesting_deeper_than_the_recursion_limit():
    group = error = OSError()
    for _ in range(1500):
        group = ScopeFailed("", [group])
    with pytest.raises(OSError) as caught, unwrap_failure():
        raise group
    assert caught.value is error
