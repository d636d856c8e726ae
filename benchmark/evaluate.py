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
from typing import Literal

import fsspec
import tyro

from . import stats
from .experiments import settings_of
from .files import Row, read_rows, write_rows
from .judge import Judge
from .judge_fn import ScoreFunction
from .metrics import (
    EosRule,
    Verdicts,
    best_of_n,
    by_score,
    pass_at_k,
    powers_of_two,
    rule_of,
    text_metrics,
    win_rates,
    wins_over_sft,
)
from .models import Policy, RewardModel, encode_prompt, version
from .sampling import sample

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
    pass_at_k: int = 0
    """also sample this many responses a prompt, for pass@1, 2, 4 …; one passes if --judge_fn gives it at least 1"""
    best_of_n: int = 0
    """also let the reward model pick the best of 1, 2, 4 … this many SFT samples: OUTPUT_DIR/sft/best_of_n.jsonl"""


def check(args: Args) -> None:
    for name in POSITIVE:
        if getattr(args, name) <= 0:
            sys.exit(f"error: --{name} must be positive")
    for name, value in vars(args).items():
        if isinstance(value, float) and not math.isfinite(value):
            sys.exit(f"error: --{name} must be a finite number")
    for name in ("temperature", "curve_samples", "pass_at_k", "best_of_n"):
        if getattr(args, name) < 0:
            sys.exit(f"error: --{name} must not be negative")
    judges = [name for name in JUDGES if getattr(args, name)]
    if len(judges) > 1:
        sys.exit(f"error: --{judges[0]} and --{judges[1]} name two judges; give one")
    if args.missing_eos_score is not None and args.missing_eos_penalty is not None:
        sys.exit("error: give one --missing_eos flag, not both")
    if args.judge_base_url and not args.judge_model:
        sys.exit("error: --judge_base_url needs --judge_model")
    if args.pass_at_k and not (args.judge_fn and args.temperature):
        sys.exit("error: --pass_at_k needs --judge_fn, and a --temperature above 0")
    if args.best_of_n and not (args.reward_model_path and args.temperature):
        sys.exit("error: --best_of_n needs --reward_model_path, and a --temperature above 0")
    check_names("--checkpoints", args.checkpoints, taken=["sft"])
    check_names("--baselines", args.baselines, taken=["sft", *args.checkpoints])
    check_names("--metric_fns", args.metric_fns, taken=[])


def check_names(flag: str, pairs: dict[str, str], taken: list[str]) -> None:
    for name in pairs:
        if name in taken or not re.fullmatch(r"\w[\w.-]*", name):
            sys.exit(f"error: {flag} takes pairs that begin with a name, and {name!r} cannot be a name")


def text_of(value: object) -> str | None:
    """A column's text, which in a chat is that of the last message."""
    if value and isinstance(value, list) and isinstance(value[-1], dict):
        value = value[-1].get("content")
    return value if isinstance(value, str) else None


def read_json(path: Path, limit: int) -> list[object]:
    """The first rows of a file of JSON lines or of one JSON array."""
    with fsspec.open(path, "rt", compression="infer", encoding="utf-8-sig") as file:
        nonblank = (line for line in file if line.strip())
        lines = list(itertools.islice(nonblank, limit))
        if lines and lines[0].lstrip().startswith("["):
            lines += nonblank  # the rest of the file
            return json.loads("".join(lines))[:limit]
    return [json.loads(line) for line in lines]


def read_records(args: Args) -> list[Row]:
    """The rows to evaluate, with the columns named as the scripts name them."""
    try:
        rows = read_json(args.dataset_name, args.max_samples)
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
    folder = Path(path)
    if folder.name == "adapter":
        folder = folder.parent
    record = folder / "args.json"
    return json.loads(record.read_text()) if record.exists() else {}


def cached(path: Path, inputs: list[object], compute: Callable[[], list[Row]]) -> list[Row]:
    """The rows that `compute` last gave for the same inputs."""
    digest = hashlib.sha256(json.dumps(inputs).encode()).hexdigest()
    if not path.exists() or read_rows(path)[0]["inputs"] != digest:
        write_rows(path, [{**row, "inputs": digest} for row in compute()])
    return read_rows(path)


