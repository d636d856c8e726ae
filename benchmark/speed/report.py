"""Turns runs into speed.json, a Markdown table and a plot."""

import json
from dataclasses import replace
from pathlib import Path
from statistics import median
from string import Formatter

from matplotlib.figure import Figure

from benchmark.markdown import table as markdown_table
from benchmark.speed import arithmetic
from benchmark.speed.arithmetic import SHAPES, Lengths, Shape
from benchmark.speed.job import Setting
from benchmark.speed.runs import Run, peer_version

MIB = 2**20

Result = dict[str, object]  # a script's entry in speed.json or scaling.json


def fastest(runs: list[Run]) -> Run:
    """The setting with the lowest median time, its runs pooled."""
    by_setting: dict[Setting, list[Run]] = {}
    for run in runs:
        by_setting.setdefault(run.setting, []).append(run)
    pooled = [pool(same) for same in by_setting.values()]
    return min(pooled, key=lambda run: median(run.seconds))


def pool(runs: list[Run]) -> Run:
    """The runs of one setting as one. The time for compiling is that of the first, whose cache was empty."""
    seconds = []
    for run in runs:
        seconds += run.seconds
    return replace(runs[0], seconds=seconds, peak_bytes=max(run.peak_bytes for run in runs))


def eager(runs: list[Run]) -> list[Run]:
    return [run for run in runs if not run.setting.compiled]


def compiled(runs: list[Run]) -> list[Run]:
    return [run for run in runs if run.setting.compiled]


def figures(runs: list[Run], peer_seconds: float) -> Result | None:
    """Those of the fastest setting among `runs`, if there are any."""
    if not runs:
        return None
    run = fastest(runs)
    return {
        "seconds": median(run.seconds),
        "seconds_range": [min(run.seconds), max(run.seconds)],
        "speedup": peer_seconds / median(run.seconds),
        "compile_seconds": run.compile_seconds,
        "peak_memory_mib": run.peak_bytes / MIB,
    }


def listing(side: str, runs: list[Run]) -> list[Result]:
    return [
        {"side": side, "setting": str(run.setting), "seconds": run.seconds, "peak_memory_mib": run.peak_bytes / MIB}
        for run in runs
    ]


def summarize(
    script: str, shape: Shape, lengths: Lengths, ours: list[Run], peers: list[Run], lean: list[Run], matmul_rate: float
) -> Result:
    """The top-level figures are those of each side's fastest setting, compiled or not."""
    our = fastest(ours)
    peer = fastest(peers)
    tokens = fastest(eager(ours)).tokens  # those of compiled code are not counted
    peer_tokens = fastest(eager(peers)).tokens
    seconds = median(our.seconds)
    peer_seconds = median(peer.seconds)
    useful = arithmetic.useful_flops(script, shape, lengths)
    return {
        "speedup": peer_seconds / seconds,
        "eager": figures(eager(ours), peer_seconds),
        "compiled": figures(compiled(ours), peer_seconds),
        "peer_eager": figures(eager(peers), peer_seconds),
        "peer_compiled": figures(compiled(peers), peer_seconds),
        "seconds": seconds,
        "peer_seconds": peer_seconds,
        "seconds_range": [min(our.seconds), max(our.seconds)],
        "peer_seconds_range": [min(peer.seconds), max(peer.seconds)],
        "peak_memory_mib": our.peak_bytes / MIB,
        "peer_peak_memory_mib": peer.peak_bytes / MIB,
        "peer_lowest_peak_memory_mib": min(run.peak_bytes for run in peers + lean) / MIB,
        "tokens_needed": arithmetic.needed_tokens(script, lengths).total,
        "tokens": tokens.total,
        "peer_tokens": peer_tokens.total,
        "padding_share": arithmetic.padding_share(script, lengths, tokens),
        "useful_flops_per_second": useful / seconds,
        "matmul_flops_per_second": matmul_rate,
        "matmul_share": useful / seconds / matmul_rate,
        "peer_matmul_share": useful / peer_seconds / matmul_rate,
        "flop_ratio_1b": arithmetic.gpu_flop_ratio(script, SHAPES["pythia-1b"], lengths, tokens, peer_tokens),
        "peer": f"TRL {peer_version(script)}",
        "setting": str(our.setting),
        "peer_setting": str(peer.setting),
        "runs": listing("ours", ours) + listing("peer", peers) + listing("peer, memory only", lean),
    }


