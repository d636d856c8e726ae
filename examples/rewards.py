"""Reward functions for `--reward_fn examples/rewards.py:NAME`.

Each gets the prompts, the completions and the dataset's other columns as lists, and returns a float or None for each
completion. For chat prompts, a completion is a list of messages. For plain prompts it is one text, in which the replies
of an --env_fn look like the policy's own words. So these functions read `completion_messages`, where a script gives it.
"""

import re
from collections.abc import Sequence

import math_verify
import sympy
from math_verify import LatexExtractionConfig, LatexNormalizationConfig
from math_verify.parser import normalize_latex

Completion = str | list[dict[str, str]]


def text_of(completion: Completion) -> str:
    """The policy's own last message. With --env_fn a reply may follow it, and a tool's answer must earn nothing."""
    if isinstance(completion, str):
        return completion
    return [message["content"] for message in completion if message["role"] == "assistant"][-1]


def twenty_words(
    completions: Sequence[Completion], completion_messages: Sequence[Completion] = (), **columns: object
) -> list[float]:
    """0 at twenty words, and a tenth less for each word more or fewer."""
    return [-abs(len(text_of(completion).split()) - 20) / 10 for completion in completion_messages or completions]


def exact_answer(
    completions: Sequence[Completion],
    answer: Sequence[object],
    completion_messages: Sequence[Completion] = (),
    **columns: object,
) -> list[float | None]:
    """1 if the completion's final answer equals the row's `answer`, 0 if not, and None if `answer` holds no maths."""
    scores: list[float | None] = []
    for completion, row_answer in zip(completion_messages or completions, answer, strict=True):
        truth = read_truth(str(row_answer))
        if truth:
            guess = read_latex(final_answer(text_of(completion)))
            scores.append(float(is_right(truth, guess)))
        else:
            scores.append(None)
    return scores


# ---- Finding the answer in a text. What it means is left to math-verify. ---------------------------------------------

MINUS = r"(?<![\d)])[-−]"  # after a number, it is a dash or a subtraction
NUMBER = r"\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?|(?<![\w.])\.\d+"  # 1,200.5 or 1e-5 or .5
SYMBOL = r"\\[a-z]+(?:\{\S{0,100}\})*|[π√]|sqrt\(?"  # \pi or \frac{1}{2}
JOINER = r" ?/ ?-?|[\^:]-?"
# A number with all that is joined to it, so that neither 3/2 nor 2\pi is taken for 2. The 2 of m^2 is no term.
TERM = rf"(?:{MINUS})?\$?(?<![\^\d])(?:{NUMBER}|{SYMBOL})(?:(?:{JOINER})?(?:{NUMBER}|{SYMBOL}))*"
# $...$ (but not "$5 and $7"), \(...\) or \[...\]
FORMULA = r"\$\$[^$]+\$\$|(?<!\\)\$[^$\s](?:[^$\n]*[^$\s])?\$(?!\d)|\\\(.{1,200}?\\\)|\\\[(?s:.{1,200}?)\\\]"
MATHS = re.compile(rf"{FORMULA}|{TERM}")
MARK = re.compile(rf"\\boxed\{{|####[\s*]*(?P<maths>{MATHS.pattern})")
WORD = re.compile(r"(?<![\\{A-Za-z])[A-Za-z]{3,}")  # one that is not part of a LaTeX command


def final_answer(text: str) -> str:
    r"""What the last \boxed{} holds, or what follows GSM8K's ####. With neither, the last number or formula."""
    marks = list(MARK.finditer(text))
    if not marks:
        numeric = [maths for maths in MATHS.findall(text) if re.search(r"\d", maths)]
        return without_delimiters(numeric[-1]) if numeric else ""
    if marks[-1]["maths"]:
        return without_delimiters(marks[-1]["maths"])
    return normalize_latex(text, LatexNormalizationConfig(basic_latex=False, boxed="last"))


def without_delimiters(maths: str) -> str:
    return re.sub(r"^\\[(\[]|\\[)\]]$|\\?\$", "", maths)


def read_truth(answer: str) -> list[sympy.Basic | str]:
    """A row's answer is maths from end to end, such as (5,2), or it is a worked solution."""
    if MARK.search(answer) or WORD.search(answer):
        return read_latex(final_answer(answer))
    if re.search(r"[\d\\]", answer):
        return read_latex(without_delimiters(answer))
    return []


# ---- Reading and comparing, with math-verify -------------------------------------------------------------------------

SECONDS = 5  # for one reading or comparison, after which the answer is wrong. math-verify uses SIGALRM for this.
LONGEST = 1000  # characters in an answer
TIDY = LatexNormalizationConfig(units=True, malformed_operators=True, nits=True, boxed="none")
AS_IT_IS = LatexExtractionConfig(normalization_config=LatexNormalizationConfig(basic_latex=False, boxed="none"))


def read_latex(latex: str) -> list[sympy.Basic | str]:
    """The readings that math-verify compares: an expression if it can make one, and the text. There may be none.

    A model's text must not be run as Python. So math-verify's reader of plain expressions, which calls `eval`, is not
    used, and a sum or a product stays text: to evaluate one, sympy writes its symbols' names into code, and runs that.
    """
    if not latex or len(latex) > LONGEST:
        return []
    latex = latex.replace("−", "-")
    latex = re.sub(r"(?<=\d)\\,(?=\d{3})", "", latex)  # 1\,200
    latex = re.sub(r"(?<=\d)e([-+]?\d+)$", r"\\times 10^{\1}", latex)  # 1e-5
    latex = normalize_latex(latex, TIDY)
    if r"\sum" in latex or r"\prod" in latex:
        return [latex]
    return math_verify.parse(f"$${latex}$$", [AS_IT_IS], extraction_mode="first_match", parsing_timeout=SECONDS)


def is_right(truth: list[sympy.Basic | str], guess: list[sympy.Basic | str]) -> bool:
    if guess and isinstance(truth[0], sympy.Number) and is_arithmetic(guess[0]):
        return False  # or repeating the question, 12 \times 34, would be paid as 408
    return math_verify.verify(truth, guess, float_rounding=12, timeout_seconds=SECONDS)


def is_arithmetic(reading: sympy.Basic | str) -> bool:
    """Whether it is numbers that are yet to be added or multiplied. 3 × 10^5 and 25% are not."""
    return isinstance(reading, sympy.Add | sympy.Mul) and not reading.has(sympy.Pow, sympy.UnevaluatedExpr)
