"""`run_process` on Unix: real shells, and children that do not want to go."""

import gc
import os
import shutil
import signal
import subprocess
import sys
import textwrap
from functools import partial

import pytest
import trio

from trio_abandon import run_process
from trio_abandon.testing import sweep_cancellation

from ..helpers import PATIENCE, logged, posix_only, run_script
from ..to_thread.streams.tools import Terminal

pytestmark = [pytest.mark.slow, posix_only]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

#: It would outlast the hang guard, and yet does not stay for ever if a test fails.
SLEEP = "sleep 150"
READY = "echo ready >&2"
#: What each starts in the background, and whether it goes when it is asked to.
CHILDREN = {
    "pipeline": (f"{SLEEP} | cat | ({READY}; cat)", True),
    "orphan": (f"( ({READY}; exec {SLEEP}) & )", True),
    "stopped": (
        f"sh -c 'trap exit TERM; (sleep 0.1; {READY}) & kill -STOP $$; {SLEEP}'",
        True,
    ),
    "ignores SIGTERM": (f"(trap '' TERM; {READY}; {SLEEP})", False),
    "forks in a loop": (
        f"(trap '' TERM; {READY}; for i in $(seq 150); do {SLEEP} & done; wait)",
        False,
    ),
}
OWN_GROUP = {
    "timeout": (f"timeout 150 sh -c '{READY}; exec {SLEEP}'", True),
    "job control": (f"bash -c 'set -m; {SLEEP} | cat & {READY}; wait'", True),
    "resisting job": (
        f'timeout 150 sh -c \'trap "" TERM; {READY};'
        f" for i in $(seq 150); do {SLEEP} & done; wait'",
        False,
    ),
}
every_child = pytest.mark.parametrize(
    ("child", "obeys"),
    [pytest.param(*each, id=name) for name, each in CHILDREN.items()]
    + [pytest.param(*v, id=name, marks=linux_only) for name, v in OWN_GROUP.items()],
)


class Witness:
    """A pipe that every process inherits as stderr. It ends when the last has gone."""

    def __init__(self):
        self.reader, self.writer = os.pipe()
        os.set_blocking(self.reader, False)
        self.heard = b""

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        os.close(self.reader)
        if self.writer is not None:
            os.close(self.writer)

    def run(self, script, **options):
        return partial(run_process, script, shell=True, stderr=self.writer, **options)

    async def expect(self, word):
        with trio.fail_after(PATIENCE):
            while word.encode() not in self.heard:
                await trio.lowlevel.wait_readable(self.reader)
                self.heard += os.read(self.reader, 9999)

    def all_gone(self):
        if self.writer is not None:
            os.close(self.writer)
            self.writer = None
        try:
            while chunk := os.read(self.reader, 9999):
                self.heard += chunk
        except BlockingIOError:
            return False
        return True


@pytest.fixture
def witness():
    with Witness() as witness:
        yield witness


@pytest.fixture
def group_only(monkeypatch):
    """As on macOS and the BSDs."""
    if sys.platform == "linux":
        monkeypatch.setattr("trio_abandon._process._linux._PIDFD_OPEN", -1)


@every_child
@pytest.mark.parametrize("shell", ["/bin/sh", shutil.which("bash")], ids=["sh", "bash"])
@pytest.mark.parametrize("end", ["cancel", "timeout", "exit 0", "exit 3"])
async def test_nothing_is_left(witness, child, obeys, shell, end):
    run = witness.run(
        f"{child} & echo hello; read status; exit $status",
        executable=shell,
        stdin=subprocess.PIPE,
        capture_stdout=True,
        grace=1000 if obeys else 0.02,
    )

    async def call(task_status):
        with scope:
            try:
                results.append(await run(task_status=task_status))
            except subprocess.CalledProcessError as error:
                results.append(error)
        assert witness.all_gone()

    scope, results = trio.CancelScope(), []
    async with trio.open_nursery() as nursery:
        process = await nursery.start(call)
        await witness.expect("ready")
        if end == "cancel":
            scope.cancel()
        elif end == "timeout":
            scope.relative_deadline = 0.001
        else:
            await process.stdin.send_all(f"{end[-1]}\n".encode())
    await process.stdin.aclose()
    if end.startswith("exit"):
        assert (results[0].returncode, results[0].stdout) == (int(end[-1]), b"hello\n")
    else:
        assert (scope.cancelled_caught, process.returncode) == (True, -signal.SIGTERM)


