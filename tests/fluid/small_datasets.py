"""Small files in the layouts of Paddle's data sets, and what `paddle.dataset` reads from them.

Run it with Paddle 1.8.5 to rewrite expected/datasets.json. Nothing is downloaded.
"""

import gzip
import hashlib
import io
import itertools
import json
import pickle
import re
import struct
import tarfile
import tempfile
import zipfile
from pathlib import Path

import numpy as np

EXPECTED = Path(__file__).resolve().parent / "expected" / "datasets.json"
WORDS = ["the", "a", "Film", "isn't", "<unk>", "très", "good,", "BAD!", "of", "N", "and", "it"]


def sentence(random, longest=7):
    shares = 1 / np.arange(1, len(WORDS) + 1)
    return " ".join(random.choice(WORDS, random.randint(1, longest), p=shares / shares.sum()))


def tar(files):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w:gz") as archive:
        for name, content in files.items():
            data = content.encode() if isinstance(content, str) else content
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return stream.getvalue()


class Python2Pickler(pickle._Pickler):
    def save(self, value, *options):
        if not isinstance(value, (str, bytes)):
            return super().save(value, *options)
        data = value.encode() if isinstance(value, str) else value
        return self.write(pickle.BINSTRING + struct.pack("<i", len(data)) + data)


def uci_housing_files(random):
    rows = (" ".join(f"{value:8.3f}" for value in row) for row in 50 * random.rand(23, 14))
    return {"MD5": ("housing.data", "\n".join(rows).encode())}


def mnist_files(random, side=3):
    files = {}
    for part, prefix, count in (("TRAIN", "train", 200), ("TEST", "t10k", 100)):
        images = struct.pack(">4I", 2051, count, side, side) + random.bytes(count * side * side)
        labels = struct.pack(">2I", 2049, count) + bytes(random.randint(10, size=count).tolist())
        files[f"{part}_IMAGE_MD5"] = f"{prefix}-images-idx3-ubyte.gz", gzip.compress(images)
        files[f"{part}_LABEL_MD5"] = f"{prefix}-labels-idx1-ubyte.gz", gzip.compress(labels)
    return files


def cifar_files(random, count=3):
    def batch(*keys):
        fields = {key: random.randint(10, size=count).tolist() for key in keys}
        fields["data"] = random.randint(256, size=(count, 3072)).astype("uint8")
        fields["filenames"] = ["some.png"] * count
        stream = io.BytesIO()
        Python2Pickler(stream, protocol=2).dump(fields)
        return stream.getvalue()

    names = ("data_batch_2", "test_batch", "data_batch_1")
    ten = {f"cifar-10-batches-py/{name}": batch("labels") for name in names}
    ten["cifar-10-batches-py/readme.html"] = "<p>"
    hundred = {
        f"cifar-100-python/{name}": batch("coarse_labels", "fine_labels")
        for name in ("train", "test")
    }
    return {
        "CIFAR10_MD5": ("cifar-10-python.tar.gz", tar(ten)),
        "CIFAR100_MD5": ("cifar-100-python.tar.gz", tar(hundred)),
    }


def imikolov_files(random):
    texts = {
        f"./simple-examples/data/ptb.{part}.txt": "".join(
            f" {sentence(random)} \n" for _ in range(count)
        )
        for part, count in (("train", 90), ("char.train", 2), ("valid", 9), ("test", 3))
    }
    return {"MD5": ("imikolov%2Fsimple-examples.tgz", tar(texts))}


def imdb_files(random, longest=160):
    places = itertools.product(range(4), ("test", "train"), ("neg", "unsup", "pos"))
    texts = {
        f"aclImdb/{part}/{label}/{number}_7.txt": sentence(random, longest) + "<br />\r\n"
        for number, part, label in places
    }
    return {"MD5": ("imdb%2FaclImdb_v1.tar.gz", tar(texts))}


def movielens_files(random):
    ratings = (
        f"{random.choice([1, 2, 9])}::{random.choice([7, 3, 4])}::{random.randint(1, 6)}::978\n"
        for _ in range(60)
    )
    tables = {
        "movies": "7::Toy Box (1995)::Comedy|Drama\n3::Café (Le Café) (2000)::Drama\n"
        "4::Box, The (1950)::War|Action|Drama\n",
        "users": "1::F::1::10::48067\n9::M::56::16::70072\n2::M::25::0::55117\n",
        "ratings": "".join(ratings),
    }
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, text in tables.items():
            archive.writestr(f"ml-1m/{name}.dat", text.encode("latin-1"))
    return {"MD5": ("movielens%2Fml-1m.zip", stream.getvalue())}


def conll05_files(random):
    rows = """She - (A0*) *
        tried try (V*) *
        to - (A1* *
        sell sell * (V*
        off - * *)
        it - *) (A1*)

        Yes -

        Run run (V*)
        home - (AM-LOC*
        now - *)

        She - (A0*)
        ran run (V*)

    """
    cells = [row.split() for row in rows.split("\n")[:-1]]
    columns = {"words": [row[:1] for row in cells], "props": [row[1:] for row in cells]}
    corpus = {
        f"conll05st-release/test.wsj/{kind}/test.wsj.{kind}.gz": gzip.compress(
            "".join("\t".join(row) + "\n" for row in column).encode()
        )
        for kind, column in columns.items()
    }
    return {
        "DATA_MD5": ("conll05st-tests.tar.gz", tar(corpus)),
        "WORDDICT_MD5": ("conll05st%2FwordDict.txt", b"<unk>\nShe\neos\nto\nsell\nbos\nit\nRun\n"),
        "VERBDICT_MD5": ("conll05st%2FverbDict.txt", b"sell\nrun\ntry\n"),
        "TRGDICT_MD5": ("conll05st%2FtargetDict.txt", b"B-V\nB-A1\nI-A1\nB-A0\nI-AM-LOC\nO\n"),
        "EMB_MD5": ("conll05st%2Femb", bytes(16) + random.rand(8, 32).astype("<f4").tobytes()),
    }


