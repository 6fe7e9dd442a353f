import signal

import pytest

from trio_abandon._util._ctrl_c import call_interruptibly, came_before_the_call

from ..helpers import posix_only


@posix_only
def test_cpython_still_runs_signal_handlers_as_a_function_starts():
    def body():
        ran.append(True)

    def interrupt(*args):
        raise KeyboardInterrupt

    earlier, verdicts = signal.signal(signal.SIGALRM, interrupt), set()
    try:
        for _ in range(300):
            ran = []
            try:
                signal.setitimer(signal.ITIMER_REAL, 5e-5)
                while True:
                    call_interruptibly(body)
                    ran.clear()
            except KeyboardInterrupt as error:
                verdicts.add((came_before_the_call(error), bool(ran)))
    finally:
        signal.signal(signal.SIGALRM, earlier)
    if (True, False) not in verdicts or (True, True) in verdicts:
        pytest.fail("CPython's RESUME has changed: see came_before_the_call")
