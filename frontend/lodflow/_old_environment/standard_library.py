"""What Python has dropped since 3.7."""

from __future__ import annotations

import base64
import collections
import collections.abc
import fractions
import functools
import inspect
import json
import logging
import math
import random
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from lodflow._old_environment.import_hook import add_missing


class ArgSpec(NamedTuple):
    args: list[str]
    varargs: str | None
    keywords: str | None
    defaults: tuple[Any, ...] | None


class _RootHandlers(list[logging.Handler]):
    """Some programs assign to `handlers[0]`, expecting that an import has set up logging.

    Adding a handler for them would disable the `basicConfig` of all other programs.
    """

    def __setitem__(self, index: Any, value: Any) -> None:
        if index == 0 and not self:
            self.append(value)
        else:
            super().__setitem__(index, value)


def _gcd(a: int, b: int) -> int:
    return math.gcd(a, b) * (-1 if (b or a) < 0 else 1)


def _without_encoding(loads: Callable[..., Any]) -> Callable[..., Any]:
    """Python 3 never used this argument, which `json.load` passes on too."""

    @functools.wraps(loads)
    def wrapper(s: Any, *, encoding: Any = None, **options: Any) -> Any:
        return loads(s, **options)

    return wrapper


def _taking_sets(sample: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(sample)
    def wrapper(population: Any, k: int, **options: Any) -> Any:
        is_set = isinstance(population, collections.abc.Set)
        return sample(tuple(population) if is_set else population, k, **options)

    return wrapper


def _taking_random(shuffle: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(shuffle)
    def wrapper(x: Any, random: Callable[[], float] | None = None) -> None:
        if random is None:
            return shuffle(x)
        for last in range(len(x) - 1, 0, -1):
            other = int(random() * (last + 1))
            x[last], x[other] = x[other], x[last]

    return wrapper


def restore() -> None:
    classes = vars(collections.abc)
    add_missing(collections, **{name: classes[name] for name in classes["__all__"]})
    add_missing(base64, encodestring=base64.encodebytes, decodestring=base64.decodebytes)
    add_missing(fractions, gcd=_gcd)
    add_missing(
        inspect, ArgSpec=ArgSpec, getargspec=lambda func: ArgSpec(*inspect.getfullargspec(func)[:4])
    )
    add_missing(threading.Thread, isAlive=threading.Thread.is_alive)
    add_missing(time, clock=time.perf_counter)
    json.loads = _without_encoding(json.loads)
    random.sample = _taking_sets(random.sample)
    random.shuffle = _taking_random(random.shuffle)
    logging.root.handlers = _RootHandlers(logging.root.handlers)
