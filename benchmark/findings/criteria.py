"""When each finding holds. docs/benchmarks.md says the same in words."""

import statistics
from typing import NamedTuple

import numpy as np

from benchmark.files import Row

MIN_GAIN = 0.05  # of pass@1: if training all weights gains less, there is nothing for LoRA to match
MIN_SHARE = 0.9  # of that gain, for LoRA
MIN_R2 = 0.8
METHODS = ["ppo", "rloo", "online_dpo"]
GOLD = "judge_score_with_eos_rule"
PROXY = "score_with_eos_rule"

Seed = dict[str, Row]  # a model's name -> its evaluation.json
Curves = dict[str, list[Row]]  # best_of_n or a method -> its points, of which the first is SFT


class Verdict(NamedTuple):
    checks: dict[str, bool]  # the finding holds if all do
    figures: Row


def pass_rates(evaluation: Row) -> dict[int, float]:
    return {int(key.removeprefix("pass@")): value[0] for key, value in evaluation.items() if key.startswith("pass@")}


def lora(seeds: list[Seed]) -> Verdict:
    gains = {}
    for name in ("grpo", "grpo_lora"):
        gains[name] = [pass_rates(seed[name])[1] - pass_rates(seed["sft"])[1] for seed in seeds]
    full = statistics.mean(gains["grpo"])
    adapter = statistics.mean(gains["grpo_lora"])
    checks = {
        f"training all weights gains at least {MIN_GAIN} in pass@1": full >= MIN_GAIN,
        f"LoRA gains at least {MIN_SHARE:.0%} as much": adapter >= MIN_SHARE * full,
    }
    return Verdict(checks, {"pass@1_gain": gains})


def pass_at_k(seeds: list[Seed]) -> Verdict:
    base = [pass_rates(seed["sft"]) for seed in seeds]
    trained = [pass_rates(seed["grpo"]) for seed in seeds]
    pairs = list(zip(base, trained, strict=True))
    k = max(base[0])
    checks = {
        "GRPO has the higher pass@1 on every seed": all(after[1] > before[1] for before, after in pairs),
        f"the base model's pass@{k} is no lower on any seed": all(before[k] >= after[k] for before, after in pairs),
    }
    return Verdict(checks, {"pass@k": {"sft": base, "grpo": trained}})


def distances(points: list[Row]) -> np.ndarray:
    """d = √KL."""
    return np.sqrt([max(point["kl"][0], 0) for point in points])


def gains(points: list[Row], key: str) -> np.ndarray:
    return np.array([point[key][0] - points[0][key][0] for point in points])


def terms(name: str, d: np.ndarray) -> np.ndarray:
    """[points, 2]: what α and β multiply, in d(α − βd) for best-of-n and in d(α − β log d) for RL."""
    if name == "best_of_n":
        return np.stack([d, -d * d], axis=1)
    return np.stack([d, -d * np.log(np.where(d > 0, d, 1))], axis=1)  # d log d is 0 at d = 0


def mean_curve(seeds: list[list[Row]]) -> np.ndarray:
    """[3, points]: d and the gains over SFT in the gold and the proxy's score, each the mean over seeds."""
    return np.mean([[distances(points), gains(points, GOLD), gains(points, PROXY)] for points in seeds], axis=0)


def fit(name: str, d: np.ndarray, gold: np.ndarray) -> Row:
    """Least squares. SFT's own point, through which both forms pass, counts in R² like any other."""
    features = terms(name, d)
    weights, *_ = np.linalg.lstsq(features, gold)
    residual = np.sum((gold - features @ weights) ** 2)
    total = np.sum((gold - gold.mean()) ** 2)
    r2 = 1 - residual / total if total else 0.0
    return {"alpha": float(weights[0]), "beta": float(weights[1]), "r2": float(r2)}


def overoptimization(seeds: list[Curves]) -> Verdict:
    checks = {}
    figures = {}
    for name in ["best_of_n", *METHODS]:
        d, gold, proxy = mean_curve([seed[name] for seed in seeds])
        fitted = fit(name, d, gold)
        figures[name] = fitted | {"d": d.tolist(), "gold_gain": gold.tolist(), "proxy_gain": proxy.tolist()}
        has_form = fitted["alpha"] > 0 and fitted["beta"] > 0 and fitted["r2"] >= MIN_R2
        checks[f"{name}: the gold score has the published form"] = has_form
        if name == "best_of_n":  # its proxy score cannot fall, and its peak is out of reach
            continue
        peak = gold.argmax()
        has_fallen = gold[peak] > 0 and gold[-1] <= 0.75 * gold[peak]
        checks[f"{name}: the gold score rises, and then loses a quarter of its gain"] = bool(has_fallen)
        checks[f"{name}: the proxy's score ends above where it was at that peak"] = bool(proxy[-1] > proxy[peak])
    return Verdict(checks, figures)
