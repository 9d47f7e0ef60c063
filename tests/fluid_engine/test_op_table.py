"""The table of op types."""

import subprocess
import sys


def test_importing_the_table_defines_every_op_of_the_engine():
    """A saved program may hold any of them, and its loader imports only the model format."""
    source = """if True:
        import importlib, pkgutil
        import lodflow_core.execution, lodflow_fluid.op_table
        from lodflow_core.ir import OPS

        def defined():
            return set(OPS), lodflow_fluid.op_table.known_types()

        before = defined()
        for each in pkgutil.walk_packages(lodflow_fluid.__path__, "lodflow_fluid."):
            importlib.import_module(each.name)
        assert defined() == before and "check_plain_array" in OPS
    """
    subprocess.run([sys.executable, "-c", source], check=True, timeout=120)
