import json
import shutil
from pathlib import Path

import pytest

FIXTURES = Path(__file__).parents[2] / "fixtures" / "models"


@pytest.fixture(scope="session")
def tiny():
    """The folder of a tiny checkpoint that transformers wrote."""
    return lambda name: FIXTURES / name


@pytest.fixture(scope="session")
def recorded():
    return lambda name: json.loads((FIXTURES / name / "recorded.json").read_text("utf-8"))


@pytest.fixture
def changed(tmp_path):
    """A copy of a tiny checkpoint, with other values in one JSON file."""

    def copy(name, file="config.json", **values):
        folder = tmp_path / name
        if not folder.exists():
            shutil.copytree(FIXTURES / name, folder)
        if values:
            path = folder / file
            path.write_text(json.dumps({**json.loads(path.read_text("utf-8")), **values}))
        return folder

    return copy
