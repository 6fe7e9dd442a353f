"""What a type checker must infer, and what it must refuse. `nox -s lint` checks it.

Each ``type: ignore`` marks a mistake: strict mode complains if it is not caught.
"""

from collections.abc import AsyncIterator
from concurrent.futures import Future
from functools import partial
from typing import Any, assert_type

import trio

from trio_abandon import (
    CancelToken,
    Hedger,
    Joiner,
    RateLimiter,
    ScopedValue,
    Subtask,
    as_completed,
    asgi,
    gather,
    hedge,
    map_concurrently,
    open_scope,
    open_token,
    race,
    testing,
    to_thread,
    unwrap_failure,
)


async def length(text: str) -> int:
    return len(text)


async def word() -> str:
    return "word"


def blocking(count: int, text: str) -> bytes:
    return text.encode() * count


class Total(Joiner[int, float]):
    def result(self) -> float:
        return 0.0


async def scopes() -> None:
    async with open_scope(limiter=RateLimiter(10)) as scope:
        subtask = scope.fork(length, "a")
        scope.fork(length, 1)  # type: ignore[arg-type]
        scope.fork(length)  # type: ignore[arg-type]
        scope.fork(blocking, 1, "a")  # type: ignore[arg-type]
    assert_type(subtask, Subtask[int])
    assert_type(subtask.result(), int)
    assert_type(scope.result(), None)

    async with open_scope(Total(), limiter=trio.Semaphore(2)) as total:
        pass
    assert_type(total.result(), float)
    joiner: Joiner[int, list[int]] = Joiner.all_successful()
    async with open_scope(joiner, limiter=trio.CapacityLimiter(2)) as listed:
        pass
    assert_type(listed.result(), list[int])
    async with open_scope(Joiner[int].all_successful()) as numbers:
        pass
    assert_type(numbers.result(), list[int])
    async with open_scope(Joiner[str].any_successful()) as first:
        pass
    assert_type(first.result(), str)
    async with open_scope(Joiner[str].n_successful(2)) as two:
        pass
    assert_type(two.result(), list[str])
    async with open_scope(Joiner[int].all_until(lambda s: s.result() > 1)) as handles:
        pass
    assert_type(handles.result(), list[Subtask[int]])
    async with open_scope(Joiner.await_all()) as untyped:
        pass
    assert_type(untyped.result(), list[Subtask[Any]])


async def shortcuts() -> None:
    pair = await gather(word, partial(length, "a"), timeout=1)
    assert_type(pair, tuple[str, int])
    assert_type(await gather(*[word] * 9), tuple[str, ...])
    await gather(word, length)  # type: ignore[arg-type]
    await gather(word, timeout="1")  # type: ignore[call-overload]

    assert_type(await race(word, word, accept=lambda text: text.isalpha()), str)
    await race(length)  # type: ignore[arg-type]
    assert_type(await hedge(word, word, delay=1), str)
    assert_type(await Hedger().run(word, word), str)

    assert_type(await map_concurrently(length, ["a"], limit=2), list[int])
    await map_concurrently(length, [1], limit=2)  # type: ignore[arg-type]
    async with as_completed(length, ["a"], limit=2) as done:
        async for subtask in done:
            assert_type(subtask.item, str)
            assert_type(subtask.result(), int)


async def tokens(token: CancelToken, future: Future[int]) -> None:
    with token.move_on_cancel() as cancel_scope:
        assert_type(cancel_scope, trio.CancelScope)
    async with open_token(token) as child:
        assert_type(child.cancel_future(future), Future[int])
    value = ScopedValue[str]("tenant")
    assert_type(value.get(), str)
    assert_type(value.get(None), str | None)
    value.bind(1)  # type: ignore[arg-type]


async def returns_from_a_block_that_swallows_nothing(token: CancelToken) -> int:
    with token.fail_on_cancel():
        async with open_token():
            return 1


async def threads() -> None:
    assert_type(await to_thread.run_sync(blocking, 2, "a", discard=len), bytes)
    assert_type(to_thread.submit(blocking, 2, "a"), Future[bytes])
    await to_thread.run_sync(blocking, "a", 2)  # type: ignore[arg-type]
    await to_thread.run_sync(blocking, 2)  # type: ignore[arg-type]
    async for line in to_thread.wrap_iterator(["a"]):
        assert_type(line, str)


async def words() -> AsyncIterator[str]:
    yield "a"


async def streams(reader: to_thread.Reader, trial: testing.Trial) -> None:
    assert_type(await reader.readline(), bytes)
    async with Hedger().stream(words, words, ready=lambda text: text[0]) as items:
        assert_type(await anext(items), str)
    with unwrap_failure(), to_thread.on_abandon(print), trial.cancellable():
        assert_type(asgi.current_token(), CancelToken)
