"""A model's tokenizer, with the settings that transformers would give it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lodflow.models import chat, texts
from lodflow.models.folder import Folder, optional_package
from lodflow.models.settings import MAX_SIZE, unsupported
from lodflow_core.errors import CheckpointError, MissingFileError, api
from lodflow_core.tensor import Tensor

_FILE, _CONFIG, _TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_WORDPIECE_ROLES = {role: f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
_WORDPIECE_CLASSES = ("Bert", "DistilBert", "Electra", "Ernie", "MPNet")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_BERT_SETTINGS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_CLEAN_UPS = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_OPEN_ENDING = re.compile(r"( n'?| '[vr]?| )+\Z")  # what may yet become one of these


class Encoded(NamedTuple):
    """One text's or pair's tokens."""

    ids: list[int]
    types: list[int] | None = None  # 1 in the second text of a pair, for models that tell
    was_cut: bool = False


def _kept_counts(first: int, second: int, room: int) -> tuple[int, int]:
    """Cut the longer of two texts first, as transformers does."""
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)


def _default_roles(model_type: str) -> dict[str, str]:
    if model_type == "gpt2":
        return dict.fromkeys(("bos", "eos", "unk"), "<|endoftext|>")
    if model_type in ("roberta", "xlm-roberta", "mpnet"):
        roles = {"cls": "<s>", "sep": "</s>", "pad": "<pad>", "mask": "<mask>", "unk": "<unk>"}
        return {**roles, "unk": "[UNK]"} if model_type == "mpnet" else roles
    return _WORDPIECE_ROLES if model_type in ("bert", "distilbert", "ernie") else {}


class Tokenizer:
    """Texts to packed token ids, and back. Get it as `model.tokenizer`.

    `max_length` is the most tokens that a text keeps, special ones included, or None.
    """

    def __init__(self, folder: Folder, model_type: str, max_length: int | None) -> None:
        config = {**folder.json("special_tokens_map.json"), **folder.json(_CONFIG)}
        self._config, self._name = config, folder.name
        self._template = folder.text(_TEMPLATE) if folder.find(_TEMPLATE) else None
        if config.get("auto_map"):
            raise unsupported(folder.describe(_CONFIG), "auto_map", config["auto_map"])
        self._roles = dict(_default_roles(model_type))
        for role in _ROLES:
            token = config.get(f"{role}_token")
            token = token.get("content") if isinstance(token, dict) else token
            self._roles |= {role: token} if isinstance(token, str) else {}
        self._kind = str(config.get("tokenizer_class") or model_type).lower().replace("-", "")
        names = config.get("model_input_names")
        is_bert = self._kind.startswith(("bert", "ernie", "electra"))
        self._has_types = "token_type_ids" in names if isinstance(names, list) else is_bert
        is_whole = folder.find(_FILE) is not None
        try:
            self._inner = self._read(folder) if is_whole else self._assemble(folder, model_type)
            self._apply_settings(folder)
        except (MissingFileError, CheckpointError, NotImplementedError, ImportError):
            raise
        except Exception as error:  # tokenizers raises bare exceptions
            raise folder.damaged(_FILE if is_whole else "its vocabulary", error) from None
        own = config.get("model_max_length", config.get("max_len"))
        limits = (x for x in (own, max_length) if type(x) is int and 0 < x <= MAX_SIZE)
        self.max_length: int | None = min(limits, default=None)

    def _read(self, folder: Folder) -> Any:
        return optional_package("tokenizers").Tokenizer.from_file(str(folder.require(_FILE)))

    def _assemble(self, folder: Folder, model_type: str) -> Any:
        """Make a tokenizer from the files of a model that is older than tokenizer.json."""
        library, roles = optional_package("tokenizers"), self._roles
        folder.fetch("vocab.txt", "vocab.json", "merges.txt")
        if vocabulary := folder.find("vocab.txt"):
            kind = str(self._config.get("tokenizer_class") or "BertTokenizer")
            if kind.removesuffix("Fast").removesuffix("Tokenizer") not in _WORDPIECE_CLASSES:
                raise unsupported(folder.describe(_CONFIG), "tokenizer_class", kind)
            roles = self._roles = {**_WORDPIECE_ROLES, **roles}
            model = library.models.WordPiece.from_file(str(vocabulary), unk_token=roles["unk"])
            inner = library.Tokenizer(model)
            inner.normalizer = library.normalizers.BertNormalizer()
            inner.pre_tokenizer = library.pre_tokenizers.BertPreTokenizer()
            inner.decoder = library.decoders.WordPiece()
        elif (vocabulary := folder.find("vocab.json")) and (merges := folder.find("merges.txt")):
            inner = library.Tokenizer(library.models.BPE.from_file(str(vocabulary), str(merges)))
            inner.pre_tokenizer = library.pre_tokenizers.ByteLevel(add_prefix_space=False)
            inner.decoder = library.decoders.ByteLevel()
        else:
            raise MissingFileError(
                f"{folder.describe(_FILE)} does not exist, and nor does a vocab.txt, or a "
                "vocab.json with merges.txt.",
                fix="write it with transformers: AutoTokenizer.from_pretrained(NAME)"
                ".save_pretrained(FOLDER).",
            )
        if "cls" in roles and "sep" in roles:
            is_bert = model_type not in ("roberta", "xlm-roberta", "mpnet")
            wrap = (
                library.processors.BertProcessing
                if is_bert
                else library.processors.RobertaProcessing
            )
            inner.post_processor = wrap(
                *((roles[x], inner.token_to_id(roles[x])) for x in ("sep", "cls"))
            )
        return inner

    def _apply_settings(self, folder: Folder) -> None:
        library, inner, config = optional_package("tokenizers"), self._inner, self._config
        # tokenizer.json may hold the padding and the cut of its author's last call.
        inner.no_padding()
        inner.no_truncation()
        inner.encode_special_tokens = config.get("split_special_tokens") is True
        if isinstance(inner.normalizer, library.normalizers.BertNormalizer):
            for key in _BERT_SETTINGS.keys() & config.keys():
                setattr(inner.normalizer, _BERT_SETTINGS[key], config[key])
        if isinstance(inner.pre_tokenizer, library.pre_tokenizers.ByteLevel):
            wanted = config.get("add_prefix_space", inner.pre_tokenizer.add_prefix_space)
            inner.pre_tokenizer.add_prefix_space = bool(wanted)
        self._split_as_sentencepiece(library.pre_tokenizers)
        added = {at: {"content": x} for x, at in folder.json("added_tokens.json").items()}
        added |= {int(at): x for at, x in (config.get("added_tokens_decoder") or {}).items()}
        known = {token.content for token in inner.get_added_tokens_decoder().values()}
        for _, token in sorted(added.items()):
            if token["content"] not in known:
                flags = {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
                inner.add_tokens([library.AddedToken(token["content"], **flags)])
                known.add(token["content"])
        missing = (x for x in self._roles.values() if x not in known)
        inner.add_special_tokens([x for x in missing if inner.token_to_id(x) is not None])

    def _split_as_sentencepiece(self, splitters: Any) -> None:
        """Mend what older files get wrong about spaces, as transformers does."""
        inner, config = self._inner, self._config
        is_bare = isinstance(inner.pre_tokenizer, splitters.Metaspace)
        if is_bare and self._kind.startswith(("t5", "xlmroberta")):
            inner.pre_tokenizer = splitters.Sequence(
                [splitters.WhitespaceSplit(), inner.pre_tokenizer]
            )
        elif self._kind.startswith("llama") and "Prepend" in repr(inner.normalizer):
            scheme = "always" if config.get("legacy") else "first"
            scheme = "never" if config.get("add_prefix_space") is False else scheme
            inner.normalizer = None
            inner.pre_tokenizer = splitters.Metaspace(prepend_scheme=scheme, split=False)

    def token_id(self, role: str) -> int | None:
        """The id of the special token with this role, such as "eos"."""
        return self._inner.token_to_id(self._roles[role]) if role in self._roles else None

    def special_count(self, is_pair: bool = False) -> int:
        """How many special tokens go around a text or a pair."""
        return self._inner.num_special_tokens_to_add(is_pair)

    def analyse(self, items: Sequence[str]) -> list[Any]:
        """Whole `tokenizers.Encoding`s, with character offsets."""
        return self._inner.encode_batch(items)

    @property
    def splits_words(self) -> bool:
        """Whether punctuation and ideographs are words of their own before the vocabulary acts."""
        return type(self._inner.pre_tokenizer).__name__ == "BertPreTokenizer"

    def encode(
        self,
        items: Sequence[texts.Text],
        limit: int | None,
        *,
        with_special: bool = True,
        side: str | None = None,
    ) -> list[Encoded]:
        """Tokenize checked texts, and cut them to `limit` tokens, at the "left" or "right" side."""
        is_left = (side or self._config.get("truncation_side")) == "left"
        has_types = self._has_types
        found = []
        encodings = self._inner.encode_batch_fast(items, add_special_tokens=with_special)
        for item, encoding in zip(items, encodings, strict=True):
            types = encoding.type_ids if has_types and not isinstance(item, str) else None
            if limit is None or len(encoding) <= limit:
                found.append(Encoded(encoding.ids, types))
                continue
            # The library's own cut would also build every overflowing window.
            parts = np.array([-1 if x is None else x for x in encoding.sequence_ids])
            rows, keep = [np.flatnonzero(parts == part) for part in (0, 1)], parts < 0
            counts = _kept_counts(len(rows[0]), len(rows[1]), max(limit - keep.sum(), 0))
            for own, count in zip(rows, counts, strict=True):
                keep[own[len(own) - count :] if is_left else own[:count]] = True
            types = types and np.array(types)[keep].tolist()
            found.append(Encoded(np.array(encoding.ids)[keep].tolist(), types, was_cut=True))
        return found

    @api
    def __call__(self, items: Iterable[texts.Text]) -> tuple[Tensor, Tensor]:
        """The ids and the token types of texts or pairs: int64 [tokens], with a sequence for each.

        Texts are cut to `max_length`, with a warning that counts them.
        """
        checked, _ = texts.checked("tokenizer", items, with_pairs=True)
        encoded = self.encode(checked, self.max_length)
        texts.report_cut(sum(x.was_cut for x in encoded), len(encoded), self.max_length)
        return packed_with_types(encoded)

    @property
    def cleans_up(self) -> bool:
        """Whether `decode` removes the space before punctuation."""
        is_wanted = self._config.get("clean_up_tokenization_spaces") is True
        return is_wanted and type(self._inner.model).__name__ != "BPE"

    @api
    def decode(self, ids: Sequence[int]) -> str:
        """The text of one sequence of ids, without special tokens."""
        text = self._inner.decode([int(x) for x in ids])
        for spaced in _CLEAN_UPS if self.cleans_up else ():
            text = text.replace(spaced, spaced.strip())
        return text

    def settled_text(self, ids: Sequence[int]) -> str:
        """The start of `decode(ids)` that no further id can change."""
        text = self.decode(ids).rstrip("\ufffd")  # the first bytes of a character
        return _OPEN_ENDING.sub("", text) if self.cleans_up else text

    def chat_prompt(self, messages: chat.Messages) -> str:
        """A conversation in the model's chat template, up to where its answer begins."""
        template = self._template or self._config.get("chat_template")
        tokens = {f"{role}_token": token for role, token in self._roles.items()}
        return chat.render(self._name, template, messages, tokens)

    def files(self, is_for_generating: bool) -> dict[str, str]:
        """The text of each file that transformers needs, by name."""
        roles = {role: x for role, x in self._roles.items() if self.token_id(role) is not None}
        config = {k: v for k, v in self._config.items() if not k.endswith(("_file", "_path"))}
        found, names = {_FILE: self._inner.to_str()}, ["token_type_ids"] * self._has_types
        if is_for_generating:
            found |= {_TEMPLATE: self._template} if self._template else {}
        else:  # sentence-transformers pads, and would put pairs in a chat template
            roles = ({"pad": roles["eos"]} if "eos" in roles else {}) | roles
            config.pop("chat_template", None)
        config |= {f"{role}_token": token for role, token in roles.items()}
        config |= {"model_input_names": ["input_ids", *names, "attention_mask"]}
        return {
            **found,
            _CONFIG: json.dumps({**config, "model_max_length": self.max_length}, indent=2),
        }


def packed_with_types(batch: Sequence[Encoded]) -> tuple[Tensor, Tensor]:
    """The ids and the token types of a batch, under one LoD."""
    ids = texts.packed([x.ids for x in batch])
    types = (x.types or [0] * len(x.ids) for x in batch)
    return ids, texts.packed(list(types), ids.lod)
