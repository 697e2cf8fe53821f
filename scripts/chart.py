"""Draws the times of an agent's work and of starts. usage: chart.py FIGURES.json > docs/performance.svg"""

import json
import sys
from pathlib import Path

# Each group's title, and the caption of each of its benchmarks. A group has a scale of its own.
GROUPS = {
    "An agent's work": {
        "large_saved_snapshot": "Snapshot, holding 768 MiB",
        "large_saved_fork": "Fork, holding 768 MiB",
        "large_rollback": "Rollback, holding 768 MiB",
        "programs_first_python": "Create, and Python's first run less its second",
        "programs_first_node": "Create, and Node's first run less its second",
    },
    "Starts, until /bin/true has run": {
        "cold_boot": "Cold boot",
        "restore_first_command": "Create, by the library",
        "api_first_command": "Create, by the API",
    },
}
# The end of each VMM's names, with its caption and its colour.
PEERS = {"": ("sandboxd", "#0072b2"), "_firecracker": ("Firecracker", "#e69f00")}
LEFT = 310
BARS = 420
BAR = 16
GAP = 10


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y + 13:.0f}"{attributes}>{words}</text>'


def box(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{BAR - 2}" fill="{colour}"/>'


def draw(values: dict[str, float], clock: str) -> str:
    shapes = []
    y = GAP
    for title, rows in GROUPS.items():
        shapes.append(text(GAP, y, title, ' font-weight="bold"'))
        y += BAR + GAP
        scale = BARS / max(values.get(name + peer, 0) for name in rows for peer in PEERS)
        for name, caption in rows.items():
            shapes.append(text(LEFT - 8, y, caption, ' text-anchor="end"'))
            for peer, (_, colour) in PEERS.items():
                if value := values.get(name + peer):
                    shapes.append(box(LEFT, y, value * scale, colour))
                    shapes.append(text(LEFT + value * scale + 6, y, f"{value:.1f} {clock} ms"))
                    y += BAR
            y += GAP
    for number, (caption, colour) in enumerate(PEERS.values()):
        shapes += [box(LEFT + number * 130, y, 20, colour), text(LEFT + 26 + number * 130, y, caption)]
    frame = f'width="{LEFT + BARS + 130}" height="{y + BAR + GAP}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {frame} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {frame} fill="white"/>', *shapes, "</svg>"])


if __name__ == "__main__":
    figures = json.loads(Path(sys.argv[1]).read_text())
    print(draw({name: figure["value"] for name, figure in figures.items()}, figures["cold_boot"]["clock"]))
