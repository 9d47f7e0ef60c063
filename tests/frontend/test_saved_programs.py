import dataclasses
import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import lodflow as lf
from lodflow import errors, nn, ops
from lodflow._tensor_files import PROGRAM
from lodflow_conformance import suite
from lodflow_conformance.batches import LARGER, MIXED, Draw
from lodflow_conformance.comparison import as_tensor, flattened
from lodflow_conformance.records import Case
from lodflow_core.host.sizes import size_op
from lodflow_core.plugins import discovery as plugins

FIXTURE = Path(__file__).parents[1] / "fixtures" / "program-v1.safetensors"
WORDS, OTHER_WORDS = [[4, 8, 1], [], [6, 2]], [[1], [2, 3, 4, 5, 9], [7, 7], [0]]


class Tagger(nn.Module):
    def __init__(self):
        self.embed, self.gru, self.out = nn.Embedding(10, 4), nn.GRU(4, 5), nn.Linear(5, 3)

    def forward(self, words):
        return self.out(self.gru(self.embed(words)))


def every_construct(model):
    """The function in the fixture."""

    def run(words, limit):
        scores = model(words)
        start = ops.zeros((words.lod.count(), 3))
        totals, last = ops.scan(lambda total, row: (total + row,) * 2, scores, start)
        _, history = ops.while_loop(
            lambda state: state[0] < limit,
            lambda state: (state[0] + 1, state[1].append(state[1][-1] * 2)),
            (0, ops.TensorArray([last])),
        )
        best = ops.cond(limit > 2, lambda: totals.argmax(-1), lambda: totals.argmin(-1))
        return {
            "best": best,
            "doubled": history.stack(),
            "even": ops.sequence_filter(words, words % 2 == 0),
        }

    return run


def assert_same(found, wanted):
    found, wanted = (
        [*x.values()] if isinstance(x, dict) else flattened(x) for x in (found, wanted)
    )
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours.dtype, ours.shape, ours.lod) == (theirs.dtype, theirs.shape, theirs.lod)
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-5, atol=1e-6)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def reloaded(path, function, *args, **kwargs):
    lf.io.save_program(path, function, *args, **kwargs)
    return lf.io.load_program(path)


def test_control_flow_runs_on_other_batches(path):
    run = every_construct(Tagger())
    loaded = reloaded(path, run, WORDS, lf.tensor(1))
    assert loaded.input_names == ["words", "limit"]
    assert loaded.output_names == ["result['best']", "result['doubled']", "result['even']"]
    assert set(loaded.weights) == {f"model.{name}" for name in Tagger().state_dict()}
    for words, limit in ((OTHER_WORDS, 4), (WORDS, 0), ([[]], 1)):
        assert_same(loaded(words, limit=limit), run(lf.tensor(words), lf.tensor(limit)))


@pytest.mark.parametrize("backend", ["numpy", "jax"])
def test_a_file_of_version_1_gives_its_recorded_results(backend):
    pytest.importorskip(backend)
    recorded = json.loads(FIXTURE.with_suffix(".json").read_text())
    with lf.use_backend(backend):
        found = lf.io.load_program(FIXTURE)(*recorded["arguments"])
    assert found["best"].tolist() == recorded["best"] and found["even"].tolist() == recorded["even"]
    np.testing.assert_allclose(found["doubled"].numpy(), recorded["doubled"], atol=1e-5)


def test_it_runs_in_a_process_without_the_source(path):
    model = Tagger()
    lf.io.save_program(path, model, WORDS)
    assert str(Path(__file__).parent).encode() not in path.read_bytes()
    script = (
        f"import lodflow; print(lodflow.io.load_program({str(path)!r})({WORDS}).values.tolist())"
    )
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    np.testing.assert_allclose(json.loads(printed), model(WORDS).numpy(), atol=1e-6)


def op_cases():
    """The first case of each op runs by default."""
    seen = set()
    for case in suite.records():
        if isinstance(case, Case):
            op = case.name.partition("/")[0]
            yield pytest.param(case, id=case.name, marks=[pytest.mark.full] * (op in seen))
            seen.add(op)