@pytest.mark.parametrize("name", ["pipeline", "stopped", "ignores SIGTERM"])
@pytest.mark.parametrize("then", ["wait", "read line"])
async def test_with_process_groups_alone(group_only, witness, name, then):
    run = witness.run(
        f"{CHILDREN[name][0]} & {then}", stdin=subprocess.PIPE, grace=0.05, check=False
    )
    async with trio.open_nursery() as nursery:
        process = await nursery.start(run)
        await witness.expect("ready")
        await process.stdin.aclose()
        if then == "wait":
            nursery.cancel_scope.cancel()
    assert witness.all_gone()


@pytest.mark.parametrize(
    ("script", "grace"),
    [
        (f"{SLEEP} | cat & cat; echo done", 2),
        (f"trap '' TERM; {SLEEP} & cat; echo done", 0),
    ],
)
def test_a_cancel_at_every_point_leaves_nothing(script, grace):
    async def scenario(trial):
        with Witness() as witness:
            run = witness.run(script, stdin=b"in ", capture_stdout=True, grace=grace)
            with trial.cancellable():
                assert (await run()).stdout == b"in done\n"
            assert witness.all_gone()

    assert sweep_cancellation(scenario).points > 5


@linux_only
async def test_a_process_that_keeps_handing_over_to_a_new_child(witness):
    hop = "trap '' TERM; hop() { if [ $1 = 500 ]; then %s; else hop $(($1+1)) & fi; }"
    await witness.run(f"{hop % SLEEP}; hop 0", grace=0.02)()
    with trio.fail_after(PATIENCE):
        while not witness.all_gone():
            await trio.lowlevel.wait_readable(witness.reader)


@pytest.mark.parametrize("prefix", ["", pytest.param("set -m;", marks=linux_only)])
async def test_a_child_is_asked_once_and_may_write_during_its_cleanup(witness, prefix):
    child = f"""
        trap 'echo asked >&2' TERM
        {SLEEP} & {READY}; wait
        sleep 0.1; head -c 200000 /dev/zero && echo cleaned >&2
    """
    run = witness.run(
        f'{prefix} sh -c "$CHILD" & wait',
        executable=shutil.which("bash"),
        env={**os.environ, "CHILD": child},
        capture_stdout=True,
        grace=1000,
    )
    async with trio.open_nursery() as nursery:
        await nursery.start(run)
        await witness.expect("ready")
        await trio.sleep(0.1)  # a shell can lose a signal between `fork` and `exec`
        nursery.cancel_scope.cancel()
    assert witness.all_gone()
    assert witness.heard.split() == [b"ready", b"asked", b"cleaned"]


async def test_a_cancel_does_not_make_a_part_of_the_input_look_whole(witness):
    script = f"trap 'wc -c >&2; exit' TERM; {READY}; while :; do sleep 0.01; done"
    async with trio.open_nursery() as nursery:
        await nursery.start(witness.run(script, stdin=bytes(999_999), grace=1000))
        await witness.expect("ready")
        nursery.cancel_scope.cancel()
    assert witness.all_gone()
    assert witness.heard.split()[-1] == b"999999"


@pytest.mark.parametrize("only_groups", [False, True])
async def test_a_filter_writes_the_last_of_the_output(
    only_groups, request, monkeypatch
):
    if only_groups:
        request.getfixturevalue("group_only")
    for module in ["_posix", "_linux"] if sys.platform == "linux" else ["_posix"]:
        monkeypatch.setattr(f"trio_abandon._process.{module}.MOMENT", PATIENCE)
    script = "exec > >(sleep 0.05; tee /dev/null); echo done"
    done = await run_process(["bash", "-c", script], capture_stdout=True, grace=1000)
    assert done.stdout == b"done\n"


#: The command ends only once its filter has begun.
FILTER = "exec 3> >(kill -USR1 $$; %s); until [ $up ]; do sleep 0.01; done; seq 3 >&3"


@linux_only
async def test_a_slow_filter_is_waited_for_and_a_background_job_is_not(witness):
    script = f"trap up=1 USR1; {SLEEP} | cat & {FILTER % 'sleep 0.3; sort -r'}"
    run = witness.run(script, executable="bash", capture_stdout=True, grace=1000)
    assert ((await run()).stdout, witness.all_gone()) == (b"3\n2\n1\n", True)


@linux_only
async def test_a_filter_that_outlasts_the_grace_is_stopped(witness, caplog):
    script = f"trap up=1 USR1; {FILTER % SLEEP}"
    await witness.run(script, executable="bash", grace=0.2)()
    assert witness.all_gone()
    assert "outlasted the grace" in caplog.text


