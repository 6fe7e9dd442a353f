"""Scenarios for HTTPX."""

import httpx
import trio

from ..peers import HOST, answer_http, serving, tls_contexts


async def response_is_closed(trial):
    unclosed = set()

    class Body(httpx.AsyncByteStream):
        async def __aiter__(self):
            await trio.sleep(1)
            yield b"ok"

        async def aclose(self):
            unclosed.discard(self)

    class Transport(httpx.AsyncBaseTransport):
        async def handle_async_request(self, request):
            unclosed.add(body := Body())
            return httpx.Response(200, stream=body)

    async with httpx.AsyncClient(transport=Transport(), trust_env=False) as client:
        with trial.cancellable():
            await client.get(f"http://{HOST}")
        assert not unclosed, "the response was left open"


async def client_survives_a_stream(trial):
    limits = httpx.Limits(max_connections=1)
    client = httpx.AsyncClient(verify=tls_contexts()[1], limits=limits, trust_env=False)
    async with serving(answer_http) as port, client:
        url = f"http://{HOST}:{port}"
        async with client.stream("GET", url) as response:
            with trial.cancellable():
                await response.aread()
        assert (await client.get(url)).text == "ok"
