"""The cost of one trip to a worker thread."""

from functools import partial

import anyio
import trio

from trio_abandon import to_thread

from .harness import compare


def nothing():
    pass


def main():
    rivals = {
        name: (partial(run_sync, nothing, abandon_on_cancel=True), 1)
        for name, run_sync in [
            ("trio.to_thread", trio.to_thread.run_sync),
            ("anyio.to_thread", anyio.to_thread.run_sync),
        ]
    }
    ours = partial(to_thread.run_sync, nothing)
    trio.run(partial(compare, "run_sync", ours, rivals, calls=200, rounds=61))
