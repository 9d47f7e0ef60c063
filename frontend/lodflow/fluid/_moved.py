"""Where the classes and functions that earlier pickles name are now."""

from lodflow_core.base import moved

# Module names below `lodflow.fluid`, and the modules that hold their contents now.
_HOMES = {
    "dygraph.epoch_schedules": "lodflow.fluid.dygraph.learning_rate_scheduler._by_epoch",
    "dygraph.gradients": "lodflow_fluid.eager.gradients",
    "dygraph.nn.images": "lodflow.fluid.dygraph.nn._images",
    "dygraph.nn.losses": "lodflow.fluid.dygraph.nn._losses",
    "dygraph.nn.norms": "lodflow.fluid.dygraph.nn._normalization",
    "dygraph.nn.vectors": "lodflow.fluid.dygraph.nn._dense",
    "dygraph.step_schedules": "lodflow.fluid.dygraph.learning_rate_scheduler._by_step",
    "dygraph.variable": "lodflow_fluid.eager.variable",
    "graph.block": "lodflow_fluid.graph.block",
    "graph.operator": "lodflow_fluid.graph.operator",
    "graph.program": "lodflow_fluid.graph.program",
    "graph.text": "lodflow_fluid.graph.program lodflow_fluid.graph.text",
    "graph.variable": "lodflow_fluid.graph.variable",
    "inference.config": "lodflow.fluid._inference.config",
    "inference.models": "lodflow.fluid._inference.models",
    "inference.predictors": "lodflow.fluid._inference.predictors",
    "inference.tensors": "lodflow.fluid._inference.tensors",
    "inputs": "lodflow.fluid.data",
    "lowering.diagnosis": "lodflow_fluid.execution.diagnosis",
    "operators._updating": "lodflow_fluid.operators._updates",
    "optimizer.adam": "lodflow.fluid.optimizer._adam",
    "optimizer.averages": "lodflow.fluid.optimizer._averages",
    "optimizer.base": "lodflow.fluid.optimizer._base",
    "optimizer.methods": "lodflow.fluid.optimizer._methods",
    "optimizer.wrappers": "lodflow.fluid.optimizer._wrappers",
    "paddle.batch": "lodflow.fluid._readers.batches",
    "paddle.compat": "lodflow._paddle.compat",
    "paddle.dataset.image": "lodflow._paddle.dataset.image",
    "paddle.reader.decorator": "lodflow.fluid._readers.decorators",
    "places": "lodflow_fluid.places",
    "results": "lodflow_fluid.results",
    "scope": "lodflow_fluid.scope",
    "var_types": "lodflow_fluid.var_types",
}
# A model may hold any layer function, such as its activation.
_LAYER_MODULES = (
    "activations arithmetic arrays beam_decoder beams branches cells creation decoding images "
    "inputs labelling large_vocabularies loading lookups loops losses normalising products "
    "randomness recurrent_layers reductions resampling scoring shapes steppers"
)


def register() -> None:
    for earlier, homes in _HOMES.items():
        moved(f"lodflow.fluid.{earlier}", *homes.split())
    for earlier in _LAYER_MODULES.split():
        moved(f"lodflow.fluid.layers.{earlier}", "lodflow.fluid.layers")
