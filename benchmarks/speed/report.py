"""Turns rows of measurements into the tables and the chart of docs/performance.md."""

import math
import re
import statistics
from pathlib import Path

DOCS = Path(__file__).resolve().parents[2] / "docs"


def _time(seconds):
    unit, scale = ("s", 1) if seconds >= 0.3 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def _times(ratio):
    return f"{ratio:.2f}×" if ratio < 2 else f"{ratio:.1f}×"


def _label(name):
    return name.replace("_", " ")


def _threads(count):
    return f"{count} thread{'s' * (count > 1)}"


def _table(header, rows):
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])


def _distinct(rows, key):
    return list(dict.fromkeys(row[key] for row in rows))


def progress(row):
    def shown(value):
        if not isinstance(value, dict):
            return f"{value:.2f}" if isinstance(value, float) else str(value)
        return ", ".join(f"{name} {_time(item) if isinstance(item, float) else item}" for name, item in value.items())

    return " | ".join(map(shown, row.values()))


def _best_other(row):
    return min((name for name in row["seconds"] if name != "native"), key=row["seconds"].get)


def _lead(row):
    return row["seconds"][_best_other(row)] / row["seconds"]["native"]


def _functions(rows):
    cells = {(row["function"], row["threads"], row["size"]): row for row in rows}
    names, counts = _distinct(rows, "function"), _distinct(rows, "threads")
    columns = [(threads, size) for threads in counts for size in _distinct(rows, "size")]
    leads = _table(
        ["Function", *(f"{size}, {_threads(threads)}" for threads, size in columns)],
        [[_label(name), *(_times(_lead(cells[name, threads, size])) for threads, size in columns)] for name in names],
    )
    worst = min(rows, key=_lead)
    leads += (
        f"\n\nThe geometric mean of the {len(rows)} cells is **{statistics.geometric_mean(map(_lead, rows)):.2f}×**."
        f" The lowest is {_times(_lead(worst))}: {_label(worst['function'])} at {worst['size']}"
        f" on {_threads(worst['threads'])}, against {_best_other(worst)}."
    )
    contenders = list(dict.fromkeys(name for row in rows for name in row["seconds"]))

    def each(seconds):
        return [_time(seconds[name]) if name in seconds else "refused" for name in contenders]

    times = _table(
        ["Function", "Elements", "Threads", *contenders],
        [[_label(r["function"]), r["size"], str(r["threads"]), *each(r["seconds"])] for r in rows],
    )
    measured = [row for row in rows if "bandwidth" in row]
    bandwidth = _table(
        ["Function", *map(_threads, counts)],
        [
            [_label(name), *(f"{cells[name, threads, '4 M']['bandwidth']:.0%}" for threads in counts)]
            for name in _distinct(measured, "function")
        ],
    )
    return {"leads": leads, "bandwidth": bandwidth, "times": times}


def _training(rows):
    cells, counts = {(row["model"], row["threads"]): row["seconds"] for row in rows}, _distinct(rows, "threads")

    def cell(seconds, variant):
        return _time(seconds[variant]) + f" ({_times(seconds['eager'] / seconds[variant])})" * (variant != "eager")

    def costs(model, variant):
        row = next(row for row in rows if row["model"] == model)
        return _time(row["first"][variant]), f"{row['peak'][variant] / 1e6:.3g} MB"

    lines = [
        [model, variant, *(cell(cells[model, threads], variant) for threads in counts), *costs(model, variant)]
        for model in _distinct(rows, "model")
        for variant in cells[model, counts[0]]
    ]
    return {"training": _table(["Model", "Run as", *map(_threads, counts), "First four steps", "Peak memory"], lines)}


def _memory(rows):
    lines = [[_label(row["function"]), *(f"{count:,}" for count in row["bytes"].values())] for row in rows]
    return {"memory": _table(["Function", "Eager", "Native"], lines)}


