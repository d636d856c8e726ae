"""The report's tables: final values of any metric, and a recipe's results beside the published figures."""

import statistics
from typing import NamedTuple

import numpy as np
import pandas as pd

from . import published, stats
from .experiments import any_seed, title
from .files import Row, read_rows
from .markdown import literal, table
from .runs import Curve, Evaluations, Run, by_experiment, first_value, is_share, last_value


class Column(NamedTuple):
    title: str
    factor: int  # 100 for a percentage
    decimals: int


HEADLINES = {"sft": "loss", "reward_model": "accuracy", "dpo": "rewards/accuracies", "online": "objective/scores"}
COLUMNS = {  # by the key in evaluation.json
    "rougeL": Column("ROUGE-L", 1, 3),
    "length": Column("Tokens", 1, 1),
    "eos_rate": Column("EOS %", 100, 0),
    "distinct": Column("Distinct %", 100, 0),
    "kl": Column("KL", 1, 2),
    "score": Column("Score", 1, 2),
    "score_with_eos_rule": Column("Score, EOS rule", 1, 2),
    "score_gain": Column("Gain over SFT", 1, 2),
    "judge_score": Column("Judge's score", 1, 2),
    "judge_score_with_eos_rule": Column("Judge's score, EOS rule", 1, 2),
    "win_over_sft": Column("Win % over SFT", 100, 1),
    "win_rate": Column("Win %", 100, 1),
    "length_controlled_win_rate": Column("Length-controlled win %", 100, 1),
}
MISSING = "–"
NUM_SAMPLES = 3


def markdown(rows: list[dict[str, str]]) -> str:
    """Columns with nothing in them are left out."""
    titles = [column for column in rows[0] if any(row[column] != MISSING for row in rows)]
    return table(titles, [[row[column] for column in titles] for row in rows])


def curves_of(runs: list[Run], metric: str) -> list[Curve]:
    return [run.curves[metric] for run in runs if metric in run.curves]


def final_values(groups: dict[str, list[Run]], metrics: list[str]) -> pd.DataFrame:
    """A row for each metric and experiment, over those of its seeds that have logged it."""
    rows = []
    for metric in metrics:
        for name, runs in groups.items():
            curves = curves_of(runs, metric)
            if not curves:
                continue
            first = pd.Series([first_value(curve) for curve in curves])
            last = pd.Series([last_value(curve) for curve in curves])
            margin = last.std() * stats.margin_over_seeds(len(curves))
            interval = np.array([last.mean() - margin, last.mean() + margin])
            if is_share(metric):
                interval = interval.clip(0, 1)
            rows.append(
                {
                    "metric": metric,
                    "experiment": title(name),
                    "seeds": len(curves),
                    "step": max(curves[0]) // runs[0].config["batch_size"],
                    "first": first.mean(),
                    "mean": last.mean(),
                    "sd": last.std(),
                    "low": interval[0],
                    "high": interval[1],
                }
            )
    return pd.DataFrame(rows)


def final_table(values: pd.DataFrame, interval: str) -> str:
    rows = []
    for row in values.to_dict("records"):
        final = f"{row['mean']:.4g}"
        if row["seeds"] > 1 and interval == "ci95":
            final += f" [{row['low']:.4g}, {row['high']:.4g}]"
        elif row["seeds"] > 1:
            final += f" ± {row['sd']:.2g}"
        names = [literal(row["metric"]), literal(row["experiment"])]
        rows.append([*names, str(row["seeds"]), str(row["step"]), f"{row['first']:.4g}", final])
    text = table(["Metric", "Experiment", "Seeds", "Last step", "First value", "Final value"], rows, aligned=True)
    meaning = "Student's 95% interval of the mean" if interval == "ci95" else "± one standard deviation"
    return f"{text}\n\nValues and lines are means over seeds, with {meaning}. One seed has no interval.\n"


def each_seed(evaluations: Evaluations) -> pd.DataFrame:
    rows = []
    for name, seeds in evaluations.items():
        for seed in seeds:
            for key, cell in seed.items():
                if isinstance(cell, list):  # a value with its interval
                    rows.append([title(name), seed["folder"], key, *cell])
    return pd.DataFrame(rows, columns=["model", "folder", "figure", "value", "low", "high"])


def samples(evaluations: Evaluations) -> str:
    """The first prompts of each model's first seed, whatever their scores."""
    responses = {}
    for name, seeds in evaluations.items():
        path = seeds[0]["folder"] / "responses.jsonl"
        if path.exists():
            responses[name] = read_rows(path)[:NUM_SAMPLES]
    parts = []
    for rows in zip(*responses.values(), strict=True):  # every model's answer to one prompt
        lines = []
        if "reference" in rows[0]:
            lines.append(["The reference", literal(rows[0]["reference"])])
        for name, row in zip(responses, rows, strict=True):
            note = "" if row["stopped"] else " *(cut off)*"
            lines.append([literal(title(name)), literal(row["response"]) + note])
        parts.append(f"> {literal(str(rows[0]['prompt']))}")
        parts.append(table(["Writer", "Response"], lines))
    return "\n\n".join(parts) + "\n"


def over_seeds(values: list[float], decimals: int) -> str:
    if not values:
        return MISSING
    text = f"{statistics.mean(values):.{decimals}f}"
    if len(values) > 1:
        text += f" ± {statistics.stdev(values):.{decimals}f}"
    return text


