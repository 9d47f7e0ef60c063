"""Export the Fluid cases as inference models with one implementation, and run them with another.

    PYTHON_WITH_PADDLE exchange.py export paddle.fluid DIR
    python exchange.py run lodflow.fluid DIR

and the other way round. `predict` in place of `run` goes through a predictor.
This file stays valid Python 3.7.
"""

import argparse
import importlib
import os
import re
import runpy
import shutil
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np

harness = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("harness.py"))))
PASSED, FAILED, SKIPPED = b"p", b"f", b"s"
# Fluid cannot run its own export of these: they overwrite a feed, or fetch what tests leave out.
UNFIT = {"layer_table/batch_norm_testing", "layer_table/npair_loss", "sequence/pool_max_index"}
DRAWS = re.compile("random|sampl|^nce$|shuffle|randperm|randint")


class Exported(BaseException):
    """Ends a case, which may catch Exception itself."""


def recorded(folder, prefix):
    """The (array, offsets) of each feed or fetch in a model's io.npz."""
    with np.load(str(folder / "io.npz")) as archive:
        keys = [key for key in archive if key.startswith(prefix)]
        return {
            key[len(prefix) + 1 :]: (
                archive[key],
                [archive[level].tolist() for level in keys if level.startswith(key + ".lod")],
            )
            for key in keys
            if ".lod" not in key
        }


def params_name(folder):
    return "params" if (folder / "params").exists() else None


def run_with_executor(fluid, folder):
    exe, feed = fluid.Executor(fluid.CPUPlace()), {}
    for name, (array, offsets) in recorded(folder, "feed").items():
        feed[name] = fluid.LoDTensor()
        feed[name].set(array, fluid.CPUPlace())
        feed[name].set_lod(offsets)
    with fluid.scope_guard(fluid.Scope()):
        program, _, targets = fluid.io.load_inference_model(
            str(folder), exe, None, params_name(folder)
        )
        results = exe.run(program, feed, targets, return_numpy=False)
    return [(np.array(result), result.lod()) for result in results]


def predictor_for(fluid, folder):
    files = [folder / "__model__", folder / "params"] if params_name(folder) else [folder]
    config = fluid.core.AnalysisConfig(*map(str, files))
    config.disable_glog_info()
    return fluid.core.create_paddle_predictor(config)


def run_with_predictor(fluid, folder, predictor=None):
    predictor, feeds = predictor or predictor_for(fluid, folder), recorded(folder, "feed")
    names = predictor.get_input_names()
    inputs = [fluid.core.PaddleTensor(feeds[name][0], name, feeds[name][1]) for name in names]
    return [(tensor.as_ndarray(), tensor.lod) for tensor in predictor.run(inputs)]


def compare(results, folder):
    expected = recorded(folder, "fetch")
    assert len(results) == len(expected)
    for at, (array, offsets) in enumerate(results):
        want, want_offsets = expected[str(at)]
        found = (array.dtype, array.shape, [list(level) for level in offsets])
        assert found == (want.dtype, want.shape, want_offsets), f"output {at}: {found}"
        if not (folder / "random").exists():
            np.testing.assert_allclose(array, want, 2e-4, 2e-5, err_msg=f"output {at}")


def export(fluid, name, case, folder):
    """Save the first program that `case` fetches from, with its results. False if there is none."""
    original = fluid.Executor.run

    def intercept(exe, program=None, feed=None, fetch_list=None, *others, **named):
        program = program or fluid.default_main_program()
        if not fetch_list or not isinstance(program, fluid.Program) or isinstance(feed, list):
            return original(exe, program, feed, fetch_list, *others, **named)
        fluid.Executor.run = original
        forward = program.clone(for_test=True)
        block = forward.global_block()
        made = {each for op in block.ops for each in op.output_arg_names}
        names = [getattr(each, "name", each) for each in fetch_list]
        names = [each for each in names if isinstance(each, str)]
        targets = [block.var(each) for each in names if each in made and "@GRAD" not in each]
        targets = [each for each in targets if each.type == fluid.core.VarDesc.VarType.LOD_TENSOR]
        if not targets:
            raise Exported(False)
        with fluid.program_guard(forward):  # Fluid cannot save a target of bools
            truth = fluid.core.VarDesc.VarType.BOOL
            targets = [fluid.layers.cast(x, "int32") if x.dtype == truth else x for x in targets]
            targets = [fluid.layers.scale(x) for x in targets]  # or it prunes the loop that sets x
        pruned = forward._prune_with_input(list(feed or ()), targets)
        ops = [op for each in pruned.blocks for op in each.ops]
        used = {each for op in ops for each in op.input_arg_names}
        whole, feed = feed, {key: value for key, value in (feed or {}).items() if key in used}
        if any(op.type in ("read", "py_func") for op in ops) or any("@GRAD" in x for x in used):
            raise Exported(False)
        fluid.io.save_inference_model(str(folder), list(feed), targets, exe, forward)
        results = exe.run(forward, whole, targets, return_numpy=False)
        values = {f"feed:{key}": value for key, value in feed.items()}
        values.update((f"fetch:{at}", value) for at, value in enumerate(results))
        np.savez(str(folder / "io.npz"), **harness.flatten(values))
        if any(DRAWS.search(op.type) for op in ops):
            (folder / "random").touch()
        raise Exported(True)

    fluid.Executor.run = intercept
    try:
        harness.evaluate(fluid, name, case)
    except Exported as stop:
        return stop.args[0]
    finally:
        fluid.Executor.run = original
    return False


def outcome(name, job):
    try:
        return SKIPPED if job(name) is False else PASSED
    except Exception as error:
        text = " ".join(str(error).rpartition("Summary:")[2].split())
        print(f"FAIL {name}: {type(error).__name__}: {text[:300]}", flush=True)
        return FAILED


def outcomes(names, job):
    """Run the jobs in a child process, and go on in a new one when Fluid crashes it."""
    found = b""
    while len(found) < len(names):
        reading, writing = os.pipe()
        if not os.fork():
            for name in names[len(found) :]:
                os.write(writing, outcome(name, job))
            os._exit(0)
        os.close(writing)
        with open(reading, "rb") as pipe:
            found += pipe.read()
        os.wait()
        if len(found) < len(names):
            print(f"FAIL {names[len(found)]}: crashed", flush=True)
            found += FAILED
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["export", "run", "predict"])
    parser.add_argument("module")
    parser.add_argument("folder", type=Path)
    parser.add_argument("-k", default="", help="a regular expression for FAMILY/NAME")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    fluid = importlib.import_module(args.module)
    run = run_with_executor if args.action == "run" else run_with_predictor
    families = [family for family in harness.families() if "dygraph" not in family]
    cases = {f"{x}/{name}": case for x in families for name, case in harness.cases(x).items()}

    def job(name):
        folder = args.folder / name
        if args.action == "export":
            shutil.rmtree(str(folder), ignore_errors=True)
            return export(fluid, name, cases[name], folder)
        return (folder / "io.npz").exists() and compare(run(fluid, folder), folder)

    found = outcomes([x for x in cases if re.search(args.k, x) and x not in UNFIT], job)
    counts = map(found.count, (PASSED, FAILED, SKIPPED))
    print("{} passed, {} failed, {} without a model".format(*counts))
    return FAILED in found or PASSED not in found


if __name__ == "__main__":
    sys.exit(main())
