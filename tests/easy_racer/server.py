"""The eleven scenarios of Easy Racer (github.com/jamesward/easyracer), on loopback.

It runs as its own process, which prints its port and serves until stdin closes: so
the 10,000 sockets and the CPU load that are measured are the client's alone.
"""

import gc
import random
import statistics
import sys
from collections import defaultdict

import trio

from ..http.http_server import serve


class Session:
    """The requests of one scenario, numbered from 1 as they arrive."""

    def __init__(self):
        self.arrivals = []
        self.loads = []
        self.loser = None
        self._events = defaultdict(trio.Event)

    def signal(self, name):
        self._events[name].set()

    async def wait(self, name):
        await self._events[name].wait()

    def arrive(self):
        self.arrivals.append(trio.current_time())
        self.signal(len(self.arrivals))
        return len(self.arrivals)


async def verdict(exchange, right=True):
    await exchange.respond(200, "right" if right else "wrong")


async def scenario_1(session, exchange):
    if session.arrive() != 1:
        await trio.sleep_forever()
    await session.wait(2)
    await verdict(exchange)


async def scenario_2(session, exchange):
    if session.arrive() == 1:
        await session.wait(2)
        await trio.sleep(1)
        await verdict(exchange)


async def scenario_3(session, exchange):
    if session.arrive() < 10_000:
        await trio.sleep_forever()
    await verdict(exchange)


async def scenario_4(session, exchange):
    try:
        await session.wait("disconnected")
    finally:
        session.signal("disconnected")
    await verdict(exchange)


async def error_then_answer(session, exchange, racers):
    number = session.arrive()
    await session.wait(racers)
    if number == 1:
        await exchange.respond(500, "wrong")
    elif number == 2:
        await trio.sleep(1)
        await verdict(exchange)
    else:
        await trio.sleep_forever()


async def scenario_5(session, exchange):
    await error_then_answer(session, exchange, 2)


async def scenario_6(session, exchange):
    await error_then_answer(session, exchange, 3)


async def scenario_7(session, exchange):
    if session.arrive() != 1:
        await trio.sleep_forever()
    await session.wait(2)
    await verdict(exchange, session.arrivals[1] - session.arrivals[0] > 2)


async def scenario_8(session, exchange):
    action, _, resource = exchange.query.partition("=")
    if action == "open":
        await exchange.respond(200, f"{random.getrandbits(64):x}")
    elif action == "close":
        session.signal(("closed", resource))
        await exchange.respond()
    elif session.arrive() == 1:
        session.loser = resource
        await session.wait(2)
        await exchange.respond(500, "wrong")
    else:
        await session.wait(("closed", session.loser))
        await verdict(exchange)


async def scenario_9(session, exchange):
    number = session.arrive()
    await session.wait(10)
    place = [3, None, 0, None, None, 4, 1, None, 2, None][number - 1]
    if place is None:
        await exchange.respond(500, "wrong")
    else:
        await trio.sleep(place / 2)
        await exchange.respond(200, "right"[place])


async def scenario_10(session, exchange):
    if not exchange.query:  # the request that the client works under
        await session.wait(3)
        await exchange.respond()
        return
    session.loads.append(float(exchange.query.removeprefix("load=")))
    if session.arrive() < 5:  # the fourth report spans the end of the work
        await exchange.respond(302)
    elif statistics.mean(session.loads[:3]) > 0.8 and session.loads[4] < 0.3:
        await verdict(exchange)
    else:
        await exchange.respond(400, f"the loads were {session.loads}")


async def scenario_11(session, exchange):
    number = session.arrive()
    await session.wait(3)
    if number == 3:
        await verdict(exchange)


async def main():
    sessions = defaultdict(Session)

    async def handler(exchange):
        number = int(exchange.path[1:])
        await globals()[f"scenario_{number}"](sessions[number], exchange)

    async with serve(handler) as server:
        print(server.port, flush=True)
        await trio.to_thread.run_sync(sys.stdin.read)


if __name__ == "__main__":
    gc.disable()  # walking 10,000 open connections would take most of the time
    trio.run(main)
