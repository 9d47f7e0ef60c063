"""The kernels on 8-bit weights, against sums in int64."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from llvmlite import binding, ir

from lodflow_numpy.tuned import quantized, threads
from lodflow_numpy.tuned.jit.byte_tiles import ByteTile
from lodflow_numpy.tuned.jit.ir_values import Lanes
from lodflow_ops.quantized import rounded, values_shape


def integers(values, depth, columns):
    matrix = values.transpose(1, 3, 0, 2).reshape(values.shape[1] * 4, -1)
    return matrix[:depth, :columns].astype(np.int64) - 128


def exact_product(x, values, columns):
    size = np.abs(x)
    peak = np.maximum(size.max(1, keepdims=True), np.float32(1e-30))
    ratio = np.maximum(peak / size.mean(1, keepdims=True, dtype=float).clip(1e-60), 1)
    levels = 4 * np.floor(4 * np.minimum(ratio, x.shape[1]) + 0.5).astype("float32")
    whole = np.floor((x * (levels / peak)).astype(float) + 0.5).astype(np.int64)
    return (whole @ integers(values, x.shape[1], columns)).astype("float32") * (peak / levels)


def check(x, values, columns):
    x = x.astype("float32")
    found = quantized.quantized_linear(x, values, np.ones(columns, "float32"), None)
    np.testing.assert_array_equal(found, exact_product(x, values, columns), strict=True)


@pytest.mark.parametrize("count", [1, 3])
def test_sums_are_exact_at_any_size(monkeypatch, count):
    monkeypatch.setattr(threads, "MIN_WORK_PER_THREAD", 1)
    monkeypatch.setattr(threads.pool, "size", count)
    rng = np.random.default_rng(0)
    for rows in [*range(9), 97, 200, 901]:
        depth, columns = rng.integers(1, 150), rng.integers(1, 300)
        values = rng.integers(0, 256, values_shape(depth, columns), np.uint8)
        check(rng.standard_t(rng.choice([1, 3, 30]), (rows, depth)), values, columns)


@pytest.mark.parametrize("weight", [0, 255])
def test_nothing_saturates(weight):
    """Runs of equal elements among zeros take every size that the 16-bit sums could meet."""
    depth, rng = 512, np.random.default_rng(1)
    values = np.full(values_shape(depth, 17), weight, np.uint8)
    runs = np.tri(depth)
    for x in (runs, -runs, runs[:, rng.permutation(depth)], runs * rng.choice([-1, 1], depth)):
        check(x, values, 17)


def test_the_deepest_sums_do_not_overflow():
    depth = quantized._MAX_DEPTH
    x = np.ones((2, depth))
    x[:, 0] = 1.1251, 1e9  # the most levels for the mean, and for the peak
    check(x, np.zeros(values_shape(depth, 1), np.uint8), 1)


def test_extreme_rows_stay_in_their_rows():
    rng = np.random.default_rng(2)
    weight, x = rng.normal(size=(40, 20)).astype("float32") / 99, rng.normal(size=(8, 40))
    x = (x * np.array([1, 1, 1, 1, 0, 1e-42, 1e-25, 1e36])[:, None]).astype("float32")
    x[0, 39], x[1, 0], x[2, 17] = np.nan, np.inf, -np.inf
    found = quantized.quantized_linear(x, *rounded(weight), None)
    assert np.isnan(found[:3]).all()
    for have, want in zip(found[3:], x[3:] @ weight.astype(float), strict=True):
        np.testing.assert_allclose(have, want, 0, 0.05 * np.abs(want).max() + 1e-32)


def test_weights_are_expanded_and_looked_up():
    rng = np.random.default_rng(3)
    for depth, columns in [(1, 1), (16, 16), (37, 70)]:
        values = rng.integers(0, 256, values_shape(depth, columns), np.uint8)
        scale, ids = rng.random(columns, "float32"), rng.integers(-1, columns, (5, 3))
        matrix = integers(values, depth, columns).astype("float32") * scale
        np.testing.assert_array_equal(quantized.dequantize(values, scale, depth), matrix)
        found = quantized.dequantize_columns(values, scale, ids, depth)
        np.testing.assert_array_equal(found, matrix.T[ids] * (ids >= 0)[..., None])


def tile_module(tile):
    """A function with the tile and a function with the rounding of a chunk."""
    module, words, size = ir.Module(), ir.IntType(32).as_pointer(), ir.IntType(64)
    kinds = size, size, size, words, size, words, words, size, words, size
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), kinds), "tile")
    tile.emit(builder := ir.IRBuilder(function.append_basic_block()), *function.args)
    builder.ret_void()
    kinds = ir.VectorType(ir.FloatType(), 16), words, words, size
    function = ir.Function(module, ir.FunctionType(size, kinds), "chunk")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(tile.emit_chunk(builder, Lanes(builder, function.args[0]), *function.args[1:]))
    return module


@pytest.mark.parametrize(
    ("processor", "instruction", "size", "mnemonic"),
    [
        ("x86_64 skylake-avx512", "vpmaddubsw", 64, "vpmaddubsw.*zmm"),
        ("x86_64 icelake-server", "vpdpbusd", 64, "vpdpbusd.*zmm"),
        ("x86_64 alderlake", "vpdpbusd", 32, "vex.*vpdpbusd.*ymm"),
        ("aarch64 neoverse-n1", "sdot", 16, "sdot"),
        ("aarch64 cortex-a72", "portable", 16, "mla"),
    ],
)
def test_each_tile_compiles_for_its_processor(processor, instruction, size, mnemonic):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    family, name = processor.split()
    machine = binding.Target.from_triple(f"{family}-linux-gnu").create_target_machine(name)
    module = binding.parse_assembly(str(tile_module(ByteTile(instruction, size))))
    module.verify()
    assert re.search(mnemonic, machine.emit_assembly(module))


@pytest.mark.full
@pytest.mark.parametrize(
    "tile", ["vpmaddubsw 64", "vpdpbusd 64", "vpdpbusd 32", "sdot 16", "portable 16"]
)
def test_each_processor_gets_exact_sums(tile):
    command = [sys.executable, Path(__file__).with_name("other_processors.py"), *tile.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
