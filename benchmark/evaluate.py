"""Evaluate checkpoints beside the SFT model: ROUGE, length, EOS rate, KL, reward score and win rate.

    python -m benchmark.evaluate --sft_model_path runs/sft --checkpoints ppo runs/ppo dpo runs/dpo \\
        --reward_model_path runs/rm --dataset_name data/tldr/sft/validation.jsonl --output_dir runs/evaluation

Writes OUTPUT_DIR/NAME/{responses.jsonl,scores.jsonl,evaluation.json}. A second call repeats only what has changed.
"""

import functools
import hashlib
import json
import math
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch
import tyro
from rouge_score.rouge_scorer import RougeScorer
from tqdm import tqdm

from benchmark import stats
from benchmark.files import Row, read_rows, write_rows
from benchmark.judge import Judge
from benchmark.models import Policy, RewardModel, encode_prompt

ROUGES = ["rouge1", "rouge2", "rougeL"]
POSITIVE = ["max_samples", "max_prompt_length", "response_length", "kl_temperature", "batch_size", "judge_concurrency"]
SAMPLING = ["max_prompt_length", "response_length", "temperature", "kl_temperature", "batch_size", "dtype", "seed"]


@dataclass
class Args:
    sft_model_path: str
    """the baseline and the KL's reference; it is evaluated too, under the name sft"""
    dataset_name: Path
    """JSON lines with a prompt and its reference completion, as benchmark.prepare writes them"""
    output_dir: Path
    """gets one folder for each model"""
    checkpoints: dict[str, str] = field(default_factory=dict)
    """pairs of a name and a model folder or hub id"""
    reward_model_path: str | None = None
    """gives the score, and judges unless another judge is named"""
    judge_reward_model_path: str | None = None
    """a second reward model as the judge, which the policies were not trained against"""
    judge_model: str | None = None
    """a model behind an OpenAI-compatible endpoint as the judge; the key is $OPENAI_API_KEY"""
    judge_base_url: str | None = None
    """that endpoint; by default $OPENAI_BASE_URL, or OpenAI's own"""
    judge_task: Literal["summary", "chat"] = "summary"
    """which question that judge is asked"""
    judge_concurrency: int = 8
    """requests in flight"""
    max_samples: int = 1000
    """evaluate the file's first rows"""
    max_prompt_length: int = 512
    """longer prompts lose their start"""
    response_length: int = 128
    """the most tokens to generate"""
    temperature: float = 0.0
    """of the responses that are scored and judged; 0 is greedy"""
    kl_temperature: float = 0.7
    """the KL is between the two models at this temperature, on responses sampled at it"""
    batch_size: int = 32
    """prompts generated at once"""
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """of every model"""
    seed: int = 0
    """of the sampling"""


def check(args: Args) -> None:
    for name in POSITIVE:
        if getattr(args, name) <= 0:
            sys.exit(f"error: --{name} must be positive")
    if args.temperature < 0:
        sys.exit("error: --temperature must not be negative")
    if args.judge_model and args.judge_reward_model_path:
        sys.exit("error: --judge_model and --judge_reward_model_path name two judges; give one")
    if args.judge_base_url and not args.judge_model:
        sys.exit("error: --judge_base_url needs --judge_model")
    for name in args.checkpoints:
        if name == "sft" or not re.fullmatch(r"\w[\w.-]*", name):
            sys.exit(f"error: --checkpoints takes NAME PATH pairs, and {name!r} cannot be a name")


def read_examples(args: Args) -> list[Row]:
    try:
        rows = read_rows(args.dataset_name)[: args.max_samples]
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot read --dataset_name {args.dataset_name} as JSON lines: {error}")
    if not rows:
        sys.exit(f"error: --dataset_name {args.dataset_name} is empty")
    examples = []
    for index, row in enumerate(rows):
        if not row.get("prompt") or not row.get("completion"):
            sys.exit(f"error: row {index} of {args.dataset_name} needs a prompt and a completion; it has {list(row)}")
        reference = row["completion"] if isinstance(row["completion"], str) else row["completion"][-1]["content"]
        examples.append({"prompt": row["prompt"], "reference": reference})
    return examples


