"""Draws speed against depth as an SVG file, with panels side by side."""

import math
from collections.abc import Iterator
from pathlib import Path

Series = dict[str, list[tuple[int, float]]]  # for each name, its points of depth and tokens a second
COLOURS = ("#c2410c", "#64748b")
PANEL_WIDTH, HEIGHT = 400, 260
LEFT, RIGHT, TOP, BOTTOM = 55, 370, 40, 220


def text(x: float, y: float, words: str, anchor: str = "middle", colour: str = "#222") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{colour}">{words}</text>'


def ticks(highest: float) -> list[float]:
    power = 10 ** math.floor(math.log10(highest / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if 5 * power * factor >= highest)
    return [i * step for i in range(math.ceil(highest / step) + 1)]


def panel(title: str, series: Series) -> Iterator[str]:
    depths, rates = zip(*(point for points in series.values() for point in points), strict=True)
    levels = ticks(max(rates))

    def place(depth: float, rate: float) -> tuple[float, float]:
        return LEFT + (RIGHT - LEFT) * depth / max(*depths, 1), BOTTOM - (BOTTOM - TOP) * rate / levels[-1]

    yield text(LEFT, TOP - 16, f"{title}, tokens a second", "start")
    yield text((LEFT + RIGHT) / 2, BOTTOM + 34, "depth, tokens")
    for level in levels:
        y = place(0, level)[1]
        yield f'<path d="M{LEFT} {y:.0f}H{RIGHT}" stroke="#ddd"/>' + text(LEFT - 6, y + 4, f"{level:,g}", "end")
    for depth in sorted(set(depths)):
        yield text(place(depth, 0)[0], BOTTOM + 16, f"{depth / 1024:g}K" if depth else "0")
    for colour, (name, points) in zip(COLOURS, series.items(), strict=False):
        places = [place(*point) for point in points]
        line = " ".join(f"{x:.0f},{y:.0f}" for x, y in places)
        yield f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>'
        yield from (f'<circle cx="{x:.0f}" cy="{y:.0f}" r="3" fill="{colour}"/>' for x, y in places)
        yield text(places[-1][0], places[-1][1] - 12, name, "end", colour)


def write_plot(path: Path, panels: dict[str, Series]) -> None:
    size = f'width="{PANEL_WIDTH * len(panels)}" height="{HEIGHT}"'
    lines = [f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">']
    lines.append(f'<rect {size} fill="#fff"/>')
    for index, (title, series) in enumerate(panels.items()):
        lines += [f'<g transform="translate({index * PANEL_WIDTH})">', *panel(title, series), "</g>"]
    path.write_text("\n".join([*lines, "</svg>", ""]))
