import os
import subprocess
import sys
from pathlib import Path

import pytest

PLUGINS = Path(__file__).with_name("plugins")


class Command:
    """`lodflow conformance` in an empty folder, with the plugins that a test installs."""

    def __init__(self, root):
        self.folder, self._site = root / "work", root / "site"
        self.folder.mkdir()
        self._site.mkdir()
        self._paths = [self._site, PLUGINS]

    def install(self, entry_points, *paths):
        about = self._site / "stranger-1.dist-info"
        about.mkdir()
        (about / "METADATA").write_text("Metadata-Version: 2.1\nName: stranger\nVersion: 1\n")
        lines = (f"{name} = {target}\n" for name, target in entry_points.items())
        (about / "entry_points.txt").write_text("[lodflow.backends]\n" + "".join(lines))
        self._paths += paths
        return self

    def start(self, *arguments, module=("lodflow", "conformance"), **environment):
        paths = os.pathsep.join(map(str, [*self._paths, os.environ.get("PYTHONPATH", self._site)]))
        # Importing Numba would be most of each run's time.
        settings = {"LODFLOW_BACKEND": "", "LODFLOW_DISABLE_KERNELS": "numba", "PYTHONPATH": paths}
        return subprocess.Popen(
            [sys.executable, "-B", "-m", *module, *map(str, arguments)],
            cwd=self.folder,
            env={**os.environ, **settings, "PYTHONIOENCODING": "utf-8", **environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
        )

    def __call__(self, *arguments, **options):
        with self.start(*arguments, **options) as process:
            output = process.communicate()
        return subprocess.CompletedProcess(arguments, process.returncode, *output)


@pytest.fixture(scope="session")
def new_command(tmp_path_factory):
    return lambda: Command(tmp_path_factory.mktemp("conformance"))


@pytest.fixture
def conformance(new_command):
    return new_command()
