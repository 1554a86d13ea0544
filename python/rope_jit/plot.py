"""Draws the JSON of `rope-jit tune`, `rope-jit bench` or bench/peers.py.

    python -m rope_jit.plot results.json [-o chart.png]

It needs matplotlib: pip install 'rope-jit[plot]'.
"""

from __future__ import annotations

import argparse
import itertools
import json
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__: list[str] = []

Row = dict[str, Any]

_OURS, _PALE, _GREY, _INK, _BAD = "#1b6ca8", "#bcd7ec", "#a9b0b8", "#22272e", "#c62828"
# These stay apart for readers who confuse red and green.
_PEER_COLOURS = ("#8a9199", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#5d3a9b")
_PEER_MARKERS = "soD^vP"
_RATIO = "copy ratio: time of a device copy of the same bytes / time taken (higher is better)"
_MOST_BARS = 40
_STYLE: Any = {
    "font.size": 10,
    "text.color": _INK,
    "axes.axisbelow": True,
    "axes.edgecolor": _GREY,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "grid.color": "#e6e9ec",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "savefig.dpi": 150,
}


def _grouped(rows: list[Row], key: Callable[[Row], Any]) -> dict[Any, list[Row]]:
    groups: dict[Any, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def _ratio_axes(figure: Figure, labels: list[str], meaning: str = _RATIO) -> Axes:
    """Return axes with a line for each label, the first on top, and a mark at 1."""
    figure.set_size_inches(9, 1.6 + 0.3 * len(labels))
    axes = figure.subplots()
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.set_xlabel(meaning)
    axes.grid(axis="x")
    axes.axvline(1, color=_INK, linewidth=0.8, linestyle=(0, (4, 3)))
    return axes


def _note(axes: Axes, line: int, text: str, colour: str = _INK) -> None:
    """Write in the margin to the right."""
    place = axes.get_yaxis_transform()
    axes.text(1.01, line, text, transform=place, va="center", color=colour, fontsize=9)


def _legend(figure: Figure, axes: Axes) -> None:
    handles, labels = axes.get_legend_handles_labels()
    entries = dict(zip(labels, handles, strict=True))
    if entries:
        figure.legend(
            list(entries.values()),
            list(entries),
            loc="outside lower center",
            ncols=len(entries),
            handletextpad=0.4,
            columnspacing=1.2,
        )


def _draw_bars(figure: Figure, rows: list[Row], key: str, meaning: str) -> None:
    axes = _ratio_axes(figure, [row["workload"] for row in rows], meaning)
    for line, row in enumerate(rows):
        if row["status"] != "right":
            _note(axes, line, row["status"], _BAD)
            continue
        axes.barh(line, row[key], height=0.62, color=_OURS)
        time = f"  {row['time_us']:.4g} µs" if "time_us" in row else ""
        _note(axes, line, f"{row[key]:.3f}{time}", _INK if row["met"] else _BAD)
        if row.get("target"):
            axes.plot(row["target"], line, "|", color="#e69f00", ms=13, mew=2, label="target")
    _legend(figure, axes)


def _draw_groups(figure: Figure, rows: list[Row]) -> None:
    groups = _grouped(rows, lambda row: row["workload"].split("/")[0])
    axes = _ratio_axes(figure, [f"{name} ({len(cases)})" for name, cases in groups.items()])
    figure.set_figheight(1.6 + 0.45 * len(groups))
    for line, cases in enumerate(groups.values()):
        ratios = [case["copy_ratio"] for case in cases if case["status"] == "right"]
        heights = [line + 0.1 * (index % 5 - 2) for index in range(len(ratios))]
        axes.scatter(ratios, heights, s=16, color=_OURS, alpha=0.55, linewidths=0)
        if len(ratios) < len(cases):
            _note(axes, line, f"{len(cases) - len(ratios)} failed", _BAD)
        else:
            _note(axes, line, f"median {statistics.median(ratios):.2f}, worst {min(ratios):.2f}")


def _draw_peers(figure: Figure, rows: list[Row]) -> None:
    right = [row for row in rows if row.get("status") == "right"]
    workloads = _grouped(right, lambda row: row["workload"])
    axes = _ratio_axes(figure, list(workloads))
    lines = {name: line for line, name in enumerate(workloads)}
    peers = _grouped(right, lambda row: row["peer"])
    for row in peers.pop("rope-jit", []):
        line, ratio = lines[row["workload"]], row["copy_ratio"]
        axes.barh(line, ratio, height=0.62, color=_PALE)
        axes.plot(ratio, line, "o", color=_OURS, ms=9, label="rope-jit", zorder=3)
        others = [each for each in workloads[row["workload"]] if each is not row]
        if others:
            best = max(others, key=lambda each: each["copy_ratio"])
            _note(axes, line, f"{ratio / best['copy_ratio']:.2f}x {best['peer']}")
    looks = itertools.cycle(zip(_PEER_COLOURS, _PEER_MARKERS, strict=True))
    for (peer, results), (colour, marker) in zip(peers.items(), looks, strict=False):
        ratios = [row["copy_ratio"] for row in results]
        heights = [lines[row["workload"]] for row in results]
        axes.plot(ratios, heights, marker, color=colour, ms=6.5, mec="white", mew=0.6, label=peer)
    axes.text(1.01, 1, "speed over the best peer", transform=axes.transAxes, size=9, weight="bold")
    _legend(figure, axes)


def _draw_candidates(figure: Figure, rows: list[Row]) -> None:
    """Draw one case of a tuning: the fastest candidates, and the default."""
    ranked = sorted(rows, key=lambda row: -row["copy_ratio"])
    shown = [row for at, row in enumerate(ranked) if at < 20 or row["default"] or row["winner"]]
    labels = [
        f"{row['heads_per_thread']} per thread, hints {row['hints']}"
        + (f", block {row['block_size']}" if row["block_size"] else "")
        + ("" if row["dependent_launch"] else ", plain launch")
        + ("" if row.get("lookahead", 100) == 100 else f", lookahead {row['lookahead']}%")
        for row in shown
    ]
    axes = _ratio_axes(figure, labels, "copy ratio (higher is better)")
    axes.set_title(f"{rows[0]['workload']}, tokens: {rows[0]['tokens']}", size=9)
    for line, row in enumerate(shown):
        colour = _OURS if row["winner"] else _GREY if row["default"] else _PALE
        ratio = row["copy_ratio"]
        axes.barh(line, ratio, height=0.62, color=colour, xerr=ratio * row["spread"] / 2)
        marks = [mark for mark in ("default", "winner") if row[mark]]
        marks += [row["status"]] if row["status"] != "right" else []
        _note(axes, line, f"{row['time_us']:.4g} µs  {', '.join(marks)}")


def _draw_tuning(figure: Figure, rows: list[Row]) -> None:
    rows = [row for row in rows if row["copy_ratio"] is not None]
    if len({(row["workload"], row["tokens"]) for row in rows}) == 1:
        _draw_candidates(figure, rows)
        return
    workloads = _grouped(rows, lambda row: row["workload"])
    figure.set_size_inches(9, 1.2 + 2.6 * len(workloads))
    panels = figure.subplots(len(workloads), squeeze=False, sharex=True)[:, 0]
    for axes, (name, cases) in zip(panels, workloads.items(), strict=True):
        for label, style in (
            ("candidates", {"ls": "", "marker": ".", "color": _GREY, "alpha": 0.5}),
            ("default", {"ls": "--", "marker": "s", "ms": 4, "color": "#e69f00"}),
            ("winner", {"marker": "o", "ms": 5, "color": _OURS}),
        ):
            points = [(row["tokens"], row["copy_ratio"]) for row in cases if row.get(label, True)]
            axes.plot(*zip(*points, strict=True), label=label, **style)
        axes.axhline(1, color=_INK, linewidth=0.8, linestyle=(0, (4, 3)))
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:.0f}")
        axes.set_title(name, size=9)
        axes.set_ylabel("copy ratio")
        axes.grid()
    panels[-1].set_xlabel("tokens")
    _legend(figure, panels[0])


def _draw(figure: Figure, document: Row) -> None:
    rows = document["results"]
    if document.get("mode") == "latency" or not rows:
        raise ValueError("it holds no ratios to draw")
    if document.get("command") == "tune":
        title = "Tuning"
        _draw_tuning(figure, rows)
    elif any("peer" in row for row in rows):
        title = "rope-jit and its peers"
        _draw_peers(figure, rows)
    elif document["mode"] == "reader":
        title = "RoPE, then a kernel that reads its output,"
        _draw_bars(figure, rows, "speedup", "time without cache hints / time with them")
    else:
        title = "rope-jit against a copy"
        if len(rows) > _MOST_BARS:
            _draw_groups(figure, rows)
        else:
            _draw_bars(figure, rows, "copy_ratio", _RATIO)
    figure.suptitle(f"{title} on {document['gpu']}", weight="bold")


def _save(figure: Figure, output: Path) -> None:
    """Replace a file whole, or leave it as it was. A device or a pipe is written to."""
    kind = output.suffix[1:] or "png"
    if output.exists() and not output.is_file():
        figure.savefig(output, format=kind)
        return
    target = output.resolve()
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, target.name)
        figure.savefig(draft, format=kind)
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


def _main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m rope_jit.plot",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("results", type=Path, help="a file written by --json")
    parser.add_argument("-o", "--output", type=Path, help=".png, .svg or .pdf (default: beside it)")
    arguments = parser.parse_args(words)
    source = arguments.results
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError:
        sys.exit("rope_jit.plot needs matplotlib; run: pip install 'rope-jit[plot]'")

    try:
        output = arguments.output or source.with_suffix(".png")
        document = json.loads(source.read_bytes())
        with matplotlib.rc_context(_STYLE):
            figure = Figure()
            _draw(figure, document)
            _save(figure, output)
    except (KeyError, TypeError, AttributeError, json.JSONDecodeError):
        sys.exit(f"{source} is not the JSON of rope-jit tune, rope-jit bench or bench/peers.py")
    except (OSError, ValueError) as error:
        sys.exit(f"cannot draw {source}: {error}")
    print(output)


if __name__ == "__main__":
    _main()
