"""Scenarios for Trio itself."""

import trio

from ..peers import HOST, serving, tls_contexts


async def channel_keeps_items(trial):
    send, receive = trio.open_memory_channel(1)
    received = []

    async def produce():
        with send:
            for item in range(3):
                await send.send(item)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(produce)
        with trial.cancellable():
            async for item in receive:
                received.append(item)
        received += [item async for item in receive]
    assert received == [0, 1, 2]


async def safe_channel_cleans_up(trial):
    running = set()

    @trio.as_safe_channel
    async def numbers():
        running.add(numbers)
        try:
            for number in range(2):
                with trio.move_on_after(1):
                    await trio.sleep_forever()
                yield number
        finally:
            running.clear()

    with trial.cancellable():
        async with numbers() as channel:
            assert [number async for number in channel] == [0, 1]
    assert not running


async def process_is_cleaned_up(trial):
    with trial.cancellable():
        await trio.run_process(["cat"], stdin=b"data", capture_stdout=True)


async def file_is_closed(trial):
    with trial.cancellable():
        async with await trio.open_file(__file__) as file:
            await file.readline()


async def tls_socket_is_closed(trial):
    server_context, client_context = tls_contexts()

    async def echo(stream):
        async with trio.SSLStream(stream, server_context, server_side=True) as secure:
            await secure.send_all(await secure.receive_some())

    async with serving(echo) as port:
        tcp = await trio.open_tcp_stream(HOST, port)
        with trial.cancellable():
            async with trio.SSLStream(
                tcp, client_context, server_hostname=HOST
            ) as stream:
                await stream.send_all(b"data")
                assert await stream.receive_some() == b"data"


async def tcp_socket_is_closed(trial):
    async with serving(trio.aclose_forcefully) as port:
        with trial.cancellable():
            async with await trio.open_tcp_stream(HOST, port):
                pass
