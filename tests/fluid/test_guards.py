"""Fluid's guards stay in force when a script enters one and keeps no reference."""

import gc
import weakref

import pytest

from lodflow import fluid

SCOPE, PROGRAM = fluid.Scope(), fluid.Program()
GUARDS = {
    "dygraph": (fluid.dygraph.guard, fluid.in_dygraph_mode),
    "scope": (lambda: fluid.scope_guard(SCOPE), lambda: fluid.global_scope() is SCOPE),
    "program": (
        lambda: fluid.program_guard(PROGRAM),
        lambda: fluid.default_main_program() is PROGRAM,
    ),
    "names": (
        lambda: fluid.unique_name.guard("own_"),
        lambda: fluid.unique_name.generate("x").startswith("own_"),
    ),
}


@pytest.mark.parametrize(("make", "is_in_force"), GUARDS.values(), ids=GUARDS)
def test_a_guard_outlives_its_last_reference(make, is_in_force):
    guard = make()
    guard.__enter__()
    manager = weakref.ref(guard._manager)
    del guard
    gc.collect()
    assert is_in_force()
    manager().__exit__(None, None, None)
    assert not is_in_force()


@pytest.mark.parametrize(("make", "is_in_force"), GUARDS.values(), ids=GUARDS)
def test_a_guard_decorates_a_recursive_function_that_raises(make, is_in_force):
    @make()
    def descend(depth):
        assert is_in_force()
        return descend(depth - 1) if depth else 1 / 0

    with pytest.raises(ZeroDivisionError):
        descend(2)
    assert not is_in_force()
