"""Draws docs/performance.svg from the table of bursts in docs/performance.md: python -m scripts.performance_chart"""

import re
from html import escape
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs/performance.md"
CHART = PAGE.with_suffix(".svg")

_MEASURES = {"pods/s": "Pods a second (more is better)", "CPU µs/pod": "CPU µs for each pod (less is better)"}
_OURS, _OTHERS = "#2563d0", "#8b949e"
_LABELS_WIDTH, _PANEL_WIDTH, _BAR_WIDTH, _ROW_HEIGHT, _TOP = 280, 290, 220, 24, 40


def _bursts() -> list[dict[str, str]]:
    table = re.search(r"^\| load \|.*?\n\n", PAGE.read_text(), re.MULTILINE | re.DOTALL)
    assert table, f"{PAGE} has no table of bursts"
    head, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table[0].strip().splitlines())
    return [dict(zip(head, row, strict=True)) for row in rows]


def _text(x: float, y: float, words: str, bold: bool = False) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" font-weight="{600 if bold else 400}">{escape(words)}</text>'


def chart() -> str:
    bursts, tops, parts, y = _bursts(), [], [], _TOP
    for burst in bursts:
        y += 10 if burst["load"] and tops else 0
        tops.append(y)
        parts += [_text(12, y + 13, burst["load"], bold=True), _text(115, y + 13, burst["scheduler"])]
        y += _ROW_HEIGHT
    for panel, (measure, title) in enumerate(_MEASURES.items()):
        x = _LABELS_WIDTH + panel * _PANEL_WIDTH
        medians = [int(burst[measure].split()[0].replace(",", "")) for burst in bursts]
        parts.append(_text(x, 24, title, bold=True))
        for burst, top, median in zip(bursts, tops, medians, strict=True):
            width, fill = _BAR_WIDTH * median / max(medians), _OURS if "berthd" in burst["scheduler"] else _OTHERS
            parts.append(f'<rect x="{x}" y="{top}" width="{width:.0f}" height="17" fill="{fill}"/>')
            parts.append(_text(x + width + 6, top + 13, f"{median:,}"))
    size = f'width="{_LABELS_WIDTH + len(_MEASURES) * _PANEL_WIDTH}" height="{y + 8}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([opening, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"])


if __name__ == "__main__":
    CHART.write_text(chart())