@linux_only
@pytest.mark.parametrize("ours", [True, False])
async def test_a_child_on_the_commands_own_input_is_no_filter(witness, ours):
    reader, writer = os.pipe()
    os.close(writer)
    with open(reader) as file, trio.fail_after(PATIENCE):
        script = f"exec 3<&0; {SLEEP} <&3 &"
        await witness.run(script, stdin=b"" if ours else file, grace=1000)()
    assert witness.all_gone()


@linux_only
async def test_a_cancel_while_a_filter_works_gives_no_result(witness):
    script = f"trap up=1 USR1; {FILTER % SLEEP}"

    async def call(task_status):
        await witness.run(script, executable="bash", grace=1000)(
            task_status=task_status
        )
        pytest.fail("it returned a part of the output")

    async with trio.open_nursery() as nursery:
        process = await nursery.start(call)
        assert await process.wait() == 0
        nursery.cancel_scope.cancel()
    assert witness.all_gone()


async def test_a_daemon_escapes_and_does_not_hold_up_the_result(witness):
    source = """if True:
        import os, sys
        pipe = os.pipe()
        if os.fork() == 0:
            os.setsid()
            os.write(pipe[1], b"x")
            os.read(0, 1)
        else:
            os.read(pipe[0], 1)
            sys.stdout.buffer.write(bytes(200_000))
    """
    reader, writer = os.pipe()
    with open(reader), open(writer, "w"):
        done = await run_process(
            [sys.executable, "-c", source],
            stdin=reader,
            capture_stdout=True,
            stderr=witness.writer,
        )
        assert (done.stdout, witness.all_gone()) == (bytes(200_000), False)
    await trio.lowlevel.wait_readable(witness.reader)


async def test_many_at_once_leave_no_process_and_no_file_open(witness):
    gc.collect()
    files = os.listdir("/dev/fd")
    run = witness.run(f"{SLEEP} | cat", capture_stdout=True)
    async with trio.open_nursery() as nursery:
        processes = [await nursery.start(run) for _ in range(40)]
        nursery.cancel_scope.cancel()
    assert len(os.listdir("/dev/fd")) <= len(files)
    assert witness.all_gone()
    for process in processes:
        with pytest.raises(ChildProcessError):  # no zombie either
            os.waitpid(process.pid, os.WNOHANG)


@linux_only
async def test_it_needs_no_time_to_pass_on_a_mock_clock(mock_clock, witness):
    await witness.run("true | true; (sleep 0.05; true) &")()
    assert (witness.all_gone(), trio.current_time()) == (True, 0)


async def test_the_usual_ways_to_ask_for_a_group_are_accepted():
    command = [sys.executable, "-c", "import os; assert os.getsid(0) == os.getpid()"]
    for options in [
        {"start_new_session": True},
        {"process_group": 0},
        {"preexec_fn": os.setsid},
    ]:
        await run_process(command, **options)
    for options in [{"start_new_session": False}, {"process_group": os.getpgrp()}]:
        with pytest.raises(ValueError, match="by their session"):
            await run_process(command, **options)


async def test_a_program_that_ignores_sigchld(witness):
    earlier = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        await witness.run(f"{SLEEP} &")()
    finally:
        signal.signal(signal.SIGCHLD, earlier)
    assert witness.all_gone()


@linux_only
async def test_a_child_that_may_not_be_killed_is_logged_and_not_waited_for(
    witness, monkeypatch, caplog
):
    from trio_abandon._process import _linux

    def refuse(number, *args):
        if number == _linux._PIDFD_SEND_SIGNAL:
            raise PermissionError("it runs as another user")
        return real(number, *args)

    real = _linux._system_call
    monkeypatch.setattr(_linux, "_system_call", refuse)
    reader, writer = os.pipe()
    with open(reader), open(writer, "w"):
        await witness.run("bash -c 'set -m; cat &'", stdin=reader, grace=0.02)()
        assert not witness.all_gone()
    assert set(logged(caplog)) == {("WARNING", None)}
    assert "another user" in caplog.text


def on_a_terminal(script):
    source = """if True:
        import sys, trio, trio_abandon
        async def main():
            done = await trio_abandon.run_process(
                sys.argv[1], shell=True, stdin=None, check=False, grace=1000
            )
            print("failed" if done.returncode else "worked")
        try:
            trio.run(main)
        except KeyboardInterrupt:
            print("interrupted")
    """
    return Terminal([sys.executable, "-W", "error", "-c", source, script])


def assert_dead(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True)
    assert state.stdout.strip()[:1] in (b"", b"Z")


def test_ctrl_c_at_a_terminal_asks_and_a_second_one_kills(tmp_path):
    script = f"""
        trap 'echo asked' TERM
        sh -c 'trap "" TERM; echo $$ > {tmp_path}/pid; echo ready; exec {SLEEP}' &
        wait; wait
    """
    with on_a_terminal(script) as screen:
        screen.expect("ready\n")
        screen.type("\3")
        screen.expect("asked\n")
        screen.type("\3")
        screen.expect("interrupted\n")
        assert_dead((tmp_path / "pid").read_text().strip())


