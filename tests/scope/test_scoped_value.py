import pytest

from trio_abandon import ScopedValue, open_scope, to_thread

TENANT = ScopedValue("tenant")


def test_bindings_nest_and_end_with_their_block():
    with pytest.raises(LookupError, match="'tenant' is not bound"):
        TENANT.get()
    with TENANT.bind("outer"):
        with pytest.raises(OSError), TENANT.bind(None):
            assert (TENANT.get("default"), TENANT.is_bound()) == (None, True)
            raise OSError
        assert TENANT.get() == "outer"
    assert (TENANT.get(None), TENANT.is_bound()) == (None, False)
    assert repr(TENANT) == "<ScopedValue 'tenant'>"


async def test_subtasks_and_threads_inherit_the_binding_at_their_start():
    async with open_scope() as scope:
        with TENANT.bind("a"):
            first = scope.fork(to_thread.run_sync, TENANT.get)
        with TENANT.bind("b"):
            second = scope.fork(to_thread.run_sync, TENANT.get)
    assert (first.result(), second.result()) == ("a", "b")


def test_misuse():
    with pytest.raises(TypeError, match=r"^name must"):
        ScopedValue(None)
    with (binding := TENANT.bind("a")):
        with pytest.raises(RuntimeError, match="one `with` block"), binding:
            pass
