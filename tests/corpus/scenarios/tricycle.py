"""Scenarios for tricycle."""

import tricycle
import trio


async def lock_is_released(trial):
    lock = tricycle.RWLock()

    async def use():
        async with lock.read_locked():
            await trio.sleep(1)
        async with lock.write_locked():
            await trio.sleep(1)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(use)
        with trial.cancellable():
            await use()
    assert not lock.locked()


async def service_outlives_the_body(trial):
    ended = []

    async def service(task_status):
        try:
            task_status.started()
            await trio.sleep_forever()
        finally:
            ended.append("service")

    with trial.cancellable():
        async with tricycle.open_service_nursery() as nursery:
            await nursery.start(service)
            try:
                await trio.sleep(1)
            finally:
                with trio.CancelScope(shield=True):
                    await trio.sleep(1)
                assert not ended, "the service ended before the body"
            nursery.cancel_scope.cancel()
