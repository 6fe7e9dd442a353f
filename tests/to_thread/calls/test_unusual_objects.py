"""Errors, values and hooks whose methods do anything at all."""

import concurrent.futures as cf
import dataclasses
import functools

import pytest

from trio_abandon import CancelToken, to_thread
from trio_abandon.to_thread import submit

from ...helpers import PATIENCE, Problems, logged
from ..tools import Gate, abandon, leaves_no_call, settle, started, until  # noqa: F401


def refuse(self, *args):
    raise ZeroDivisionError


class AnswersAnything(Exception):
    def __getattr__(self, name):
        return None


class Hostile(Exception):
    __getattr__ = __repr__ = __str__ = __bool__ = __eq__ = __hash__ = refuse


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    pass


unusual = pytest.mark.parametrize("kind", [Problems, AnswersAnything, Hostile, Frozen])


def opened(**options):
    (gate := Gate(**options)).open()
    return gate


def raised_by(fn):
    try:
        fn()
    except Exception as exc:
        return exc


@unusual
async def test_it_reaches_the_caller(kind):
    thing, caught = kind(), None
    assert await to_thread.run_sync(opened(value=thing)) is thing
    try:
        await to_thread.run_sync(opened(error=thing))
    except kind as exc:
        caught = exc
    assert caught is thing
    future = submit(opened(value=thing))
    assert future.result(PATIENCE) is thing
    future = submit(opened(error=thing))
    assert cf.wait([future], PATIENCE, cf.FIRST_EXCEPTION).done
    assert future.exception() is raised_by(future.result) is thing


@unusual
async def test_it_reaches_discard_or_the_log(kind, caplog):
    thing, got = kind(), []
    value, error = Gate(thing), Gate(error=thing)

    def discard(value):
        got.append(value)
        raise thing

    def in_a_block():
        with to_thread.on_abandon(opened(error=thing)):
            error()

    await abandon(value, discard=discard)
    value.open()
    settle()
    await abandon(in_a_block, when=error.entered.is_set, interrupt_sockets=True)
    await until(lambda: len(logged(caplog)) == 2)
    error.open()
    settle()
    assert [each is thing for each in got] == [True]
    assert [(level, each is thing) for level, each in logged(caplog)] == [
        ("ERROR", True),
        ("ERROR", True),
        ("INFO", True),
    ]


@unusual
def test_it_serves_as_a_reason_a_function_and_a_hook(kind, caplog):
    gate, token, reason = Gate(error=OSError()), CancelToken(), kind()
    hook = type("Hook", (kind,), {"__call__": lambda self: gate.open()})()
    work = type("Work", (kind,), {"__call__": lambda self: gate()})()
    future = submit(work, token=token, on_abandon=hook)
    assert gate.entered.wait(PATIENCE)
    token.cancel(reason)
    settle()
    assert raised_by(future.result).__cause__.reason is reason
    assert logged(caplog) == [("INFO", gate.error)]


def generator(*args):
    yield


async def async_generator(*args):
    yield


@pytest.mark.parametrize("option", ["on_abandon", "discard"])
@pytest.mark.parametrize(
    "hook", [generator, async_generator, functools.partial(generator)]
)
async def test_a_generator_function_is_refused_as_a_hook(option, hook):
    with pytest.raises(TypeError, match=f"{option} .* generator"):
        await to_thread.run_sync(pytest.fail, **{option: hook})
    with pytest.raises(TypeError, match=f"{option} .* generator"):
        submit(pytest.fail, **{option: hook})


def test_a_hidden_generator_function_is_logged(caplog):
    started(gate := Gate(), discard=lambda value: generator()).cancel()
    gate.open()
    settle()
    assert [(level, type(each)) for level, each in logged(caplog)] == [
        ("ERROR", TypeError)
    ]


async def test_the_function_itself_may_be_a_generator_function():
    assert list(await to_thread.run_sync(generator)) == [None]
    assert list(submit(generator).result(PATIENCE)) == [None]
