"""`Hedger.stream`: where each error goes."""

import gc
import threading
import weakref
from contextlib import asynccontextmanager, suppress
from functools import partial

import pytest
import trio

from trio_abandon import CancelToken, Hedger, ScopeFailed, TokenCancelled

from ..helpers import fail, logged, succeed
from .attempts import UNUSUAL_ERRORS
from .streams import FORMS, Source, read_all


@pytest.mark.parametrize("form", FORMS)
async def test_a_failure_before_the_win_starts_the_next_attempt(
    form, caplog, autojump_clock
):
    error = OSError()
    first, second = Source("x", 1, error), Source("B")
    fns = partial(form, first), partial(form, second)
    assert await read_all(Hedger(delay=9), *fns, ready=str.isupper) == ["B"]
    assert (first.closed_at, second.opened_at) == (1, 1)
    assert logged(caplog) == [("INFO", error)]


async def test_when_every_attempt_fails_the_errors_come_together(autojump_clock):
    fns = lambda: 1 / 0, partial(fail, KeyError()), Source(OSError()).manager
    with pytest.raises(ScopeFailed) as caught:
        await read_all(Hedger(), *fns)
    kinds = [type(error) for error in caught.value.exceptions]
    assert kinds == [ZeroDivisionError, KeyError, OSError]


async def test_an_error_that_is_not_tolerated_ends_the_race(autojump_clock):
    slow, unused = Source(99), Source("c")
    fns = slow.manager, Source(KeyError()).manager, unused.manager
    with pytest.RaisesGroup(KeyError):
        await read_all(Hedger(delay=1), *fns, tolerate=OSError)
    assert (slow.closed_at, unused.opened_at) == (1, None)


@pytest.mark.parametrize("form", FORMS)
async def test_the_winners_error_follows_its_items_ungrouped(
    form, caplog, autojump_clock
):
    error, backup = OSError(), Source("z")
    fns = partial(form, Source("a", "b", error)), backup.manager
    async with Hedger().stream(*fns) as items:
        assert [await anext(items), await anext(items)] == ["a", "b"]
        with pytest.raises(OSError) as caught:
            await anext(items)
        with pytest.raises(trio.BrokenResourceError):
            await anext(items)
    assert (caught.value, backup.opened_at, logged(caplog)) == (error, None, [])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "error", [KeyError(), KeyboardInterrupt(), ExceptionGroup("", [KeyError()])]
)
async def test_the_bodys_error_comes_out_as_it_is(form, error, autojump_clock):
    source = Source("a", "b")
    with pytest.raises(type(error)) as caught:
        async with Hedger().stream(partial(form, source)):
            raise error
    assert (caught.value, source.closed_at) == (error, 0)


@pytest.mark.parametrize("by", ["token", "cancel scope"])
async def test_a_cancellation_does_not_replace_the_bodys_error(by, autojump_clock):
    token = CancelToken()
    with pytest.raises(KeyError), trio.CancelScope() as scope:
        async with Hedger().stream(Source("a").manager, token=token):
            (token if by == "token" else scope).cancel()
            raise KeyError


async def test_the_tokens_cancelled_is_taken_out_of_the_bodys_group(autojump_clock):
    token = CancelToken()
    with pytest.RaisesGroup(KeyError):
        async with Hedger().stream(Source("a").manager, token=token):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(trio.sleep_forever)
                token.cancel()
                try:
                    await trio.sleep_forever()
                finally:
                    raise KeyError


class NoTruth:
    def __bool__(self):
        raise ZeroDivisionError


@pytest.mark.parametrize(
    ("ready", "error"),
    [
        (lambda _: 1 / 0, ZeroDivisionError),
        (lambda _: NoTruth(), ZeroDivisionError),
        (lambda item: succeed(item), TypeError),
        (lambda item: (letter for letter in item), TypeError),
    ],
)
async def test_an_error_from_ready_is_never_tolerated_and_is_ungrouped(
    ready, error, autojump_clock
):
    sources = Source(99), Source("b", "b"), Source("c")
    with pytest.raises(error):
        await read_all(Hedger(delay=1), *[s.manager for s in sources], ready=ready)
    assert [source.closed_at for source in sources] == [1, 1, None]
    assert sources[1].given == ["b"]


async def test_two_errors_from_ready_in_one_tick_lose_neither(caplog, autojump_clock):
    go = trio.Event()

    async def first():
        await go.wait()
        yield "a"

    async def second():
        go.set()
        await trio.lowlevel.cancel_shielded_checkpoint()
        yield "b"

    with pytest.raises(KeyError) as caught:
        await read_all(Hedger(delay=1), first, second, ready={}.__getitem__)
    [(level, other)] = logged(caplog)
    assert (level, {*caught.value.args, *other.args}) == ("ERROR", {"a", "b"})