def _files(rows):
    def cell(seconds):
        return _times(seconds["portable"] / seconds["eager"])

    lines = [[_label(row["model"]), cell(row["inference"]), cell(row["training"])] for row in rows]
    return {"files": _table(["Model", "Inference", "Training"], lines)}


def _builds(rows):
    def line(row):
        seconds = row["seconds"]
        new = f"{_time(seconds['native'])} ({_times(seconds['torch.compile'] / seconds['native'])} sooner)"
        return [_label(row["function"]), _time(seconds["torch.compile"]), new, _time(seconds["native, cached"])]

    header = ["Function", "`torch.compile`, empty cache", "Native, new Function", "Native, known Function"]
    runtime = f"With an empty cache, the first call also builds the runtime, and takes {rows[0]['runtime']:.0f} s."
    return {"builds": f"{_table(header, map(line, rows[1:]))}\n\n{runtime}"}


TABLES = {"functions": _functions, "training": _training, "memory": _memory, "files": _files, "builds": _builds}


def write_tables(tables):
    page = DOCS / "performance.md"
    text = page.read_text("utf-8")
    for name, table in tables.items():
        text, found = re.subn(f"(<!-- {name} -->\n).*?(<!-- end -->)", rf"\1{table}\n\2", text, flags=re.DOTALL)
        assert found == 1, f"{page} has no place for the table {name!r}"
    page.write_text(text, "utf-8")


_COLOURS = {"custom_op": "#999999", "portable": "#cc79a7", "C++": "#009e73", "torch.compile": "#e69f00"}
_COLOURS["native"] = "#0060b0"
_TICKS = (0.25, 1, 4, 16, 64)


def write_chart(rows):
    """A panel for each size, with a dot for each contender's speed-up over eager on the fewest threads."""
    rows = [row for row in rows if row["threads"] == rows[0]["threads"]]
    names, sizes = _distinct(rows, "function"), _distinct(rows, "size")
    left, top, panel, gap, line = 120, 64, 225, 30, 24
    width, bottom = left + len(sizes) * (panel + gap), top + len(names) * line
    shapes = [f'<rect width="{width}" height="{bottom + 48}" fill="white"/>']

    def text(x, y, words, anchor="middle"):
        shapes.append(f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{words}</text>')

    def dot(x, y, contender):
        shapes.append(f'<circle cx="{x:.0f}" cy="{y:.0f}" r="5" fill="{_COLOURS[contender]}" fill-opacity="0.85"/>')

    def across(size, ratio):
        share = math.log(ratio / _TICKS[0]) / math.log(_TICKS[-1] / _TICKS[0])
        return left + sizes.index(size) * (panel + gap) + panel * min(max(share, 0), 1)

    for index, contender in enumerate(reversed(_COLOURS)):
        dot(left + 130 * index, 16, contender)
        text(left + 130 * index + 10, 20, contender, "start")
    for index, name in enumerate(names):
        text(left - 14, top + (index + 0.5) * line + 4, _label(name), "end")
    for size in sizes:
        text(across(size, 4), top - 12, f"{size} elements")
        for tick in _TICKS:
            shapes.append(
                f'<path d="M{across(size, tick):.0f} {top}V{bottom}" stroke="{"#333" if tick == 1 else "#ddd"}"/>'
            )
            text(across(size, tick), bottom + 16, f"{tick:g}×")
    for row in rows:
        for contender in (contender for contender in _COLOURS if contender in row["seconds"]):
            ratio = row["seconds"]["eager"] / row["seconds"][contender]
            dot(across(row["size"], ratio), top + (names.index(row["function"]) + 0.5) * line, contender)
    text((left + width) / 2, bottom + 38, f"Speed-up over the eager Function, on {_threads(rows[0]['threads'])}")
    font = 'font-family="sans-serif" font-size="13"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {bottom + 48}" {font}>'
    (DOCS / "performance.svg").write_text("\n".join([opening, *shapes, "</svg>\n"]), "utf-8")
