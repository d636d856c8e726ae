"""What is wrong with the data, and the flags that would settle it."""

from collections.abc import Iterator
from contextlib import contextmanager

MAX_CHARACTERS = 10_000_000  # of a row. A tokenizer needs about 250 bytes of memory for each.
MAX_DEPTH = 100  # of the lists and objects in a row


class DataError(Exception):
    """`choices` maps each flag of convert_data.py that would help to a few words on what it does."""

    def __init__(self, problem: str, choices: dict[str, str] | None = None) -> None:
        super().__init__(problem)
        self.problem = problem
        self.choices = choices or {}

    def list_choices(self) -> str:
        return ", or ".join(f"{flag} {meaning}" for flag, meaning in self.choices.items())


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:900] or repr(error)


def too_deep() -> DataError:
    return DataError(f"its lists and objects are nested too deep: the limit is {MAX_DEPTH} levels")


@contextmanager
def at_row(number: int) -> Iterator[None]:
    """Add the row's number to a refusal."""
    try:
        yield
    except DataError as error:
        raise DataError(f"row {number}: {error.problem}", error.choices) from None
    except RecursionError:
        raise DataError(f"row {number}: {too_deep()}") from None
