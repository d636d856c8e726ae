"""Means and win rates with 95% intervals over prompts, and the margin of a mean over seeds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Z = 1.959964  # 95% of a normal distribution lies within this many standard deviations of its mean


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def mean(values: Sequence[float]) -> Estimate:
    """With the normal interval, which needs at least two values."""
    value = float(np.mean(values))
    if len(values) < 2:
        return Estimate(value, math.nan, math.nan)
    margin = Z * float(np.std(values, ddof=1) / np.sqrt(len(values)))
    return Estimate(value, value - margin, value + margin)


def mean_share(values: Sequence[float]) -> Estimate:
    """The mean of values that lie between 0 and 1. So does its interval."""
    return Estimate(*np.clip(mean(values), 0, 1).tolist())


def margin_over_seeds(n: int) -> float:
    """Half the width of Student's 95% interval for a mean of n values, in their standard deviations."""
    if n < 2:
        return 0.0
    # With ν = n − 1 degrees of freedom and t = √ν tan θ, the angle θ has the density cos^(ν−1) θ. Integrate that.
    edges = np.linspace(0, np.pi / 2, 10_001)
    middles = (edges[1:] + edges[:-1]) / 2
    mass = np.cumsum(np.cos(middles) ** (n - 2))
    angle = np.interp(0.95 * mass[-1], mass, edges[1:])
    return float(np.tan(angle) * ((n - 1) / n) ** 0.5)  # t / √n


def proportion(share: float, n: int) -> Estimate:
    """With Wilson's interval, which stays honest at 0 and 1. Ties counted as halves make it conservative."""
    centre = (share + Z**2 / (2 * n)) / (1 + Z**2 / n)
    margin = Z * (share * (1 - share) / n + Z**2 / (4 * n**2)) ** 0.5 / (1 + Z**2 / n)
    return Estimate(share, max(0.0, centre - margin), min(1.0, centre + margin))


def win(ours: float, theirs: float) -> float:
    if ours == theirs:
        return 0.5
    return 1.0 if ours > theirs else 0.0


def rate(outcomes: Sequence[float]) -> Estimate:
    """The share of wins, or of anything else that is 0 or 1."""
    return proportion(sum(outcomes) / len(outcomes), len(outcomes))


def length_controlled(wins: Sequence[float], log_length_ratios: Sequence[float]) -> Estimate:
    """The win rate at equal length: fit P(win) = sigmoid(a + b * log(length / reference length)), return sigmoid(a).

    A weak prior keeps the fit finite when length explains every verdict. The interval comes from the fit's curvature,
    so it widens when few responses are near their reference's length.
    """
    features = np.stack([np.ones(len(wins)), np.array(log_length_ratios)], axis=1)  # [prompts, 2]
    weights = np.zeros(2)  # a and b
    prior = np.eye(2) / 100
    for _ in range(100):  # Newton's method, with its steps capped
        predicted = sigmoid(features @ weights)
        gradient = features.T @ (np.array(wins) - predicted) - prior @ weights
        curvature = (features.T * predicted * (1 - predicted)) @ features + prior
        step = np.linalg.solve(curvature, gradient)
        weights += step / max(1.0, np.abs(step).max())
    a = weights[0]
    margin = Z * np.sqrt(np.linalg.inv(curvature)[0, 0])
    return Estimate(*sigmoid(np.array([a, a - margin, a + margin])).tolist())


def sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2
