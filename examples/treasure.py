"""A game with hidden state, for `grpo.py --env_fn examples/treasure.py:Treasure`. See docs/rewards.md.

The player stands on a board of 5 by 5 squares, and sees neither its own square nor the treasure's. Before each move a
compass shows in which direction the treasure mostly lies. This writes the game's rows:

    python -m examples.treasure --out data/treasure
"""

import itertools
import random
from pathlib import Path

import tyro

from examples.splits import write_splits

SIZE = 5
NUM_MOVES = 8  # from one corner to the other
NUM_HELD_OUT = 200  # of the 600 games
MOVES = {"north": (0, 1), "south": (0, -1), "east": (1, 0), "west": (-1, 0)}
RULES = "Find the treasure by walking north, south, east or west.\n"  # --stop_strings with a newline ends each move


class Treasure:
    """Pays 2 for the treasure, 0.1 for a step nearer and −0.1 for any other turn. Only wins add up to 1 or more."""

    def __init__(self, start: list[int], treasure: list[int], **columns: object) -> None:
        self.x, self.y = start
        self.treasure = treasure
        self.moves_left = NUM_MOVES
        self.num_read = 0  # characters of the exchange, before the policy's next turn

    def step(self, completion: str) -> tuple[str, float, bool]:
        before = self.distance()
        self.walk(completion[self.num_read :].strip())
        self.moves_left -= 1
        if self.distance() == 0:
            return "Found.", 2.0, True
        reward = 0.1 if self.distance() < before else -0.1
        if self.moves_left == 0:
            return "Lost.", reward, True
        reply = self.compass()
        self.num_read = len(completion) + len(reply)
        return reply, reward, False

    def walk(self, move: str) -> None:
        """The player stays in place at the edge of the board, and after a text that is no move."""
        east, north = MOVES.get(move, (0, 0))
        self.x = min(max(self.x + east, 0), SIZE - 1)
        self.y = min(max(self.y + north, 0), SIZE - 1)

    def compass(self) -> str:
        east = self.treasure[0] - self.x
        north = self.treasure[1] - self.y
        if abs(east) > abs(north):
            return "Compass: E" if east > 0 else "Compass: W"
        return "Compass: N" if north > 0 else "Compass: S"

    def distance(self) -> int:
        return abs(self.x - self.treasure[0]) + abs(self.y - self.treasure[1])


def make_rows(seed: int) -> tuple[list[dict], list[dict]]:
    """Every pair of a start and a treasure, once: the training games, and the held-out ones."""
    squares = [[x, y] for x in range(SIZE) for y in range(SIZE)]
    rows = []
    for start, treasure in itertools.permutations(squares, 2):
        rows.append({"prompt": RULES + Treasure(start, treasure).compass(), "start": start, "treasure": treasure})
    random.Random(seed).shuffle(rows)
    return rows[NUM_HELD_OUT:], rows[:NUM_HELD_OUT]


def main(out: Path, seed: int = 0) -> None:
    """Write train.jsonl and validation.jsonl, which share no game."""
    train, validation = make_rows(seed)
    write_splits(out, train=train, validation=validation)


if __name__ == "__main__":
    tyro.cli(main, use_underscores=True)
