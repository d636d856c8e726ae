"""Environments for `grpo.py --env_fn examples/environments.py:NAME`. See docs/multi-turn.md.

Each is called after a turn of the policy, with one episode's prompt, its completion so far and the row's other columns.
It returns what the policy sees next, or None to end the episode.
"""

import ast
import decimal
import json
import re
from collections.abc import Callable

# ---- A calculator, for chats -----------------------------------------------------------------------------------------

PARAMETERS = {"type": "object", "properties": {"expression": {"type": "string"}}, "required": ["expression"]}
FUNCTION = {"name": "calculator", "description": "Arithmetic with + - * / ** and brackets.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]  # for the dataset's `tools` column

LONGEST = 200  # characters in an expression
UNDEFINED = "error: undefined or too large"
EXACT = decimal.Context(prec=40, Emin=-99, Emax=99)  # so 9**9**9 overflows at once
UNARY: dict[type, Callable[[decimal.Decimal], decimal.Decimal]] = {ast.UAdd: EXACT.plus, ast.USub: EXACT.minus}
BINARY: dict[type, Callable[[decimal.Decimal, decimal.Decimal], decimal.Decimal]] = {
    ast.Add: EXACT.add,
    ast.Sub: EXACT.subtract,
    ast.Mult: EXACT.multiply,
    ast.Div: EXACT.divide,
    ast.Pow: EXACT.power,
}


def calculator(completion: list[dict], **columns: object) -> list[dict] | None:
    """Answers each <tool_call> of the last turn, in the format of Qwen2.5 and Qwen3. A turn with none is the last."""
    _, _, said = completion[-1]["content"].rpartition("</think>")
    calls = re.findall(r"(?s)<tool_call>(.*?)</tool_call>", said)
    if not calls:
        return None
    return [{"role": "tool", "name": "calculator", "content": answer_call(call)} for call in calls]


def answer_call(call: str) -> str:
    """A bad call is the policy's mistake, so it gets a message and the run goes on."""
    try:
        match json.loads(call):
            case {"name": "calculator", "arguments": {"expression": str(expression)}} if len(expression) <= LONGEST:
                value = evaluate(ast.parse(expression.strip(), mode="eval").body)
                return f"{EXACT.normalize(value):f}" if value.is_finite() else UNDEFINED
        return f"error: call calculator with an expression of at most {LONGEST} characters"
    except ArithmeticError:
        return UNDEFINED
    except (SyntaxError, ValueError, RecursionError):
        return "error: write JSON, and in the expression only numbers, + - * / ** and brackets"


def evaluate(node: ast.expr) -> decimal.Decimal:
    """Walks the syntax tree: a model's text must never reach `eval`."""
    match node:
        case ast.Constant(value) if type(value) in (int, float):
            return EXACT.create_decimal(str(value))
        case ast.UnaryOp(operator, operand) if type(operator) in UNARY:
            return UNARY[type(operator)](evaluate(operand))
        case ast.BinOp(left, operator, right) if type(operator) in BINARY:
            return BINARY[type(operator)](evaluate(left), evaluate(right))
    raise ValueError("not arithmetic")


# ---- A guessing game, in plain text ----------------------------------------------------------------------------------

ASK = "Guess:"  # a prompt ends with this too, and --stop_strings with a newline ends each guess


def guessing_game(completion: str, secret: int | str, **columns: object) -> str | None:
    """Says whether the row's `secret` is higher or lower than the last guess."""
    guess = last_guess(completion)
    if guess is None:
        return f"Say a number.\n{ASK}"
    if guess == float(secret):
        return None
    hint = "Higher" if float(secret) > guess else "Lower"
    return f"{hint}.\n{ASK}"


def guessed(completions: list[str], secret: list[int | str], **columns: object) -> list[float]:
    """The game's reward function: 1 if the last guess is right."""
    return [float(last_guess(text) == float(truth)) for text, truth in zip(completions, secret, strict=True)]


def last_guess(completion: str) -> float | None:
    """A turn's last number, so that listing many wins nothing."""
    _, _, last_turn = completion.rpartition(ASK)
    numbers = re.findall(r"-?\d+(?:\.\d+)?", last_turn)
    return float(numbers[-1]) if numbers else None
