"""Evaluate checkpoints beside the SFT model: ROUGE, length, EOS rate, KL, reward score and win rates.

    python -m benchmark.evaluate --sft_model_path runs/sft --checkpoints ppo runs/ppo dpo runs/dpo \\
        --reward_model_path runs/rm --dataset_name data/tldr/sft/validation.jsonl --output_dir runs/evaluation

Writes OUTPUT_DIR/NAME/{responses.jsonl,scores.jsonl,evaluation.json}. A second call repeats only what has changed.
"""

import functools
import hashlib
import itertools
import json
import math
import re
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import fsspec
import tyro

from benchmark import stats
from benchmark.experiments import settings_of
from benchmark.files import Row, read_rows, write_rows
from benchmark.judge import Judge
from benchmark.judge_fn import ScoreFunction
from benchmark.metrics import EosRule, Verdicts, by_score, rule_of, text_metrics, win_rates, wins_over_sft
from benchmark.models import Policy, RewardModel, encode_prompt, version
from benchmark.sampling import sample

POSITIVE = ["max_samples", "max_prompt_length", "response_length", "kl_temperature", "batch_size", "judge_concurrency"]
SAMPLING = ["max_prompt_length", "response_length", "temperature", "kl_temperature", "batch_size", "dtype", "seed"]
JUDGES = ["judge_model", "judge_reward_model_path", "judge_fn"]
SECOND_SAMPLE = "sft/second_sample"  # the opponent in win_over_sft, drawn with other random numbers
SECOND_SEED = 2**20  # added to --seed


@dataclass
class Args:
    sft_model_path: str  # the baseline and the KL's reference; it is evaluated too, under the name sft
    dataset_name: Path  # JSON lines with a prompt and its reference completion, as benchmark.prepare writes them
    output_dir: Path  # gets one folder for each model
    checkpoints: dict[str, str] = field(default_factory=dict)
    """pairs of a name and a model or a PEFT adapter, each a folder or hub id"""
    references: bool = True  # without them the data needs prompts only, and there is no ROUGE or win_rate
    reward_model_path: str | None = None  # gives the score, and judges unless another judge is named
    judge_reward_model_path: str | None = None
    """a second reward model as the judge, which the policies were not trained against"""
    judge_model: str | None = None
    """a model behind an OpenAI-compatible endpoint as the judge; the key is $OPENAI_API_KEY"""
    judge_base_url: str | None = None  # that endpoint; by default $OPENAI_BASE_URL, or OpenAI's own
    judge_task: Literal["summary", "chat"] = "summary"  # which question that judge is asked
    judge_concurrency: int = 8  # requests in flight
    max_samples: int = 1000  # evaluate the file's first rows
    max_prompt_length: int = 512  # longer prompts lose their start
    response_length: int = 128  # the most tokens to generate
    temperature: float = 0.0  # of the responses that are scored and judged; 0 is greedy
    kl_temperature: float = 0.7  # the KL is between the two models at this temperature, on responses sampled at it
    batch_size: int = 32  # prompts generated at once
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"  # of every model
    seed: int = 0  # of the sampling
    judge_fn: str | None = None
    """path/to/file.py:name as the judge, called like the scripts' --reward_fn; the higher score wins"""
    metric_fns: dict[str, str] = field(default_factory=dict)
    """pairs of a name and another such function; each gets its mean and its own win rate over SFT"""
    baselines: dict[str, str] = field(default_factory=dict)
    """pairs of a name and a column of the data, whose text is evaluated as if a model had written it"""
    missing_eos_score: float | None = None
    """in score_with_eos_rule, replaces the score of a response that never stopped; by default, training's rule"""
    missing_eos_penalty: float | None = None  # is subtracted from that score instead
    judge_missing_eos_score: float | None = None
    """the same for the judge's score, if the judge has another scale than the reward model"""
    curve_samples: int = 0
    """also evaluate each model's checkpoint-N folders, on this many prompts, into OUTPUT_DIR/NAME/curve.jsonl"""


