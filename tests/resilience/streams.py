"""Scripted streams, in each form that `Hedger.stream` takes, that record their fate."""

from contextlib import asynccontextmanager

import trio


class Source:
    """Each step is seconds to wait, an error to raise, or an item to give."""

    def __init__(self, *steps, close_takes=0, close_error=None):
        self._steps = iter(steps)
        self._close_takes = close_takes
        self._close_error = close_error
        self.given = []
        self.tasks = set()
        self.opened_at = self.closed_at = None

    def open(self):
        self.tasks.add(trio.lowlevel.current_task())
        self.opened_at = trio.current_time()

    async def next(self):
        self.tasks.add(trio.lowlevel.current_task())
        for step in self._steps:
            if isinstance(step, BaseException):
                raise step
            if not isinstance(step, int | float):
                self.given.append(step)
                return step
            await trio.sleep(step)
        raise StopAsyncIteration

    async def finish(self):
        await trio.sleep(self._close_takes)  # a checkpoint, so it needs the shield
        self.finish_now()

    def finish_now(self):
        assert self.closed_at is None, "closed twice"
        self.tasks.add(trio.lowlevel.current_task())
        self.closed_at = trio.current_time()
        if self._close_error is not None:
            raise self._close_error

    def _iterator(self, **methods):
        methods = {name: staticmethod(fn) for name, fn in methods.items()}
        methods |= {"__aiter__": lambda it: it, "__anext__": lambda _: self.next()}
        return type("Iterator", (), methods)()

    # The open functions.

    def with_aclose(self):
        self.open()
        return self._iterator(aclose=self.finish)

    async def awaited_with_close(self):
        await trio.lowlevel.checkpoint()
        self.open()
        return self._iterator(close=self.finish)

    def with_sync_close(self):
        self.open()
        return self._iterator(close=self.finish_now)

    async def generator(self):
        self.open()
        try:
            async for item in self._iterator():
                yield item
        finally:
            self.finish_now()

    @asynccontextmanager
    async def manager(self):
        self.open()
        try:
            yield self._iterator()
        finally:
            await self.finish()

    @asynccontextmanager
    async def manager_with_nursery(self):
        self.open()
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(trio.sleep_forever)
                yield self._iterator()
                nursery.cancel_scope.cancel()
        finally:
            await self.finish()

    async def generator_with_nursery(self):
        self.open()
        error = None
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(trio.sleep_forever)
                try:
                    async for item in self._iterator():
                        yield item
                except Exception as exc:
                    error = exc
                nursery.cancel_scope.cancel()
        finally:
            self.finish_now()
        if error is not None:
            raise error


FORMS = [
    Source.with_aclose,
    Source.awaited_with_close,
    Source.with_sync_close,
    Source.generator,
    Source.manager,
    Source.manager_with_nursery,
    Source.generator_with_nursery,
]


async def read_all(hedger, *open_fns, **options):
    async with hedger.stream(*open_fns, **options) as items:
        return [item async for item in items]
