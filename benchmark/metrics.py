"""From responses, scores and verdicts to the figures of an evaluation."""

import math
from typing import NamedTuple

import numpy as np
from rouge_score.rouge_scorer import RougeScorer

from benchmark import stats
from benchmark.files import Row

ROUGES = ["rouge1", "rouge2", "rougeL"]
Verdicts = list[list[float | None]]  # for each prompt, one or more of: 1 for a win, 0.5, 0, or None if unreadable


def text_metrics(rows: list[Row]) -> Row:
    scorer, distinct = RougeScorer(ROUGES), len({row["response"] for row in rows}) / len(rows)
    rouges = [scorer.score(row["reference"], row["response"]) for row in rows if "reference" in row]
    columns = [name for name in ("length", "reference_length", "kl") if name in rows[0]]
    return {
        "prompts": len(rows),
        **{name: stats.mean([rouge[name].fmeasure for rouge in rouges]) for name in ROUGES if rouges},
        **{name: stats.mean([row[name] for row in rows]) for name in columns},
        "eos_rate": stats.rate([row["stopped"] for row in rows]),
        "distinct": stats.Estimate(distinct, distinct, distinct),  # no mean over prompts, so it has no interval
    }


class EosRule(NamedTuple):
    """The scripts' rule for a response that never stopped. With neither value, it ranks last."""

    score: float | None = None
    penalty: float | None = None

    def __str__(self) -> str:
        if self.penalty is not None:
            return f"loses {self.penalty:g}"
        return "ranks last" if self.score is None else f"scores {self.score:g}"

    def apply(self, scores: list[float], rows: list[Row]) -> list[float]:
        values, stopped = np.array(scores), np.array([row["stopped"] for row in rows])
        if self.penalty is not None:
            return np.where(stopped, values, values - self.penalty).tolist()
        lowest = np.minimum(values, values[stopped].min(initial=math.inf))
        return np.where(stopped, values, lowest if self.score is None else self.score).tolist()


def rule_of(training: Row) -> EosRule | None:
    """From a run's args.json, if it sampled. Only a reward model ranks last by default, and only since format 2."""
    if "missing_eos_score" not in training:
        return None
    rule = EosRule(training["missing_eos_score"], training["missing_eos_penalty"])
    ranks = training["reward_model_path"] and training.get("format_version", 1) > 1
    return rule if ranks or rule != EosRule() else EosRule(penalty=0)


def by_score(ours: list[float], theirs: list[float]) -> Verdicts:
    return [[stats.win(a, b)] for a, b in zip(ours, theirs, strict=True)]


def outcomes(verdicts: Verdicts) -> dict[int, float]:
    """A prompt counts only if all its verdicts are readable: one order alone would carry the judge's position bias."""
    readable = [[verdict for verdict in both if verdict is not None] for both in verdicts]
    return {i: sum(both) / len(both) for i, both in enumerate(readable) if len(both) == len(verdicts[i])}


def win_rates(rows: list[Row], verdicts: Verdicts) -> Row:
    """Against the references."""
    wins = outcomes(verdicts)
    result: Row = {"judged": len(wins), "unreadable": sum(both.count(None) for both in verdicts)}
    if wins:
        log_ratios = [math.log(max(rows[i]["length"], 1) / max(rows[i]["reference_length"], 1)) for i in wins]
        result["win_rate"] = stats.rate(list(wins.values()))
        result["length_controlled_win_rate"] = stats.length_controlled(list(wins.values()), log_ratios)
    return result


def wins_over_sft(rows: list[Row], sft_rows: list[Row], verdicts: Verdicts) -> Row:
    """With the EOS rule, a response that never stopped loses to one that did, and ties with one that did not."""
    wins = outcomes(verdicts)
    result: Row = {"unreadable_over_sft": sum(both.count(None) for both in verdicts)}
    if wins:
        stops = {i: (rows[i]["stopped"], sft_rows[i]["stopped"]) for i in wins}
        result["win_over_sft"] = stats.rate([wins[i] if all(stops[i]) else stats.win(*stops[i]) for i in wins])
        result["win_over_sft_without_eos_rule"] = stats.rate(list(wins.values()))
    return result
