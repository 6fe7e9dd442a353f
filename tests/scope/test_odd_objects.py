"""Errors, values, reasons, joiners, limiters and hooks that are not plain."""

import logging
import sys
from collections.abc import Coroutine
from functools import partial

import pytest
import trio

from trio_abandon import (
    CancelToken,
    Joiner,
    NoResult,
    Rejected,
    ScopeFailed,
    TokenCancelled,
    as_completed,
    gather,
    map_concurrently,
    open_scope,
    race,
)

from ..helpers import fail, logged, succeed
from .odd_objects import (
    ODD_ERRORS,
    AnswersAnything,
    Hostile,
    HostileNotes,
    TextForNotes,
    raised_by,
    refuse,
)


def same(these, those):
    return sorted(map(id, these)) == sorted(map(id, those))


def throw(error, *args):
    raise error


async def in_the_body(error):
    async with open_scope():
        raise error


async def in_a_hook(hook, error):
    joiner = type("Raises", (Joiner,), {hook: staticmethod(partial(throw, error))})()
    async with open_scope(joiner, discard=id) as scope:
        scope.fork(succeed)


async def with_options(error):
    async with open_scope(token=CancelToken(), limiter=trio.Semaphore(1)) as scope:
        scope.fork(fail, error, token=CancelToken())


PLACES = [
    lambda error: gather(partial(fail, error)),
    lambda error: race(partial(fail, error), partial(fail, error)),
    lambda error: race(partial(fail, error), tolerate=OSError),
    lambda error: race(succeed, accept=partial(throw, error)),
    lambda error: map_concurrently(fail, [error], limit=1),
    lambda error: map_concurrently(throw, [error], limit=1),
    lambda error: map_concurrently(succeed, map(throw, [error]), limit=1),
    in_the_body,
    with_options,
    *(partial(in_a_hook, h) for h in ["on_fork", "on_complete", "result", "unused"]),
]


@pytest.mark.parametrize("kind", ODD_ERRORS)
async def test_an_odd_error_is_raised_from_anywhere(kind):
    for place in PLACES:
        error = kind()
        group = await raised_by(place, error)
        assert type(group) is ScopeFailed
        assert same(group.exceptions, [error])
    assert await raised_by(gather, partial(throw, error)) is error


@pytest.mark.parametrize("kind", ODD_ERRORS)
async def test_an_odd_error_is_logged_or_handed_over(kind, caplog, autojump_clock):
    caplog.set_level(logging.INFO)
    tolerated, in_discard, yielded = kind(), kind(), kind()
    await race(
        partial(fail, tolerated),
        partial(succeed, False, 1),
        partial(succeed, True, 2),
        accept=bool,
        discard=partial(throw, in_discard),
    )
    errors = [error for _, error in logged(caplog) if type(error) is not Rejected]
    assert same(errors, [tolerated, in_discard])
    async with as_completed(fail, [yielded], limit=1) as done:
        assert same([each.exception() async for each in done], [yielded])


@pytest.mark.parametrize("kind", ODD_ERRORS)
async def test_an_odd_error_beside_a_cancellation(kind):
    async def fail_in_cleanup():
        async with open_scope() as scope:
            scope.fork(trio.sleep_forever)
            scope.fork(fail_anyway)
            outer.cancel()

    async def fail_anyway():
        raise error

    async def run():
        with outer:
            await gather(fail_in_cleanup)

    outer, error = trio.CancelScope(), kind()
    found = await raised_by(run)
    wanted = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
    while isinstance(found, BaseExceptionGroup):
        [found] = found.exceptions
    assert found is wanted


async def test_an_error_without_a_repr_can_leave_a_plain_nursery():
    async def run():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(gather, partial(fail, Hostile()))

    [failed] = (await raised_by(run)).exceptions
    assert repr(failed).startswith("ScopeFailed('scope failed', [<")


async def test_earlier_notes_stay_and_ours_are_not_repeated():
    error = HostileNotes()
    earlier = list(error.__notes__)
    for _ in range(2):
        await raised_by(gather, partial(fail, error))
    assert same(error.__notes__[:2], earlier)
    assert error.__notes__[2:] == ["raised in subtask 'fail[0]'"]


async def test_an_error_that_answers_anything_gets_a_note_and_other_notes_stay():
    answers, text = AnswersAnything(), TextForNotes()
    await raised_by(race, partial(fail, answers), partial(fail, text))
    assert answers.__notes__ == ["raised in subtask 'fail[0]'"]
    assert text.__notes__ == "not a list"


@pytest.mark.parametrize("kind", ODD_ERRORS)
async def test_odd_values_and_reasons(kind):
    async def instantly(value):
        return value

    first, second, discarded = kind(), kind(), []
    makers = partial(instantly, first), partial(instantly, second)
    assert same(await gather(*makers), [first, second])
    assert same(await map_concurrently(instantly, [first], limit=1), [first])
    won = await race(*makers, discard=lambda value: discarded.append(value) or value)
    assert same([won, *discarded], [first, second])

    [rejected] = (await raised_by(race, makers[0], accept=lambda _: False)).exceptions
    assert rejected.value is first
    assert str(rejected).startswith("accept refused ")
    assert repr(rejected).startswith("Rejected(")

    async with open_scope() as scope:
        scope.cancel(first)
    assert scope.reason is first
    token = CancelToken()
    token.cancel(first)
    stopped = await raised_by(gather, trio.sleep_forever, token=token)
    assert type(stopped) is TokenCancelled
    assert stopped.reason is first