def cell(form: str, result: Result) -> str:
    """A dash if the format string reads from a part of the result that was not measured."""
    for _, field, _, _ in Formatter().parse(form):
        if field:
            key, _, _ = field.partition("[")
            if result[key] is None:
                return "–"
    return form.format(**result)


def table(columns: dict[str, str], results: dict[str, Result]) -> str:
    """A row for each script. `columns` maps a heading to a format string over a result's keys."""
    rows = []
    for script, result in results.items():
        cells = [cell(form, result) for form in columns.values()]
        rows.append([script, *cells])
    return markdown_table(["Script", *columns], rows) + "\n"


def spread(mode: str) -> str:
    """The format string for median [least, most]."""
    return "{MODE[seconds]:.2f} [{MODE[seconds_range][0]:.2f}, {MODE[seconds_range][1]:.2f}]".replace("MODE", mode)


def markdown(results: dict[str, Result], machine: str) -> str:
    time = {
        "Batch": "{batch_size}",
        "Ours, s": spread("eager"),
        "Ours compiled, s": spread("compiled"),
        "TRL, s": spread("peer_eager"),
        "TRL compiled, s": spread("peer_compiled"),
        "Speed-up over TRL's best": "**{eager[speedup]:.2f}×**",
        "with `--torch_compile`": "**{compiled[speedup]:.2f}×**",
        "FLOP ratio at 1B": "{flop_ratio_1b:.2f}×",
    }
    cost = {
        "Our compiling, s": "{compiled[compile_seconds]:.0f}",
        "TRL's compiling, s": "{peer_compiled[compile_seconds]:.0f}",
        "Our peak, MiB": "{eager[peak_memory_mib]:,.0f}",
        "Ours compiled, MiB": "{compiled[peak_memory_mib]:,.0f}",
        "TRL's lowest peak, MiB": "{peer_lowest_peak_memory_mib:,.0f}",
    }
    work = {
        "Tokens needed": "{tokens_needed:,.0f}",
        "Our tokens": "{tokens:,.0f}",
        "TRL's tokens": "{peer_tokens:,.0f}",
        "Matmul rate, FLOP/s": "{matmul_flops_per_second:.3g}",
        "Our share of it": "{matmul_share:.0%}",
        "TRL's share": "{peer_matmul_share:.0%}",
        "Our setting": "{setting}",
        "TRL's setting": "{peer_setting}",
    }
    caveat = (
        "On a CPU, TRL applies its vocabulary head at every position, and a small model's head is a large share of its"
        " work, so CPU speed-ups overstate the lead on a GPU. The FLOP ratio is counted, not timed: it is for"
        " Pythia-1B's shape, with TRL's head as it runs on a GPU.\n"
    )
    return "\n".join([f"{machine}\n", table(time, results), caveat, table(cost, results), table(work, results)])


def plot(results: dict[str, Result], path: Path) -> None:
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    panels = {
        "Speed-up over TRL (×)": {"measured": "speedup", "FLOP ratio at 1B (counted)": "flop_ratio_1b"},
        "Peak memory (MiB)": {"ours": "peak_memory_mib", "TRL's lowest": "peer_lowest_peak_memory_mib"},
    }
    for axes, (title, series) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for offset, (label, key) in zip((-0.2, 0.2), series.items(), strict=True):
            values = [result[key] for result in results.values()]
            bars = axes.bar([i + offset for i in range(len(results))], values, 0.4, label=label)
            axes.bar_label(bars, fmt="%.0f" if key.endswith("mib") else "%.1f", fontsize=8)
        axes.set_xticks(range(len(results)), list(results), fontsize=9)
        axes.set_title(title)
        axes.margins(y=0.25)
        axes.legend(ncols=2, loc="upper left")
    figure.savefig(path, dpi=130)


def write(results: dict[str, Result], machine: str, out: Path) -> None:
    (out / "speed.json").write_text(json.dumps(results, indent=2) + "\n")
    (out / "speed.md").write_text(markdown(results, machine), encoding="utf-8")
    plot(results, out / "speed.png")
