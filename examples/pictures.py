"""Draw a preference dataset for examples/dpo_vision.py, in which only the picture tells which answer is right.

Every row asks the same question about one coloured shape. This program makes the labels: the chosen answer names the
shape's colour, and the rejected one another colour. The split `shuffled` is `test` with its pictures dealt anew.

    python examples/pictures.py --out data/pictures
"""

import itertools
import random
from pathlib import Path

import tyro
from datasets import Dataset
from PIL import Image, ImageDraw

COLOURS = ["red", "green", "blue", "yellow"]


def draw(colour: str, rng: random.Random) -> Image.Image:
    """A disc or a square, anywhere on a grey ground of any size."""
    width = rng.randint(64, 192)
    height = rng.randint(64, 192)
    grey = rng.randint(150, 255)
    picture = Image.new("RGB", (width, height), (grey, grey, grey))
    side = rng.randint(min(width, height) // 2, min(width, height) - 1)
    left = rng.randrange(width - side)
    top = rng.randrange(height - side)
    pen = ImageDraw.Draw(picture)
    draw_shape = rng.choice([pen.ellipse, pen.rectangle])
    draw_shape((left, top, left + side, top + side), fill=colour)
    return picture


def make_row(right: str, wrong: str, rng: random.Random) -> dict:
    return {
        "images": [draw(right, rng)],
        "prompt": [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Which colour?"}]}],
        "chosen": [{"role": "assistant", "content": [{"type": "text", "text": right}]}],
        "rejected": [{"role": "assistant", "content": [{"type": "text", "text": wrong}]}],
    }


def main(out: Path, train_rounds: int = 16, test_rounds: int = 10, seed: int = 0) -> None:
    """A round holds each of the 12 ordered pairs of colours once, so a model that ignores the picture scores 50%."""
    rng = random.Random(seed)
    pairs = list(itertools.permutations(COLOURS, 2))
    train = [make_row(right, wrong, rng) for right, wrong in pairs * train_rounds]
    test = [make_row(right, wrong, rng) for right, wrong in pairs * test_rounds]
    others = rng.sample(test, len(test))
    shuffled = [row | {"images": other["images"]} for row, other in zip(test, others, strict=True)]
    (out / "data").mkdir(parents=True, exist_ok=True)
    for split, rows in {"train": train, "test": test, "shuffled": shuffled}.items():
        Dataset.from_list(rows).to_parquet(out / f"data/{split}-00000-of-00001.parquet")  # the hub's naming of splits


if __name__ == "__main__":
    tyro.cli(main, description=__doc__, use_underscores=True)
