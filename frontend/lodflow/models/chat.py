"""Chat templates, which are rendered in Jinja's sandbox."""

from __future__ import annotations

import functools
import json
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from lodflow.models.folder import optional_package
from lodflow.models.texts import require_text
from lodflow_core.base import shorten
from lodflow_core.errors import ArgumentError, ArgumentTypeError

_MARK = re.compile(r"\{%(-?)\s*(?:end)?generation\s*(-?)%\}")

Messages = Sequence[Mapping[str, Any]]


def is_conversation(value: object) -> bool:
    """Whether the value is a list of messages."""
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


def as_messages(role: str, prompt: Any) -> Messages:
    """Check a conversation. A text is the user's only message."""
    if not is_conversation(prompt):
        return [{"role": "user", "content": require_text("Generator", role, prompt)}]
    for message in prompt:
        if not isinstance(message, Mapping) or not {"role", "content"} <= message.keys():
            raise ArgumentTypeError(
                f"Generator: {role} holds {shorten(message)}, which is not a message.",
                fix="write each as {'role': 'user', 'content': text}.",
            )
        require_text("Generator", f"a message's content in {role}", message["content"])
    return prompt


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own escapes HTML


@functools.lru_cache(8)
def _compiled(template: str) -> Any:
    environment = optional_package("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=lambda x: time.strftime(x))
    # These tags only mark the answers, for training.
    return environment.from_string(_MARK.sub(r"{%\1 if false %}{% endif \2%}", template))


def render(name: str, template: Any, messages: Messages, tokens: Mapping[str, str]) -> str:
    """The prompt for the next answer. `tokens` are the special ones, such as `bos_token`."""
    if isinstance(template, list):
        named = (x for x in template if isinstance(x, dict) and x.get("name") == "default")
        template = next(named, {}).get("template")
    if not isinstance(template, str):
        raise ArgumentError(
            f"{name} has no chat template.",
            fix="give it plain prompts without chat=True, or use a model that was tuned for chat.",
        )
    optional_package("jinja2")
    try:
        return _compiled(template).render(
            messages=messages, add_generation_prompt=True, tools=None, documents=None, **tokens
        )
    except Exception as error:  # a template can raise anything
        raise ArgumentError(
            f"The chat template of {name} fails: {shorten(str(error), 200)}.",
            fix="give the roles in the order that it asks for, or write the prompt yourself.",
        ) from None
