"""A scope reports what went wrong, and not what merely followed from it."""

import random
from concurrent.futures import CancelledError, Future
from functools import partial

import pytest
import trio

from trio_abandon import (
    CancelToken,
    ScopeFailed,
    SubtaskState,
    TokenCancelled,
    gather,
    open_scope,
    open_token,
    race,
    to_thread,
    unwrap_failure,
)

from ..helpers import fail, logged, succeed

# Trio runs each batch of tasks in a random order, and these races have few orders.
RUNS = 20


async def plain(end, error):
    with end:
        await fail(error, 1)


async def async_with(end, error):
    async with end:
        await fail(error, 1)


async def inside_other_resources(end, error):
    async with trio.open_memory_channel(0)[0], end, trio.open_memory_channel(0)[0]:
        await fail(error, 1)


async def slow_cleanup(end, error, shield=False):
    try:
        await plain(end, error)
    finally:
        with trio.CancelScope(shield=shield):
            await trio.sleep(1)


async def around_a_scope(end, error):
    async with end:
        await gather(partial(fail, error, 1), trio.sleep_forever)


async def inside_a_scope(end, error):
    await gather(trio.sleep_forever, partial(async_with, end, error))


async def inside_a_nursery(end, error):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(trio.sleep_forever)
        nursery.start_soon(slow_cleanup, end, error)


async def receive(channel):
    await channel.receive()


async def receive_in_a_scope(channel):
    await gather(channel.receive)


async def receive_and_complain(channel):
    try:
        await channel.receive()
    except trio.EndOfChannel:
        raise RuntimeError("the input ended early") from None


async def back_off():
    try:
        raise ConnectionError
    except ConnectionError:
        await trio.sleep_forever()


async def unwrapped(*async_fns):
    with pytest.raises(Exception) as caught, unwrap_failure():
        await gather(*async_fns)
    return caught.value