@pytest.mark.parametrize("open_fn", [list, succeed, trio.Lock])
async def test_something_that_is_no_stream_is_a_plain_type_error(
    open_fn, autojump_clock
):
    backup = Source("b")
    with pytest.raises(TypeError, match="must give an async iterable"):
        await read_all(Hedger(), open_fn, backup.manager)
    assert backup.opened_at is None


async def test_an_error_of_the_winners_that_was_not_read_comes_at_the_exit(
    autojump_clock,
):
    with pytest.raises(OSError):
        async with Hedger().stream(Source("a", 2, OSError()).manager) as items:
            with trio.move_on_after(1):
                async for _ in items:
                    pass
            await trio.sleep(5)
    with pytest.raises(OSError):
        async with Hedger().stream(Source("a", close_error=OSError()).manager):
            pass


async def test_errors_in_closing_that_cannot_be_raised_are_logged(
    caplog, autojump_clock
):
    errors = OSError(), KeyError(), OSError()
    steps = 99, 99, "c"
    fns = [Source(s, close_error=e).manager for s, e in zip(steps, errors, strict=True)]
    with pytest.raises(ZeroDivisionError):
        async with Hedger(delay=1).stream(*fns, tolerate=OSError):
            raise ZeroDivisionError
    assert logged(caplog) == list(
        zip(["INFO", "WARNING", "WARNING"], errors, strict=True)
    )


async def test_closing_has_a_time_limit_which_loses_no_error(caplog, autojump_clock):
    fns = (
        Source(error := OSError(), close_takes=99).manager,
        Source("b", close_takes=99).manager,
    )
    assert await read_all(Hedger(), *fns) == ["b"]
    assert trio.current_time() == 10
    assert logged(caplog) == [("ERROR", None), ("INFO", error), ("ERROR", None)]
    assert "'Source.manager' timed out after 5 s" in caplog.text


async def test_a_context_manager_may_change_or_suppress_an_error(autojump_clock):
    @asynccontextmanager
    async def translating():
        try:
            yield Source("a", OSError()).generator()
        except OSError as error:
            raise KeyError from error

    @asynccontextmanager
    async def suppressing():
        with suppress(OSError):
            yield Source("a", OSError()).generator()

    with pytest.raises(KeyError):
        await read_all(Hedger(), translating)
    assert await read_all(Hedger(), suppressing) == ["a"]


@pytest.mark.parametrize("reads_on", [True, False])
async def test_a_task_in_a_streams_nursery_may_fail_between_reads(
    reads_on, autojump_clock
):
    async def stream():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(fail, OSError(), 1)
            yield "a"
            await trio.sleep_forever()

    with pytest.RaisesGroup(OSError):
        async with Hedger().stream(stream) as items:
            await trio.sleep(2)
            assert await anext(items) == "a"
            if reads_on:
                await anext(items)
    assert trio.current_time() == 2


async def test_a_nursery_that_adds_to_the_error_of_a_read_keeps_its_group():
    async def fail_on_the_way_out():
        try:
            await trio.sleep_forever()
        finally:
            raise KeyError

    @asynccontextmanager
    async def stream():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(fail_on_the_way_out)
            yield Source("a", OSError()).generator()

    with pytest.RaisesGroup(OSError, KeyError):
        await read_all(Hedger(), stream)


async def test_an_error_that_comes_with_a_ctrl_c_is_kept(caplog, autojump_clock):
    group = BaseExceptionGroup("", [KeyboardInterrupt(), error := OSError()])
    with pytest.RaisesGroup(KeyboardInterrupt, KeyError, flatten_subgroups=True):
        async with Hedger().stream(Source("a", 2, group).generator) as items:
            with trio.move_on_after(1):
                async for _ in items:
                    pass
            try:
                await trio.sleep_forever()
            finally:
                raise KeyError
    [(level, failure)] = logged(caplog)
    assert (level, failure.exceptions) == ("WARNING", (error,))


async def test_ctrl_c_can_land_in_the_users_code_until_it_closes(autojump_clock):
    protected = []

    def look(*_):
        protected.append(trio.lowlevel.currently_ki_protected())
        return True

    async def stream():
        try:
            yield look()
        finally:
            look()

    @asynccontextmanager
    async def manager():
        look()
        yield stream()
        look()

    async def opener():
        look()
        return manager()

    async with Hedger().stream(opener, ready=look):
        look()
    assert protected == [False] * 5 + [True]


