"""The one thing that the search is made of: a choice, and a deviation at it.

A run comes to *choices*. At each it can do the usual thing, or *deviate*: cancel the
block, take a batch of tasks in another order, let the loop stall, and so on. The plain
run never deviates. Any other run is named by its *plan*, the deviations that it makes.
"""

from __future__ import annotations

import itertools
import random
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Literal, NamedTuple, TypeAlias, cast, get_args

from ..._util._frames import most_telling
from .._stacks import Stack

#: In the order in which the search tries them.
Kind: TypeAlias = Literal["cancel", "token", "ctrl-c", "fail", "slow", "stall", "order"]
KINDS: tuple[Kind, ...] = get_args(Kind)

#: Where in a run a choice comes. Tasks are numbered in the order of their start, and
#: each counts its own steps, so a thread that is late for one task does not move the
#: points of another.
#:
#: - ``(task, step, 0)`` is just before that step, and ``(task, step, 1)`` just after.
#: - ``(n, 0)`` and ``(n, 1)`` are the same for the nth step of any system task.
#: - ``(n,)`` is the nth call of `Trial.maybe_fail`, or the nth job given to a thread.
#: - ``()`` is the entry to the block, or the making of the token.
Point: TypeAlias = tuple[int, ...]

#: The numbers of the tasks in a batch, in the order in which they run.
Order: TypeAlias = tuple[int, ...]


class Deviation(NamedTuple):
    kind: Kind
    point: Point
    #: For "order", an `Order`. For "stall", which of the pending timers the loop stalls
    #: past, as a tuple of one index. The other kinds can be made in one way only.
    how: tuple[int, ...] = ()


Plan: TypeAlias = tuple[Deviation, ...]


class Choice(NamedTuple):
    kind: Kind
    point: Point
    #: For "order", the usual `Order`. For "stall", the indexes of the timers on offer.
    offer: Sequence[int] = ()

    def deviations(self) -> Iterator[Deviation]:
        ways: Iterable[tuple[int, ...]]
        if self.kind == "order":
            ways = _other_orders(tuple(self.offer))
        elif self.kind == "stall":
            ways = ((index,) for index in self.offer)
        else:
            ways = [()]
        return (Deviation(self.kind, self.point, how) for how in ways)


#: A batch of up to this many tasks is tried in every order.
MAX_PERMUTED = 4


def _other_orders(usual: Order) -> Iterator[Order]:
    """First the reverse, which is Trio's own other order, and then the rest.

    A large batch has too many. There each task is moved to the front and to the back,
    which with the reverse puts any three tasks in each of their six orders.
    """
    reverse = usual[::-1]
    yield reverse
    if len(usual) <= MAX_PERMUTED:
        for order in itertools.permutations(usual):
            if order not in (usual, reverse):
                yield order
    else:
        for index in range(1, len(usual)):
            yield usual[index], *usual[:index], *usual[index + 1 :]
        for index in range(len(usual) - 1):
            yield *usual[:index], *usual[index + 1 :], usual[index]


class Event(NamedTuple):
    """A deviation that was made, as the story of a bug tells it."""

    deviation: Deviation
    #: On the run's virtual clock, or None if it happened outside the Trio thread.
    time: float | None
    words: str
    #: The tasks that it concerned: a caption for each, and where it was.
    actors: list[tuple[str, Stack]]


class Choices:
    """Makes the choices of one run, by its plan.

    Once the whole plan has been made, it lists the choices of the kinds in `listed`
    that the run goes on to pass. Those are the ways to make the plan one longer.
    """

    def __init__(self, plan: Plan, listed: frozenset[Kind]) -> None:
        #: The part of the plan that the run has yet to come to.
        self.pending: dict[tuple[Kind, Point], tuple[int, ...]] = {
            (each.kind, each.point): each.how for each in plan
        }
        self._points = {each.point for each in plan}
        self.listed = listed
        self.later: list[Choice] = []
        self.story: list[Event] = []
        #: Whether there has been a deviation other than an order.
        self.disturbed: bool = False
        #: Whether a choice came, but could not be made in the way that was planned.
        self.misfit = False

    def cares_about(self, point: Point) -> bool:
        """Whether a choice at `point` could be taken or listed. Most cannot."""
        if self.pending:
            return point in self._points
        return bool(self.listed)

    def choose(
        self, kind: Kind, point: Point, offer: Sequence[int] = ()
    ) -> tuple[int, ...] | None:
        """Come to a choice. Return how to deviate, or None to do the usual thing."""
        if self.pending:
            return self.pending.pop((kind, point), None)
        if kind in self.listed:
            self.later.append(Choice(kind, point, offer))
        return None

    def tell(self, event: Event) -> None:
        self.story.append(event)
        if event.deviation.kind != "order":
            self.disturbed = True

    def followed_plan(self) -> bool:
        return not (self.pending or self.misfit)

    def made(self) -> Plan:
        """The plan with which a run of `FORWARD` habit would repeat this one."""
        return tuple(event.deviation for event in self.story)


