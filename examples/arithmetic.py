"""An exact calculator, as a plain function for a Toolbox."""

import ast
import decimal
from collections.abc import Callable

LONGEST = 200  # characters in an expression
EXACT = decimal.Context(prec=40, Emin=-99, Emax=99)  # so 9**9**9 overflows at once
UNARY: dict[type, Callable[[decimal.Decimal], decimal.Decimal]] = {ast.UAdd: EXACT.plus, ast.USub: EXACT.minus}
BINARY: dict[type, Callable[[decimal.Decimal, decimal.Decimal], decimal.Decimal]] = {
    ast.Add: EXACT.add,
    ast.Sub: EXACT.subtract,
    ast.Mult: EXACT.multiply,
    ast.Div: EXACT.divide,
    ast.Pow: EXACT.power,
}


def calculator(expression: str) -> str:
    """Arithmetic with + - * / ** and brackets.

    Args:
        expression: Such as (2 + 3) * 4.
    """
    if not isinstance(expression, str) or len(expression) > LONGEST:
        raise ValueError(f"give the expression as text of at most {LONGEST} characters")
    try:
        value = evaluate(ast.parse(expression.strip(), mode="eval").body)
    except ArithmeticError:
        raise ValueError("undefined or too large") from None
    if not value.is_finite():
        raise ValueError("undefined or too large")
    return f"{EXACT.normalize(value):f}"


def evaluate(node: ast.expr) -> decimal.Decimal:
    """Walks the syntax tree: a model's text must never reach `eval`."""
    match node:
        case ast.Constant(value) if type(value) in (int, float):
            return EXACT.create_decimal(str(value))
        case ast.UnaryOp(operator, operand) if type(operator) in UNARY:
            return UNARY[type(operator)](evaluate(operand))
        case ast.BinOp(left, operator, right) if type(operator) in BINARY:
            return BINARY[type(operator)](evaluate(left), evaluate(right))
    raise ValueError("write only numbers, + - * / ** and brackets")
