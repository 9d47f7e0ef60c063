"""The options of one call of a generator, over those of the model's generation_config.json."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from lodflow.models.settings import Settings
from lodflow_core.base import flag, listed, nearest, real_number, whole_number
from lodflow_core.errors import ArgumentError, CheckpointError

DEFAULT_NEW_TOKENS = 128
MAX_BEAMS = 256

_SAMPLING = ("temperature", "top_k", "top_p", "seed")
_NOT_IMPLEMENTED_IN_SAMPLING = {
    "min_p": 0.0,
    "top_h": None,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
}
_LEAST = {
    "max_new_tokens": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "top_k": 0,
    "seed": 0,
}
_RANGES = {
    "temperature": (0, 1e6),
    "top_p": (0, 1),
    "repetition_penalty": (1e-3, 1e3),
    "length_penalty": (-10, 10),
}


@dataclass(frozen=True, kw_only=True)
class _SamplingOnly(Settings):
    FIXED: ClassVar = _NOT_IMPLEMENTED_IN_SAMPLING


@dataclass(frozen=True, kw_only=True)
class GenerationSettings(Settings):
    FIXED: ClassVar = {
        **dict.fromkeys(("bad_words_ids", "force_words_ids", "sequence_bias", "stop_strings")),
        **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "forced_decoder_ids")),
        **dict.fromkeys(("begin_suppress_tokens", "exponential_decay_length_penalty")),
        "watermarking_config": None,
        "encoder_repetition_penalty": 1.0,
        "encoder_no_repeat_ngram_size": 0,
        "guidance_scale": 1.0,
        "renormalize_logits": False,
        "token_healing": False,
    }

    bos_token_id: int | None = None
    eos_token_id: int | list | None = None
    decoder_start_token_id: int | None = None
    suppress_tokens: list | None = None
    min_length: int = 0
    min_new_tokens: int = 0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    length_penalty: float = 1.0
    early_stopping: bool | str = False
    # The model's own values of these do not count: a plain call is greedy.
    max_new_tokens: int = DEFAULT_NEW_TOKENS
    do_sample: bool = False
    num_beams: int = 1
    seed: int | None = None

    @property
    def end_ids(self) -> list[int]:
        """The ids at which a text ends."""
        ids = self.eos_token_id
        return ids if isinstance(ids, list) else [] if ids is None else [ids]


def _checked(name: str, value: Any) -> Any:
    if name in _LEAST:
        return whole_number("Generator", name, value, _LEAST[name])
    if name in _RANGES:
        return real_number("Generator", name, value, *_RANGES[name])
    if name in ("do_sample", "early_stopping"):
        return flag("Generator", name, value)
    known = [*_LEAST, *_RANGES, "do_sample", "early_stopping", "chat"]
    raise ArgumentError(
        f"Generator has no option {name!r}.",
        nearest(name, known),
        fix=f"choose among {listed(known, len(known))}.",
    )


def of_model(values: Mapping[str, Any], source: str, vocabulary: int) -> GenerationSettings:
    """The settings that a model comes with."""
    own = ("max_new_tokens", "do_sample", "num_beams", "seed")
    settings = GenerationSettings.parse({k: v for k, v in values.items() if k not in own}, source)
    if not all(
        type(x) is int and x >= 0 for x in (*settings.end_ids, *(settings.suppress_tokens or ()))
    ):
        raise CheckpointError(
            f"In {source}, eos_token_id or suppress_tokens holds something other than ids.",
            fix="mend it, or download the model again.",
        )
    return replace(
        settings,
        eos_token_id=[x for x in settings.end_ids if x < vocabulary],
        suppress_tokens=[x for x in settings.suppress_tokens or () if x < vocabulary],
    )


def of_call(
    defaults: GenerationSettings, values: Mapping[str, Any], options: Mapping[str, Any]
) -> GenerationSettings:
    """`defaults` with a call's `options`. Any option of sampling switches it on."""
    given = {name: _checked(name, x) for name, x in options.items() if x is not None}
    if given.get("temperature") == 0:  # the usual way to ask for the best token
        given = {name: x for name, x in given.items() if name not in (*_SAMPLING, "do_sample")}
    sampling = [name for name in _SAMPLING if name in given]
    settings = replace(defaults, **{"do_sample": bool(set(sampling) - {"seed"}), **given})
    for_beams = [name for name in ("length_penalty", "early_stopping") if name in given]
    problem = None
    if sampling and not settings.do_sample:
        problem = (
            f"{sampling[0]} is for sampling, which is off",
            "add do_sample=True, or leave it out.",
        )
    elif settings.do_sample and settings.num_beams > 1:
        problem = "beams and sampling are both asked for", "choose one of them."
    elif for_beams and settings.num_beams == 1:
        problem = f"{for_beams[0]} is for beams", "add num_beams=4, or leave it out."
    elif settings.num_beams > MAX_BEAMS:
        problem = f"num_beams is {settings.num_beams}", f"give {MAX_BEAMS} or fewer."
    if problem:
        raise ArgumentError(f"Generator: {problem[0]}.", fix=problem[1])
    if settings.do_sample:
        _SamplingOnly.parse(values, defaults.source)
    return settings
