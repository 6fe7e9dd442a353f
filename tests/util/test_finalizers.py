"""CPython drops a Ctrl-C that lands in a finalizer, so ours must not let one in."""

import sys

import pytest
import trio

from trio_abandon import CancelToken, to_thread
from trio_abandon._util._weak import WeakTable


class Value:
    pass


def in_a_table():
    TABLE.add(0, value := Value())
    return value


TABLE = WeakTable()


@pytest.mark.parametrize(
    "make", [CancelToken, lambda: to_thread.AbandonLimiter(1, 1), in_a_table]
)
async def test_a_collection_runs_no_code_that_ctrl_c_can_land_in(make):
    def on_call(frame, event, arg):
        if event == "call" and not trio.lowlevel.currently_ki_protected():
            exposed.append(frame.f_code.co_qualname)

    exposed, value = [], make()
    sys.setprofile(on_call)
    del value
    sys.setprofile(None)
    assert exposed == []


def test_a_weak_table_forgets_what_is_collected():
    table, kept = WeakTable(), Value()
    table.add(1, kept)
    table.add(2, Value())
    assert (table.values(), list(table._refs)) == ([kept], [1])