def share_vocabulary(policy: Policy, sft: Policy) -> bool:
    """One of them may have named some of the other's unused ids."""
    if policy.model.config.vocab_size != sft.model.config.vocab_size:
        return False
    ours = policy.tokenizer.get_vocab().items()
    theirs = sft.tokenizer.get_vocab().items()
    return ours <= theirs or theirs <= ours


def respond(args: Args, policy: Policy, sft: Policy, examples: list[Row]) -> list[Row]:
    tokenizer = policy.tokenizer
    config = policy.model.config
    if not share_vocabulary(policy, sft):
        sys.exit(f"error: {config.name_or_path} has another vocabulary than --sft_model_path, so there is no KL")
    prompts = [encode_prompt(tokenizer, example["prompt"], args.max_prompt_length) for example in examples]
    longest = max(len(prompt) for prompt in prompts) + args.response_length
    if longest > getattr(config, "max_position_embeddings", math.inf):
        sys.exit(f"error: --max_prompt_length and --response_length exceed the context of {config.name_or_path}")

    def sample_at(temperature: float) -> list[list[int]]:
        length = args.response_length
        return sample(policy.model, prompts, 1, length, temperature, policy.stop_ids, args.seed, args.batch_size)

    responses = sample_at(args.temperature)
    kls = [0.0] * len(prompts)
    if policy is not sft:
        for_kl = responses if args.kl_temperature == args.temperature else sample_at(args.kl_temperature)
        kls = [policy.kl(sft, prompt, ids, args.kl_temperature) for prompt, ids in zip(prompts, for_kl, strict=True)]

    rows = []
    for example, ids, kl in zip(examples, responses, kls, strict=True):
        stopped = ids[-1] in policy.stop_ids
        if stopped:
            ids = ids[:-1]
        row = example | {"response": tokenizer.decode(ids, skip_special_tokens=True), "length": len(ids)}
        if args.references:
            row["reference_length"] = len(tokenizer.encode(example["reference"], add_special_tokens=False))
        rows.append(row | {"stopped": stopped, "kl": kl})
    return rows


def respond_often(args: Args, policy: Policy, examples: list[Row], k: int) -> list[Row]:
    """k responses to the first prompt, then k to the second, and so on."""
    prompts = [encode_prompt(policy.tokenizer, example["prompt"], args.max_prompt_length) for example in examples]
    length = args.response_length
    responses = sample(policy.model, prompts, k, length, args.temperature, policy.stop_ids, args.seed, args.batch_size)
    rows = []
    for ids in responses:
        stopped = ids[-1] in policy.stop_ids
        text = policy.tokenizer.decode(ids[:-1] if stopped else ids, skip_special_tokens=True)
        rows.append({"response": text, "stopped": stopped})
    return rows


def repeated(rows: list[Row], k: int) -> list[Row]:
    return [row for row in rows for _ in range(k)]


def by_prompt(values: list[float], k: int) -> list[list[float]]:
    return [values[start : start + k] for start in range(0, len(values), k)]


