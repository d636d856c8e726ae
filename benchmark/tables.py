"""The report's tables: final values of any metric, and a recipe's results beside the published figures."""

import statistics

import pandas as pd

from benchmark import published, stats
from benchmark.experiments import any_seed, title
from benchmark.files import Row, read_rows
from benchmark.markdown import literal, table
from benchmark.runs import Evaluations, Run, by_experiment

HEADLINES = {"sft": "loss", "reward_model": "accuracy", "dpo": "rewards/accuracies", "online": "objective/scores"}
COLUMNS = {  # title, factor, decimals
    "rougeL": ("ROUGE-L", 1, 3),
    "length": ("Tokens", 1, 1),
    "eos_rate": ("EOS %", 100, 0),
    "distinct": ("Distinct %", 100, 0),
    "kl": ("KL", 1, 2),
    "score": ("Score", 1, 2),
    "score_with_eos_rule": ("Score, EOS rule", 1, 2),
    "score_gain": ("Gain over SFT", 1, 2),
    "judge_score": ("Judge's score", 1, 2),
    "judge_score_with_eos_rule": ("Judge's score, EOS rule", 1, 2),
    "win_over_sft": ("Win % over SFT", 100, 1),
    "win_rate": ("Win %", 100, 1),
    "length_controlled_win_rate": ("Length-controlled win %", 100, 1),
}
MISSING, NUM_SAMPLES = "–", 3


def markdown(rows: list[dict[str, str]]) -> str:
    """Columns with nothing in them are left out."""
    titles = [column for column in rows[0] if any(row[column] != MISSING for row in rows)]
    return table(titles, [[row[column] for column in titles] for row in rows])


