"""What the sweep's tests share."""

import linecache

import pytest

from trio_abandon.testing import CancellationBug, sweep_cancellation


def bug_in(scenario, **options):
    with pytest.raises(CancellationBug) as caught:
        sweep_cancellation(scenario, **options)
    return caught.value


def concerns(report):
    """The report's warnings, but for timeouts that no run has let fire."""
    return [each for each in report.warnings if "a timeout never fired" not in each]


def blamed(bug):
    return linecache.getline(bug.filename, bug.lineno).strip()


def assert_replays(scenario, bug):
    # Up to the error, in which pytest's rewritten asserts show addresses.
    texts = str(bug), str(bug_in(scenario, **bug.replay))
    first, again = (text.partition("The scenario raised")[0] for text in texts)
    assert first == again


def module(name, source, folder, **names):
    """The namespace of `source`, as a module called `name` in `folder`."""
    path = folder / f"{name}.py"
    folder.mkdir(exist_ok=True)
    path.write_text(source)
    exec(compile(source, str(path), "exec"), space := {"__name__": name, **names})
    return space
