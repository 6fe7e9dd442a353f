from concurrent.futures import CancelledError

import pytest
import trio

from trio_abandon import CancelToken, TokenCancelled, cancel_reason, is_cancellation
from trio_abandon._cancel._token import Interrupted


def raised_from(cause, **links):
    error = CancelledError()
    error.__cause__ = cause
    error.__context__ = links.get("context")
    return error


async def test_what_counts_and_why():
    token = CancelToken()
    token.cancel(0)
    stop = TokenCancelled(token)
    with trio.move_on_after(0), pytest.raises(trio.Cancelled) as caught:
        await trio.sleep_forever()
    loop = raised_from(None)
    loop.__cause__ = ExceptionGroup("", [loop])
    for error, reason in [
        (stop, 0),
        (caught.value, "deadline"),
        (BaseExceptionGroup("", [ExceptionGroup("", [stop, stop]), caught.value]), 0),
        (raised_from(raised_from(stop)), 0),
        (ExceptionGroup("", [stop, OSError()]), None),
        (raised_from(None, context=stop), None),
        (CancelledError(), None),
        (KeyboardInterrupt(), None),
        (loop, None),
    ]:
        assert cancel_reason(error) == reason
        assert is_cancellation(error) == (reason is not None)


@pytest.mark.parametrize("ask", [is_cancellation, cancel_reason])
def test_what_is_no_exception(ask):
    assert not ask(None)
    with pytest.raises(TypeError, match="exc must be a BaseException, not 1"):
        ask(1)


def test_an_interrupted_socket_call_is_a_cancellation():
    assert cancel_reason(Interrupted("deadline")) == "deadline"
    assert is_cancellation(BaseExceptionGroup("", [Interrupted()]))