async def test_an_odd_joiner():
    class Unprintable(NoResult):
        __str__ = refuse

    class Odd(Joiner):
        __getattr__ = __setattr__ = __repr__ = __eq__ = __bool__ = refuse
        _used = "the subclass's own"

        def result(self):
            raise Unprintable

    async with open_scope(Odd()) as scope:
        subtask = scope.fork(succeed, "value")
    assert subtask.result() == "value"
    with pytest.raises(NoResult, match="Unprintable"):
        scope.result()


async def test_a_coroutine_whose_attributes_raise():
    class Odd(Coroutine):
        __await__ = close = throw = send = None
        __getattr__ = refuse

        def __await__(self):  # noqa: F811
            return succeed("value").__await__()

    assert await gather(Odd) == ("value",)


@pytest.mark.parametrize("problem", ["raises", "is cancelled"])
async def test_a_limiter_whose_exit_fails_loses_no_value(problem):
    class Limiter:
        acquire = None
        __getattr__ = __repr__ = __eq__ = __bool__ = refuse

        async def __aenter__(self):
            pass

        async def __aexit__(self, *exc_info):
            if problem == "raises":
                raise OSError
            scope.cancel()
            await trio.lowlevel.checkpoint()

    discarded = []
    async with open_scope(
        Joiner.await_all(), limiter=Limiter(), discard=discarded.append
    ) as scope:
        subtask = scope.fork(succeed, "value")
    assert (discarded, subtask.exception() is None) == (["value"], problem != "raises")


async def test_a_shared_error_is_logged_once(caplog):
    caplog.set_level(logging.INFO)
    error = OSError()
    async with open_scope(Joiner.await_all()) as scope:
        for _ in range(3):
            scope.fork(fail, error)
    assert logged(caplog) == [("INFO", error)]
    assert "and 2 more with the same error" in caplog.text


async def test_it_is_a_warning_if_any_of_its_failures_is(caplog, autojump_clock):
    async def fail_late():
        with trio.CancelScope(shield=True):
            await fail(error, 2)

    error = OSError()
    async with open_scope(Joiner()) as scope:
        scope.fork(fail, error)
        scope.fork(fail_late)
        await trio.sleep(1)
        scope.cancel()
    assert logged(caplog) == [("WARNING", error)]


async def test_a_shared_error_gets_all_its_notes_in_one_step():
    async def lengths_seen(count):
        def count_sizes(frame, event, arg):
            if "__notes__" in vars(error):
                sizes.add(len(error.__notes__))

        error, sizes, earlier = OSError(), set(), sys.getprofile()
        sys.setprofile(count_sizes)
        try:
            await raised_by(race, *[partial(fail, error)] * count)
        finally:
            sys.setprofile(earlier)
        return sizes

    # Copying or searching the notes for each subtask would show every length.
    assert await lengths_seen(20) == {20}


def generator(*args):
    yield


async def async_generator(*args):
    yield


@pytest.mark.parametrize("hook", [generator, async_generator, partial(generator)])
async def test_a_generator_function_is_refused_as_a_hook(hook):
    with pytest.raises(TypeError, match=r"^discard must .* never run"):
        open_scope(discard=hook)
    with pytest.raises(TypeError, match=r"^accept must .* never run"):
        await race(succeed, accept=hook)
    with pytest.raises(TypeError, match=r"^predicate must .* never run"):
        Joiner.all_until(hook)
    for name in ["on_fork", "on_complete"]:
        with pytest.raises(TypeError, match=rf"^Joiner.{name} must .* never run"):
            type("Lazy", (Joiner,), {name: staticmethod(hook)})


@pytest.mark.parametrize("hook", [generator, async_generator, succeed])
async def test_so_is_one_that_a_wrapper_hides(hook):
    def hidden(*args):
        return hook()

    async def use(joiner):
        async with open_scope(joiner) as scope:
            scope.fork(succeed)

    for call in [
        partial(race, succeed, accept=hidden),
        partial(use, Joiner.all_until(hidden)),
        partial(use, type("Lazy", (Joiner,), {"on_fork": hidden})()),
        partial(use, type("Lazy", (Joiner,), {"on_complete": hidden})()),
    ]:
        with pytest.RaisesGroup(pytest.RaisesExc(TypeError, match="hidden")):
            await call()


@pytest.mark.parametrize(
    ("discard", "text"),
    [
        (lambda value: generator(), "never run"),
        (lambda value: next(iter(())), "StopIteration"),
    ],
)
async def test_a_discard_that_does_no_work_is_logged(discard, text, caplog):
    await raised_by(race, succeed, accept=bool, discard=discard)
    assert text in caplog.text


async def test_the_hooks_that_give_something_may_be_generators():
    class Lazy(Joiner):
        def on_fork(self, subtask):
            self.subtask = subtask

        def result(self):
            yield "answer"

        def unused(self):
            yield self.subtask

    discarded = []
    async with open_scope(Lazy(), discard=discarded.append) as scope:
        scope.fork(succeed, "value")
    assert (list(scope.result()), discarded) == (["answer"], ["value"])


async def test_the_iterator_of_as_completed_shows_no_method():
    async with as_completed(succeed, [], limit=1) as done:
        assert [name for name in dir(done) if not name.startswith("_")] == []
