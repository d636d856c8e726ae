"""A stand-in for sympy's `parse_expr`, which runs its text as Python. This one only walks the syntax tree."""

import ast
import operator
from collections.abc import Callable

import sympy

LARGEST_EXPONENT = 100
CONSTANTS = {"E": sympy.E, "I": sympy.I, "pi": sympy.pi}
FUNCTIONS = "sqrt exp log ln sin cos tan cot sec csc asin acos atan sinh cosh tanh Abs".split()
UNARY: dict[type, Callable] = {ast.UAdd: operator.pos, ast.USub: operator.neg}
BINARY: dict[type, Callable] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


def parse_formula(text: str, local_dict: dict[str, sympy.Expr] | None = None) -> sympy.Expr:
    """Numbers, variables of one letter, + - * / ** and the usual functions. All else raises an exception."""
    return build(ast.parse(text.strip(), mode="eval").body, CONSTANTS | (local_dict or {}))


def build(node: ast.expr, names: dict[str, sympy.Expr]) -> sympy.Expr:
    match node:
        case ast.Constant(value) if type(value) in (int, float):
            return sympy.Number(value)
        case ast.Name(name) if name in names:
            return names[name]
        case ast.Name(name) if len(name) == 1:
            return sympy.Symbol(name)
        case ast.UnaryOp(sign, operand) if type(sign) in UNARY:
            return UNARY[type(sign)](build(operand, names))
        case ast.BinOp(left, sign, right) if type(sign) in BINARY:
            return BINARY[type(sign)](build(left, names), build(right, names))
        case ast.BinOp(left, ast.Pow(), right):
            exponent = build(right, names)
            if exponent.is_number and abs(exponent) > LARGEST_EXPONENT:
                raise ValueError("the exponent is too large")
            return build(left, names) ** exponent
        case ast.Call(ast.Name(name), [argument], []) if name in FUNCTIONS:
            return getattr(sympy, name)(build(argument, names))
    raise ValueError("not a formula")
