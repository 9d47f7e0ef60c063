"""What `lodflow run` brings back of Python 3.7 and the libraries beside Paddle."""

import os
import re
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import descriptor_pb2

from lodflow._old_environment import extra


@pytest.fixture
def run(tmp_path):
    def run(source, launcher=("-m", "lodflow", "run"), **variables):
        (tmp_path / "script.py").write_text(textwrap.dedent(source), encoding="utf-8")
        return subprocess.run(
            [sys.executable, *launcher, "script.py"],
            cwd=tmp_path,
            env={**os.environ, **variables},
            capture_output=True,
            text=True,
            timeout=200,
        )

    return run


def test_dropped_spellings_give_their_old_values(run):
    done = run(
        """
        from collections import Iterable, Mapping
        import base64, fractions, inspect, io, json, logging, random, threading, time
        import numpy as np
        from PIL import Image

        assert isinstance({}, Mapping) and not isinstance(1, Iterable)
        assert base64.decodestring(base64.encodestring(b"ab")) == b"ab"
        assert [fractions.gcd(*pair) for pair in [(4, 6), (4, -6), (-4, 0)]] == [2, -2, -4]
        assert inspect.getargspec(lambda a, b=2, **c: 0).keywords == "c"
        assert json.load(io.StringIO("[1]"), encoding="utf8") == [1]
        assert sorted(random.sample({1, 2}, 2)) == [1, 2]
        items = [1, 2, 3]
        assert random.shuffle(items, lambda: 0.1) is None and items == [2, 3, 1]
        assert threading.current_thread().isAlive() and time.clock() > 0
        assert not logging.root.handlers
        logging.root.handlers[0] = logging.root.handlers[0] = logging.NullHandler()
        assert len(logging.root.handlers) == 1
        logging.root.setLevel(logging.DEBUG)
        assert not logging.getLogger("numba.core.ssa").isEnabledFor(logging.INFO)
        assert (np.int, np.float, np.object, np.str) == (int, float, object, str)
        assert np.product([2, 3]) == 6 and np.asscalar(np.array([4])) == 4 and np.NINF == -np.Inf
        assert np.asfarray([1], "int32").dtype == np.float_
        assert np.float32 in np.sctypes["float"] and np.uint8 in np.sctypes["uint"]
        assert Image.ANTIALIAS == Image.LANCZOS
        """
    )
    assert (done.returncode, done.stderr) == (0, "")


def test_install_alone_changes_no_other_module(run):
    source = """
        import collections, numpy, lodflow.fluid
        lodflow.fluid.install()
        import paddle.fluid
        print(hasattr(collections, "Sequence"), hasattr(numpy, "int"))
    """
    assert run(source, launcher=()).stdout == "False False\n"


def test_yaml_loads_data_and_runs_no_code(run, tmp_path):
    pytest.importorskip("yaml")
    done = run(
        """
        import importlib.util
        assert importlib.util.find_spec("yaml")
        import yaml
        print(yaml.load("a: !!python/tuple [1, 2]"), list(yaml.load_all("1\\n---\\n2")))
        print(yaml.load("1", Loader=yaml.BaseLoader) * 2)
        yaml.load("!!python/object/apply:os.mkdir [made]")
        """
    )
    assert done.stdout == "{'a': (1, 2)} [1, 2]\n11\n"
    assert "ConstructorError" in done.stderr
    assert not (tmp_path / "made").exists()


def test_yaml_follows_the_scripts_own_tags_and_names_no_object(run):
    done = run(
        """
        import re, yaml
        yaml.add_constructor("!join", lambda loader, node: "".join(loader.construct_sequence(node)))
        yaml.add_implicit_resolver("tag:yaml.org,2002:float", re.compile("1e-1"), ["1"])
        print(yaml.load("[!join [a, b], 1e-1, !!python/unicode c]"))
        yaml.load("!!python/name:os.mkdir")
        """
    )
    assert done.stdout == "['ab', 0.1, 'c']\n"
    assert "may not name the Python object 'os.mkdir'" in done.stderr


def test_a_ragged_array_is_explained(run):
    assert "Fix: pass dtype=object" in run("import numpy; numpy.array([[1], [1, 2]])").stderr


def test_old_pb2_files_import(run, tmp_path):
    word = descriptor_pb2.FileDescriptorProto(name="word.proto", package="t", syntax="proto3")
    word.message_type.add(name="Word").field.add(name="id", number=200, type="TYPE_INT64")
    word.enum_type.add(name="Kind").value.add(name="NOUN", number=0)
    line = descriptor_pb2.FileDescriptorProto(name="line.proto", dependency=["word.proto"])
    line.message_type.add(name="Line").field.add(
        name="words", number=1, type="TYPE_MESSAGE", type_name=".t.Word", label="LABEL_REPEATED"
    )
    files = {
        "word": ("", f"_b({word.SerializeToString().decode('latin1')!a})"),
        "line": ("import word_pb2 as word__pb2", repr(line.SerializeToString())),
    }
    for name, (imports, definition) in files.items():
        (tmp_path / f"{name}_pb2.py").write_text(
            f"from google.protobuf import descriptor as _descriptor\n{imports}\n"
            "_b = lambda x: x.encode('latin1')\n"
            f"DESCRIPTOR = _descriptor.FileDescriptor('{name}.proto', '', "
            f"serialized_pb={definition})\n"
            f"_M = _descriptor.Descriptor(name='M', full_name='M', fields=[])\n"
        )
    (tmp_path / "plain_pb2.py").write_text("value = 7")
    done = run(
        """
        import pickle, line_pb2, plain_pb2, word_pb2
        line = line_pb2.Line(words=[word_pb2.Word(id=5)])
        print(pickle.loads(pickle.dumps(line)).words[0].id, word_pb2.NOUN, plain_pb2.value)
        """
    )
    assert (done.stdout, done.stderr) == ("5 0 7\n", "")


def test_a_python_that_the_script_starts_gets_the_same(run, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/sitecustomize.py").write_text("import sys; sys.was_customized = True")
    child = "from collections import Set; import sys, paddle.fluid; print(sys.was_customized)"
    source = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    done = run(source, PYTHONPATH=str(tmp_path / "own"))
    assert (done.stdout, done.stderr) == ("True\n", "")


@pytest.mark.parametrize(("name", "is_named"), [("six", True), ("something_else", False)])
def test_a_missing_package_names_the_extra(run, name, is_named):
    done = run(f"import sys; sys.modules['{name}'] = None; import {name}")
    assert "ModuleNotFoundError" in done.stderr
    assert (".[fluid]" in done.stderr) == is_named


def test_a_loss_is_formatted_or_the_extra_is_named(run):
    done = run("import numpy as np; print('%.1f' % np.array([0.5]))")
    if np.lib.NumpyVersion(np.__version__) < "2.4.0":
        assert (done.stdout, done.stderr) == ("0.5\n", "")
    else:
        assert ".[fluid]" in done.stderr


def test_the_extra_holds_each_package_that_it_is_named_for():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))
    listed = project["project"]["optional-dependencies"]["fluid"]
    names = {"PIL": "pillow", "cv2": "opencv", "distutils": "setuptools", "yaml": "pyyaml"}
    needed = {names.get(module, module) for module in extra.MODULES.split()}
    assert needed <= {re.match(r"\w+", each)[0] for each in listed}
