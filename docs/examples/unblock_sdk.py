"""A blocking SDK call whose retries stop when its caller is cancelled."""

from functools import partial

import openai
import stamina

from trio_abandon import to_thread

TRANSIENT = (
    openai.APIConnectionError,
    openai.InternalServerError,
    openai.RateLimitError,
)


@stamina.retry(on=TRANSIENT, attempts=3)
async def complete(client, **request):
    """`client` is an ``openai.OpenAI``, which any number of calls may share."""
    create = client.with_options(max_retries=0).chat.completions.create
    return await to_thread.run_sync(partial(create, **request), interrupt_sockets=True)