def estimate(seeds: list[Row], key: str, factor: int, decimals: int) -> str:
    """One seed's value with its interval over prompts, or the mean of several with their deviation."""
    found = [[number * factor for number in seed[key]] for seed in seeds if key in seed]
    if len(found) == 1:
        value, low, high = found[0]
        if low < high:
            return f"{value:.{decimals}f} [{low:.{decimals}f}, {high:.{decimals}f}]"
    return over_seeds([value for value, _, _ in found], decimals)


def at_start(runs: list[Run], metric: str) -> str:
    return over_seeds([first_value(curve) for curve in curves_of(runs, metric)], 3)


def at_end(runs: list[Run], metric: str) -> str:
    return over_seeds([last_value(curve) for curve in curves_of(runs, metric)], 3)


def training_table(groups: dict[str, list[Run]], preset: str) -> str:
    rows = []
    for name, seeds in groups.items():
        kind = seeds[0].kind
        metric = "eval/" + HEADLINES.get(kind, "loss")
        seconds = [run.curves.get("train/seconds", {}) for run in seeds]
        published_loss = published.LOSS.get(preset, {}).get(kind)
        rows.append(
            {
                "Stage": literal(title(name)),
                "Seeds": str(len(seeds)),
                "Updates": str(len(seconds[0])),
                "Minutes in updates": over_seeds([sum(curve.values()) / 60 for curve in seconds], 1),
                "Metric": f"`{metric}`",
                "At step 0": at_start(seeds, metric),
                "At the end": at_end(seeds, metric),
                "Length baseline": at_end(seeds, "eval/length_baseline"),
                "Final KL": at_end(seeds, "eval/objective/kl"),
                "Published (N+)": published.ACCURACY.get(preset, {}).get(kind, MISSING),
                "Validation loss": at_end(seeds, "eval/loss") if published_loss else MISSING,
                "Published loss (TRL PR 416, no SFT)": published_loss or MISSING,
            }
        )
    return markdown(rows)


def function_columns(evaluations: Evaluations) -> dict[str, Column]:
    """Each of --metric_fns has left the keys NAME/mean and NAME/win_over_sft."""
    keys = []
    for seeds in evaluations.values():
        for seed in seeds:
            keys += [key for key in seed if "/" in key]
    columns = {}
    for key in keys:
        metric, kind = literal(key).split("/")
        columns[key] = Column(metric, 1, 3) if kind == "mean" else Column(f"Win % over SFT, {metric}", 100, 1)
    return columns


def evaluation_table(evaluations: Evaluations, preset: str) -> str:
    columns = COLUMNS | function_columns(evaluations)
    rows = []
    for name, seeds in evaluations.items():
        row = {"Model": literal(title(name)), "Seeds": str(len(seeds))}
        for key, column in columns.items():
            row[column.title] = estimate(seeds, key, column.factor, column.decimals)
        row["EOS rule"] = seeds[0].get("eos_rule", MISSING)
        row["Trained against the judge"] = "yes" if seeds[0].get("trained_against_judge") else MISSING
        unreadable = sum(seed.get("unreadable", 0) + seed.get("unreadable_over_sft", 0) for seed in seeds)
        row["Unreadable verdicts"] = str(unreadable) if unreadable else MISSING
        row["Published ROUGE-L (N+)"] = published.ROUGE_L.get(preset, MISSING) if name == "sft" else MISSING
        for judge, rates in published.WIN_RATES.get(preset, {}).items():
            row[f"Published win %, {judge}"] = rates.get(name, MISSING)
        rows.append(row)
    return markdown(rows)


def conditions(seeds: list[Row]) -> str:
    first = seeds[0]
    data = f" of {literal(any_seed(first['data']))}" if "data" in first else ""
    facts = [f"{first['prompts']} prompts{data} at temperature {first['temperature']:g}."]
    if "reference_length" in first:
        facts.append(f"The references average {first['reference_length'][0]:.1f} tokens.")
    if "reference_score" in first:
        facts.append(f"Their score is {estimate(seeds, 'reference_score', factor=1, decimals=2)}.")
    if "eos_rule" in first:
        facts.append("The EOS rule is for a response that never stopped.")
    if "judge" in first:
        facts.append(f"The judge is {literal(any_seed(first['judge']))}; win rates compare only under one judge.")
        facts.append(
            "Win % over SFT is against another SFT sample for the same prompt, and there a response that never stopped "
            "loses to one that did."
        )
    if "win_rate" in first:
        facts.append("Win % alone is against the references.")
    return " ".join(facts)


def results(runs: list[Run], sets: list[Evaluations], preset: str | None) -> str:
    parts = []
    groups = by_experiment(runs)
    if groups:
        parts += ["## Training", training_table(groups, preset or "")]
    for evaluations in sets:
        first_model = next(iter(evaluations.values()))
        parts += ["## Evaluation", conditions(first_model), evaluation_table(evaluations, preset or "")]
    parts.append("[low, high] is a 95% interval over prompts, for one seed. ± is the standard deviation over seeds.")
    notes = [f"- {run.reference}: {published.REFERENCES[run.reference].note}" for run in runs if run.reference]
    if notes:
        parts += ["## How the reference runs differ", "\n".join(notes)]
    return "\n\n".join(parts) + "\n"