@pytest.mark.parametrize("case", list(op_cases()))
def test_every_op_survives_saving_with_its_gradient(case, path):
    def run(inputs):
        outputs = [lf.tensor(y) for y in flattened(case.call(*inputs))]
        sources, tracked = ([x for x in xs if x.requires_grad] for xs in (inputs, outputs))
        return outputs, lf.grad(
            (tracked[0] * tracked[0]).sum(), sources
        ) if tracked and sources else []

    def inputs_for(batch):
        drawn = [as_tensor(x, False) for x in flattened(case.inputs(Draw(batch, case.name)))]
        return [lf.tensor(x, requires_grad=case.gradient and x.dtype.kind == "f") for x in drawn]

    first, second = inputs_for(MIXED), inputs_for(LARGER if LARGER in case.batches else MIXED)
    is_alike = [x.shape[1:] for x in first] == [x.shape[1:] for x in second]
    inputs, compiled = second if is_alike else first, lf.compile(run)
    with lf.use_backend(plugins.open_backend("numpy", ["plain"])):
        loaded = reloaded(path, compiled, first)
        lf.seed(1)
        found = loaded(inputs)
        lf.seed(1)
        wanted = compiled(inputs)
    assert_same([*found[0], *found[1]], [*wanted[0], *wanted[1]])


def test_checks_are_kept_and_name_the_line_that_built_them(path):
    model = Tagger()
    loaded = reloaded(
        path, lambda words, weights: model(words) * weights, WORDS, np.ones((5, 1)).astype("f")
    )
    with pytest.raises(
        errors.IndexRangeError, match=r"(?s)id 12 .*'words'.*saved_programs.py:\d+\n"
    ):
        loaded([[1, 12]], np.ones((2, 1)))
    with pytest.raises(errors.ShapeError, match=r"\(2, 3\) and \(3, 1\)"):
        loaded([[1, 2]], np.ones((3, 1)))
    with pytest.raises(errors.FeedError, match="'words' has 1 LoD level, but its feed has 0"):
        loaded(np.array([1, 2]), np.ones((2, 1)))


def test_a_training_step_goes_on_training_its_own_weights(path):
    model = Tagger()
    optimizer = lf.optim.Adam(model.parameters(), lr=0.1)

    @lf.compile
    def step(words):
        loss = ops.cross_entropy(ops.dropout(model(words), 0.2), words % 3)
        optimizer.minimize(loss)
        return loss

    step(WORDS)
    loaded, losses = reloaded(path, step), []
    for run in (loaded, step):
        lf.seed(3)
        losses.append([run(OTHER_WORDS).item() for _ in range(4)])
    assert losses[0] == pytest.approx(losses[1]) and losses[0][-1] < losses[0][0]
    assert_same(loaded.weights["model.out.weight"], model.out.weight)


def test_a_loaded_program_is_part_of_a_larger_one_and_passes_gradients(path):
    model = Tagger()
    loaded = reloaded(path, model, WORDS)
    bias = loaded.weights["out.bias"]
    bias.requires_grad = True
    assert lf.grad(loaded(WORDS).sum(), bias).tolist() == [5, 5, 5]
    again = reloaded(path, lambda words: loaded(words).argmax(-1), WORDS)
    assert_same(again(OTHER_WORDS), model(OTHER_WORDS).argmax(-1))
    with pytest.raises(errors.FeedError, match="but it is given float32"):
        lf.compile(lambda x: loaded(x))(np.ones(3, np.float32))


@dataclasses.dataclass
class Batch:
    rows: object
    note: str


def test_arguments_and_results_keep_their_nesting(path):
    def run(model, batch, lod, scale=1, *, extra):
        pooled = ops.sequence_pool(ops.with_lod(model(batch.rows), lod), "sum") * scale
        return Batch(pooled + extra["pair"][1], batch.note), [lod.count(), lod, None, -np.inf]

    model, rows, lod = nn.Linear(2, 2), np.ones((3, 2), np.float32), lf.LoD([0, 1, 3])
    extra = {"pair": (lf.tensor(1.0), lf.tensor(2.0))}
    loaded = reloaded(path, run, model, Batch(rows, "a"), lod, 3, extra=extra)
    other = lf.LoD([0, 0, 2, 3])
    batch, rest = loaded({"rows": rows}, other, extra=extra)
    assert_same(batch.rows, run(model, Batch(rows, "a"), other, 3, extra=extra)[0].rows)
    assert (batch.note, rest) == ("a", [3, other, None, -np.inf])
    for call, words in (
        (lambda: loaded(Batch(rows, "a"), lod, 4, extra=extra), "scale was fixed at 3"),
        (lambda: loaded(Batch(rows, "b"), lod, extra=extra), "batch.note was fixed at 'a'"),
        (lambda: loaded(Batch(rows, "a"), lod), r"extra\['pair'\]\[0\] is missing"),
        (lambda: loaded(rows, lod, extra=extra), "batch.rows is missing"),
        (lambda: loaded(words=1), r"(?s)cannot take words=.*\(batch, lod, scale, extra\)"),
    ):
        with pytest.raises(errors.FeedError, match=words):
            call()