@pytest.mark.parametrize("kind", UNUSUAL_ERRORS)
async def test_unusual_errors_and_items(kind, autojump_clock):
    error, item = kind(), kind()

    async def stream(*items):
        for each in items:
            yield each
        raise error

    got = []
    try:
        async with Hedger().stream(stream, partial(stream, item, None)) as items:
            async for each in items:
                got.append(each)
    except kind as exc:
        got.append(exc)
    assert list(map(id, got)) == [id(item), id(None), id(error)]


@pytest.mark.parametrize("own_close", [True, False])
async def test_a_stream_behind_a_proxy_is_closed(own_close, autojump_clock):
    closed = []

    class Proxy:
        def __aiter__(self):
            return Source("a").generator()

        def __getattr__(self, name):
            if name == "close" or own_close:
                return partial(closed.append, name)
            raise KeyError(name)

    if own_close:
        Proxy.close = lambda _: closed.append("close")
    assert await read_all(Hedger(), Proxy) == ["a"]
    assert closed == ["close"]


async def test_the_winner_is_freed_without_the_collector(autojump_clock):
    async def source():
        yield "a"

    freed = weakref.ref(source)
    gc.disable()
    try:
        await read_all(Hedger(delay=1), Source(9).generator, source)
        del source
        await trio.sleep(1)
        assert freed() is None
    finally:
        gc.enable()


def yields(item):
    yield item


@pytest.mark.parametrize(
    ("error", "options"),
    [
        (TypeError, {"ready": succeed}),
        (TypeError, {"ready": yields}),
        (TypeError, {"tolerate": 3}),
        (ValueError, {"timeout": -1}),
        (TypeError, {"token": "esc"}),
    ],
)
def test_bad_arguments_fail_at_the_call(error, options):
    with pytest.raises(error, match=next(iter(options))):
        Hedger().stream(list, **options)


async def test_misuse(autojump_clock):
    with pytest.raises(TypeError, match=r"open_fns.*coroutine object"):
        Hedger().stream(succeed())
    with pytest.RaisesGroup(LookupError):
        await read_all(Hedger())
    async with (block := Hedger().stream(Source("a").manager)) as items:
        with pytest.raises(RuntimeError, match="serves one block"):
            await block.__aenter__()
        assert not [name for name in dir(block) + dir(items) if name[0] != "_"]


@pytest.mark.parametrize("in_thread", [False, True])
@pytest.mark.parametrize("before", [[], ["a"]])
async def test_a_stream_that_sees_the_token_first_has_not_failed(
    before, in_thread, caplog, autojump_clock
):
    token = CancelToken()

    async def polling():
        for item in before:
            yield item
        if in_thread:
            thread = threading.Thread(target=token.cancel)
            thread.start()
            thread.join()
        else:
            token.cancel()
        token.raise_if_cancelled()

    backup = Source("b")
    with pytest.raises(TokenCancelled):
        await read_all(Hedger(), polling, backup.manager, token=token)
    assert (backup.opened_at, logged(caplog)) == (None, [])


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("form", [Source.generator, Source.manager])
async def test_an_interrupt_in_the_winner_comes_alone(form, kind, autojump_clock):
    with pytest.RaisesGroup(kind):
        await read_all(Hedger(), partial(form, Source("a", kind())))


@pytest.mark.parametrize("open_fn", [Source.generator, Source.awaited_with_close])
async def test_an_open_function_that_needs_arguments_is_a_plain_type_error(
    open_fn, autojump_clock
):
    with pytest.raises(TypeError, match="missing 1 required"):
        await read_all(Hedger(delay=1), Source(5, "a").manager, open_fn)


async def test_a_type_error_inside_an_open_function_is_a_failure(autojump_clock):
    assert await read_all(Hedger(), lambda: len(1), Source("b").manager) == ["b"]


@pytest.mark.parametrize("stall", [False, True])
async def test_a_close_that_times_out_does_not_make_a_part_look_whole(
    stall, caplog, autojump_clock
):
    async def crash():
        await trio.sleep(1)
        raise OSError

    @asynccontextmanager
    async def cancelled_from_within():
        try:
            with trio.fail_after(1 if stall else 9):
                async with trio.open_nursery() as nursery:
                    if not stall:
                        nursery.start_soon(crash)
                    yield Source("a", 99, "b").generator()
        finally:
            await trio.sleep_forever()

    with pytest.raises(trio.BrokenResourceError, match="closing it timed out"):
        await read_all(Hedger(), cancelled_from_within)
    assert trio.current_time() == 6


@pytest.mark.parametrize("form", [Source.with_aclose, Source.manager])
async def test_a_close_that_times_out_loses_no_ctrl_c(form, caplog, autojump_clock):
    source = Source("a", KeyboardInterrupt(), close_takes=99)
    with pytest.RaisesGroup(KeyboardInterrupt):
        await read_all(Hedger(), partial(form, source))
