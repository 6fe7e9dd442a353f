"""Waiting for a job on a Redis list, without losing one to a cancelled caller."""

from trio_abandon import to_thread


async def next_job(client, key):
    """`client` is a ``redis.Redis``, with no socket timeout under a second."""

    def work():
        while True:
            to_thread.current_token().raise_if_cancelled()
            if popped := client.blpop([key], timeout=0.5):
                return popped[1]

    return await to_thread.run_sync(work, discard=lambda job: client.lpush(key, job))
