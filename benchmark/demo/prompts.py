"""Review openings, split into those that are trained on and those that no stage sees."""

import gzip
import itertools
import json
import random
from pathlib import Path

# An opening is a frame around a subject. The two splits share neither.
TRAIN_FRAMES = (
    "The {} was",
    "The {} is",
    "I thought the {} was",
    "I found the {}",
    "Overall, the {} is",
    "Honestly, the {} was",
    "To me the {} felt",
    "I think the {} is",
    "In short, the {} was",
    "The whole {} feels",
)
TRAIN_SUBJECTS = (
    "movie film acting plot script ending story cast dialogue soundtrack "
    "sequel direction writing comedy pacing show performance animation drama remake"
).split()
UNSEEN_FRAMES = ("Frankly, the {} is", "I felt the {} was", "For me, the {} was", "This {} is")
UNSEEN_SUBJECTS = (
    "thriller screenplay finale documentary cinematography editing premise musical "
    "episode adaptation climax series production romance cartoon picture"
).split()
IMDB_WORDS = 3  # few enough that the completion, not the opening, decides the sentiment


def written_openings() -> tuple[list[str], list[str]]:
    """The demo's own training and unseen openings."""
    train = [frame.format(subject) for frame, subject in itertools.product(TRAIN_FRAMES, TRAIN_SUBJECTS)]
    unseen = [frame.format(subject) for frame, subject in itertools.product(UNSEEN_FRAMES, UNSEEN_SUBJECTS)]
    return train, unseen


def imdb_openings(folder: Path) -> tuple[list[str], list[str]]:
    """The first words of real reviews. A test review that opens like a training one is left out."""
    train = read_openings(folder / "train.jsonl.gz")
    test = read_openings(folder / "test.jsonl.gz")
    if not test - train:
        raise SystemExit(f"--imdb: every review in {folder / 'test.jsonl.gz'} opens like a training review")
    return sorted(train), sorted(test - train)


def read_openings(path: Path) -> set[str]:
    try:
        with gzip.open(path, "rt", encoding="utf-8") as lines:
            reviews = [json.loads(line)["text"].replace("<br />", " ").split() for line in lines]
    except (OSError, ValueError, KeyError) as error:
        raise SystemExit(f"--imdb: {path} must be gzipped JSON lines with a `text` column: {error!r}") from None
    openings = {" ".join(words[:IMDB_WORDS]) for words in reviews if len(words) > IMDB_WORDS}
    if not openings:
        raise SystemExit(f"--imdb: {path} has no review of more than {IMDB_WORDS} words")
    return openings


def draw(openings: list[str], count: int, seed: int) -> list[str]:
    """`count` openings in random order. None comes twice before all have come once."""
    shuffled = random.Random(seed).sample(openings, len(openings))
    return list(itertools.islice(itertools.cycle(shuffled), count))
