"""`load`: from a name to a model."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lodflow.models import sentence_head
from lodflow.models.architectures import ARCHITECTURES
from lodflow.models.architectures.body import Body
from lodflow.models.folder import Folder
from lodflow.models.model import CLASS_ENDINGS, Model
from lodflow.models.settings import unsupported
from lodflow.models.texts import as_list, require_text
from lodflow.models.tokenizer import Tokenizer
from lodflow.models.weights import Weights
from lodflow_core.base import listed, one_of, shorten
from lodflow_core.errors import (
    ArgumentError,
    CheckpointError,
    MissingFileError,
    UnsupportedError,
    api,
)

TASKS = ("encode", "embed", "classify", "tag", "generate")
PRECISIONS = ("float32", "int8")
Name = str | os.PathLike[str]

# Where a cross-encoder's config says what turns its logit into a score, the newer place first.
ACTIVATION_KEYS = ("sentence_transformers", "sbert_ce_default_activation_function")
_CLASSES = {"classify": "Classifier", "tag": "Tagger", "generate": "Generator"}


class Source:
    """A model's settings, before any weight is read."""

    def __init__(self, name: Name, revision: str | None = None) -> None:
        self.top = Folder.open(name, revision)
        modules = sentence_head.listed_modules(self.top)
        self.is_embedder = len(modules) > 1
        self.folder = folder = modules[0][1] if modules else self.top
        folder.fetch_small_files()
        self.config = config = folder.json("config.json", is_required=True)
        source, model_type = folder.describe("config.json"), config.get("model_type")
        if not isinstance(model_type, str) or model_type not in ARCHITECTURES:
            raise UnsupportedError(
                f"{folder.name} has the architecture {shorten(model_type)} (its model_type), "
                "which lodflow lacks.",
                f"It has {listed(ARCHITECTURES)}.",
                fix="choose a model of one of these, or run this one with transformers.",
            )
        own_code = config.get("auto_map")
        if isinstance(own_code, dict) and any(x.startswith("AutoModel") for x in own_code):
            raise UnsupportedError(
                f"{folder.name} comes with code of its own (auto_map), which lodflow never runs.",
                fix=f"if it is a plain {model_type}, remove auto_map from a copy of config.json.",
            )
        for key in ("quantization_config", "pruned_heads"):
            if config.get(key):
                raise unsupported(source, key, config[key])
        self.architecture: type[Body] = ARCHITECTURES[model_type]
        self.settings = self.architecture.Config.parse(config, source)
        classes = config.get("architectures")
        self.class_name = str(classes[0]) if isinstance(classes, list) and classes else ""

    @property
    def task(self) -> str:
        """The task of the head that the files have."""
        for task, ending in CLASS_ENDINGS.items():
            if self.class_name.endswith(ending):
                return task
        generates = self.class_name.endswith(("LMHeadModel", "CausalLM", "ConditionalGeneration"))
        return "generate" if generates and self.architecture.GENERATOR else "encode"

    def labels(self) -> list[str]:
        """The names of the head's outputs."""
        count = self.config.get("num_labels", self.config.get("_num_labels", 2))
        names = self.config.get("id2label")
        if names is None and type(count) is int and 0 < count < 1 << 20:
            return [f"LABEL_{at}" for at in range(count)]
        if not (
            isinstance(names, dict) and names and all(str(x) in names for x in range(len(names)))
        ):
            raise self.folder.damaged("config.json", "id2label does not number the labels from 0")
        return [str(names[str(at)]) for at in range(len(names))]

    def cross_encoder_settings(self) -> dict[str, Any]:
        """The settings in sentence-transformers' own file, as it would read them in a config."""
        own = self.top.json(name := sentence_head.MODEL_CONFIG)
        if own.get("default_prompt_name"):
            raise unsupported(
                self.top.describe(name), "default_prompt_name", own["default_prompt_name"]
            )
        activation = own.get("activation_fn")
        return {ACTIVATION_KEYS[0]: {"activation_fn": activation}} if activation else {}

    def require_head(self, task: str) -> None:
        """Refuse a task whose head the files do not have."""
        has = _CLASSES.get(self.task, "Embedder")
        if task == "generate" and self.architecture.GENERATOR and self.task == "encode":
            if not self.class_name.endswith("EncoderModel"):
                return  # a tied head needs no weights of its own
        elif task == self.task or (task in CLASS_ENDINGS and not self.class_name):
            return
        raise CheckpointError(
            f"{self.folder.name} is a {self.class_name or self.architecture.NAME}, without the "
            f"head that a {_CLASSES[task]} needs.",
            fix=f"use models.{has} for it, or "
            + (
                "choose a GPT-2, Llama or T5."
                if task == "generate"
                else "train a head with `lodflow finetune`."
            ),
        )


