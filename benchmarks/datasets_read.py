"""Time one epoch of shuffled batches over ragged rows, beside MindSpore and PyTorch.

    python benchmarks/datasets_read.py --mindspore-python MS/bin/python --torch-python HF/bin/python

The first Python needs `mindspore`, the second `torch` and `datasets`; a peer that is not named is
left out. Each run is a new process, the readers take turns, and the clock runs from opening the
file to the last batch. Every reader must deliver the same rows.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

BATCH_SIZE = 64
Batches = Iterator[tuple[Any, Any]]  # each batch's ids and labels, as arrays
Reader = Callable[[Path], Batches]


def make_files(stem: Path, rows: int, with_mindrecord: bool) -> None:
    import pyarrow as pa

    import lodflow.datasets as ds

    generator = np.random.default_rng(0)
    lengths = generator.lognormal(3.2, 0.7, rows).clip(1, 256).astype(np.int32)
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    ids = pa.ListArray.from_arrays(offsets, generator.integers(1, 30000, offsets[-1], np.int32))
    table = pa.table({"ids": ids, "label": generator.integers(0, 3, rows, np.int32)})
    with pa.ipc.new_stream(f"{stem}.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=1000)  # as Hugging Face writes its caches
    ds.ArrowDataset(f"{stem}.arrow").save(f"{stem}.record", overwrite=True)
    if with_mindrecord:
        ds.RecordDataset(f"{stem}.record").save(f"{stem}.mindrecord", overwrite=True)


def lodflow_reader(suffix: str) -> Reader:
    import lodflow.datasets as ds

    def read(stem: Path) -> Batches:
        for ids, labels in ds.MindDataset(f"{stem}{suffix}").batch(BATCH_SIZE):
            yield ids.numpy(), labels.numpy()

    return read


def mindspore_reader() -> Reader:
    import mindspore.dataset as ds

    def read(stem: Path) -> Batches:
        # Its batch() refuses ragged rows.
        data = ds.MindDataset(f"{stem}.mindrecord").padded_batch(BATCH_SIZE, pad_info={})
        return data.create_tuple_iterator(num_epochs=1, output_numpy=True)

    return read


def _collate_rows(rows: list[dict[str, Any]]) -> tuple[Any, Any]:
    return np.concatenate([row["ids"] for row in rows]), np.array([row["label"] for row in rows])


def _collate_table(table: Any) -> tuple[Any, Any]:
    return table["ids"].combine_chunks().flatten().to_numpy(), table["label"].to_numpy()


def torch_reader(by_table: bool, workers: int = 0) -> Reader:
    import datasets
    from torch.utils.data import BatchSampler, DataLoader, RandomSampler

    def read(stem: Path) -> Batches:
        data = datasets.Dataset.from_file(f"{stem}.arrow")
        if by_table:  # one Arrow table a batch, and no Python object a row
            batches = BatchSampler(RandomSampler(data), BATCH_SIZE, drop_last=False)
            options = {"batch_size": None, "sampler": batches, "collate_fn": _collate_table}
        else:
            options = {"batch_size": BATCH_SIZE, "shuffle": True, "collate_fn": _collate_rows}
        data = data.with_format("arrow" if by_table else "numpy")
        return iter(DataLoader(data, num_workers=workers, **options))

    return read


READERS: dict[str, Callable[[], Reader]] = {
    "lodflow": lambda: lodflow_reader(".record"),
    "lodflow-mindrecord": lambda: lodflow_reader(".mindrecord"),
    "mindspore": mindspore_reader,
    "torch-rows": lambda: torch_reader(by_table=False),
    "torch-tables": lambda: torch_reader(by_table=True),
    "torch-tables-2-workers": lambda: torch_reader(by_table=True, workers=2),
}


def own_memory() -> float:
    """MiB that the process holds, not counting mapped files. Only Linux tells."""
    status = Path("/proc/self/status")
    if not status.exists():
        return float("nan")
    return int(status.read_text().split("RssAnon:")[1].split()[0]) / 1024


def measure(name: str, stem: Path) -> dict[str, Any]:
    read = READERS[name]()
    rows = total = 0
    memory, started = own_memory(), time.perf_counter()
    for number, (ids, labels) in enumerate(read(stem)):
        rows, total = rows + len(labels), total + int(ids.sum(dtype=np.int64))
        if number % 250 == 0:
            memory = max(memory, own_memory())
    return {"seconds": time.perf_counter() - started, "memory": memory, "content": [rows, total]}


def compare(arguments: argparse.Namespace, folder: Path) -> None:
    pythons = {
        "lodflow": sys.executable,
        "mindspore": arguments.mindspore_python,
        "torch": arguments.torch_python,
    }
    chosen = {name: pythons[name.split("-")[0]] for name in arguments.readers}
    chosen = {name: python for name, python in chosen.items() if python}
    needs_mindrecord = any("mind" in name for name in chosen)
    print(f"{'reader':24}{'rows':>9}{'seconds':>9}{'rows/s':>11}{'x first':>9}{'own MiB':>9}")
    for rows in arguments.rows:
        stem = folder / f"rows{rows}"
        if not Path(f"{stem}.mindrecord" if needs_mindrecord else f"{stem}.record").exists():
            make_files(stem, rows, needs_mindrecord)
        runs: dict[str, list[dict[str, Any]]] = {name: [] for name in chosen}
        for _ in range(arguments.repeats):
            for name, python in chosen.items():
                output = subprocess.check_output([python, __file__, "--measure", name, str(stem)])
                runs[name].append(json.loads(output.splitlines()[-1]))
        if len({tuple(run["content"]) for of_one in runs.values() for run in of_one}) != 1:
            raise SystemExit(f"The readers did not deliver the same rows: {runs}")
        seconds = {name: statistics.median(run["seconds"] for run in runs[name]) for name in runs}
        for name, median in seconds.items():
            ratio = median / next(iter(seconds.values()))
            memory = max(run["memory"] for run in runs[name])
            print(f"{name:24}{rows:9}{median:9.2f}{rows / median:11,.0f}{ratio:9.1f}{memory:9.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mindspore-python")
    parser.add_argument("--torch-python")
    parser.add_argument("--readers", nargs="+", choices=READERS, default=list(READERS))
    parser.add_argument("--rows", nargs="+", type=int, default=[100_000, 1_000_000])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="keep the data here between runs")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(arguments.measure[0], Path(arguments.measure[1]))))
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        compare(arguments, folder)


if __name__ == "__main__":
    main()