def version(path: str | None) -> list[Any]:
    """Tells a retrained model from the one that was in its folder before."""
    return [path, sorted(file.stat().st_mtime_ns for file in Path(path).glob("*.safetensors"))] if path else []


def cached(path: Path, inputs: list[Any], compute: Callable[[], list[Row]]) -> list[Row]:
    """The rows that `compute` last gave for the same inputs."""
    digest = hashlib.sha256(json.dumps(inputs).encode()).hexdigest()
    if not path.exists() or read_rows(path)[0]["inputs"] != digest:
        write_rows(path, [{**row, "inputs": digest} for row in compute()])
    return read_rows(path)


def respond(args: Args, policy: Policy, sft: Policy, examples: list[Row]) -> list[Row]:
    tokenizer, config = policy.tokenizer, policy.model.config
    if config.vocab_size != sft.model.config.vocab_size or not (
        (ours := tokenizer.get_vocab().items()) <= (theirs := sft.tokenizer.get_vocab().items()) or theirs <= ours
    ):
        sys.exit(f"error: {config.name_or_path} has another vocabulary than --sft_model_path, so there is no KL")
    prompts = [encode_prompt(tokenizer, example["prompt"], args.max_prompt_length) for example in examples]
    if max(map(len, prompts)) + args.response_length > getattr(config, "max_position_embeddings", math.inf):
        sys.exit(f"error: --max_prompt_length and --response_length exceed the context of {config.name_or_path}")
    order = sorted(range(len(prompts)), key=lambda i: -len(prompts[i]))  # little padding

    @functools.cache
    def sample(temperature: float) -> dict[int, list[int]]:
        responses: list[list[int]] = []
        for start in tqdm(range(0, len(order), args.batch_size), "generating", disable=None):
            torch.manual_seed(args.seed + start)  # every model gets the same draws
            batch = [prompts[i] for i in order[start : start + args.batch_size]]
            responses += policy.generate(batch, args.response_length, temperature)
        return dict(zip(order, responses, strict=True))

    rows = []
    for i, example in enumerate(examples):
        ids = sample(args.temperature)[i]
        stopped = ids[-1] in policy.stop_ids
        ids = ids[: len(ids) - stopped]
        kl = 0.0 if policy is sft else policy.kl(sft, prompts[i], sample(args.kl_temperature)[i], args.kl_temperature)
        rows.append(
            {
                **example,
                "response": tokenizer.decode(ids, skip_special_tokens=True),
                "length": len(ids),
                "reference_length": len(tokenizer.encode(example["reference"], add_special_tokens=False)),
                "stopped": stopped,
                "kl": kl,
            }
        )
    return rows


def win_rates(rows: list[Row], verdicts: list[list[float | None]]) -> Row:
    """A prompt counts only if all its verdicts are readable: one order alone would carry the judge's position bias."""
    wins, log_ratios = [], []
    for row, both in zip(rows, verdicts, strict=True):
        readable = [verdict for verdict in both if verdict is not None]
        if len(readable) == len(both):
            wins.append(sum(readable) / len(readable))
            log_ratios.append(math.log(max(row["length"], 1) / max(row["reference_length"], 1)))
    result: Row = {"judged": len(wins), "unreadable": sum(both.count(None) for both in verdicts)}
    if wins:
        result["win_rate"] = stats.proportion(sum(wins) / len(wins), len(wins))
        result["length_controlled_win_rate"] = stats.length_controlled(wins, log_ratios)
    return result