def test_an_axis_that_has_varied_stays_free(path):
    total = lf.compile(lambda x: x.sum(1))
    total(np.ones((1, 2)))
    with pytest.raises(errors.FeedError, match="shape"):
        reloaded(path, total)(np.ones((1, 5)))
    total(np.ones((1, 3)))
    assert reloaded(path, total, np.ones((1, 2)))(np.ones((1, 5))).tolist() == [5]
    total(np.ones((1, 2), int))
    with pytest.raises(errors.ArgumentError, match="called in 2 ways"):
        lf.io.save_program(path, total)


def test_a_program_is_saved_with_its_fetches(path):
    model = Tagger()
    with lf.Program() as program:
        scores = model(program.input("words", [None], "int64", lod_depth=1))
        ops.cross_entropy(scores, program.input("tags", [None], "int64", lod_depth=1))
    loaded = reloaded(path, program, scores)
    assert loaded.input_names == ["words"]
    assert_same(loaded(words=OTHER_WORDS), model(OTHER_WORDS))


def test_what_cannot_be_saved_leaves_the_old_file(path):
    path.write_text("old")
    with pytest.raises(errors.ArgumentTypeError, match=r"(?s)holds a Python function.*lambda n"):
        lf.io.save_program(path, lambda x: _applied(lambda n: n, x.shape[0]), [1.0])
    with pytest.raises(errors.ArgumentTypeError, match="returns a set"):
        lf.io.save_program(path, lambda x: (x, {1}), [1.0])
    with pytest.raises(errors.ArgumentTypeError, match="missing a required argument: 'words'"):
        lf.io.save_program(path, Tagger())

    def nested(x, depth=33):
        return ops.cond(x > 0, lambda: nested(x, depth - 1), lambda: x) if depth else x

    with pytest.raises(errors.CheckpointError, match="limit of 32"):
        lf.io.save_program(path, nested, lf.tensor(1))
    assert [each.read_text() for each in path.parent.iterdir()] == ["old"]


@size_op("tests.applied")
def _applied(function, size):
    return function(size)


def edited(path, edit):
    """The fixture with its ops changed and its checksum made to fit."""
    arrays, text = PROGRAM.read(FIXTURE)
    document = json.loads(text)
    edit(document)
    PROGRAM.write(path, arrays, json.dumps(document))
    return path


def test_files_of_other_kinds(path):
    lf.io.save_checkpoint(path, Tagger())
    with pytest.raises(errors.CheckpointError, match=r"(?s)not a lodflow program.*load_checkpoint"):
        lf.io.load_program(path)
    with pytest.raises(errors.CheckpointError, match="load_program"):
        lf.io.load_checkpoint(FIXTURE, Tagger())
    safetensors.numpy.save_file({}, path, {"format": "lodflow.program", "version": "2"})
    with pytest.raises(errors.CheckpointError, match="version '2'"):
        lf.io.load_program(path)
    with pytest.raises(errors.MissingFileError):
        lf.io.load_program(path.with_name("absent"))


def test_unknown_ops_are_listed_together(path):
    def rename(document):
        document["block"]["ops"][0]["op"] = "first_novelty"
        loop = next(op for op in document["block"]["ops"] if op["op"] == "while")
        loop["attrs"]["body"][1]["ops"][0]["op"] = "second_novelty"

    with pytest.raises(errors.CheckpointError, match=r"2 ops .*'first_novelty', 'second_novelty'"):
        lf.io.load_program(edited(path, rename))


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"op": "iota", "in": [2**50], "out": [["tensor", "int64", [2**50], None]]}, "limits"),
        ({"op": "iota", "in": [3], "out": [["tensor", "int64", [4], None]]}, "do not fit"),
        ({"op": "iota", "in": [["%", 10**6]]}, "before it is defined"),
        ({"op": "check", "in": [False, ["record", "Popen", {}]]}, "'Popen' is unknown"),
        ({"op": "check", "in": [False, json.loads('["list",' * 40 + "1" + "]" * 40)]}, "limit"),
    ],
    ids=["size", "type", "order", "class", "nesting"],
)
def test_ops_are_checked_when_they_are_loaded(path, entry, words):
    with pytest.raises(errors.CheckpointError, match=words):
        lf.io.load_program(edited(path, lambda document: document["block"]["ops"].append(entry)))


