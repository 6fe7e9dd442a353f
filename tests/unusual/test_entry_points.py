"""Feeds unusual objects to every public entry point: none is lost or skipped."""

import inspect
import logging
import random
import threading
from concurrent.futures import CancelledError
from functools import partial
from types import SimpleNamespace

import httpx
import pytest
import trio

import trio_abandon as ta
from trio_abandon import CancelToken, Hedger, Joiner, asgi, testing, to_thread
from trio_abandon.httpx import HedgedTransport

from ..helpers import PATIENCE, fail, succeed
from .objects import Log, holds, unusual, unusual_function

SEEDS = range(30)


@pytest.fixture
def log(monkeypatch):
    logger, handler = logging.getLogger("trio_abandon"), Log()
    monkeypatch.setattr(logger, "propagate", False)
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    yield handler
    logger.removeHandler(handler)
    logger.setLevel(level)
    assert not handler.unprintable


# Each way to run a sync function `act`. It gives what `act` returns or raises.


def as_async(act):
    async def attempt(*args):
        await trio.lowlevel.checkpoint()
        return act()

    return attempt


async def in_a_scope(joiner, act):
    async with ta.open_scope(joiner(), token=CancelToken(), timeout=PATIENCE) as scope:
        subtask = scope.fork(as_async(act), token=CancelToken())
    return subtask.result()


async def in_a_scopes_body(act):
    async with ta.open_scope():
        return act()


async def gathered(act):
    inner = partial(ta.gather, as_async(act), as_async(act))  # which share the object
    return (await ta.gather(inner))[0][1]


async def unwrapped(act):
    with ta.unwrap_failure():
        return await gathered(act)


async def mapped(act):
    return (await ta.map_concurrently(as_async(act), range(3), limit=2))[2]


async def completed(act):
    async with ta.as_completed(as_async(act), [0], limit=1) as done:
        return (await anext(done)).result()


async def raced(run, act):
    return await run(as_async(act), as_async(act), accept=lambda _: True)


async def streamed(act):
    async def items():
        yield act()

    async with Hedger().stream(items, items) as stream:
        return await anext(stream)


async def in_a_block(block, act):
    async with block():
        return act()


async def under_a_token(act):
    with CancelToken().fail_on_cancel(), (token := CancelToken()).move_on_cancel():
        token.cancel()
        return act()


async def submitted(act):
    return to_thread.submit(act).result(PATIENCE)


async def iterated(act):
    async with to_thread.wrap_iterator(act() for _ in "x") as channel:
        return await channel.receive()


GIVE_VALUES = [
    partial(in_a_scope, Joiner.all_successful),
    partial(in_a_scope, Joiner.await_all_successful),
    partial(in_a_scope, Joiner.any_successful),
    partial(in_a_scope, partial(Joiner.n_successful, 1)),
    partial(in_a_scope, Joiner.await_all),
    partial(in_a_scope, partial(Joiner.all_until, lambda _: True)),
    in_a_scopes_body,
    gathered,
    unwrapped,
    mapped,
    completed,
    partial(raced, ta.race),
    partial(raced, partial(ta.hedge, delay=0)),
    partial(raced, lambda *fns, **options: Hedger().run(*fns, **options)),
    streamed,
    partial(in_a_block, ta.open_token),
    partial(in_a_block, lambda: ta.stall_watchdog(CancelToken(), PATIENCE)),
    partial(in_a_block, lambda: ta.RateLimiter(1)),
    under_a_token,
    to_thread.run_sync,
    submitted,
    iterated,
]


async def read(act):
    async with to_thread.wrap_reader(SimpleNamespace(read=lambda _: act())) as reader:
        await reader.receive_some()


async def written(act):
    async with to_thread.wrap_writer(SimpleNamespace(write=lambda _: act())) as writer:
        await writer.send_all(b"x")


async def printed(act):
    await to_thread.print("x", file=SimpleNamespace(write=lambda _: act()))


async def requested(act):
    transport = HedgedTransport(httpx.MockTransport(as_async(act)))
    await transport.handle_async_request(httpx.Request("GET", "http://127.0.0.1"))


async def served(act):
    scope = {"type": "http", "http_version": "1.1", "method": "GET", "headers": []}
    app = asgi.CancelMiddleware(as_async(act), timeout=PATIENCE)
    await app(scope, trio.sleep_forever, succeed)


GIVE_ERRORS = [*GIVE_VALUES, read, written, printed, requested, served]


def name(way):
    parts = [way.func, *way.args] if isinstance(way, partial) else [way]
    return "-".join(getattr(part, "__name__", "other") for part in parts)


def throw(error, *args):
    raise error


@pytest.mark.parametrize("way", GIVE_VALUES, ids=name)
async def test_a_value_reaches_the_caller(way, log):
    for seed in SEEDS:
        value = unusual(random.Random(seed), object)
        arrived = await way(partial(lambda it: it, value)) is value
        assert arrived, seed


@pytest.mark.parametrize("way", GIVE_ERRORS, ids=name)
async def test_an_error_reaches_the_caller(way, log):
    for seed in SEEDS:
        error, arrived = unusual(random.Random(seed), Exception), False
        try:
            await way(partial(throw, error))
        except Exception as raised:
            arrived = holds(raised, error)
            assert not ta.is_cancellation(raised)
            assert ta.cancel_reason(raised) is None
        assert arrived, seed


# Each way to give a hook. It makes the library call the hook.


