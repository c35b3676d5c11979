"""Draws measurements as an SVG file, in rows of two panels."""

import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

Series = dict[str, list[tuple[int, float]]]  # for each name, its points of a size and what was measured
COLOURS = ("#c2410c", "#64748b", "#2563eb", "#15803d", "#a21caf", "#ca8a04", "#0e7490")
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


def log_panel(title: str, varied: str, series: Series) -> Iterator[str]:
    """Both axes are in powers of two, and the names stand in the upper left corner."""
    points = [point for each in series.values() for point in each]
    xs, ys = (
        range(math.floor(math.log2(min(axis))), math.ceil(math.log2(max(axis))) + 1)
        for axis in zip(*points, strict=True)
    )

    def place(size: float, value: float) -> tuple[float, float]:
        across = (math.log2(size) - xs[0]) / max(len(xs) - 1, 1)
        return LEFT + (RIGHT - LEFT) * across, BOTTOM - (BOTTOM - TOP) * (math.log2(value) - ys[0]) / len(ys)

    yield text(LEFT, TOP - 16, title, "start") + text((LEFT + RIGHT) / 2, BOTTOM + 34, varied)
    for level in (2.0**power for power in ys):
        y = place(1, level)[1]
        yield f'<path d="M{LEFT} {y:.0f}H{RIGHT}" stroke="#ddd"/>' + text(LEFT - 6, y + 4, f"{level:g}", "end")
    for size in (2**power for power in xs[:: 1 + len(xs) // 11]):
        yield text(place(size, 1)[0], BOTTOM + 16, f"{size // 1024}K" if size >= 1024 else str(size))
    for index, (colour, (name, each)) in enumerate(zip(itertools.cycle(COLOURS), series.items())):
        line = " ".join(f"{x:.0f},{y:.0f}" for x, y in (place(*point) for point in each))
        yield f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="1.5"/>'
        yield text(LEFT + 4 + index // 4 * 90, TOP + index % 4 * 12, name, "start", colour)


def bar_panel(title: str, values: dict[str, float]) -> Iterator[str]:
    left, height = LEFT + 70, (HEIGHT - TOP) // len(values)
    yield text(LEFT, TOP - 16, title, "start")
    for index, (name, value) in enumerate(values.items()):
        y, length = TOP + index * height, (RIGHT - left - 30) * value / max(values.values())
        yield f'<path d="M{left} {y}h{length:.0f}" stroke="{COLOURS[1]}" stroke-width="{height - 5}"/>'
        yield text(left - 6, y + 4, name, "end") + text(left + length + 4, y + 4, f"{value:.2f}", "start")


def write_panels(path: Path, panels: Sequence[Iterator[str]]) -> None:
    size = f'width="{PANEL_WIDTH * min(len(panels), 2)}" height="{HEIGHT * math.ceil(len(panels) / 2)}"'
    lines = [f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">']
    lines.append(f'<rect {size} fill="#fff"/>')
    for index, drawn in enumerate(panels):
        lines += [f'<g transform="translate({index % 2 * PANEL_WIDTH} {index // 2 * HEIGHT})">', *drawn, "</g>"]
    path.write_text("\n".join([*lines, "</svg>", ""]))


def write_plot(path: Path, panels: dict[str, Series]) -> None:
    """Of speed against depth."""
    write_panels(path, [panel(title, series) for title, series in panels.items()])