class Evaluator:
    """Loads a model only when a result that needs it is not on disk yet."""

    def __init__(self, args: Args) -> None:
        self.args = args
        self.records = read_records(args)  # with all their columns
        self.examples = read_examples(args)  # only the prompt and the reference
        self.reward_models: dict[str, RewardModel] = {}
        self.judge_fn = ScoreFunction("--judge_fn", args.judge_fn) if args.judge_fn else None
        self.metric_fns = {name: ScoreFunction("--metric_fns", spec) for name, spec in args.metric_fns.items()}
        self.judge = None
        if args.judge_model:
            cache = args.output_dir / "verdicts.jsonl"
            self.judge = Judge(args.judge_model, args.judge_base_url, args.judge_task, cache, args.judge_concurrency)

    @functools.cached_property
    def sft(self) -> Policy:
        return Policy(self.args.sft_model_path, self.args.dtype)

    def reward_model(self, path: str) -> RewardModel:
        if path not in self.reward_models:
            self.reward_models[path] = RewardModel(path, self.args.dtype, self.args.sft_model_path)
        return self.reward_models[path]

    def responses(self, name: str, path: str) -> list[Row]:
        args = self.args
        if name == SECOND_SAMPLE:
            args = replace(args, seed=args.seed + SECOND_SEED)

        def compute() -> list[Row]:
            policy = self.sft if name in ("sft", SECOND_SAMPLE) else Policy(path, args.dtype)
            return respond(args, policy, self.sft, self.examples)

        settings = [getattr(args, key) for key in SAMPLING]
        inputs: list[object] = [self.examples, version(path), version(args.sft_model_path), settings]
        return cached(args.output_dir / name / "responses.jsonl", inputs, compute)

    def samples(self, name: str, path: str, k: int) -> list[Row]:
        """k responses to each prompt."""
        args = self.args

        def compute() -> list[Row]:
            policy = self.sft if name == "sft" else Policy(path, args.dtype)
            return respond_often(args, policy, self.examples, k)

        inputs: list[object] = [self.examples, version(path), [getattr(args, key) for key in SAMPLING]]
        rows = cached(args.output_dir / name / f"{k}_samples.jsonl", inputs, compute)
        return [example | row for example, row in zip(repeated(self.examples, k), rows, strict=True)]

    def baseline(self, name: str, column: str) -> list[Row]:
        """A column's texts as responses. They have stopped, and they have no KL."""
        rows = []
        for record, row in zip(self.records, self.responses("sft", self.args.sft_model_path), strict=True):
            text = text_of(record[column.lower()])
            length = len(self.sft.tokenizer.encode(text, add_special_tokens=False))
            shared = {key: row[key] for key in ("prompt", "reference", "reference_length") if key in row}
            rows.append(shared | {"response": text, "length": length, "stopped": True})
        write_rows(self.args.output_dir / name / "responses.jsonl", rows)
        return rows

    def opponent(self) -> tuple[str, list[Row]]:
        """SFT's side of win_over_sft. Its draws are independent of all the others, so SFT's own rate is a control."""
        name = SECOND_SAMPLE if self.args.temperature else "sft"
        return name, self.responses(name, self.args.sft_model_path)

    def scores(self, file: str, path: str, rows: list[Row], column: str) -> list[float]:
        """The scores that the reward model at `path` gives to a column, kept in `file`."""
        args = self.args
        texts = [(row["prompt"], row[column]) for row in rows]

        def compute() -> list[Row]:
            model = self.reward_model(path)
            return [{"score": model.score(prompt, text, args.max_prompt_length)} for prompt, text in texts]

        scored = cached(args.output_dir / file, [texts, version(path), args.max_prompt_length, args.dtype], compute)
        if not all(math.isfinite(row["score"]) for row in scored):
            sys.exit(f"error: {path} gave a score that is not finite; try another --dtype")
        return [row["score"] for row in scored]

    def judge_scores(self, prefix: str, rows: list[Row], column: str) -> list[float]:
        """From the judge, if it is one that scores. `prefix` begins the name of the file that keeps them."""
        if self.judge_fn:
            records = repeated(self.records, len(rows) // len(self.records))
            return self.judge_fn(records, [row[column] for row in rows])
        if self.args.judge_reward_model_path:
            return self.scores(f"{prefix}judge_scores.jsonl", self.args.judge_reward_model_path, rows, column)
        return self.scores(f"{prefix}scores.jsonl", str(self.args.reward_model_path), rows, column)

    def eos_rule(self, training: Row) -> EosRule:
        """The flags', else that of the model's own training, else the commonest among the checkpoints'."""
        args = self.args
        if args.missing_eos_score is not None or args.missing_eos_penalty is not None:
            return EosRule(args.missing_eos_score, args.missing_eos_penalty)
        own = rule_of(training)
        if own is not None:
            return own
        rules = [rule_of(training_of(path)) for path in args.checkpoints.values()]
        known = [rule for rule in rules if rule is not None]
        return statistics.mode(known) if known else EosRule()

    def judge_rule(self, rule: EosRule) -> EosRule:
        score = self.args.judge_missing_eos_score
        return rule if score is None else EosRule(score=score)

    def trained_against_judge(self, training: Row) -> bool:
        args = self.args
        if args.judge_model:
            return False
        if args.judge_fn:
            judge_name = args.judge_fn.rpartition(":")[2]
            return judge_name in re.split("[:,]", training.get("reward_fn") or "")
        judge = args.judge_reward_model_path or args.reward_model_path
        reward = training.get("reward_model_path")
        if not judge or not reward:
            return False
        return Path(judge).resolve() == Path(reward).resolve()

    def reward_metrics(self, reward: str, name: str, rows: list[Row], rule: EosRule) -> Row:
        args = self.args
        scores = self.scores(f"{name}/scores.jsonl", reward, rows, "response")
        sft_rows = self.responses("sft", args.sft_model_path)
        sft_scores = self.scores("sft/scores.jsonl", reward, sft_rows, "response")
        result = {
            "score": stats.mean(scores),
            "score_gain": stats.mean([ours - theirs for ours, theirs in zip(scores, sft_scores, strict=True)]),
            "eos_rule": str(rule),
            "score_with_eos_rule": stats.mean(rule.apply(scores, rows)),
        }
        if args.references:
            result["reference_score"] = stats.mean(self.scores("reference_scores.jsonl", reward, rows, "reference"))
        return result

    def asked_judge_metrics(self, judge: Judge, name: str, rows: list[Row]) -> Row:
        """From a language model, which compares two texts."""
        opponent_name, opponent = self.opponent()
        prompts = [row["prompt"] for row in rows]
        responses = [row["response"] for row in rows]
        result: Row = {"judge": judge.model}
        if self.args.references:
            result |= win_rates(rows, judge.compare(prompts, responses, [row["reference"] for row in rows]))
        over_sft: Verdicts
        if name == opponent_name:
            over_sft = [[0.5] for _ in rows]
        else:
            over_sft = judge.compare(prompts, responses, [row["response"] for row in opponent])
        return result | wins_over_sft(rows, opponent, over_sft)

    def scoring_judge_metrics(self, name: str, rows: list[Row], rule: EosRule) -> Row:
        """From a function or a reward model, which scores each text alone."""
        args = self.args
        opponent_name, opponent = self.opponent()
        named_judge = args.judge_fn or args.judge_reward_model_path
        result: Row = {"judge": named_judge or f"{args.reward_model_path}, the reward model that gives the score"}
        scores = self.judge_scores(f"{name}/", rows, "response")
        if args.references:
            reference_scores = self.judge_scores("reference_", rows, "reference")
            result |= win_rates(rows, by_score(scores, reference_scores))
        opponent_scores = self.judge_scores(f"{opponent_name}/", opponent, "response")
        if named_judge:
            result["judge_score"] = stats.mean(scores)
            result["judge_score_with_eos_rule"] = stats.mean(self.judge_rule(rule).apply(scores, rows))
        return result | wins_over_sft(rows, opponent, by_score(scores, opponent_scores))

    @functools.cached_property
    def opponent_metrics(self) -> dict[str, list[float]]:
        _, opponent = self.opponent()
        texts = [row["response"] for row in opponent]
        return {name: function(self.records, texts) for name, function in self.metric_fns.items()}

    def measure(self, name: str, rows: list[Row], training: Row) -> Row:
        args = self.args
        rule = self.eos_rule(training)
        result = {"data": str(args.dataset_name), "temperature": args.temperature, **text_metrics(rows)}
        if args.reward_model_path:
            result |= self.reward_metrics(args.reward_model_path, name, rows, rule)
        if self.judge:
            result |= self.asked_judge_metrics(self.judge, name, rows)
        elif args.judge_fn or args.judge_reward_model_path or args.reward_model_path:
            result |= self.scoring_judge_metrics(name, rows, rule)
        if "judge" in result:
            result["trained_against_judge"] = self.trained_against_judge(training)
        for metric, function in self.metric_fns.items():
            values = function(self.records, [row["response"] for row in rows])
            _, opponent = self.opponent()
            wins = wins_over_sft(rows, opponent, by_score(values, self.opponent_metrics[metric]))
            result[f"{metric}/mean"] = stats.mean(values)
            result[f"{metric}/win_over_sft"] = wins["win_over_sft"]
        return result

    def evaluate(self, name: str, path: str) -> Row:
        training = training_of(path)
        result = self.measure(name, self.responses(name, path), training)
        # Reports keep different experiments apart by their training.
        return {"name": name, "model": path, **result, "training": settings_of(training)}

    def pass_rates(self, name: str, path: str) -> Row:
        """Every k is estimated from all the samples."""
        size = self.args.pass_at_k
        scores = self.judge_scores(f"{name}/samples_", self.samples(name, path, size), "response")
        counts = [sum(score >= 1 for score in group) for group in by_prompt(scores, size)]
        result = {}
        for k in powers_of_two(size):
            result[f"pass@{k}"] = stats.mean_share([pass_at_k(size, passed, k) for passed in counts])
        return result

    def best_of_n_curve(self, reward: str) -> list[Row]:
        """The reward model picks among SFT's samples, under the EOS rule. Every n is estimated from all of them."""
        args = self.args
        size = args.best_of_n
        rows = self.samples("sft", args.sft_model_path, size)
        rule = self.eos_rule(training_of(args.sft_model_path))
        scores = rule.apply(self.scores("sft/samples_scores.jsonl", reward, rows, "response"), rows)
        columns = {"score_with_eos_rule": scores}
        if args.judge_fn or args.judge_reward_model_path:
            judged = self.judge_scores("sft/samples_", rows, "response")
            columns["judge_score_with_eos_rule"] = self.judge_rule(rule).apply(judged, rows)
        points = []
        for n in powers_of_two(size):
            kl = math.log(n) - (n - 1) / n  # an upper bound, which is exact if no two samples are the same
            point: Row = {"n": n, "kl": stats.Estimate(kl, kl, kl)}
            for key, values in columns.items():
                groups = zip(by_prompt(scores, size), by_prompt(values, size), strict=True)
                point[key] = stats.mean([best_of_n(own_scores, own_values, n) for own_scores, own_values in groups])
            points.append(point)
        return points

    def curve(self, name: str, path: str) -> list[Row]:
        """SFT as step 0, then each checkpoint in the run's folder."""
        folders = {}  # by step
        for folder in Path(path).glob("checkpoint-*"):
            number = folder.name.removeprefix("checkpoint-")
            if number.isdecimal():
                folders[int(number)] = folder
        if not folders:
            print(f"warning: {path} has no checkpoint-N folders, so it gets no curve", file=sys.stderr)
            return []
        points = [{"step": 0, **self.evaluate("sft", self.args.sft_model_path)}]
        for step, folder in sorted(folders.items()):
            points.append({"step": step, **self.evaluate(f"{name}/{folder.name}", str(folder))})
        return points


def save(args: Args, result: Row) -> None:
    write_rows(args.output_dir / result["name"] / "evaluation.json", [result])
    print(f"{result['name']}:")
    for key, value in result.items():
        if isinstance(value, stats.Estimate):
            print(f"  {key:32}{value.value:.3f} [{value.low:.3f}, {value.high:.3f}]")
        elif key not in ("name", "training"):
            print(f"  {key:32}{value}")


def write_curves(args: Args) -> None:
    """A language-model judge and --metric_fns see the final models only."""
    scratch = args.output_dir / ".curves"
    fewer = replace(args, max_samples=args.curve_samples, judge_model=None, metric_fns={}, output_dir=scratch)
    evaluator = Evaluator(fewer)
    for name, path in args.checkpoints.items():
        points = evaluator.curve(name, path)
        if points:
            write_rows(args.output_dir / name / "curve.jsonl", points)


def main(args: Args) -> None:
    check(args)
    evaluator = Evaluator(args)
    for name, path in {"sft": args.sft_model_path, **args.checkpoints}.items():
        (args.output_dir / name / "curve.jsonl").unlink(missing_ok=True)  # it may be an earlier model's
        result = evaluator.evaluate(name, path)
        if args.pass_at_k:
            result |= evaluator.pass_rates(name, path)
        save(args, result)
    best_of_n_file = args.output_dir / "sft" / "best_of_n.jsonl"
    best_of_n_file.unlink(missing_ok=True)
    if args.best_of_n and args.reward_model_path:
        write_rows(best_of_n_file, evaluator.best_of_n_curve(args.reward_model_path))
    for name, column in args.baselines.items():
        result = evaluator.measure(name, evaluator.baseline(name, column), {})
        save(args, {"name": name, "model": f"the column {column}", **result})
    if args.curve_samples:
        del evaluator  # with the models that it holds
        write_curves(args)


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__, use_underscores=True))
