"""Random trees of scopes, checked against the promises and not against a model."""

import logging
from contextlib import suppress

import pytest
import trio
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from trio.testing import MockClock

from trio_abandon import CancelToken, Joiner, NoResult, SubtaskState, open_scope

TICKS = st.integers(0, 3)  # few, so that ties are common
MAYBE = st.none() | st.none() | TICKS


class KeepsFirst(Joiner):
    def __init__(self):
        self.good = []

    def on_complete(self, subtask):
        if subtask.state is SubtaskState.SUCCEEDED:
            self.good.append(subtask)
        return len(self.good) == 3

    def result(self):
        if not self.good:
            raise NoResult
        return self.good[0].result()

    partial_result = result

    def unused(self):
        return self.good[1:]


def values_of(subtasks):
    return [s.result() for s in subtasks if s.state is SubtaskState.SUCCEEDED]


# How to make each joiner, and which values its answer gives the caller.
JOINERS = {
    "all": (Joiner.all_successful, lambda answer, _: answer),
    "default": (Joiner.await_all_successful, lambda _, forked: values_of(forked)),
    "any": (Joiner.any_successful, lambda answer, _: [answer]),
    "picky": (lambda: Joiner.any_successful(tolerate=()), lambda answer, _: [answer]),
    "two": (lambda: Joiner.n_successful(2), lambda answer, _: answer),
    "await_all": (Joiner.await_all, lambda answer, _: values_of(answer)),
    "until": (
        lambda: Joiner.all_until(lambda subtask: subtask.exception() is not None),
        lambda answer, _: values_of(answer),
    ),
    "custom": (KeepsFirst, lambda answer, _: [answer]),
}

LEAVES = st.fixed_dictionaries(
    {
        "ticks": TICKS,
        "fails": st.sampled_from([False, False, True]),
        "cancelled": st.sampled_from(["stops", "stops", "fails", "returns", "slow"]),
    }
)


def scopes(children):
    fork = st.tuples(children, MAYBE, MAYBE)  # the work, a pause, its own token
    return st.fixed_dictionaries(
        {
            "joiner": st.sampled_from(sorted(JOINERS)),
            "forks": st.lists(fork, max_size=4),
            "timeout": MAYBE,
            "token": MAYBE,
            "outer": MAYBE,
            "limit": st.sampled_from([None, None, 1, 2]),
            "body": st.sampled_from(["ends", "ends", "ends", "raises", "cancels"]),
        }
    )


class Planted(Exception):
    pass


class Ledger(logging.Handler):
    def __init__(self):
        super().__init__()
        self.values, self.settled = [], []
        self.errors, self.seen = [], set()

    def value(self):
        self.values.append(len(self.values))
        return self.values[-1]

    def error(self):
        self.errors.append(Planted(len(self.errors)))
        return self.errors[-1]

    def see(self, error):
        if error is not None:
            self.seen.add(error)
            for each in [error.__cause__, *getattr(error, "exceptions", ())]:
                self.see(each)

    def emit(self, record):
        self.see(record.exc_info[1])

    async def discard(self, value):
        await trio.sleep(1)
        self.settled.append(value)

    def token(self, ticks):
        async def cancel_later():
            await trio.sleep(ticks)
            token.cancel()

        if ticks is None:
            return None
        token = CancelToken()
        trio.lowlevel.spawn_system_task(cancel_later)
        return token

    async def run(self, plan, live):
        live.append(plan)
        try:
            return await (self.scope(plan) if "joiner" in plan else self.leaf(plan))
        finally:
            live.pop()

    async def leaf(self, plan):
        try:
            await trio.sleep(plan["ticks"])
        except trio.Cancelled:
            if plan["cancelled"] == "fails":
                raise self.error() from None
            if plan["cancelled"] == "slow":
                with trio.CancelScope(shield=True):
                    await trio.sleep(1)
            if plan["cancelled"] != "returns":
                raise
        if plan["fails"]:
            raise self.error()
        return self.value()

    async def scope(self, plan):
        make, delivered = JOINERS[plan["joiner"]]
        live, forked = [], []
        with trio.move_on_after(99 if plan["outer"] is None else plan["outer"]):
            try:
                async with open_scope(
                    make(),
                    timeout=plan["timeout"],
                    token=self.token(plan["token"]),
                    limiter=plan["limit"] and trio.CapacityLimiter(plan["limit"]),
                    discard=self.discard,
                ) as scope:
                    for child, pause, ticks in plan["forks"]:
                        token = self.token(ticks)
                        forked.append(scope.fork(self.run, child, live, token=token))
                        if pause is not None:
                            await trio.sleep(pause)
                    if plan["body"] == "raises":
                        raise self.error()
                    if plan["body"] == "cancels":
                        scope.cancel()
            finally:
                states = [subtask.state.name.lower() for subtask in forked]
                counts = {name: states.count(name) for name in vars(scope.statistics())}
                counts["forked"] = len(forked)
                # Raised here, these would be one more failure of the parent scope.
                if live or "running" in states or counts != vars(scope.statistics()):
                    self.errors.append(f"outlived or miscounted: {plan}")
            with suppress(NoResult):
                self.settled += delivered(scope.result(), forked)
        return self.value()


@settings(max_examples=500, suppress_health_check=list(HealthCheck))
@given(scopes(st.recursive(LEAVES, scopes, max_leaves=6)))
@pytest.mark.slow
def test_nothing_is_lost_and_no_task_outlives_its_block(plan):
    ledger = Ledger()
    logger = logging.getLogger("trio_abandon")
    logger.addHandler(ledger)
    logger.setLevel(logging.INFO)
    try:
        clock = MockClock(autojump_threshold=0)
        ledger.settled.append(trio.run(ledger.run, plan, [], clock=clock))
    except Exception as error:
        ledger.see(error)
    finally:
        logger.removeHandler(ledger)
        logger.setLevel(logging.NOTSET)
    assert sorted(ledger.settled) == ledger.values
    assert set(ledger.errors) <= ledger.seen
    expected = {"Planted", "TooSlowError", "TokenCancelled", "LookupError"}
    assert {
        type(error).__name__
        for error in ledger.seen
        if not isinstance(error, ExceptionGroup)
    } <= expected