################################################################
# Habits
################################################################

_Rule: TypeAlias = Literal["forward", "reversed", "ranked", "counter", "shuffled"]


class Habit(NamedTuple):
    """How a run orders each batch of tasks that its plan says nothing about.

    Most bugs of order need no particular batch to be turned, only that one task is
    ahead of another when something else goes wrong. So the search repeats its cheapest
    level under a few habits, which finds those without going one level deeper.
    """

    #: The rule until the run is first disturbed, and the rule from then on.
    before: _Rule
    after: _Rule
    seed: int = 0

    def start(self) -> Callable[[Order, bool], Order]:
        """Return ``arrange(forward_order, disturbed)``, to serve one run."""
        shuffler: random.Random | None = None

        def arrange(forward: Order, disturbed: bool) -> Order:
            nonlocal shuffler
            rule = self.after if disturbed else self.before
            if rule == "forward":
                return forward
            if rule == "reversed":
                return forward[::-1]
            if rule != "shuffled":
                return tuple(sorted(forward, key=_rank, reverse=rule == "counter"))
            if shuffler is None:
                shuffler = random.Random(str(self.seed))  # as an int, -1 would be 1
            numbers = sorted(forward)
            shuffler.shuffle(numbers)
            return tuple(reversed(numbers))

        return arrange


@cache
def _rank(number: int) -> float:
    return random.Random(number).random()


#: Trio runs each batch in the order in which its tasks became runnable, or in reverse.
FORWARD = Habit("forward", "forward")
REVERSED = Habit("reversed", "reversed")


def habits(seeds: range) -> list[Habit]:
    """Trio's two, then four that rank the tasks, and a random one for each seed.

    A fixed ranking and its counterpart, kept or swapped when the run is disturbed, put
    any two tasks both ways round in any batch, before and after the disturbance.
    """
    rules: tuple[_Rule, ...] = ("ranked", "counter")
    return [
        FORWARD,
        REVERSED,
        *(Habit(before, after) for before in rules for after in rules),
        *(Habit("shuffled", "shuffled", seed) for seed in seeds),
    ]


################################################################
# A plan as text, to replay it
################################################################

_NUMBERS = r"(?:\d+(?:\.\d+)*)?"
_DEVIATION = rf"(?:{'|'.join(KINDS)})(?::{_NUMBERS}){{0,2}}"
_REPLAY = re.compile(rf"({_DEVIATION}(?:\+{_DEVIATION})*)(?:@([0-9a-f]{{4}}))?")


def fingerprint(story: list[Event]) -> str:
    """A digest of the source lines at which the deviations came.

    In a scenario that has changed, the same point may well be another await. Line
    numbers are left out, so that a replay still fits after an edit elsewhere.
    """
    places = [most_telling(stack) for event in story for _, stack in event.actors]
    lines = [f"{each.function} {each.source()}" for each in places if each]
    return f"{zlib.crc32(repr(sorted(lines)).encode()) & 0xFFFF:04x}"


def to_text(story: list[Event]) -> str:
    """Such as ``order:1.0.0:2.1+cancel:2.3.1@7f3a``, which needs no shell quoting."""
    parts = []
    for kind, point, how in (event.deviation for event in story):
        fields = kind, ".".join(map(str, point)), ".".join(map(str, how))
        parts.append(":".join(fields).rstrip(":"))
    text = "+".join(parts)
    if all(event.actors for event in story):
        text += f"@{fingerprint(story)}"
    return text


def from_text(text: str) -> tuple[Plan, str | None]:
    """The plan, and its fingerprint if it has one."""
    found = _REPLAY.fullmatch(text)
    if found is None:
        raise ValueError(f"only must be a number or what a bug printed, not {text!r}")
    plan = []
    for part in found[1].split("+"):
        kind, point, how = [*part.split(":"), "", ""][:3]
        plan.append(Deviation(cast(Kind, kind), _numbers(point), _numbers(how)))
    return tuple(plan), found[2]


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(int(each) for each in text.split(".") if each)
