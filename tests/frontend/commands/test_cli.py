import subprocess
import sys
from importlib import metadata
from types import SimpleNamespace

import pytest

import lodflow as lf
from lodflow import cli
from lodflow_core.plugins import discovery as plugins


@pytest.fixture
def only_numpy_and_a_broken_plugin(monkeypatch):
    def load():
        raise ImportError("no module named 'tpu_sdk'")

    numpy = metadata.entry_points(group=plugins.ENTRY_POINT_GROUP)["numpy"]
    installed = plugins.Plugins([numpy, SimpleNamespace(name="tpu", load=load)])
    monkeypatch.setattr(plugins, "_installed", installed)
    monkeypatch.delenv("LODFLOW_BACKEND", raising=False)
    monkeypatch.setenv("LODFLOW_DISABLE_KERNELS", "numba")


@pytest.mark.usefixtures("only_numpy_and_a_broken_plugin")
def test_backends_lists_devices_kernel_sets_and_reasons(capsys):
    assert cli.main(["backends"]) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert text.startswith("numpy (selected):") and "device: CPU" in text
    assert "kernel sets: numba (switched off by LODFLOW_DISABLE_KERNELS), plain" in text
    assert "cannot run: ImportError: no module named 'tpu_sdk'" in text


@pytest.mark.usefixtures("only_numpy_and_a_broken_plugin")
def test_backends_points_out_an_unknown_choice(capsys, monkeypatch):
    monkeypatch.setenv("LODFLOW_BACKEND", "nmupy")
    assert cli.main(["backends"]) == 0
    text = capsys.readouterr().out
    assert "(selected)" not in text and "LODFLOW_BACKEND is 'nmupy'" in text


@pytest.mark.parametrize("module", ["no_such_module", "json"])
def test_a_broken_command_leaves_the_others(capsys, monkeypatch, module):
    broken = SimpleNamespace(name="broken", module=module)
    monkeypatch.setattr(metadata, "entry_points", lambda group: [broken])
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--help"])
    printed = capsys.readouterr()
    assert "backends" in printed.out and "'broken' cannot be loaded" in printed.err


def test_running_as_a_module():
    command = [sys.executable, "-m", "lodflow", "--version"]
    assert subprocess.check_output(command, text=True).strip() == lf.__version__