def test_a_password_prompt_fails_at_once():
    with on_a_terminal("read password < /dev/tty") as screen:
        screen.expect("failed\n")


def test_a_command_can_read_the_terminal_as_its_stdin():
    with on_a_terminal('echo "name?"; read name; echo "hello $name"') as screen:
        screen.expect("name?\n")
        screen.type("you\n")
        screen.expect("hello you\nworked\n")


def test_ctrl_c_at_any_step_leaves_nothing():
    done = run_script("""
        import itertools, os, signal, trio, trio_abandon

        class CtrlC(trio.abc.Instrument):
            '''Twice in a row, from the given step on.'''
            def __init__(self, at):
                self.at, self.steps = at, 0
            def after_task_step(self, task):
                self.steps += running
                if running and self.at <= self.steps <= self.at + 1:
                    signal.raise_signal(signal.SIGINT)

        async def main():
            global running
            running = True
            try:
                await trio_abandon.run_process(
                    "trap '' TERM; sleep 150 & cat", shell=True, stdin=b"x",
                    capture_stdout=True, stderr=writer, grace=0.02,
                )
            finally:
                running = False

        for at in itertools.count(1):
            reader, writer = os.pipe()
            running, ctrl_c = False, CtrlC(at)
            try:
                trio.run(main, instruments=[ctrl_c])
            except KeyboardInterrupt:
                pass
            else:
                assert ctrl_c.steps < at, "Ctrl-C was lost"
                break
            os.close(writer)
            os.set_blocking(reader, False)
            assert os.read(reader, 1) == b""
        print(at > 10)
    """)
    assert (done.stdout, done.stderr) == ("True\n", "")


REUSE = """
    import os, signal, subprocess, sys, time, trio, trio_abandon

    def ask_for(number):
        with open("/proc/sys/kernel/ns_last_pid", "w") as file:
            file.write(str(number - 1))

    def is_free(number):
        ask_for(number)
        with subprocess.Popen(["true"]) as child:
            return child.pid == number

    def stranger(number):
        '''It asks for `number`, leads a session, and has a child in another group.'''
        ask_for(number)
        child = subprocess.Popen(
            ["bash", "-c", "set -m; sleep 150 & echo $!; " + sys.argv[2]],
            start_new_session=True, stdout=subprocess.PIPE,
        )
        return child, int(child.stdout.readline())

    async def main():
        if sys.argv[1] == "ignored":
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        async with trio.open_nursery() as nursery:
            process = await nursery.start(trio_abandon.run_process, ["sleep", "0.1"])
            while process.returncode is None:  # with no checkpoint
                time.sleep(0.01)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            # The kernel reports an end a moment before it frees the number.
            while sys.argv[1] == "ignored" and not is_free(process.pid):
                time.sleep(0.01)
            leader, child = stranger(process.pid)
            if sys.argv[2] == "exit":
                leader.wait()
        time.sleep(0.1)
        state = open(f"/proc/{child}/stat").read().split()[2]
        print(leader.pid == process.pid, leader.poll(), state != "Z")

    trio.run(main)
"""


@linux_only
@pytest.mark.parametrize(
    ("sigchld", "stranger", "output"),
    [
        ("default", "wait", "False None True\n"),
        ("default", "exit", "False 0 True\n"),
        ("ignored", "wait", "True None True\n"),
    ],
)
def test_a_stranger_that_is_after_the_commands_number_is_not_signalled(
    sigchld, stranger, output
):
    """In a namespace of its own, where the test can choose the next number."""
    private = ["unshare", "-Urpf", "--mount-proc", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"]).returncode:
        pytest.skip("needs a process namespace")
    command = [sys.executable, "-c", textwrap.dedent(REUSE), sigchld, stranger]
    done = subprocess.run(
        [*private, *command], capture_output=True, text=True, timeout=PATIENCE
    )
    assert (done.stdout, done.stderr) == (output, "")


@linux_only
async def test_a_stranger_that_got_a_members_number_is_not_signalled(monkeypatch):
    from trio_abandon._process import _linux

    async def stale_search():
        return {process.pid: {process.pid, stranger.pid}}

    monkeypatch.setattr(_linux._search, "sessions", stale_search)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stranger:
        async with trio.open_nursery() as nursery:
            process = await nursery.start(run_process, SLEEP.split())
            nursery.cancel_scope.cancel()
    assert stranger.returncode == 0
