"""Teach a small model to find a hidden treasure, from the game's own rewards alone. See docs/rewards.md.

python -m examples.learn_treasure
"""

import random
from pathlib import Path

import tyro

from examples.experiment import ROOT, pass_rates, train, with_interval
from examples.splits import write_splits
from examples.treasure import MOVES, NUM_MOVES, Treasure, make_rows

SFT = "--learning_rate 1e-4 --max_grad_norm 1 --per_device_train_batch_size 8 --gradient_accumulation_steps 1"
GRPO = f"""--num_generations 8 --per_device_train_batch_size 8 --gradient_accumulation_steps 2 --kl_coef 0
    --learning_rate 4e-5 --lr_scheduler_type linear --response_length 64 --max_turns {NUM_MOVES}
    --eval_num_generations 1 --log_completions"""


def random_play(row: dict, rng: random.Random) -> dict:
    """A game whose moves ignore the compass. It shows how a move is written, and nothing of how to choose one."""
    game = Treasure(**row)
    text = ""
    done = False
    while not done:
        text += f" {rng.choice(list(MOVES))}\n"
        reply, _, done = game.step(text)
        text += reply
    return {"prompt": row["prompt"], "completion": text}


def main(out: Path = Path("runs/treasure"), model: str = "EleutherAI/pythia-14m", total_episodes: int = 3200) -> None:
    """Warm up with sft.py on random moves, then run grpo.py. The same command continues a stopped one."""
    games, held_out = make_rows(seed=0)
    rng = random.Random(0)
    write_splits(out, warm_up=[random_play(row, rng) for row in games], train=games, held_out=held_out)
    train("sft.py", model, out / "warm_up.jsonl", out / "warm", *SFT.split())

    flags = [*GRPO.split(), "--total_episodes", f"{total_episodes}", "--stop_strings", "\n"]
    flags += ["--env_fn", f"{ROOT}/examples/treasure.py:Treasure", "--eval_dataset_name", f"{out / 'held_out.jsonl'}"]
    train("grpo.py", out / "warm", out / "train.jsonl", out / "grpo", *flags)

    cells = [with_interval(rate, len(held_out)) for rate in pass_rates(out / "grpo")]
    print("\n| | After the warm-up | After GRPO |\n|---|---|---|")
    print(f"| Held-out games won | {' | '.join(cells)} |")


if __name__ == "__main__":
    tyro.cli(main, use_underscores=True)