def check(args: Args) -> None:
    for name in POSITIVE:
        if getattr(args, name) <= 0:
            sys.exit(f"error: --{name} must be positive")
    for name, value in vars(args).items():
        if isinstance(value, float) and not math.isfinite(value):
            sys.exit(f"error: --{name} must be a finite number")
    for name in ("temperature", "curve_samples"):
        if getattr(args, name) < 0:
            sys.exit(f"error: --{name} must not be negative")
    if len(judges := [name for name in JUDGES if getattr(args, name)]) > 1:
        sys.exit(f"error: --{judges[0]} and --{judges[1]} name two judges; give one")
    if None not in (args.missing_eos_score, args.missing_eos_penalty):
        sys.exit("error: give one --missing_eos flag, not both")
    if args.judge_base_url and not args.judge_model:
        sys.exit("error: --judge_base_url needs --judge_model")
    for flag, taken in {"checkpoints": ["sft"], "baselines": ["sft", *args.checkpoints], "metric_fns": []}.items():
        for name in getattr(args, flag):
            if name in taken or not re.fullmatch(r"\w[\w.-]*", name):
                sys.exit(f"error: --{flag} takes pairs that begin with a name, and {name!r} cannot be a name")


def text_of(value: Any) -> str | None:
    """A column's text, which in a chat is that of the last message."""
    if value and isinstance(value, list) and isinstance(value[-1], dict):
        value = value[-1].get("content")
    return value if isinstance(value, str) else None


def read_records(args: Args) -> list[Row]:
    """The first rows of a file of JSON lines or of one JSON array, with the columns named as the scripts name them."""
    try:
        with fsspec.open(args.dataset_name, "rt", compression="infer", encoding="utf-8-sig") as file:
            lines = (line for line in file if line.strip())
            first = list(itertools.islice(lines, 1))
            if first and first[0].lstrip().startswith("["):
                rows = json.loads("".join([*first, *lines]))[: args.max_samples]
            else:
                rows = [json.loads(line) for line in (*first, *itertools.islice(lines, args.max_samples - 1))]
    except (OSError, ValueError, EOFError) as error:
        sys.exit(f"error: cannot read --dataset_name {args.dataset_name} as JSON lines: {error}")
    if not rows:
        sys.exit(f"error: --dataset_name {args.dataset_name} is empty")
    records = []
    for index, row in enumerate(rows):
        where = f"row {index} of {args.dataset_name}"
        if not isinstance(row, dict):
            sys.exit(f"error: {where} is not a JSON object")
        record = {name.strip().lower(): value for name, value in row.items()}
        if not text_of(record.get("prompt")):
            sys.exit(f"error: {where} needs a prompt, as text or messages; it has {list(row)}")
        if args.references and (not record.get("completion") or text_of(record["completion"]) is None):
            sys.exit(f"error: {where} needs a completion as text or messages, or --no_references; it has {list(row)}")
        for column in args.baselines.values():
            if text_of(record.get(column.lower())) is None:
                sys.exit(f"error: {where} has no text in {column!r}, which --baselines names; it has {list(row)}")
        records.append(record)
    return records


def read_examples(args: Args) -> list[Row]:
    if not args.references:
        return [{"prompt": row["prompt"]} for row in read_records(args)]
    return [{"prompt": row["prompt"], "reference": text_of(row["completion"])} for row in read_records(args)]


def training_of(path: str) -> Row:
    """What the scripts recorded of the run that made a model, a checkpoint or an adapter, if they did."""
    folder = Path(path).parent if Path(path).name == "adapter" else Path(path)
    return json.loads((folder / "args.json").read_text()) if (folder / "args.json").exists() else {}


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

    @functools.cache
    def sampled(temperature: float) -> list[list[int]]:
        length, stops = args.response_length, policy.stop_ids
        return sample(policy.model, prompts, 1, length, temperature, stops, args.seed, args.batch_size)

    rows = []
    for i, example in enumerate(examples):
        ids = sampled(args.temperature)[i]
        stopped = ids[-1] in policy.stop_ids
        ids = ids[: len(ids) - stopped]
        kl = 0.0 if policy is sft else policy.kl(sft, prompts[i], sampled(args.kl_temperature)[i], args.kl_temperature)
        row = example | {"response": tokenizer.decode(ids, skip_special_tokens=True), "length": len(ids)}
        if args.references:
            row["reference_length"] = len(tokenizer.encode(example["reference"], add_special_tokens=False))
        rows.append(row | {"stopped": stopped, "kl": kl})
    return rows


