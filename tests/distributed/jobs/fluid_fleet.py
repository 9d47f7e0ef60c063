"""Static Fluid programs on several trainers. Alone, it takes two trainers' batches at once."""

import os
import sys

import numpy as np
import paddle
from paddle import fluid
from paddle.fluid import layers
from paddle.fluid.incubate.fleet.base import role_maker
from paddle.fluid.incubate.fleet.collective import DistributedStrategy, fleet

paddle.enable_static()
count, own = int(os.getenv("PADDLE_TRAINERS_NUM", "1")), int(os.getenv("PADDLE_TRAINER_ID", "0"))
exe = fluid.Executor(fluid.CPUPlace())


def optimizer():
    return fluid.optimizer.Momentum(0.1, 0.9, grad_clip=fluid.clip.GradientClipByGlobalNorm(1.0))


def with_fleet(loss, **settings):
    fleet.init(role_maker.PaddleCloudRoleMaker(is_collective=True))
    assert (fleet.worker_num(), fleet.worker_index()) == (count, own)
    assert fleet.split_files(["a", "b", "c"]) == list(["abc", "ab", "c"][count - 1 + own])
    strategy = DistributedStrategy()
    for name, value in settings.items():
        setattr(strategy, name, value)
    fleet.distributed_optimizer(optimizer(), strategy).minimize(loss)
    return lambda feed: exe.run(fleet.main_program, feed, [loss])


def with_transpiler(loss):
    config = fluid.DistributeTranspilerConfig()
    config.mode = "nccl2"
    endpoints = os.getenv("PADDLE_TRAINER_ENDPOINTS", "127.0.0.1:6170")
    fluid.DistributeTranspiler(config).transpile(own, trainers=endpoints)  # as yet, no gradients
    optimizer().minimize(loss)
    trainer = fluid.ParallelExecutor(False, loss.name, num_trainers=count, trainer_id=own)
    return lambda feed: trainer.run([loss], feed)


def train(distribute, **settings):
    rng = np.random.default_rng(0)
    main = fluid.Program()
    with fluid.program_guard(main, fluid.Program()), fluid.scope_guard(fluid.Scope()):
        words = fluid.data("words", [None, 1], "int64", lod_level=1)
        vectors = layers.sequence_pool(layers.embedding(words, [50, 4], is_sparse=True), "sum")
        loss = layers.mean(layers.square(layers.fc(vectors, 1) - 1))
        step = distribute(loss, **settings)
        exe.run(fluid.default_startup_program())
        holders = [
            fluid.global_scope().find_var(x.name).get_tensor() for x in main.all_parameters()
        ]
        for holder in holders:
            holder.set(rng.normal(size=holder.shape()).astype("float32") + own, fluid.CPUPlace())
        for _ in range(3):
            batch = [rng.integers(0, 50, rng.integers(1, 5)).tolist() for _ in range(8)]
            step({"words": batch[own::count]})
        if own == 0:  # a trainer tests and saves without the others
            exe.run(main.clone(for_test=True), {"words": batch}, [loss])
            fluid.save(main, "saved")
            fluid.io.save_inference_model("exported", ["words"], [loss], exe, main)
        return [np.array(holder) for holder in holders]


trained = train(with_fleet) + train(with_fleet, mode="collective", use_amp=True)
os.environ["CPU_NUM"] = "2"
np.savez(f"{count}.{own}.npz", *trained, *train(with_transpiler))
print(*map(os.getenv, ["FLAGS_selected_gpus", "PADDLE_CURRENT_ENDPOINT"]), *sys.argv[1:])
