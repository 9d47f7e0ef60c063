"""`lodflow run`, and what `import paddle` gives there."""

import os
import pkgutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from lodflow import fluid
from lodflow.fluid import _names

NAMES = Path(__file__).parent / "fixtures" / "api_names.txt"
# Real programs name each of these in an import statement.
MODULES = """
    paddle.dataset.image paddle.reader paddle.fluid.clip paddle.fluid.compiler
    paddle.fluid.contrib.layers paddle.fluid.core paddle.fluid.dygraph.base
    paddle.fluid.dygraph.learning_rate_scheduler paddle.fluid.dygraph.nn paddle.fluid.executor
    paddle.fluid.framework paddle.fluid.initializer paddle.fluid.layer_helper
    paddle.fluid.layers.control_flow paddle.fluid.layers.learning_rate_scheduler
    paddle.fluid.layers.nn paddle.fluid.layers.ops paddle.fluid.layers.rnn
    paddle.fluid.layers.tensor paddle.fluid.layers.utils paddle.fluid.nets paddle.fluid.optimizer
    paddle.fluid.param_attr paddle.fluid.profiler
"""


@pytest.fixture
def run(tmp_path):
    def run(source, *command):
        (tmp_path / "script.py").write_text(textwrap.dedent(source), encoding="utf-8")
        environment = {k: v for k, v in os.environ.items() if not k.startswith("LODFLOW_")}
        return subprocess.run(
            [sys.executable, "-m", "lodflow", "run", *(command or ["script.py"])],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
            timeout=120,
        )

    return run


def test_every_name_that_real_programs_use_resolves(run):
    done = run(
        f"""
        import functools, importlib, importlib.util, lodflow.fluid, paddle
        for module in {MODULES.split()}:
            importlib.import_module(module)
        for name in {NAMES.read_text(encoding="utf-8").split()}:
            functools.reduce(getattr, name.split("."), paddle)
        from paddle.fluid import *
        from paddle.fluid.layers import *
        from paddle.fluid.layers.nn import fc as again
        from paddle.fluid.layers.rnn import LSTMCell
        assert paddle.fluid is lodflow.fluid and again is fc is layers.fc
        assert callable(layers.rnn) and callable(paddle.batch) and callable(paddle.fluid.data)
        assert importlib.util.find_spec("paddle.nn") is None
        assert not hasattr(layers, "gather_rows")
        print(paddle.__version__, paddle.version.major, paddle.compat.to_text([b"a"]))
        """
    )
    assert (done.stdout, done.stderr) == ("1.8.5 1 ['a']\n", "")


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("import paddle.nn.functional", "paddle.nn"),
        ("import paddle.fluid.contrib.slim.odd", "paddle.fluid.contrib.slim.odd"),
        ("from paddle.fluid.contrib.slim import odd", "paddle.fluid.contrib.slim.odd"),
        ("from paddle.fluid.layers import odd", "paddle.fluid.layers.odd"),
        ("from paddle.fluid.layers import conv3d; conv3d(1)", "paddle.fluid.layers.nn.conv3d"),
        ("import paddle.fluid; paddle.fluid.initializer.Odd", "paddle.fluid.initializer.Odd"),
    ],
)
def test_a_name_that_is_lacking_says_so(run, line, name):
    done = run(line)
    assert done.returncode == 1
    assert f"lodflow does not provide {name}." in done.stderr
    assert done.stderr.count("File ") == 1


def test_a_tool_of_paddles_that_is_lacking_says_so(run):
    done = run("", "-m", "paddle.distributed.launch_ps")
    assert "lodflow does not provide paddle.distributed.launch_ps." in done.stderr


@pytest.mark.parametrize("target", [["script.py"], ["-m", "script"]], ids=" ".join)
def test_arguments_and_exit_status_belong_to_the_script(run, target, tmp_path):
    (tmp_path / "beside.py").write_text("word = 'found'")
    source = """
        import sys, beside, paddle.fluid as fluid
        results = fluid.Executor(fluid.CUDAPlace(0)).run(fetch_list=fluid.layers.ones([1], "int64"))
        print(__name__, beside.word, sys.argv[1:], results)
        sys.exit(3)
    """
    done = run(source, "--backend", "numpy", *target, "--backend", "x", "-h")
    assert done.stdout == "__main__ found ['--backend', 'x', '-h'] [array([1])]\n"
    assert done.returncode == 3


@pytest.mark.full
def test_a_spawned_process_imports_paddle_too(run):
    source = """
        import multiprocessing, paddle.fluid as fluid

        def name():
            return fluid.unique_name.generate(fluid.__name__)

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply_async(name).get(timeout=100))
    """
    assert run(source).stdout == "lodflow.fluid_0\n"


def test_install_check_trains(capsys):
    fluid.install_check.run_check()
    assert "trains on lodflow's backend" in capsys.readouterr().out
    assert not fluid.default_main_program().global_block().ops


def test_without_a_gpu_the_error_says_how_to_go_on(run):
    if fluid.is_compiled_with_cuda():
        pytest.skip("there is a GPU")
    done = run("import paddle.fluid as fluid\nfluid.Executor(fluid.CUDAPlace(0))")
    assert "script.py:2" in done.stderr
    assert "--backend numpy" in done.stderr


@pytest.mark.full
@pytest.mark.parametrize("command", [["absent.py"], ["-m", "absent"], ["--backend", "numpy"]])
def test_nothing_to_run_is_a_short_error(run, command):
    done = run("", *command)
    assert done.returncode == 1
    assert len(done.stderr.splitlines()) == 2


def test_install_does_not_replace_a_paddle_that_is_in_use(monkeypatch):
    monkeypatch.setitem(sys.modules, "paddle", type(sys)("paddle"))
    with pytest.raises(fluid.core.EnforceNotMet, match="imported already"):
        fluid.install()


def test_the_public_modules_are_paddles_own():
    def below(folder, prefix):
        for each in pkgutil.iter_modules([str(folder)]):
            if not each.name.startswith("_"):
                yield f"{prefix}.{each.name}"
                yield from below(folder / each.name, f"{prefix}.{each.name}")

    package = Path(fluid.__file__).parent
    ours = {*below(package, "paddle.fluid"), *below(package.with_name("_paddle"), "paddle")}
    assert len(ours) > 60 and not ours - set(_names._table())


def test_private_and_former_modules_cannot_be_imported_through_paddle(run):
    done = run(
        """
        for line in [
            "import paddle.fluid._aliases", "import paddle.fluid.layers.nn._shapes",
            "import paddle.fluid.graph", "import paddle.fluid.lowering.diagnosis",
            "import paddle.fluid.op_table", "import paddle.fluid.paddle",
            "from paddle.fluid import scope", "from paddle.fluid.layers import cells",
        ]:
            try:
                exec(line)
            except ImportError:
                continue
            print(line)
        """
    )
    assert (done.stdout, done.stderr) == ("", "")


@pytest.mark.parametrize("first", ["fluid.data", "fluid.layers.data"])
def test_the_default_programs_exist_whichever_name_is_used_first(run, first):
    done = run(f"import paddle.fluid as fluid; print({first}('x', [3]).block.idx)")
    assert (done.stdout, done.stderr) == ("0\n", "")
