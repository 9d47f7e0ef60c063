"""Rewrite fixtures/saved: files in each of Fluid's formats. Run it with Paddle 1.8.5."""

import shutil
from pathlib import Path

import numpy as np
import paddle.fluid as fluid

FOLDER = Path(__file__).resolve().parent / "fixtures" / "saved"
FEED = {"x": np.linspace(-1, 1, 12, dtype="float32").reshape(4, 3)}


def training_run():
    x = fluid.data("x", [-1, 3])
    loss = fluid.layers.mean(fluid.layers.square(fluid.layers.fc(fluid.layers.fc(x, 2), 1)))
    fluid.optimizer.Adam(0.1).minimize(loss)
    exe, main = fluid.Executor(fluid.CPUPlace()), fluid.default_main_program()
    exe.run(fluid.default_startup_program())
    exe.run(feed=FEED)
    for op in main.global_block().ops:
        op._remove_attr("op_callstack")
    fluid.save(main, str(FOLDER / "static"))
    fluid.io.save_params(exe, str(FOLDER / "separate"))
    fluid.io.save_persistables(exe, str(FOLDER), filename="combined")
    np.save(str(FOLDER / "next_losses"), [exe.run(feed=FEED, fetch_list=[loss])[0] for _ in "abc"])

    words = main.global_block().create_var(name="words", dtype="int64", persistable=True)
    tensor = fluid.global_scope().var("words").get_tensor()
    tensor.set(np.arange(5).reshape(5, 1), fluid.CPUPlace())
    tensor.set_lod([[0, 1, 3], [0, 2, 2, 5]])
    fluid.io.save_vars(exe, str(FOLDER), vars=[words])


def dygraph_run():
    with fluid.dygraph.guard():
        layer, x = fluid.dygraph.Linear(3, 2), fluid.dygraph.to_variable(FEED["x"])
        optimizer = fluid.optimizer.Adam(
            fluid.dygraph.NoamDecay(4, 3), parameter_list=layer.parameters()
        )
        losses = []
        for step in range(4):
            loss = fluid.layers.mean(fluid.layers.square(layer(x)))
            loss.backward()
            optimizer.minimize(loss)
            layer.clear_gradients()
            losses.append(loss.numpy())
            if step == 0:
                fluid.save_dygraph(layer.state_dict(), str(FOLDER / "dygraph"))
                fluid.save_dygraph(optimizer.state_dict(), str(FOLDER / "dygraph"))
        np.save(str(FOLDER / "next_dygraph_losses"), losses[1:])


if __name__ == "__main__":
    shutil.rmtree(str(FOLDER), ignore_errors=True)
    training_run()
    dygraph_run()
