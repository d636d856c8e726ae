"""The reward functions of examples/rewards.py."""

import pytest

from examples.rewards import exact_answer, twenty_words


def test_twenty_words():
    assert twenty_words(["a " * 20, "a " * 25, [{"role": "assistant", "content": ""}]]) == [0, -0.5, -2]


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        ("so 3 + 4 = 7.", "3 + 4 = 7\n#### 7", 1),
        ([{"role": "assistant", "content": "1,200 apples"}], 1200, 1),
        ("2.50", "2.5", 1),
        ("7 or 8", "7", 0),
        ("no idea", "7", 0),
        ("3/2", "1/2", 0),
        ("3 / 2", "2", 0),
        (r"\frac{3}{2}", r"\frac{1}{2}", 0),
        (r"$\boxed{-\dfrac{2}{4}}$", "-0.5", 1),
        (r"\frac{\pi}{2}", "2", 0),
        (".5", "5", 0),
        ("It is .5", "1/2", 1),
        ("It is...5", "5", 1),
        ("−3", "3", 0),
        ("−3", -3, 1),
        ("-$3", "3", 0),
        ("from 2-3", "3", 1),
        ("2^3", "3", 0),
        (r"\sqrt{2}", "2", 0),
        (r"\sqrt{2}", r"\sqrt{2}", 1),
        ("1e5", "5", 0),
        ("0.00001", 1e-5, 1),
        ("1/0", "0", 0),
        ("no idea", "none", None),
        ("7", None, None),
    ],
)
def test_exact_answer(completion, answer, expected):
    assert exact_answer([completion], answer=[answer]) == [expected]