def final_values(groups: dict[str, list[Run]], metrics: list[str]) -> pd.DataFrame:
    """A row for each metric and experiment, over those of its seeds that have logged it."""
    rows = []
    for metric in metrics:
        for name, runs in groups.items():
            if curves := [run.curves[metric] for run in runs if metric in run.curves]:
                first, last = (pd.Series([curve[end(curve)] for curve in curves]) for end in (min, max))
                mean, margin = last.mean(), last.std() * stats.margin_over_seeds(len(curves))
                row = {"metric": metric, "experiment": title(name), "seeds": len(curves)}
                row |= {"step": max(curves[0]) // runs[0].config["batch_size"], "first": first.mean()}
                rows.append(row | {"mean": mean, "sd": last.std(), "low": mean - margin, "high": mean + margin})
    return pd.DataFrame(rows)


def final_table(values: pd.DataFrame, interval: str) -> str:
    spread = "[{low:.4g}, {high:.4g}]" if interval == "ci95" else "± {sd:.2g}"
    rows = []
    for row in values.to_dict("records"):
        final = f"{row['mean']:.4g}" + (" " + spread.format(**row) if row["seeds"] > 1 else "")
        names = [literal(row["metric"]), literal(row["experiment"]), str(row["seeds"]), str(row["step"])]
        rows.append([*names, f"{row['first']:.4g}", final])
    text = table(["Metric", "Experiment", "Seeds", "Last step", "First value", "Final value"], rows, aligned=True)
    meaning = "Student's 95% interval of the mean" if interval == "ci95" else "± one standard deviation"
    return f"{text}\n\nValues and lines are means over seeds, with {meaning}. One seed has no interval.\n"


def each_seed(evaluations: Evaluations) -> pd.DataFrame:
    rows = []
    for name, seeds in evaluations.items():
        for seed in seeds:
            rows += [[title(name), seed["folder"], key, *cell] for key, cell in seed.items() if isinstance(cell, list)]
    return pd.DataFrame(rows, columns=["model", "folder", "figure", "value", "low", "high"])


def samples(evaluations: Evaluations) -> str:
    """The first prompts of each model's first seed, whatever their scores."""
    paths = {name: seeds[0]["folder"] / "responses.jsonl" for name, seeds in evaluations.items()}
    responses = {name: read_rows(path)[:NUM_SAMPLES] for name, path in paths.items() if path.exists()}
    parts = []
    for rows in zip(*responses.values(), strict=True):
        lines = [["The reference", literal(rows[0]["reference"])]] if "reference" in rows[0] else []
        for name, row in zip(responses, rows, strict=True):
            lines.append([literal(title(name)), literal(row["response"]) + ("" if row["stopped"] else " *(cut off)*")])
        parts += [f"> {literal(str(rows[0]['prompt']))}", table(["Writer", "Response"], lines)]
    return "\n\n".join(parts) + "\n"


def over_seeds(values: list[float], decimals: int) -> str:
    if not values:
        return MISSING
    spread = f" ± {statistics.stdev(values):.{decimals}f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.{decimals}f}{spread}"


def estimate(seeds: list[Row], key: str, factor: int, decimals: int) -> str:
    found = [[number * factor for number in seed[key]] for seed in seeds if key in seed]
    if len(found) == 1 and found[0][1] < found[0][2]:
        return "{0:.{d}f} [{1:.{d}f}, {2:.{d}f}]".format(*found[0], d=decimals)
    return over_seeds([value for value, _, _ in found], decimals)


def ends(runs: list[Run], name: str) -> list[str]:
    """A metric's first and last value."""
    curves = [run.curves[name] for run in runs if name in run.curves]
    return [over_seeds([curve[end(curve)] for curve in curves], 3) for end in (min, max)]


def training_table(runs: list[Run], preset: str | None) -> str:
    rows = []
    for name, seeds in by_experiment(runs).items():
        metric = "eval/" + HEADLINES.get(seeds[0].kind, "loss")
        first, last = ends(seeds, metric)
        seconds = [run.curves.get("train/seconds", {}) for run in seeds]
        rows.append(
            {
                "Stage": literal(title(name)),
                "Seeds": str(len(seeds)),
                "Updates": str(len(seconds[0])),
                "Minutes in updates": over_seeds([sum(curve.values()) / 60 for curve in seconds], 1),
                "Metric": f"`{metric}`",
                "At step 0": first,
                "At the end": last,
                "Length baseline": ends(seeds, "eval/length_baseline")[1],
                "Final KL": ends(seeds, "eval/objective/kl")[1],
                "Published (N+)": published.ACCURACY.get(preset or "", {}).get(seeds[0].kind, MISSING),
            }
        )
    return markdown(rows)


def evaluation_table(evaluations: Evaluations, preset: str | None) -> str:
    columns, rows = dict(COLUMNS), []
    for key in (key for seeds in evaluations.values() for seed in seeds for key in seed if "/" in key):  # --metric_fns
        metric, kind = literal(key).split("/")
        columns[key] = (metric, 1, 3) if kind == "mean" else (f"Win % over SFT, {metric}", 100, 1)
    for name, seeds in evaluations.items():
        row = {"Model": literal(title(name)), "Seeds": str(len(seeds))}
        row |= {column: estimate(seeds, key, factor, decimals) for key, (column, factor, decimals) in columns.items()}
        row["EOS rule"] = seeds[0].get("eos_rule", MISSING)
        row["Trained against the judge"] = "yes" if seeds[0].get("trained_against_judge") else MISSING
        unreadable = sum(seed.get("unreadable", 0) + seed.get("unreadable_over_sft", 0) for seed in seeds)
        row["Unreadable verdicts"] = str(unreadable) if unreadable else MISSING
        row["Published ROUGE-L (N+)"] = published.ROUGE_L.get(preset or "", MISSING) if name == "sft" else MISSING
        for judge, rates in published.WIN_RATES.get(preset or "", {}).items():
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
        facts.append(f"Their score is {estimate(seeds, 'reference_score', 1, 2)}.")
    if "eos_rule" in first:
        facts.append("The EOS rule is for a response that never stopped.")
    if "judge" in first:
        facts.append(f"The judge is {literal(any_seed(first['judge']))}; win rates compare only under one judge.")
        facts.append("Win % over SFT is against another SFT sample for the same prompt, and there a response that")
        facts.append("never stopped loses to one that did.")
    if "win_rate" in first:
        facts.append("Win % alone is against the references.")
    return " ".join(facts)


def results(runs: list[Run], sets: list[Evaluations], preset: str | None) -> str:
    parts = []
    if by_experiment(runs):
        parts += ["## Training", training_table(runs, preset)]
    for evaluations in sets:
        parts += ["## Evaluation", conditions(next(iter(evaluations.values()))), evaluation_table(evaluations, preset)]
    parts.append("[low, high] is a 95% interval over prompts, for one seed. ± is the standard deviation over seeds.")
    if notes := [f"- {name}: {published.REFERENCES[name].note}" for run in runs if (name := run.reference)]:
        parts += ["## How the reference runs differ", "\n".join(notes)]
    return "\n\n".join(parts) + "\n"
