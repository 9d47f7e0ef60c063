"""`paddle.dataset`: the readers beside Fluid's, and the cache."""

import functools
import hashlib
import http.server
import json
import runpy
import threading
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from lodflow._paddle import dataset
from lodflow.errors import ArgumentError, DataError, MissingFileError
from lodflow.fluid._names import _table

small_datasets = SimpleNamespace(
    **runpy.run_path(str(Path(__file__).with_name("small_datasets.py")))
)
CONTENT = b"0 1 2\n" * 50
MD5 = hashlib.md5(CONTENT).hexdigest()


@pytest.fixture(autouse=True)
def _no_network(monkeypatch, tmp_path):
    """Only the tests' own server can be reached, and the user's cache is left alone."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def urlopen(url, timeout):
        if not url.startswith("http://127.0.0.1:"):
            raise OSError("no network")
        return direct.open(url, timeout=timeout)

    monkeypatch.setattr(urllib.request, "urlopen", urlopen)
    monkeypatch.setattr(dataset.common, "DATA_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            served.requests.append(self.path)
            self.send_response(404 if "absent" in self.path else 200)
            self.send_header("Content-Length", str(len(CONTENT)))
            self.end_headers()
            self.wfile.write(CONTENT[:7] if "cut" in self.path else CONTENT)

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as served:
        served.requests, served.url = [], f"http://127.0.0.1:{served.server_port}"
        thread = threading.Thread(target=functools.partial(served.serve_forever, 0.01))
        thread.start()
        yield served
        served.shutdown()
        thread.join()


@pytest.fixture
def observe(tmp_path, monkeypatch):
    return lambda name: small_datasets.observe(dataset, name, tmp_path, monkeypatch.setattr)


@pytest.mark.parametrize("name", small_datasets.NAMES)
def test_readers_give_what_fluids_give(observe, name):
    assert observe(name) == json.loads(small_datasets.EXPECTED.read_bytes())[name]


@pytest.mark.parametrize("name", small_datasets.NAMES)
def test_addresses_and_checksums_are_paddles(name):
    recorded, ours = _table()[f"paddle.dataset.{name}"]["values"], vars(getattr(dataset, name))
    shared = [key for key in recorded if key in ours]
    assert any("MD5" in key for key in shared)
    assert [ours[key] for key in shared] == [recorded[key] for key in shared]


def test_a_file_is_downloaded_once_and_again_if_damaged(server, tmp_path):
    fetch = functools.partial(dataset.common.download, f"{server.url}/a%2Fb.txt", "set", MD5)
    path = tmp_path / "set" / "a%2Fb.txt"
    assert fetch() == fetch() == str(path)
    assert len(server.requests) == 1
    path.write_bytes(CONTENT[:-1])
    assert fetch() == str(path)
    assert path.read_bytes() == CONTENT
    assert fetch(save_name="other") == str(path.with_name("other"))


@pytest.mark.parametrize(("name", "error"), [("absent", MissingFileError), ("cut", DataError)])
def test_a_failed_download_leaves_the_cache_as_it_was(server, tmp_path, name, error):
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / name).write_bytes(b"old")
    with pytest.raises(error, match=MD5):
        dataset.common.download(f"{server.url}/{name}", "set", MD5)
    assert [path.read_bytes() for path in (tmp_path / "set").iterdir()] == [b"old"]


def test_without_a_network_the_error_says_which_file_to_put_where(tmp_path, monkeypatch):
    ((name, data),) = small_datasets.imdb_files(np.random.RandomState(0)).values()
    monkeypatch.setattr(dataset.imdb, "MD5", hashlib.md5(data).hexdigest())
    with pytest.raises(MissingFileError) as caught:
        dataset.imdb.word_dict()
    assert dataset.imdb.URL in caught.value.fix
    assert caught.value.fix.endswith(f"save it as {tmp_path / 'imdb' / name}.")
    (tmp_path / "imdb" / name).write_bytes(data)
    assert b"the" in dataset.imdb.word_dict()


def test_the_callers_random_numbers_do_not_move_ratings_across_the_split(observe):
    observe("movielens")
    undisturbed, random = list(dataset.movielens.train()()), np.random.RandomState(5)
    np.random.seed(5)
    drawn = [(row, np.random.rand()) for row in dataset.movielens.train()()]
    assert drawn == [(row, random.rand()) for row in undisturbed]


def test_a_vocabulary_that_fluid_cached_is_kept(observe, tmp_path):
    observe("wmt16")
    (tmp_path / "wmt16" / "en_5.dict").write_bytes(b"<s>\n<e>\n<unk>\nof\nit\n")
    assert list(dataset.wmt16.get_dict("en", 5))[3:] == ["of", "it"]


def test_the_housing_data_leaves_a_folder_for_charts(observe, tmp_path):
    observe("uci_housing")
    assert (tmp_path / "image").is_dir()


def test_wrong_arguments_fail_before_any_download():
    with pytest.raises(ArgumentError, match="'en' or 'de'"):
        dataset.wmt16.train(10, 10, "fr")
    with pytest.raises(ArgumentError, match="n is -1"):
        dataset.imikolov.train({"<unk>": 0}, -1)
