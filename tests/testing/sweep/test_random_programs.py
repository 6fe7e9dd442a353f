"""Random nestings of correct constructs: an alarm must mean the one planted handler."""

import contextlib
import random
import threading

import pytest
import trio

import trio_abandon
from trio_abandon.testing import CancellationBug, sweep_cancellation

# In each, a line that is only `@` stands for a block.
CONSTRUCTS = [
    "@\n@",
    "try:\n @\nfinally:\n @",
    "try:\n @\nexcept BaseException:\n @\n raise",
    "try:\n @\nexcept OSError:\n pass",
    "try:\n @\nexcept* OSError:\n pass",
    "with trio.move_on_after(1.5):\n @",
    "with trio.move_on_after(1.5) as scope:\n scope.shield = True\n @",
    "with contextlib.suppress(trio.TooSlowError), trio.fail_after(1.5):\n @",
    "async with trio.open_nursery() as n:\n async def f():\n  @\n n.start_soon(f)\n @",
    "async with trio_abandon.open_scope() as s:\n async def f():\n  @\n s.fork(f)\n @",
    "async with trio_abandon.open_token():\n @",
    "with trio_abandon.CancelToken().move_on_cancel():\n @",
    "with threading.Lock():\n @",
    "try:\n try:\n  @\n finally:\n  int('x')\nexcept ValueError:\n pass",
    "try:\n int('x')\nexcept ValueError:\n @",
    "async def f():\n @\nasync with contextlib.AsyncExitStack() as stack:\n"
    " stack.push_async_callback(f)\n stack.push_async_callback(f)\n @",
    "@contextlib.asynccontextmanager\nasync def m():\n try:\n  yield\n finally:\n  @\n"
    "async with m():\n @",
    "async def g():\n try:\n  yield\n finally:\n  @\n"
    "async with contextlib.aclosing(g()) as it:\n await anext(it)\n @",
]
LEAVES = ["await trio.sleep(1)", "await trio.lowlevel.checkpoint()"]
SWALLOW = "try:\n await trio.sleep(1)\nexcept BaseException:\n pass"


def expand(template, rng, depth):
    for line in template.splitlines():
        if line.strip() != "@":
            yield line
            continue
        inner = rng.choice(CONSTRUCTS if depth else LEAVES)
        yield from (line[:-1] + each for each in expand(inner, rng, depth - 1))


def scenario_of(lines):
    modules = contextlib, threading, trio, trio_abandon
    space = {module.__name__: module for module in modules}
    exec("\n".join(lines), space)
    return space["scenario"]


def program(seed):
    template = "async def scenario(trial):\n with trial.cancellable():\n  @"
    return list(expand(template, random.Random(seed), 3))


def clauses_around(lines, at):
    depth = len(lines[at]) - len(lines[at].lstrip())
    for line in reversed(lines[:at]):
        if (indent := len(line) - len(line.lstrip())) < depth:
            depth = indent
            yield line.strip()


@pytest.mark.parametrize("seed", range(25))
def test_a_correct_program_passes(seed):
    assert sweep_cancellation(scenario_of(program(seed)), max_delay=100).points > 1


@pytest.mark.parametrize("seed", range(25))
def test_a_swallow_at_any_await_is_found(seed):
    lines = [line.replace("shield = True", "shield = False") for line in program(seed)]
    leaves = [n for n, line in enumerate(lines) if line.strip() in LEAVES]
    at = random.Random(seed).choice(leaves)
    indent = lines[at].removesuffix(lines[at].strip())
    lines[at : at + 1] = [indent + line for line in SWALLOW.splitlines()]
    if "except BaseException:" in clauses_around(lines, at):
        # Only a second cancellation can come there, and the first is raised again.
        assert sweep_cancellation(scenario_of(lines), max_delay=100).points > 1
        return
    with pytest.raises(CancellationBug) as caught:
        sweep_cancellation(scenario_of(lines), max_delay=100)
    assert caught.value.kind == "swallowed"
    assert caught.value.lineno in (at + 3, at + 4)