@pytest.mark.parametrize(
    "consumer", [receive, receive_in_a_scope, receive_and_complain]
)
@pytest.mark.parametrize(
    "producer",
    [
        plain,
        async_with,
        inside_other_resources,
        slow_cleanup,
        partial(slow_cleanup, shield=True),
        around_a_scope,
        inside_a_scope,
        inside_a_nursery,
    ],
)
async def test_the_producers_error_is_raised(producer, consumer, autojump_clock):
    for _ in range(RUNS // 4):
        error, (send, channel) = ValueError(), trio.open_memory_channel(0)
        both = partial(producer, send, error), partial(consumer, channel)
        assert await unwrapped(*both) is error


async def test_the_consumers_error_is_raised(autojump_clock):
    for _ in range(RUNS):
        error, (send, channel) = ValueError(), trio.open_memory_channel(0)
        both = partial(send.send, 1), partial(async_with, channel, error)
        assert await unwrapped(*both) is error


async def test_the_bodys_error_is_raised(autojump_clock):
    error, (send, channel) = ValueError(), trio.open_memory_channel(0)
    with pytest.raises(ValueError), unwrap_failure():
        async with open_scope() as scope:
            scope.fork(channel.receive)
            await slow_cleanup(send, error)


async def test_without_unwrapping_it_is_the_groups_cause_and_is_logged(
    caplog, autojump_clock
):
    error, (send, channel) = ValueError(), trio.open_memory_channel(0)
    with pytest.raises(ScopeFailed) as caught:
        await gather(partial(slow_cleanup, send, error), channel.receive)
    assert [type(each) for each in caught.value.exceptions] == [trio.EndOfChannel]
    assert caught.value.__cause__ is error
    assert logged(caplog) == [("WARNING", error)]


async def test_an_error_that_a_retry_has_caught_is_not_the_cause(
    caplog, autojump_clock
):
    error = KeyError()
    assert await unwrapped(back_off, partial(fail, error, 1)) is error
    broken = trio.BrokenResourceError()
    broken.__cause__ = ConnectionResetError()
    assert await unwrapped(back_off, partial(fail, broken, 1)) is broken
    assert logged(caplog) == []

    shuffle = random.Random(0).shuffle
    for _ in range(RUNS):
        error, (send, channel) = ValueError(), trio.open_memory_channel(0)
        parts = [back_off, partial(async_with, send, error), channel.receive]
        shuffle(parts)
        assert await unwrapped(*parts) is error


async def test_an_error_handled_around_the_scope_is_not_the_cause(autojump_clock):
    try:
        raise KeyError
    except KeyError:
        with pytest.raises(trio.EndOfChannel), unwrap_failure():
            async with open_scope() as scope:
                scope.fork(fail, trio.EndOfChannel(), 1)
                await trio.sleep_forever()


async def test_a_failed_cleanup_is_not_the_cause(autojump_clock):
    async def fail_in_cleanup():
        try:
            await trio.sleep_forever()
        finally:
            raise OSError

    error = trio.BrokenResourceError()
    assert await unwrapped(fail_in_cleanup, partial(fail, error, 1)) is error


async def test_a_nested_scope_fails_when_its_first_subtask_does(autojump_clock):
    async def slow_to_stop():
        with trio.CancelScope(shield=True):
            await trio.sleep(5)

    error = ValueError()
    nested = partial(gather, partial(fail, error, 1), slow_to_stop)
    assert await unwrapped(partial(fail, KeyError(), 2), nested) is error


# Ways to stop as asked.


async def wait_for_a_submitted_call():
    async with open_token() as token:
        future = to_thread.submit(to_thread.sleep, 100, token=token)
        await trio.to_thread.run_sync(future.result)


async def wait_for_a_plain_future():
    async with open_token() as token:
        future = token.cancel_future(Future())
        await trio.to_thread.run_sync(future.result)


async def dress_up_the_token():
    async with open_token() as token:
        with trio.CancelScope(shield=True):
            await token.wait_cancelled()
        raise RuntimeError("aborted") from TokenCancelled(token)


async def dress_up_the_cancellation():
    try:
        await trio.sleep_forever()
    except trio.Cancelled as cancelled:
        raise RuntimeError("aborted") from cancelled


async def pass_it_on_to_a_token():
    token = CancelToken()
    try:
        await trio.sleep_forever()
    finally:
        token.cancel()
        token.raise_if_cancelled()


async def in_a_nursery():
    async with trio.open_nursery() as nursery:
        nursery.start_soon(pass_it_on_to_a_token)
        await trio.sleep_forever()


WITH_OPEN_TOKEN = [
    wait_for_a_submitted_call,
    wait_for_a_plain_future,
    dress_up_the_token,
]


@pytest.mark.parametrize(
    "sibling",
    [*WITH_OPEN_TOKEN, dress_up_the_cancellation, pass_it_on_to_a_token, in_a_nursery],
)
async def test_a_sibling_that_stops_as_asked_has_not_failed(sibling, caplog):
    error = KeyError()
    with pytest.raises(ScopeFailed) as caught:
        await gather(sibling, partial(gather, sibling), partial(fail, error, 0.005))
    assert caught.value.exceptions == (error,)
    assert await race(sibling, partial(succeed, "won", 0.005)) == "won"
    with trio.move_on_after(0.005) as outer:
        await gather(sibling)
    assert outer.cancelled_caught
    assert logged(caplog) == []


@pytest.mark.parametrize("work", WITH_OPEN_TOKEN)
async def test_a_timeout_around_open_token_is_quiet(work):
    with trio.move_on_after(0.005) as outer:
        await work()
    assert outer.cancelled_caught


async def test_an_error_raised_from_a_subtasks_own_token_is_no_failure():
    async def stop():
        token.cancel()
        raise CancelledError from TokenCancelled(token)

    token = CancelToken()
    async with open_scope() as scope:
        subtask = scope.fork(stop, token=token)
    assert subtask.state is SubtaskState.CANCELLED


async def test_a_stop_that_nobody_here_asked_for_is_a_failure():
    token = CancelToken()
    token.cancel()
    for error in [CancelledError(), TokenCancelled(token)]:
        assert await unwrapped(partial(fail, error), trio.sleep_forever) is error