def pairs(random, count):
    lines = [f"{sentence(random)}\t{sentence(random)}\n" for _ in range(count)]
    return "".join(lines) + "one column\n"


def wmt14_files(random):
    edges = "".join(f"{'a ' * a}\t{'of ' * b}\n" for a, b in ((78, 80), (79, 1), (1, 81)))
    files = {f"wmt14/{part}/{part}": pairs(random, 5) + edges for part in ("train", "test", "gen")}
    for side, words in (("src", WORDS[:4]), ("trg", WORDS[:4:-1])):
        files[f"wmt14/{side}.dict"] = "\n".join(["<s>", "<e>", "<unk>", *words])
    return {"MD5_TRAIN": ("wmt14.tgz", tar(files))}


def wmt16_files(random):
    files = {f"wmt16/{part}": pairs(random, 9) for part in ("val", "train", "test")}
    return {"DATA_MD5": ("wmt16.tar.gz", tar(files))}


def read_uci_housing(module):
    return [module.train(), module.test(), module.predict_reader(), module.feature_names]


def read_mnist(module):
    return [module.train(), module.test()]


def read_cifar(module):
    endless = list(itertools.islice(module.test10(cycle=True)(), 7))
    return [module.train10(), module.test10(), module.train100(), module.test100(), endless]


def read_imikolov(module):
    ids, whole = module.build_dict(20), module.DataType.SEQ
    ngrams = [module.train(ids, 5), module.test(ids, 2)]
    return [
        ids,
        module.build_dict(),
        *ngrams,
        module.test(ids, 0, whole),
        module.test(ids, 4, whole),
    ]


def read_imdb(module):
    ids = module.build_dict(re.compile("aclImdb/train/.*"), 30)
    return [ids, module.word_dict(), module.train(ids), module.test(ids)]


def read_movielens(module):
    # Fluid numbers these as a set happens to list them, so the words are compared.
    categories, words = (
        {index: word for word, index in ids.items()}
        for ids in (module.movie_categories(), module.get_movie_title_dict())
    )

    def spelt(film):
        return [film[0], [categories[each] for each in film[1]], [words[each] for each in film[2]]]

    readers = module.train(), module.test(), module.test(rand_seed=3, test_ratio=0.5)
    return [
        [[[*row[:4], spelt(row[4:7]), row[7]] for row in reader()] for reader in readers],
        [sorted(categories), sorted(words), module.age_table],
        [module.max_movie_id(), module.max_user_id(), module.max_job_id()],
        [[key, repr(each), spelt(each.value())] for key, each in module.movie_info().items()],
        [[key, repr(each), each.value()] for key, each in module.user_info().items()],
    ]


def read_conll05(module):
    words, verbs, tag_ids = module.get_dict()
    tags = {index: tag for tag, index in tag_ids.items()}  # their order varies in Fluid
    samples = [(*row[:8], [tags[each] for each in row[8]]) for row in module.test()()]
    kinds = [tags[index][0] for index in range(len(tags))]
    return [words, verbs, sorted(tag_ids), kinds, samples, Path(module.get_embedding()).name]


def read_wmt14(module):
    readers = [module.train(6), module.test(100), module.gen(4)]
    return [*readers, module.get_dict(6), module.get_dict(100, reverse=False)]


def read_wmt16(module):
    readers = [module.train(8, 30000), module.test(8, 6, "de"), module.validation(6, 8)]
    samples = [list(reader()) for reader in readers]
    return [*samples, module.get_dict("en", 8), module.get_dict("de", 8, reverse=True)]


NAMES = [
    "cifar",
    "conll05",
    "imdb",
    "imikolov",
    "mnist",
    "movielens",
    "uci_housing",
    "wmt14",
    "wmt16",
]


def plain(value):
    """JSON that keeps every type. An array is its type, its shape and a checksum."""
    if callable(value):
        return plain(list(value()))
    if isinstance(value, np.ndarray):
        rounded = value.round(10) if value.dtype == "float64" else value
        return f"{value.dtype}{list(value.shape)} {hashlib.md5(rounded.tobytes()).hexdigest()[:8]}"
    if isinstance(value, dict):
        return repr(value)
    if isinstance(value, (list, tuple)):
        items = [plain(each) for each in value]
        return items if isinstance(value, list) else {"tuple": items}
    return value


def observe(dataset, name, home, assign=setattr):
    """Cache a data set's small files in `home`, with checksums to match, and read them."""
    module = getattr(dataset, name)
    folder = Path(home, "conll05st" if name == "conll05" else name)
    folder.mkdir()
    assign(dataset.common, "DATA_HOME", str(home))
    for constant, (file, data) in globals()[f"{name}_files"](np.random.RandomState(0)).items():
        (folder / file).write_bytes(data)
        assign(module, constant, hashlib.md5(data).hexdigest())
    return plain(globals()[f"read_{name}"](module))


if __name__ == "__main__":
    import paddle.dataset

    paddle.dataset.common.requests = None  # so that a missing file fails
    paddle.dataset.uci_housing.feature_range = lambda *limits: None  # it draws a chart
    with tempfile.TemporaryDirectory() as home:
        rows = [f'"{name}": {json.dumps(observe(paddle.dataset, name, home))}' for name in NAMES]
    EXPECTED.write_text("{\n" + ",\n".join(rows) + "\n}\n", encoding="utf-8")