class Evaluator:
    """Loads a model only when a result that needs it is not on disk yet."""

    def __init__(self, args: Args) -> None:
        self.args, self.records, self.examples = args, read_records(args), read_examples(args)
        self.sft = functools.cache(lambda: Policy(args.sft_model_path, args.dtype))
        self.reward_model = functools.cache(lambda path: RewardModel(path, args.dtype, args.sft_model_path))
        self.judge_fn = ScoreFunction("--judge_fn", args.judge_fn) if args.judge_fn else None
        self.metric_fns = {name: ScoreFunction("--metric_fns", spec) for name, spec in args.metric_fns.items()}
        self.judge = None
        if args.judge_model:
            cache = args.output_dir / "verdicts.jsonl"
            self.judge = Judge(args.judge_model, args.judge_base_url, args.judge_task, cache, args.judge_concurrency)

    def responses(self, name: str, path: str) -> list[Row]:
        args = replace(self.args, seed=self.args.seed + SECOND_SEED) if name == SECOND_SAMPLE else self.args
        is_sft = name in ("sft", SECOND_SAMPLE)
        return cached(
            args.output_dir / name / "responses.jsonl",
            [self.examples, version(path), version(args.sft_model_path), [getattr(args, key) for key in SAMPLING]],
            lambda: respond(args, self.sft() if is_sft else Policy(path, args.dtype), self.sft(), self.examples),
        )

    def baseline(self, name: str, column: str) -> list[Row]:
        """A column's texts as responses. They have stopped, and they have no KL."""
        rows = []
        for record, row in zip(self.records, self.responses("sft", self.args.sft_model_path), strict=True):
            text = text_of(record[column.lower()])
            length = len(self.sft().tokenizer.encode(text, add_special_tokens=False))
            shared = {key: row[key] for key in ("prompt", "reference", "reference_length") if key in row}
            rows.append(shared | {"response": text, "length": length, "stopped": True})
        write_rows(self.args.output_dir / name / "responses.jsonl", rows)
        return rows

    def opponent(self) -> tuple[str, list[Row]]:
        """SFT's side of win_over_sft. Its draws are independent of all the others, so SFT's own rate is a control."""
        name = SECOND_SAMPLE if self.args.temperature else "sft"
        return name, self.responses(name, self.args.sft_model_path)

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

    def judge_scores(self, prefix: str, rows: list[Row], column: str) -> list[float]:
        """From the judge, if it is one that scores. `prefix` begins the name of the file that keeps them."""
        if self.judge_fn:
            return self.judge_fn(self.records, [row[column] for row in rows])
        if second := self.args.judge_reward_model_path:
            return self.scores(f"{prefix}judge_scores.jsonl", second, rows, column)
        return self.scores(f"{prefix}scores.jsonl", str(self.args.reward_model_path), rows, column)

    def eos_rule(self, training: Row) -> EosRule:
        """The flags', else that of the model's own training, else the commonest among the checkpoints'."""
        if (given := EosRule(self.args.missing_eos_score, self.args.missing_eos_penalty)) != EosRule():
            return given
        others = [rule for path in self.args.checkpoints.values() if (rule := rule_of(training_of(path)))]
        return rule_of(training) or statistics.mode(others or [EosRule()])

    def trained_against_judge(self, training: Row) -> bool:
        args, functions = self.args, re.split("[:,]", training.get("reward_fn") or "")
        if args.judge_model or args.judge_fn:
            return bool(args.judge_fn) and str(args.judge_fn).rpartition(":")[2] in functions
        judge, reward = args.judge_reward_model_path or args.reward_model_path, training.get("reward_model_path")
        return bool(judge and reward and Path(judge).resolve() == Path(reward).resolve())

    def reward_metrics(self, reward: str, name: str, rows: list[Row], rule: EosRule) -> Row:
        args = self.args
        scores = self.scores(f"{name}/scores.jsonl", reward, rows, "response")
        baseline = self.scores("sft/scores.jsonl", reward, self.responses("sft", args.sft_model_path), "response")
        result = {
            "score": stats.mean(scores),
            "score_gain": stats.mean([a - b for a, b in zip(scores, baseline, strict=True)]),
            "eos_rule": str(rule),
            "score_with_eos_rule": stats.mean(rule.apply(scores, rows)),
        }
        if args.references:
            result["reference_score"] = stats.mean(self.scores("reference_scores.jsonl", reward, rows, "reference"))
        return result

    def judge_metrics(self, name: str, rows: list[Row], rule: EosRule) -> Row:
        args, (other, opponent) = self.args, self.opponent()
        judge = args.judge_model or args.judge_fn or args.judge_reward_model_path
        result: Row = {"judge": judge or f"{args.reward_model_path}, the reward model that gives the score"}
        over_sft: Verdicts
        if self.judge:
            prompts, ours = ([row[key] for row in rows] for key in ("prompt", "response"))
            if args.references:
                result |= win_rates(rows, self.judge.compare(prompts, ours, [row["reference"] for row in rows]))
            if name == other:
                over_sft = [[0.5]] * len(rows)
            else:
                over_sft = self.judge.compare(prompts, ours, [row["response"] for row in opponent])
        else:
            scores = self.judge_scores(f"{name}/", rows, "response")
            if args.references:
                result |= win_rates(rows, by_score(scores, self.judge_scores("reference_", rows, "reference")))
            over_sft = by_score(scores, self.judge_scores(f"{other}/", opponent, "response"))
            if judge:
                rule = rule if args.judge_missing_eos_score is None else EosRule(args.judge_missing_eos_score)
                result["judge_score"] = stats.mean(scores)
                result["judge_score_with_eos_rule"] = stats.mean(rule.apply(scores, rows))
        return result | wins_over_sft(rows, opponent, over_sft)

    @functools.cached_property
    def opponent_metrics(self) -> dict[str, list[float]]:
        texts = [row["response"] for row in self.opponent()[1]]
        return {name: function(self.records, texts) for name, function in self.metric_fns.items()}

    def measure(self, name: str, rows: list[Row], training: Row) -> Row:
        args, rule = self.args, self.eos_rule(training)
        result = {"data": str(args.dataset_name), "temperature": args.temperature, **text_metrics(rows)}
        if args.reward_model_path:
            result |= self.reward_metrics(args.reward_model_path, name, rows, rule)
        if args.reward_model_path or any(getattr(args, judge) for judge in JUDGES):
            result |= self.judge_metrics(name, rows, rule)
            result["trained_against_judge"] = self.trained_against_judge(training)
        for metric, function in self.metric_fns.items():
            values = function(self.records, [row["response"] for row in rows])
            wins = wins_over_sft(rows, self.opponent()[1], by_score(values, self.opponent_metrics[metric]))
            result[f"{metric}/mean"] = stats.mean(values)
            result[f"{metric}/win_over_sft"] = wins["win_over_sft"]
        return result

    def evaluate(self, name: str, path: str) -> Row:
        training = training_of(path)
        result = {"name": name, "model": path, **self.measure(name, self.responses(name, path), training)}
        return result | {"training": settings_of(training)}  # reports keep different experiments apart by it

    def curve(self, name: str, path: str) -> list[Row]:
        """SFT as step 0, then each checkpoint in the run's folder."""
        folders = [folder for folder in Path(path).glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", folder.name)]
        if not folders:
            print(f"warning: {path} has no checkpoint-N folders, so it gets no curve", file=sys.stderr)
            return []
        points = [{"step": 0, **self.evaluate("sft", self.args.sft_model_path)}]
        for step, folder in sorted((int(folder.name.removeprefix("checkpoint-")), folder) for folder in folders):
            points.append({"step": step, **self.evaluate(f"{name}/{folder.name}", str(folder))})
        return points


def save(args: Args, result: Row) -> None:
    write_rows(args.output_dir / result["name"] / "evaluation.json", [result])
    print(f"{result['name']}:")
    for key, value in result.items():
        if key not in ("name", "training"):
            shown = "{:.3f} [{:.3f}, {:.3f}]".format(*value) if isinstance(value, stats.Estimate) else value
            print(f"  {key:32}{shown}")


def main(args: Args) -> None:
    check(args)
    evaluator = Evaluator(args)
    for name, path in {"sft": args.sft_model_path, **args.checkpoints}.items():
        (args.output_dir / name / "curve.jsonl").unlink(missing_ok=True)  # it may be an earlier model's
        save(args, evaluator.evaluate(name, path))
    for name, column in args.baselines.items():
        result = evaluator.measure(name, evaluator.baseline(name, column), {})
        save(args, {"name": name, "model": f"the column {column}", **result})
    if args.curve_samples:
        # A language-model judge and --metric_fns see the final models only.
        fewer = replace(args, max_samples=args.curve_samples, judge_model=None, metric_fns={})
        evaluator = Evaluator(replace(fewer, output_dir=args.output_dir / ".curves"))
        for name, path in args.checkpoints.items():
            if points := evaluator.curve(name, path):
                write_rows(args.output_dir / name / "curve.jsonl", points)


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__, use_underscores=True))