async def on_cancel(hook):
    token = CancelToken()
    token.on_cancel(hook)
    token.cancel()


async def discard_of_a_scope(hook):
    async def refused():  # with no checkpoint, so that the winner cannot cancel it
        return 0

    await ta.race(refused, partial(succeed, 1), accept=bool, discard=hook)


async def on_hedge(hook):
    await Hedger(on_hedge=hook).run(partial(fail, OSError()), succeed)


async def abandon(work=None, **hooks):
    def blocked():
        trio.from_thread.run_sync(scope.cancel)
        assert release.wait(PATIENCE)

    release = threading.Event()
    with trio.CancelScope() as scope:
        await to_thread.run_sync(partial(work or (lambda fn: fn()), blocked), **hooks)
    return release


async def hook_of_a_call(option, hook):
    release = await abandon(**{option: hook})
    if option == "on_abandon":
        await to_thread.run_sync(hook_ran.wait, PATIENCE)
    release.set()


async def hook_of_a_worker(hook):
    def work(blocked):
        with to_thread.on_abandon(hook):
            blocked()

    release = await abandon(work)
    await to_thread.run_sync(hook_ran.wait, PATIENCE)
    release.set()


async def hook_of_an_iterator(hook):
    async with to_thread.wrap_iterator([1, 2], on_abandon=hook) as channel:
        await channel.receive()


hook_ran = threading.Event()
TAKE_HOOKS = [
    on_cancel,
    discard_of_a_scope,
    on_hedge,
    partial(hook_of_a_call, "on_abandon"),
    partial(hook_of_a_call, "discard"),
    hook_of_a_worker,
    hook_of_an_iterator,
]


@pytest.mark.parametrize("way", TAKE_HOOKS, ids=name)
async def test_an_unusual_hook_runs_and_its_unusual_error_is_logged(way, log):
    def hook(*args):
        hook_ran.set()
        raise error

    for seed in SEEDS:
        rng = random.Random(seed)
        error = unusual(rng, Exception)
        hook_ran.clear()
        await way(unusual_function(rng, hook))
        await to_thread.wait_abandoned_done()
        count = sum(holds(each, error) for each in log.errors)
        assert count == 1, seed


def generator(*args):
    yield


async def async_generator(*args):
    yield


class GeneratorObject:
    def __call__(self, *args):
        yield


@pytest.mark.parametrize(
    "hook", [generator, async_generator, partial(generator), GeneratorObject()]
)
async def test_a_generator_function_is_refused_as_any_hook(hook):
    file = SimpleNamespace(read=bytes, write=len)
    for give in [
        lambda: CancelToken().on_cancel(hook),
        lambda: Joiner.all_until(hook),
        lambda: Hedger(on_hedge=hook),
        lambda: Hedger().stream(async_generator, ready=hook).__aenter__(),
        lambda: ta.open_scope(discard=hook),
        lambda: ta.gather(succeed, discard=hook),
        lambda: ta.race(succeed, accept=hook),
        lambda: ta.hedge(succeed, delay=1, accept=hook),
        lambda: ta.map_concurrently(succeed, [], limit=1, discard=hook),
        lambda: ta.as_completed(succeed, [], limit=1, discard=hook),
        lambda: to_thread.run_sync(int, on_abandon=hook),
        lambda: to_thread.run_sync(int, discard=hook),
        lambda: to_thread.submit(int, on_abandon=hook),
        lambda: to_thread.submit(int, discard=hook),
        lambda: to_thread.on_abandon(hook).__enter__(),
        lambda: to_thread.wrap_reader(file, on_abandon=hook),
        lambda: to_thread.wrap_writer(file, on_abandon=hook),
        lambda: to_thread.wrap_iterator([], on_abandon=hook),
    ]:
        with pytest.raises(TypeError, match="generator"):
            if inspect.iscoroutine(given := give()):
                await given


async def test_an_unusual_reason_arrives_everywhere(log):
    for seed in SEEDS:
        reason, token = unusual(random.Random(seed), object), CancelToken()
        entered, release = threading.Event(), threading.Event()

        def work(entered=entered, release=release):
            entered.set()
            release.wait(PATIENCE)

        future = to_thread.submit(work, token=CancelToken(token))
        assert entered.wait(PATIENCE)
        with pytest.raises(ta.TokenCancelled) as caught:
            async with ta.open_scope(token=token) as scope:
                token.cancel(reason)
                dumped = ta.dump()
        [call] = to_thread.abandoned_calls()
        release.set()
        with pytest.raises(CancelledError) as cancelled:
            future.result()
        found = [caught.value.reason, scope.reason, call.reason]
        found += [await token.wait_cancelled(), ta.cancel_reason(cancelled.value)]
        assert [each is reason for each in found] == [True] * 5, seed
        for text in [str(caught.value), dumped.format(brief=True), dumped.to_json()]:
            assert "Unusual" in text
        await to_thread.wait_abandoned_done()


def test_the_sweep_reports_an_unusual_error():
    async def scenario(error, trial):
        with trial.cancellable() as scope:
            await trio.sleep(1)
        if scope.cancelled_caught:
            raise error

    for seed in SEEDS:
        error = unusual(random.Random(seed), Exception)
        with pytest.raises(testing.CancellationBug) as caught:
            testing.sweep_cancellation(partial(scenario, error))
        arrived = holds(caught.value, error) and "Unusual" in str(caught.value)
        assert arrived, seed
