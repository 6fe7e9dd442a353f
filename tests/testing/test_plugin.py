"""The fixtures, in a pytest of their own that finds them by the entry point."""

import pytest

pytestmark = pytest.mark.slow


def run(pytester, source, *options):
    pytester.makepyfile(source)
    return pytester.runpytest_subprocess("-p", "no:anyio", "-W", "error", *options)


def test_with_pytest_trio(pytester):
    source = """
        from functools import partial
        import trio
        from trio_abandon import to_thread
        from trio_abandon.testing import assert_cancels_promptly

        async def abandon(stuck, **options):
            async with trio.open_nursery() as nursery:
                run_sync = partial(to_thread.run_sync, thread_name="query", **options)
                nursery.start_soon(run_sync, lambda: stuck())
                await stuck.wait_started()
                nursery.cancel_scope.cancel("enough")

        async def test_freed(stuck_call, no_abandoned_threads):
            await abandon(stuck_call, on_abandon=stuck_call.release)

        async def test_left(no_abandoned_threads, stuck_call):
            await abandon(stuck_call)

        async def test_prompt(stuck_call):
            await assert_cancels_promptly(to_thread.run_sync, stuck_call, within=30)

        async def test_slow(stuck_call):
            run_sync = trio.to_thread.run_sync
            await assert_cancels_promptly(run_sync, stuck_call, within=0.3)

        async def test_all_were_released():
            with trio.fail_after(30):
                await to_thread.wait_abandoned_done()
    """
    result = run(pytester, source, "-o", "trio_mode=true")
    result.assert_outcomes(passed=4, failed=1, errors=1)
    result.stdout.fnmatch_lines(
        [
            "*ERROR at teardown of test_left*",
            "'query', abandoned with reason 'enough'",
            "*lambda: stuck()*",
            "*run_sync was still running 0.3 s after it was cancelled*",
        ]
    )


def test_a_call_that_an_earlier_test_abandoned_is_not_blamed(pytester):
    source = """
        from trio_abandon import to_thread
        from trio_abandon.testing import StuckCall

        stuck = StuckCall()

        async def test_earlier():
            future = to_thread.submit(stuck)
            await stuck.wait_started()
            assert future.cancel()

        def test_later(no_abandoned_threads):
            pass
    """
    run(pytester, source, "-o", "trio_mode=true").assert_outcomes(passed=2)


def test_without_pytest_trio(pytester):
    pytester.makeconftest("import sys; assert 'pytest_trio' not in sys.modules")
    source = """
        import trio
        from trio_abandon.testing import sweep_cancellation

        def test_unrelated(request):
            assert not [name for name in request.fixturenames if "abandon" in name]

        def test_fixtures(stuck_call, no_abandoned_threads):
            stuck_call.release()
            assert stuck_call() is None

        def test_sweep():
            async def scenario(trial):
                state = "busy"
                with trial.cancellable():
                    await trio.sleep(1)
                    state = "idle"
                assert state == "idle"

            sweep_cancellation(scenario)
    """
    result = run(pytester, source, "-p", "no:trio")
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["*assert 'busy' == 'idle'", "*Replay it with*"])
    result.stdout.no_fnmatch_line("*_sweep.py*")


def test_a_run_that_does_not_use_us_imports_neither_us_nor_trio(pytester):
    source = """
        import sys

        def test_unrelated(pytestconfig):
            assert pytestconfig.pluginmanager.hasplugin("trio_abandon")
            assert not {"trio", "trio_abandon", "outcome"} & set(sys.modules)
    """
    run(pytester, source, "-p", "no:trio").assert_outcomes(passed=1)
