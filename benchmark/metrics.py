"""From responses, scores and verdicts to the figures of an evaluation."""

import math
from typing import NamedTuple

import numpy as np
from rouge_score.rouge_scorer import RougeScorer

from . import stats
from .files import Row

ROUGES = ["rouge1", "rouge2", "rougeL"]
Verdicts = list[list[float | None]]  # for each prompt, one or more of: 1 for a win, 0.5, 0, or None if unreadable


def text_metrics(rows: list[Row]) -> Row:
    result: Row = {"prompts": len(rows)}
    if "reference" in rows[0]:
        scorer = RougeScorer(ROUGES)
        rouges = [scorer.score(row["reference"], row["response"]) for row in rows]
        for name in ROUGES:
            result[name] = stats.mean_share([rouge[name].fmeasure for rouge in rouges])
    for name in ("length", "reference_length", "kl"):
        if name in rows[0]:
            result[name] = stats.mean([row[name] for row in rows])
    result["eos_rate"] = stats.rate([row["stopped"] for row in rows])
    distinct = len({row["response"] for row in rows}) / len(rows)
    result["distinct"] = stats.Estimate(distinct, distinct, distinct)  # no mean over prompts, so it has no interval
    return result


class EosRule(NamedTuple):
    """The scripts' rule for a response that never stopped. With neither value, it ranks last."""

    score: float | None = None
    penalty: float | None = None

    def __str__(self) -> str:
        if self.penalty is not None:
            return f"loses {self.penalty:g}"
        if self.score is not None:
            return f"scores {self.score:g}"
        return "ranks last"

    def apply(self, scores: list[float], rows: list[Row]) -> list[float]:
        values = np.array(scores)
        stopped = np.array([row["stopped"] for row in rows])
        if self.penalty is not None:
            if_cut_off = values - self.penalty
        elif self.score is not None:
            if_cut_off = np.full(len(values), self.score)
        else:
            lowest_stopped = values[stopped].min(initial=math.inf)
            if_cut_off = np.minimum(values, lowest_stopped)
        return np.where(stopped, values, if_cut_off).tolist()


def rule_of(training: Row) -> EosRule | None:
    """From a run's args.json, if it sampled. Only a reward model ranks last by default, and only since format 2."""
    if "missing_eos_score" not in training:
        return None
    if training["missing_eos_score"] is not None or training["missing_eos_penalty"] is not None:
        return EosRule(training["missing_eos_score"], training["missing_eos_penalty"])
    if training["reward_model_path"] and training.get("format_version", 1) > 1:
        return EosRule()
    return EosRule(penalty=0)


def powers_of_two(limit: int) -> list[int]:
    """1, 2, 4 and so on below the limit, and then the limit."""
    return [2**power for power in range((limit - 1).bit_length())] + [limit]


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold one that passed (arXiv 2107.03374)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def best_of_n(scores: list[float], values: list[float], n: int) -> float:
    """The value of the sample with the highest score among n, as a mean over all subsets of n samples."""
    ranked = sorted(range(len(scores)), key=lambda index: scores[index])
    subsets = math.comb(len(scores), n)
    # A sample is the best in those subsets whose other n − 1 members all rank below it.
    return sum(math.comb(below, n - 1) / subsets * values[index] for below, index in enumerate(ranked))


def by_score(ours: list[float], theirs: list[float]) -> Verdicts:
    return [[stats.win(a, b)] for a, b in zip(ours, theirs, strict=True)]


def outcomes(verdicts: Verdicts) -> dict[int, float]:
    """The mean verdict, by the prompt's index. A prompt counts only if all its verdicts are readable: one order alone
    would carry the judge's position bias."""
    wins = {}
    for index, own in enumerate(verdicts):
        readable = [verdict for verdict in own if verdict is not None]
        if len(readable) == len(own):
            wins[index] = sum(readable) / len(readable)
    return wins


def count_unreadable(verdicts: Verdicts) -> int:
    return sum(own.count(None) for own in verdicts)


def log_length_ratio(row: Row) -> float:
    return math.log(max(row["length"], 1) / max(row["reference_length"], 1))


def win_rates(rows: list[Row], verdicts: Verdicts) -> Row:
    """Against the references."""
    wins = outcomes(verdicts)
    result: Row = {"judged": len(wins), "unreadable": count_unreadable(verdicts)}
    if wins:
        log_ratios = [log_length_ratio(rows[index]) for index in wins]
        result["win_rate"] = stats.rate(list(wins.values()))
        result["length_controlled_win_rate"] = stats.length_controlled(list(wins.values()), log_ratios)
    return result


def with_eos_rule(win: float, stopped: bool, sft_stopped: bool) -> float:
    """A response that never stopped loses to one that did, and ties with one that did not."""
    if stopped and sft_stopped:
        return win
    if stopped:
        return 1.0
    if sft_stopped:
        return 0.0
    return 0.5


def wins_over_sft(rows: list[Row], sft_rows: list[Row], verdicts: Verdicts) -> Row:
    wins = outcomes(verdicts)
    result: Row = {"unreadable_over_sft": count_unreadable(verdicts)}
    if wins:
        ruled = [with_eos_rule(win, rows[index]["stopped"], sft_rows[index]["stopped"]) for index, win in wins.items()]
        result["win_over_sft"] = stats.rate(ruled)
        result["win_over_sft_without_eos_rule"] = stats.rate(list(wins.values()))
    return result
