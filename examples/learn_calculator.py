"""Teach a small model to multiply with a calculator, beside a control that has none. See docs/rewards.md.

python -m examples.learn_calculator
"""

import itertools
import json
import random
from pathlib import Path

import transformers
import tyro

from examples.experiment import ROOT, pass_rates, train, with_interval
from examples.rewards import exact_answer
from examples.splits import write_splits

WARM_UP_ROWS = 72
TRAIN_ROWS = 1000
HELD_OUT_ROWS = 100
LENGTH = 72  # tokens after the prompt
SFT = "--learning_rate 2e-4 --max_grad_norm 1 --per_device_train_batch_size 1 --gradient_accumulation_steps 4"
GRPO = f"""--total_episodes 192 --num_generations 4 --per_device_train_batch_size 4 --gradient_accumulation_steps 4
    --learning_rate 2e-5 --kl_coef 0 --response_length {LENGTH} --max_turns 2 --eval_num_generations 1
    --log_completions"""


def problem(a: int, b: int) -> dict:
    prompt = [{"role": "system", "content": "Be exact."}, {"role": "user", "content": f"What is {a} times {b}?"}]
    return {"prompt": prompt, "answer": a * b}


def worked(a: int, b: int, with_call: bool) -> dict:
    """SmolLM2's template knows no `tool_calls`, so the call is written out, as Qwen's would write it."""
    call = json.dumps({"name": "calculator", "arguments": {"expression": f"{a}*{b}"}})
    messages = problem(a, b)["prompt"]
    if with_call:
        messages.append({"role": "assistant", "content": f"<tool_call>\n{call}\n</tool_call>"})
        messages.append({"role": "tool", "content": str(a * b)})
    return {"messages": [*messages, {"role": "assistant", "content": str(a * b)}]}


def make_splits() -> dict[str, list[dict]]:
    """No two rows share their factors, in either order. A third of the warm-up shows the call."""
    pairs = list(itertools.combinations(range(12, 100), 2))
    random.Random(0).shuffle(pairs)
    return {
        "warm_up": [worked(*pairs.pop(), with_call=i % 3 == 0) for i in range(WARM_UP_ROWS)],
        "train": [problem(*pairs.pop()) for _ in range(TRAIN_ROWS)],
        "held_out": [problem(*pairs.pop()) for _ in range(HELD_OUT_ROWS)],
    }


def untrained_accuracy(model: str, rows: list[dict]) -> float:
    """Sampled as grpo.py samples: at temperature 1, from the whole vocabulary."""
    transformers.set_seed(0)
    generate = transformers.pipeline("text-generation", model, dtype="float32", batch_size=25)
    options = dict(max_new_tokens=LENGTH, do_sample=True, temperature=1.0, top_k=0, top_p=1.0)
    outputs = generate([row["prompt"] for row in rows], **options)
    chats = [output["generated_text"] for [output] in outputs]
    scores = exact_answer(chats, [row["answer"] for row in rows])
    return scores.count(1) / len(rows)


def main(out: Path = Path("runs/calculator"), model: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    """Warm up with sft.py, then run grpo.py with the tool and without. The same command continues a stopped one."""
    splits = make_splits()
    write_splits(out, **splits)
    train("sft.py", model, out / "warm_up.jsonl", out / "warm", *SFT.split())
    common = [*GRPO.split(), "--eval_dataset_name", f"{out / 'held_out.jsonl'}"]
    common += ["--reward_fn", f"{ROOT}/examples/rewards.py:exact_answer"]
    arms = {"calculator": ["--env_fn", f"{ROOT}/examples/environments.py:calculator"], "control": []}
    for name, flags in arms.items():
        train("grpo.py", out / "warm", out / "train.jsonl", out / name, *common, *flags)
    untrained = untrained_accuracy(model, splits["held_out"])
    print("\n| Held-out accuracy | Untrained | After the warm-up | After GRPO |\n|---|---|---|---|")
    for name in arms:
        cells = [with_interval(accuracy, HELD_OUT_ROWS) for accuracy in [untrained, *pass_rates(out / name)]]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    tyro.cli(main, use_underscores=True)
