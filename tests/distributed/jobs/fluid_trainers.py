"""A dygraph script as Fluid's own are written. Alone, it takes two trainers' batches at once."""

import numpy as np

from lodflow import fluid
from lodflow.fluid import dygraph

env = dygraph.parallel.Env()
rng = np.random.default_rng(0)
ids, targets = rng.integers(0, 50, (28, 1)), rng.normal(size=(28, 1)).astype("float32")
size = 8 // env.nranks


def reader():
    for start in range(0, len(ids) - size + 1, size):
        yield ids[start : start + size], targets[start : start + size]


with dygraph.guard(fluid.CPUPlace()):
    strategy = dygraph.parallel.prepare_context()
    assert strategy is None if env.nranks == 1 else strategy.local_rank == env.local_rank
    model = dygraph.Sequential(
        dygraph.Embedding([50, 4], is_sparse=True),
        dygraph.Linear(4, 3),
        dygraph.Linear(3, 1),
    )
    for parameter in model.parameters():
        parameter.set_value(rng.normal(size=parameter.shape).astype("float32") + env.local_rank)
    model = dygraph.parallel.DataParallel(model, strategy)
    adam = fluid.optimizer.Adam(0.05, parameter_list=model.parameters(), lazy_mode=True)
    for x, y in fluid.contrib.reader.distributed_batch_reader(reader)():
        error = model(dygraph.to_variable(x[:, 0])) - dygraph.to_variable(y)
        loss = model.scale_loss(fluid.layers.mean(error * error))
        loss.backward()
        model.apply_collective_grads()
        adam.minimize(loss)
        model.clear_gradients()
    np.savez(f"{env.nranks}.{env.local_rank}.npz", *(x.numpy() for x in model.parameters()))
