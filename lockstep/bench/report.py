"""A benchmark's results as a table, as JSON and as a plot."""

import importlib.util
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lockstep.protos.errors import ConfigError

Report = dict[str, Any]

JSON_VERSION = 1  # keys may be added; any other change needs a new version


def check_outputs(json_path: Path | None, plot_path: Path | None) -> None:
    """Refuse now what would otherwise fail after the measurement."""
    for flag, path in (("--json", json_path), ("--plot", plot_path)):
        if path is not None and (path.is_dir() or not path.parent.is_dir()):
            raise ConfigError(f"{flag} {path}: expected a file in a folder that exists")
    if plot_path is not None:
        if plot_path.suffix not in (".png", ".svg", ".pdf"):
            raise ConfigError(f"--plot {plot_path}: expected a .png, .svg or .pdf file")
        if importlib.util.find_spec("matplotlib") is None:
            raise ConfigError("--plot needs matplotlib: pip install matplotlib")


def publish(report: Report, json_path: Path | None, plot_path: Path | None) -> None:
    """Print the table, and write the files that were asked for."""
    print(throughput_table(report) if "rows" in report else serving_table(report))
    if json_path is not None:
        json_path.write_text(json.dumps({"version": JSON_VERSION, **report}, indent=2) + "\n")
    if plot_path is not None:
        _plot(report).savefig(plot_path, dpi=130)


def table(rows: Sequence[Sequence[str]]) -> str:
    """Markdown that also lines up in a terminal. The first row is the header."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "| " + " | ".join(cell.ljust(w) for cell, w in zip(row, widths, strict=True)) + " |"
        for row in (rows[0], ["-" * w for w in widths], *rows[1:])
    )


def throughput_table(report: Report) -> str:
    """A line per workload and engine. The first engine of a row is the one compared."""
    lines = [["workload", "engine", "tokens/s", "of the limit", "Lockstep is"]]
    for row in report["rows"]:
        limit = row["limit_tokens_per_s"]
        rates = [(name, result["tokens_per_s"]) for name, result in row["engines"].items()]
        for index, (name, rate) in enumerate(rates):
            share = f"{rate / limit:.0%} of {limit:.0f}" if limit else ""
            ratio = f"{rates[0][1] / rate:.2f}x" if index else ""
            lines.append([row["workload"]["name"], name, f"{rate:.1f}", share, ratio])
    return f"{report['model']} on {_machine(report['machine'])}\n\n{table(lines)}"


def serving_table(report: Report) -> str:
    lines = [["latency", "p50 ms", "p99 ms"]] + [
        [name.replace("_", " "), f"{q['p50'] * 1e3:.1f}", f"{q['p99'] * 1e3:.1f}"]
        for name, q in report["latency_s"].items()
    ]
    errors = "".join(f"\n{count} failed: {error!r}" for error, count in report["errors"].items())
    return (
        f"{report['completed']} requests in {report['duration_s']:.1f} s: "
        f"{report['output_tokens_per_s']:.1f} output tokens/s, "
        f"{report['requests_per_s']:.2f} requests/s, "
        f"goodput {report['goodput_requests_per_s']:.2f} requests/s{errors}\n\n{table(lines)}"
    )


def _machine(machine: Report) -> str:
    if "read_bytes_per_s" not in machine:
        return str(machine["name"])
    return (
        f"{machine['threads']} threads of {machine['name']}: "
        f"{machine['read_bytes_per_s'] / 1e9:.1f} GB/s, "
        f"{machine['fma_flops_per_s'] / 1e9:.0f} GFLOP/s"
    )


def _plot(report: Report) -> Any:
    from matplotlib.figure import Figure

    panels: list[tuple[str, dict[str, float], float | None]]
    if "rows" in report:
        unit = "tokens/s"
        panels = [
            (
                row["workload"]["name"],
                {name: result["tokens_per_s"] for name, result in row["engines"].items()},
                row["limit_tokens_per_s"],
            )
            for row in report["rows"]
        ]
    else:
        unit = "ms"
        panels = [
            (name.replace("_", " "), {q: s * 1e3 for q, s in values.items()}, None)
            for name, values in report["latency_s"].items()
        ]
    columns = min(2, len(panels)) or 1
    lines = -(-len(panels) // columns) or 1
    figure = Figure(figsize=(5.5 * columns, 1.9 * lines), layout="constrained")
    for index, (title, bars, limit) in enumerate(panels, 1):
        axes = figure.add_subplot(lines, columns, index)
        colours = ["#1f6feb"] + ["#8b949e"] * (len(bars) - 1)
        axes.bar_label(axes.barh(list(bars), list(bars.values()), color=colours), fmt=" %.0f")
        if limit:
            axes.axvline(limit, color="black", linestyle=":")
        axes.invert_yaxis()
        axes.margins(x=0.12)
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_title(
            f"{title} ({unit}{'; dotted: the limit' * bool(limit)})", loc="left", size=10
        )
    return figure
