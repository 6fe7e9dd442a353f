"""A document pipeline that can be stopped and resumed, and accounts for every item.

    python ingest.py urls.txt https://index.example/documents report.jsonl

It fetches each URL of the list, counts the document's words in a thread, and posts the
counts to an index that has a rate limit. The report gets one line for each URL, in the
order of the list, whether it succeeded or failed.

After SIGTERM or Ctrl-C it takes no more URLs, finishes those that it has taken, and
exits with status 3. Run it again to go on. It needs httpx and tqdm.
"""

import argparse
import json
import re
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import httpx
import trio
from tqdm import tqdm

from trio_abandon import (
    CancelToken,
    RateLimiter,
    as_completed,
    cancel_on_signals,
    to_thread,
)

AT_ONCE = 8
#: No item takes longer, and so neither does a drain.
ITEM_SECONDS = 25


def count_words(text):
    """Stands in for a parser that blocks."""
    return Counter(re.findall(r"\w+", text.lower()))


async def ingest(client, index_url, rate_limit, url):
    with trio.fail_after(ITEM_SECONDS):
        document = (await client.get(url, follow_redirects=True)).raise_for_status()
        words = await to_thread.run_sync(count_words, document.text)
        async with rate_limit:
            answer = await client.post(index_url, json={"url": url, "words": words})
        answer.raise_for_status()
        return words.total()


async def main(options):
    urls = options.urls.read_text("utf-8").split()
    # The report is in the order of the list, so its length says where to go on.
    options.report.touch()
    earlier = options.report.read_bytes().count(b"\n")
    rate_limit = RateLimiter(options.rate)
    counts = Counter()

    drain = CancelToken()
    with (
        cancel_on_signals(drain),
        options.report.open("a", encoding="utf-8") as report,
        tqdm(total=len(urls), initial=earlier, unit="doc") as progress,
    ):
        async with (
            httpx.AsyncClient(timeout=None) as client,
            as_completed(
                partial(ingest, client, options.index_url, rate_limit),
                urls[earlier:],
                limit=AT_ONCE,
                in_order=True,
                drain=drain,
            ) as done,
        ):
            async for subtask in done:
                if (error := subtask.exception()) is None:
                    line = {"url": subtask.item, "words": subtask.result()}
                    counts["indexed"] += 1
                else:
                    line = {"url": subtask.item, "error": repr(error)}
                    counts["failed"] += 1
                print(json.dumps(line), file=report, flush=True)
                progress.update()

    left = len(urls) - earlier - counts.total()
    print(
        f"{earlier} done earlier, {counts['indexed']} indexed,"
        f" {counts['failed']} failed, {left} left"
    )
    if left:
        return 3
    return 1 if counts["failed"] else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("urls", type=Path, help="a file with one URL on each line")
    parser.add_argument("index_url", help="where to post each document's words")
    parser.add_argument("report", type=Path, help="the file to add the results to")
    parser.add_argument("--rate", type=float, default=5, help="posts per second")
    sys.exit(trio.run(main, parser.parse_args()))
