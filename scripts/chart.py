"""Draws where boot and create time go. usage: chart.py FIGURES.json > docs/performance.svg"""

import json
import sys
from pathlib import Path

ROWS = ["cold_boot", "restore_first_command", "api_first_command"]
# A benchmark's phases in their order, each with its caption and its colour.
PHASES = {
    "vmm": ("VMM set-up", "#0072b2"),
    "vmm_and_guest": ("set-up and boot", "#56b4e9"),
    "guest": ("boot", "#009e73"),
    "create": ("restore and wake", "#cc79a7"),
    "command": ("/bin/true", "#e69f00"),
}
LEFT = 250
BARS = 480
LINE = 28


def text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y + 15:.0f}" text-anchor="{anchor}">{words}</text>'


def box(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="20" fill="{colour}"/>'


def draw(values: dict[str, float], clock: str) -> str:
    names = [name for row in ROWS for name in (row, f"{row}_firecracker") if name in values]
    scale = BARS / max(values[name] for name in names)
    shapes = []
    for number, name in enumerate(names):
        x = float(LEFT)
        y = 12 + number * LINE
        shapes.append(text(LEFT - 8, y, name, "end"))
        for phase, (_, colour) in PHASES.items():
            if width := values.get(f"{name}_{phase}", 0) * scale:
                shapes.append(box(x, y, width, colour))
                x += width
        shapes.append(text(x + 6, y, f"{values[name]:.1f} {clock} ms"))
    y = 24 + len(names) * LINE
    for number, (caption, colour) in enumerate(PHASES.values()):
        shapes += [box(100 + number * 150, y, 20, colour), text(126 + number * 150, y, caption)]
    frame = f'width="{LEFT + BARS + 130}" height="{y + 32}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {frame} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {frame} fill="white"/>', *shapes, "</svg>"])


if __name__ == "__main__":
    figures = json.loads(Path(sys.argv[1]).read_text())
    print(draw({name: figure["value"] for name, figure in figures.items()}, figures[ROWS[0]]["clock"]))
