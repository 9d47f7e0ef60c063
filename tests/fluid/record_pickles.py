"""Write fixtures/released.pickle. Run it with the release whose pickles must keep loading."""

import pickle
from pathlib import Path

import numpy as np

from lodflow import fluid

X = np.linspace(-1, 1, 6, dtype="float32").reshape(2, 3)

main, startup = fluid.Program(), fluid.Program()
with fluid.program_guard(main, startup):
    out = fluid.layers.tanh(fluid.data("x", [None, 3]) * 2)
stored = {"x": X, "program": main, "out": out.name, "place": fluid.CPUPlace()}
stored["tensors"] = fluid.LoDTensorArray([fluid.create_lod_tensor(X, [[2, 0]])])
stored["functions"] = [fluid.layers.relu, fluid.layers.sqrt, fluid.layers.concat, fluid.data]
with fluid.dygraph.guard():
    model = fluid.dygraph.Sequential(fluid.dygraph.Linear(3, 4), fluid.dygraph.LayerNorm(4))
    rate = fluid.dygraph.NoamDecay(4, 10)
    optimizer = fluid.optimizer.Adam(rate, parameter_list=model.parameters())

    def step():
        loss = fluid.layers.mean(fluid.layers.exp(model(fluid.dygraph.to_variable(X))))
        loss.backward()
        optimizer.minimize(loss)
        model.clear_gradients()
        return loss.numpy().item()

    step()
    stored["training"] = pickle.dumps((model, optimizer))
    stored["losses"] = [step(), step()]
Path(__file__).with_name("fixtures").joinpath("released.pickle").write_bytes(pickle.dumps(stored))