def _checked_labels(labels: Any) -> list[str]:
    names = [] if isinstance(labels, str | int) else as_list("load", labels)
    names = [require_text("load", f"label {at}", x) for at, x in enumerate(names)]
    if not names or len(set(names)) < len(names):
        raise ArgumentError(
            f"load: labels is {shorten(labels)}.", fix="give a list of names, each only once."
        )
    return names


def build(source: Source, task: str, labels: Sequence[str] | None, precision: str) -> Model:
    """Read the weights, and put the head of `task` on the body."""
    precision = one_of("load", "precision", precision, PRECISIONS)
    if labels is not None and task not in CLASS_ENDINGS:
        raise ArgumentError(
            f"load: the task {task!r} has no labels.", fix="give task='classify' or task='tag'."
        )
    names = [] if labels is None else _checked_labels(labels)
    if labels is None and task in _CLASSES:
        source.require_head(task)
        names = source.labels() if task in CLASS_ENDINGS else []
    folder, config = source.folder, dict(source.config)
    weights = Weights(folder, source.architecture.PREFIXES, precision)
    body: Any = source.architecture(source.settings, weights)
    head: Any = None
    if task in CLASS_ENDINGS:
        make = body.classifier_head if task == "classify" else body.tagger_head
        head = make(weights.for_head(is_new=labels is not None), len(names))
        for key in () if labels is None else ("problem_type", *ACTIVATION_KEYS):
            config.pop(key, None)
        if labels is None:
            config |= source.cross_encoder_settings()
    elif task == "generate":
        head = body.generator_head(weights)
    elif task == "embed":
        mode = "lasttoken" if source.class_name.endswith("ForCausalLM") else "mean"
        head = sentence_head.SentenceHead(source.top, folder, body.width, mode)
    tokenizer: Tokenizer | Exception
    try:
        tokenizer = Tokenizer(folder, config["model_type"], body.max_length)
        if task == "embed" and (length := head.body_settings.max_seq_length):
            tokenizer.max_length = min(length, body.max_length or length)
        if labels is not None and getattr(body.config, "pad_token_id", 0) is None:
            # Without one, transformers classifies only one text at a time.
            pad = tokenizer.token_id("pad")
            config["pad_token_id"] = tokenizer.token_id("eos") if pad is None else pad
            body.config = replace(body.config, pad_token_id=config["pad_token_id"])
    except MissingFileError as error:
        tokenizer = error.with_traceback(None)
    generation = folder.json("generation_config.json") if task == "generate" else {}
    return Model(body, head, task, tokenizer, config, generation, names).eval()


@api
def load(
    name: Name,
    task: str | None = None,
    *,
    labels: Sequence[str] | None = None,
    precision: str = "float32",
    revision: str | None = None,
) -> Model:
    """The model in a folder or on the Hugging Face hub, as a module in evaluation mode.

    `task` is "encode" (no head), "embed", "classify", "tag" or "generate"; by default that of the
    head which the model has, or else "encode". With `labels`, a classifier or a tagger gets a new
    head with random weights, to be trained.
    """
    task = task if task is None else one_of("load", "task", task, TASKS)
    source = Source(name, revision)
    return build(source, task or source.task, labels, precision)
