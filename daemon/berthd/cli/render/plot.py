"""The plot of a replay, as SVG: for each threshold, what is offered above what it risks."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from html import escape

from berthd.decide.replay import Replay, ReplayResult

_WIDTH, _PANEL_WIDTH, _PANEL_HEIGHT = 960, 380, 170
_LEFTS, _TOPS = (70, 545), (112, 345)
_OFFERED, _EXCEEDED, _INK, _GRID = "#1f6fb2", "#c2410c", "#333333", "#e2e2e2"


def _text(x: float, y: float, words: str, anchor: str = "start", style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {style}>{escape(words)}</text>'


def _line(x1: float, y1: float, x2: float, y2: float, style: str) -> str:
    return f'<line x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}" {style}/>'


def _even_ticks(values: Sequence[float]) -> list[float]:
    """Round values from 0 to at least the highest."""
    highest = max(values) or 1
    magnitude = 10.0 ** math.floor(math.log10(highest / 4))
    step = next(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude >= highest / 4)
    return [step * i for i in range(math.ceil(highest / step) + 1)]


def _tenfold_ticks(values: Sequence[float]) -> list[float]:
    """0, and powers of ten up to 100. The choice is between never and rarely, which an even scale would hide."""
    lowest = min((value for value in values if value), default=1)
    return [0, *(10.0**power for power in range(min(math.floor(math.log10(lowest)), -1), 3))]


def _panel(
    left: int, top: int, title: str, points: Sequence[tuple[int, float]], in_policy: int, is_risk: bool
) -> Iterator[str]:
    ticks = (_tenfold_ticks if is_risk else _even_ticks)([value for _, value in points])
    colour, bottom = _EXCEEDED if is_risk else _OFFERED, top + _PANEL_HEIGHT
    first, last = points[0][0], points[-1][0]

    def x(threshold: int) -> float:
        return left + _PANEL_WIDTH * ((threshold - first) / (last - first) if last > first else 0.5)

    def y(value: float) -> float:
        steps = 1 + math.log10(value / ticks[1]) if is_risk and value else value / ticks[1]
        return bottom - _PANEL_HEIGHT * steps / (len(ticks) - 1)

    yield _text(left, top - 14, title, style=f'font-weight="600" fill="{colour}"')
    for tick in ticks:
        yield _line(left, y(tick), left + _PANEL_WIDTH, y(tick), f'stroke="{_GRID}"')
        yield _text(left - 8, y(tick) + 4, f"{tick:.4g}%", "end")
    labelled_at = -math.inf
    for threshold, _ in points:
        if x(threshold) - labelled_at >= 26:
            labelled_at = x(threshold)
            yield _text(labelled_at, bottom + 18, str(threshold), "middle")
    if first <= in_policy <= last:
        yield _line(x(in_policy), top, x(in_policy), bottom, f'stroke="{_INK}" stroke-dasharray="3 3"')
        flipped = x(in_policy) > left + _PANEL_WIDTH - 70
        yield _text(
            x(in_policy) + (-5 if flipped else 5), top + 14, f"policy: {in_policy}", "end" if flipped else "start"
        )
    path = " ".join(f"{x(threshold):.1f},{y(value):.1f}" for threshold, value in points)
    yield f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>'
    for threshold, value in points:
        yield (
            f'<circle cx="{x(threshold):.1f}" cy="{y(value):.1f}" r="3" fill="{colour}">'
            f"<title>{threshold}: {value:.3g}%</title></circle>"
        )


def plot(result: Replay, policy_thresholds: tuple[int, int], notes: Sequence[str]) -> str:
    """`notes` go under the plot, so that what was made up travels with it."""
    parts = [
        _text(24, 34, "Batch capacity offered against the risk of overload", style='font-size="18" font-weight="600"'),
        _text(24, 56, f"{result.samples:,} samples on {result.nodes:,} nodes, with every offer taken and fully used"),
    ]
    for resource, (left, name) in enumerate(zip(_LEFTS, ("CPU", "Memory"), strict=True)):
        outcomes: list[tuple[int, ReplayResult]] = [
            (row.threshold_percent or 0, (row.cpu, row.memory)[resource]) for row in result.thresholds
        ]
        offered = [(threshold, each.offered_percent) for threshold, each in outcomes]
        exceeded = [(threshold, each.exceeded_percent) for threshold, each in outcomes]
        in_policy = policy_thresholds[resource]
        parts += _panel(left, _TOPS[0], f"{name} offered, as a share of capacity", offered, in_policy, False)
        parts += _panel(left, _TOPS[1], f"{name} exceeded, share of samples (log scale)", exceeded, in_policy, True)
        key = f"{name.lower()}_reclaim_threshold_percent"
        parts.append(_text(left + _PANEL_WIDTH / 2, _TOPS[1] + _PANEL_HEIGHT + 40, key, "middle"))
    lines, notes_top = [line for note in notes for line in textwrap.wrap(note, 148)], _TOPS[1] + _PANEL_HEIGHT + 74
    parts += [_text(24, notes_top + 17 * i, line, style='font-size="12"') for i, line in enumerate(lines)]
    height = notes_top + 17 * len(lines) + 6
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}" viewBox="0 0 {_WIDTH} {height}" '
        f'font-family="system-ui, sans-serif" font-size="13" fill="{_INK}" role="img">\n'
        "<title>Batch capacity offered against the risk of overload</title>\n"
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )
