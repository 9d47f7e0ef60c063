"""Speed-ups as a bar chart in SVG."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from html import escape

_COLOURS = ("#2a6fb0", "#e08a2e", "#4d9a57", "#8d62b5")
_LEFT, _TOP, _WIDTH, _BAR, _GAP = 200, 56, 460, 12, 9


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(text)}</text>'


def _box(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y}" width="{width:.0f}" height="{height}" fill="{colour}"/>'


def bars(titles: Sequence[str], series: Mapping[str, Sequence[float]]) -> str:
    """A group of bars for each title, with a line at 1. What is not finite is left out."""
    most = max((x for gains in series.values() for x in gains if math.isfinite(x)), default=1)
    unit, pitch = _WIDTH / max(most, 1), len(series) * _BAR + _GAP
    width, bottom = _LEFT + _WIDTH + 60, _TOP + len(titles) * pitch
    parts = [_box(0, 0, width, bottom + 24, "white")]
    parts.append(_text(_LEFT, 18, "lodflow's speed-up over the faster of Fluid and PyTorch"))
    for at, title in enumerate(titles):
        parts.append(_text(_LEFT - 8, _TOP + at * pitch + (pitch - _GAP) / 2 + 4, title, "end"))
    for number, (name, gains) in enumerate(series.items()):
        colour, key = _COLOURS[number % len(_COLOURS)], _LEFT + 100 * number
        parts += [_box(key, 30, _BAR, _BAR, colour), _text(key + _BAR + 5, 40, name)]
        for at, gain in enumerate(gains):
            if math.isfinite(gain):
                top = _TOP + at * pitch + number * _BAR
                parts.append(_box(_LEFT, top, gain * unit, _BAR - 1, colour))
                parts.append(_text(_LEFT + gain * unit + 4, top + _BAR - 2, f"{gain:.2f}x"))
    parts.append(_box(_LEFT + unit, _TOP - 4, 1, bottom - _TOP + 4, "black"))
    parts.append(_text(_LEFT + unit, bottom + 14, "equal", "middle"))
    size = f'width="{width}" height="{bottom + 24}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', *parts, "</svg>\n"])
