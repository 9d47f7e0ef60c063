"""Continuing prompts, and answering conversations."""

from __future__ import annotations

import functools
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from lodflow.models import chat as chats
from lodflow.models import generation_settings, search, texts
from lodflow.models.decoding import Decoding, Programs
from lodflow.models.generation_settings import GenerationSettings
from lodflow.models.task import Task
from lodflow_core.base import flag
from lodflow_core.errors import ArgumentError, CheckpointError, api, runs_user_code
from lodflow_core.primitives import random_state

MAX_ENCODER_TOKENS = 8192  # T5's positions are relative, so it has no length of its own
CACHE_BYTES = 1 << 29  # for a batch's keys and values, unless one prompt alone needs more
BATCH_TOKENS = 4096  # of a batch's prompts
BATCH_ROWS = 64  # sequences that are decoded at once, beams included


class _Stream:
    """Unlike a generator, this iterator leaves no frame of ours in a traceback."""

    def __init__(self, pieces: Iterator[Any]) -> None:
        self._pieces = pieces

    def __iter__(self) -> _Stream:
        return self

    @runs_user_code
    def __next__(self) -> Any:
        return next(self._pieces)


class Generator(Task):
    """Generates text with GPT-2, Llama or T5, from prompts of any lengths at once."""

    TASK = "generate"

    def _default_length(self) -> int:
        return self.model.body.max_length or MAX_ENCODER_TOKENS

    @functools.cached_property
    def _programs(self) -> Programs:
        return Programs(self.model)

    def _settings(self, options: dict[str, Any]) -> GenerationSettings:
        model, tokenizer = self.model, self.tokenizer
        # Models that are older than generation_config.json keep these in config.json.
        values = model.generation_config or model.config
        source = "generation_config.json" if model.generation_config else "config.json"
        ids = {"bos_token_id": tokenizer.token_id("bos"), "eos_token_id": tokenizer.token_id("eos")}
        ids["decoder_start_token_id"] = model.config.get("pad_token_id", 0)
        for given in (model.config, values):
            ids |= {key: given[key] for key in ids if given.get(key) is not None}
        own = generation_settings.of_model({**values, **ids}, source, model.body.vocabulary)
        settings = generation_settings.of_call(own, values, options)
        if not self._programs.has_encoder and settings.max_new_tokens >= self._length:
            if options.get("max_new_tokens") is None:
                return replace(settings, max_new_tokens=self._length // 2)
            raise ArgumentError(
                f"Generator: max_new_tokens is {settings.max_new_tokens}, but the prompt and the "
                f"new text together may have {self._length} tokens.",
                fix="ask for fewer.",
            )
        return settings

    @property
    def _length(self) -> int:
        return self.max_length or MAX_ENCODER_TOKENS

    def _prompts(
        self, prompts: Any, chat: bool, settings: GenerationSettings
    ) -> tuple[list[list[int]], bool]:
        """Each prompt's ids, and whether there is one bare prompt."""
        is_bare = isinstance(prompts, str) or chats.is_conversation(prompts)
        items = [prompts] if is_bare else texts.as_list("Generator", prompts)
        has_encoder, found, cut = self._programs.has_encoder, [], 0
        limit = self._length - (0 if has_encoder else settings.max_new_tokens)
        start = settings.end_ids[:1] if settings.bos_token_id is None else [settings.bos_token_id]
        for at, item in enumerate(items):
            role, is_chat = (
                f"item {at}",
                flag("Generator", "chat", chat) or chats.is_conversation(item),
            )
            item = self.tokenizer.chat_prompt(chats.as_messages(role, item)) if is_chat else item
            (encoded,) = self.tokenizer.encode(
                [texts.require_text("Generator", role, item)],
                limit,
                with_special=not is_chat,  # a template writes its own
                side="right" if has_encoder else "left",
            )
            if not (encoded.ids or start):
                raise CheckpointError(
                    f"Generator: {role} is empty, and the model has no token to start from.",
                    fix="give it some text.",
                )
            found.append(encoded.ids or start)
            cut += encoded.was_cut
        self._report_cut(cut, len(items), limit)
        return found, is_bare

    def _decodings(
        self, prompts: list[list[int]], settings: GenerationSettings
    ) -> Iterator[tuple[int, Decoding]]:
        """Each batch, after the index of its first prompt."""
        body, beams = self.model.body, settings.num_beams
        new_rows = beams * settings.max_new_tokens
        cache_rows = CACHE_BYTES // (8 * body.decoder_layers * body.cache_width) + 1

        def share(ids: list[int]) -> int:
            """A prompt's share of whichever limit it is nearest to, in millionths."""
            shares = len(ids) / BATCH_TOKENS, beams / BATCH_ROWS, (len(ids) + new_rows) / cache_rows
            return int(max(shares) * 1e6)

        done, start_id = 0, settings.decoder_start_token_id or 0
        for batch in texts.batches(prompts, share, 10**6) if settings.max_new_tokens else ():
            reserved = min(len(batch) * new_rows, cache_rows)
            yield done, Decoding(self._programs, batch, start_id, reserved)
            done += len(batch)

    def _tokens(
        self, prompts: list[list[int]], settings: GenerationSettings
    ) -> Iterator[tuple[int, int]]:
        """Yield (prompt, id) for each new token."""
        seed, seen = settings.seed, Counter[int]()
        if settings.do_sample and seed is None:
            seed = int(random_state.host_generator().integers(1 << 62))

        def own_random(ids: list[int]) -> np.random.Generator:
            """It follows the prompt and not its place, but a repeated prompt draws anew."""
            digest = zlib.crc32(np.array(ids, "<i8").tobytes())
            seen[digest] += 1
            return np.random.default_rng([seed or 0, digest, seen[digest]])

        for first, decoding in self._decodings(prompts, settings):
            if settings.num_beams > 1:
                best = search.with_beams(decoding, settings)
                yield from ((first + at, x) for at, ids in enumerate(best) for x in ids)
                continue
            own = prompts[first : first + len(decoding.starts)] if settings.do_sample else []
            for at, token in search.one_by_one(decoding, settings, [*map(own_random, own)]):
                yield first + at, token

    @api
    def __call__(self, prompts: Any, *, chat: bool = False, **options: Any) -> Any:
        """The new text for each prompt, or one text for a bare prompt.

        With `chat`, each prompt is a user's message in the model's chat template. A list of
        `{"role": ..., "content": ...}` is a conversation, and always goes through the template.

        The options have transformers' names. `max_new_tokens` is 128 by default. Decoding is
        greedy; `num_beams` searches, with `length_penalty` and `early_stopping`; `do_sample`,
        `temperature`, `top_k` or `top_p` samples, with `seed`. `min_new_tokens`,
        `repetition_penalty` and `no_repeat_ngram_size` act in all three.
        """
        settings = self._settings(options)
        encoded, is_bare = self._prompts(prompts, chat, settings)
        new: list[list[int]] = [[] for _ in encoded]
        for at, token in self._tokens(encoded, settings):
            new[at].append(token)
        found = [self.tokenizer.decode(ids) for ids in new]
        return found[0] if is_bare else found

    @api
    def stream(self, prompts: Any, *, chat: bool = False, **options: Any) -> Iterator[Any]:
        """Yield the new text in pieces as it is made; for a list of prompts, (index, piece).

        The arguments are those of a call, and the pieces join to what that would return.
        """
        settings = self._settings(options)
        if settings.num_beams > 1:
            raise ArgumentError(
                "Generator: beams cannot stream, since the best one is known only at the end.",
                fix="leave num_beams out, or call the generator itself.",
            )
        encoded, is_bare = self._prompts(prompts, chat, settings)
        pieces = self._pieces(encoded, settings)
        return _Stream((piece for _, piece in pieces) if is_bare else pieces)

    def _pieces(
        self, prompts: list[list[int]], settings: GenerationSettings
    ) -> Iterator[tuple[int, str]]:
        new: list[list[int]] = [[] for _ in prompts]
        shown = [0] * len(prompts)
        for at, token in self._tokens(prompts, settings):
            new[at].append(token)
            if len(text := self.tokenizer.settled_text(new[at])) > shown[at]:
                yield at, text[shown[at] :]
                shown[at] = len(text)
        for at, ids in enumerate(new):
            if rest := self.tokenizer.decode(ids)[shown[at] :]:
                yield at, rest
