"""From a call on another thread until the idle task runs."""

import statistics
import threading
import time

import trio

from trio_abandon import CancelToken

from .harness import report


async def woken_after(scope, wake):
    def on_thread():
        time.sleep(0.0005)  # so that the run loop is asleep
        started.append(time.perf_counter())
        wake()

    started = []
    thread = threading.Thread(target=on_thread)
    with scope:
        thread.start()
        await trio.sleep_forever()
    latency = time.perf_counter() - started[0]
    thread.join()
    return latency * 1e6


async def by_token():
    token = CancelToken()
    return await woken_after(token.move_on_cancel(), token.cancel)


async def by_hand():
    scope, run = trio.CancelScope(), trio.lowlevel.current_trio_token()
    return await woken_after(scope, lambda: run.run_sync_soon(scope.cancel))


async def run():
    samples = [(await by_token(), await by_hand()) for _ in range(3000)]
    names = ["token.cancel()", "run_sync_soon(scope.cancel)"]
    for name, latencies in zip(names, zip(*samples, strict=True), strict=True):
        cuts = statistics.quantiles(latencies, n=100)
        for percent in (50, 99):
            report(f"{name} from a thread, p{percent}", cuts[percent - 1], unit=" us")


def main():
    trio.run(run)
