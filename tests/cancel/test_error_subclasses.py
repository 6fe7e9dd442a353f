"""A subclass of `TokenCancelled` whose ``__init__`` does not call its base's."""

import pytest
import trio

from trio_abandon import (
    CancelToken,
    ScopeFailed,
    TokenCancelled,
    cancel_reason,
    is_cancellation,
    open_scope,
    open_token,
    to_thread,
)

from ..helpers import PATIENCE, fail, logged


class Bare(TokenCancelled):
    def __init__(self):
        pass


class OwnToken(TokenCancelled):
    def __init__(self):
        self.token = "a word of the model's"


@pytest.fixture(params=[Bare, OwnToken])
def error(request):
    return request.param()


def test_it_is_a_cancellation_with_no_reason_given(error):
    assert is_cancellation(error)
    assert (cancel_reason(error), str(error)) == ("unspecified", "cancelled")


async def test_no_token_takes_it_for_its_own(error):
    token = CancelToken()
    with pytest.raises(type(error)), token.move_on_cancel():
        token.cancel()
        raise error
    with pytest.raises(type(error)):
        async with open_token():
            raise error
    with pytest.raises(ScopeFailed) as caught:
        async with open_scope(token=CancelToken()) as scope:
            scope.fork(fail, error)
    assert caught.value.exceptions == (error,)


async def test_a_reader_whose_file_raises_it(error):
    class File:
        def read(self, size):
            raise error

    with trio.fail_after(PATIENCE), pytest.raises(type(error)):
        await to_thread.wrap_reader(File()).receive_some()


async def test_an_abandoned_call_that_raises_it_is_logged(error, caplog):
    def work():
        trio.from_thread.run_sync(scope.cancel)
        to_thread.current_token().wait_cancelled_sync(PATIENCE)
        raise error

    caplog.set_level("INFO", "trio_abandon")
    with trio.CancelScope() as scope:
        await to_thread.run_sync(work)
    await to_thread.wait_abandoned_done()
    assert logged(caplog) == [("INFO", error)]
