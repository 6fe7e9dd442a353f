import pytest
import trio

from trio_abandon import CancelToken
from trio_abandon.testing import sweep_cancellation

from .exchange import Exchange, respond, upload


@pytest.mark.parametrize("seconds", [0.5, 2])
def test_middleware_can_be_cancelled_at_any_point(seconds):
    async def app(receive, send):
        await receive()
        await trio.sleep(seconds)
        await respond(receive, send)

    async def scenario(trial):
        exchange = Exchange(upload())
        with trial.cancellable():
            await exchange.run(app, timeout=1, token=CancelToken())
        assert exchange.statuses() in ([], [200 if seconds < 1 else 504])

    sweep_cancellation(scenario)