def text_metrics(rows: list[Row]) -> Row:
    scorer = RougeScorer(ROUGES)
    rouges = [scorer.score(row["reference"], row["response"]) for row in rows]
    return {
        "prompts": len(rows),
        **{name: stats.mean([rouge[name].fmeasure for rouge in rouges]) for name in ROUGES},
        **{name: stats.mean([row[name] for row in rows]) for name in ("length", "reference_length", "kl")},
        "eos_rate": stats.proportion(sum(row["stopped"] for row in rows) / len(rows), len(rows)),
    }


class Evaluator:
    """Loads a model only when a result that needs it is not on disk yet."""

    def __init__(self, args: Args) -> None:
        self.args, self.examples = args, read_examples(args)
        self.sft = functools.cache(lambda: Policy(args.sft_model_path, args.dtype))
        self.reward_model = functools.cache(lambda path: RewardModel(path, args.dtype, args.sft_model_path))
        self.judge = None
        if args.judge_model:
            cache = args.output_dir / "verdicts.jsonl"
            self.judge = Judge(args.judge_model, args.judge_base_url, args.judge_task, cache, args.judge_concurrency)

    def responses(self, name: str, path: str) -> list[Row]:
        args = self.args
        return cached(
            args.output_dir / name / "responses.jsonl",
            [self.examples, version(path), version(args.sft_model_path), [getattr(args, key) for key in SAMPLING]],
            lambda: respond(args, self.sft() if name == "sft" else Policy(path, args.dtype), self.sft(), self.examples),
        )

    def scores(self, file: str, path: str, rows: list[Row], column: str) -> list[float]:
        args, texts = self.args, [(row["prompt"], row[column]) for row in rows]
        scored = cached(
            args.output_dir / file,
            [texts, version(path), args.max_prompt_length, args.dtype],
            lambda: [{"score": self.reward_model(path).score(*text, args.max_prompt_length)} for text in texts],
        )
        if not all(math.isfinite(row["score"]) for row in scored):
            sys.exit(f"error: {path} gave a score that is not finite; try another --dtype")
        return [row["score"] for row in scored]

    def evaluate(self, name: str, path: str) -> Row:
        args, rows = self.args, self.responses(name, path)
        result = {"name": name, "model": path, "temperature": args.temperature, **text_metrics(rows)}
        if reward := args.reward_model_path:
            references = self.scores("reference_scores.jsonl", reward, rows, "reference")
            scores = self.scores(f"{name}/scores.jsonl", reward, rows, "response")
            baseline = self.scores("sft/scores.jsonl", reward, self.responses("sft", args.sft_model_path), "response")
            result["score"], result["reference_score"] = stats.mean(scores), stats.mean(references)
            result["score_gain"] = stats.mean([a - b for a, b in zip(scores, baseline, strict=True)])
        if second := args.judge_reward_model_path:
            references = self.scores("reference_judge_scores.jsonl", second, rows, "reference")
            scores = self.scores(f"{name}/judge_scores.jsonl", second, rows, "response")
        if self.judge:
            verdicts = self.judge.compare(*([row[key] for row in rows] for key in ("prompt", "response", "reference")))
            result |= {"judge": args.judge_model, **win_rates(rows, verdicts)}
        elif reward or second:
            verdicts = [[0.5 if a == b else float(a > b)] for a, b in zip(scores, references, strict=True)]
            result |= {"judge": second or "the reward model that gives the score", **win_rates(rows, verdicts)}
        return result


def main(args: Args) -> None:
    check(args)
    evaluator = Evaluator(args)
    for name, path in {"sft": args.sft_model_path, **args.checkpoints}.items():
        result = evaluator.evaluate(name, path)
        write_rows(args.output_dir / name / "evaluation.json", [result])
        print(f"{name}:")
        for key, value in list(result.items())[1:]:
            shown = "{:.3f} [{:.3f}, {:.3f}]".format(*value) if isinstance(value, stats.Estimate) else value
            print(f"  {key:28}{shown}")


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__, use_underscores=True))