def test_damaged_bytes_give_only_clear_errors(path):
    rng, whole = random.Random(0), FIXTURE.read_bytes()
    for _ in range(200):
        at = rng.randrange(len(whole))
        flipped = whole[:at] + bytes([whole[at] ^ (1 << rng.randrange(8))]) + whole[at + 1 :]
        path.write_bytes(rng.choice([whole[:at], flipped]))
        with pytest.raises(errors.CheckpointError, match=r"model\.safetensors"):
            lf.io.load_program(path)


def places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@pytest.mark.parametrize("count", [300, pytest.param(6000, marks=pytest.mark.full)])
def test_edited_ops_give_only_clear_errors(path, count):
    rng, outcomes = random.Random(count), set()
    odd = [None, True, -1, 0, 1, 3, 2**62, 10**30, 0.5, "", "float64", [], {}, ["%", 0], ["host"]]
    loop_text = None

    def mutate(document):
        nonlocal loop_text
        spots = list(places(document))
        (node, key), (source, other) = rng.choice(spots), rng.choice(spots)
        if rng.random() < 0.2:
            del node[key]
        else:
            node[key] = rng.choice([rng.choice(odd), json.loads(json.dumps(source[other]))])
        loop_text = json.dumps(document)

    loop = next(
        op for op in json.loads(PROGRAM.read(FIXTURE)[1])["block"]["ops"] if op["op"] == "while"
    )
    for _ in range(count):
        try:
            loaded = lf.io.load_program(edited(path, mutate))
            if json.dumps(loop) in loop_text:  # another loop may well be one that never ends
                loaded(WORDS, 3)
                outcomes.add("ran")
        except lf.LodflowError as error:
            assert len(str(error)) < 700
            outcomes.add(type(error))
    assert {"ran", errors.CheckpointError} <= outcomes


def noisy():
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm(8), nn.Dropout(0.5))
    return model, np.linspace(0, 9, 12, dtype="float32").reshape(4, 3)


@pytest.mark.parametrize("way", ["module", "function", "called", "restores the mode"])
def test_a_model_in_training_mode_is_saved_for_serving(path, way):
    (model, x), holder = noisy(), {}
    holder["model"] = model

    def restoring(x):
        before = model.training
        y = model.eval()(x)
        model.train(before)
        return y

    if way == "called":
        compiled = lf.compile(lambda x: model(x))
        compiled(x)
        loaded = reloaded(path, compiled)
    else:
        functions = {"module": model, "function": lambda x: holder["model"](x)}
        loaded = reloaded(path, functions.get(way, restoring), x)
    assert all(module.training for module in model.modules())
    assert_same(loaded(x[:3]), model.eval()(x[:3]))
    if way == "called":
        model.train()
        assert compiled(x).tolist() != compiled(x).tolist()


def test_dropout_that_the_function_asks_for_is_kept(path):
    model, x = noisy()
    for function in (lambda x: model.train()(x), lambda x: ops.dropout(x, 0.5)):
        loaded = reloaded(path, function, x)
        assert loaded(x).tolist() != loaded(x).tolist()


def test_a_saved_training_step_keeps_its_modules_training(path):
    model, x = noisy()
    optimizer = lf.optim.SGD(model.parameters(), 0.1)

    def step(x):
        loss = model(x).mean()
        optimizer.minimize(loss)
        return loss

    loaded, losses = reloaded(path, step, x), []
    for run in (loaded, step):
        lf.seed(3)
        losses.append([run(x).item() for _ in range(2)])
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)


@pytest.mark.parametrize("make", [lambda: nn.Dropout(0.5), lambda: nn.BatchNorm(3)])
def test_a_program_built_in_training_mode_is_refused(path, make):
    def save(layer):
        with lf.Program() as program:
            y = layer(program.input("x", (None, 3), "float32"))
        lf.io.save_program(path, program, y)

    with pytest.raises(errors.ArgumentError, match=r"model\.eval\(\)"):
        save(make())
    save(make().eval())


def test_serving_keeps_a_lod_argument_and_the_sizes_that_were_free(path):
    dropout = nn.Dropout(0.5)
    compiled = lf.compile(lambda x, lod: ops.sequence_pool(ops.with_lod(dropout(x), lod), "sum"))
    for width in (1, 2):
        compiled(np.ones((3, width), "float32"), lf.LoD([[0, 1, 3]]))
    loaded = reloaded(path, compiled)
    assert loaded(np.ones((4, 3), "float32"), lf.LoD([[0, 4]])).tolist() == [[4, 4, 4]]
