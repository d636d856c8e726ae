"""The reward functions of examples/rewards.py."""

import json
import signal
import subprocess
import sys
import time

import pytest
from helpers import ROOT

from examples import rewards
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
        ("1e5", "100000", 1),
        ("1/0", "0", 0),
        ("no idea", "none", None),
        ("7", None, None),
        ("7", "", None),
        # A mark wins over later numbers, and the last mark over earlier ones.
        (r"That leaves \boxed{9} hats for the 4 boys.", "9", 1),
        (r"That leaves \boxed{9} hats for the 4 boys.", "4", 0),
        ("#### 31\nI tried 2 ways.", "31", 1),
        ("#### 31\nI tried 2 ways.", "2", 0),
        ("#### **$1,200**, in 2 days", "1200", 1),
        ("#### 1. Add\nSo it is \\boxed{9}.", "9", 1),
        ("#### Step 2\nSo it is 9.", "9", 1),
        ("First I got \\boxed{8}.\n#### 9", "9", 1),
        ("First I got \\boxed{8}. That was a slip of the pen. It is \\boxed{9}.", "8", 0),
        (r"\boxed{8}, \boxed{9}", "9", 0),
        (r"\boxed{no idea} after 9 tries", "9", 0),
        (r"It is \boxed{9", "9", 0),
        # The whole answer counts.
        (r"\boxed{12\text{ cm}^2}", "12", 1),
        ("It is 12 cm^2.", "12", 1),
        ("It is 12 cm^2.", "2", 0),
        (r"\boxed{4\pi}", "4", 0),
        (r"It is 4\pi.", "4", 0),
        ("It is 4π.", "4", 0),
        ("√2", "2", 0),
        ("sqrt(2)", "2", 0),
        ("at 3:30", "30", 0),
        (r"\boxed{(3,4)}", "(7,4)", 0),
        (r"\boxed{(3, 4)}", "(3,4)", 1),
        (r"\boxed{7\sqrt{3}}", r"2\sqrt{3}", 0),
        (r"\boxed{\sqrt{12}}", r"$2\sqrt{3}$", 1),
        (r"So \( x = 1 + \sqrt{2} \), for any $n$.", r"\sqrt{2} + 1", 1),
        ("So\n\\[\nx = \\frac{1}{10}\n\\]", "0.1", 1),
        ("He has $5 and she has $7.", "7", 1),
        (r"It costs \$7.", "It is 7 dollars.", 1),
        (r"\boxed{\pi}", r"So it is $\boxed{\pi}$, as 2 shows.", 1),
        (r"\boxed{25\%}", "25", 1),
        (r"\boxed{3 \times 10^5}", "300000", 1),
        ("0.0000002", "0.0000001", 0),
        (r"\boxed{1\,200}", "1200", 1),
        ("007", "7", 1),
        ("123456789012345678901", "123456789012345678902", 0),
        # Repeating the question earns nothing.
        (r"What is $12 \times 34$?", "408", 0),
        (r"\boxed{23 + 45}", "68", 0),
        (r"\boxed{23 + 45 = 68}", "68", 1),
    ],
)
def test_exact_answer(completion, answer, expected):
    assert exact_answer([completion], answer=[answer]) == [expected]


@pytest.mark.parametrize(
    "completion", [r"\boxed{9^{9^{9^9}}}", "\\boxed{" + r"\text{a}" * 20_000 + "x}", r"\(\[\a{" * 20_000], ids=len
)
def test_a_slow_answer_is_wrong_and_the_scripts_signal_handlers_stay(completion, monkeypatch):
    monkeypatch.setattr(rewards, "SECONDS", 1)
    numbers = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGALRM)
    handlers = [signal.getsignal(number) for number in numbers]
    began = time.process_time()
    assert exact_answer([completion, "7"], answer=["7", "7"]) == [0, 1]
    assert time.process_time() - began < 4
    assert [signal.getsignal(number) for number in numbers] == handlers
    assert signal.alarm(0) == 0  # none is left to go off later


WATCH_WHAT_IS_COMPILED = """
import json, sys
from examples.rewards import exact_answer

compiled = []
sys.addaudithook(lambda event, args: event == "compile" and compiled.append(str(args[0])))
completions = json.loads(sys.argv[1])
exact_answer(completions, [sys.argv[2]] * len(completions))
print(json.dumps(compiled))
"""


def test_no_name_or_expression_of_a_completion_becomes_python():
    series = r"_{n=1}^{\infty} \text{qqzebra}^n / n!"
    formulas = [r"\text{qqzebra}", "qqzebra(1)", "8642 * 9753", rf"\sum{series}", rf"\su\!m{series}"]
    completions = [*formulas, *(rf"\boxed{{{formula}}}" for formula in formulas)]
    command = [sys.executable, "-c", WATCH_WHAT_IS_COMPILED, json.dumps(completions), r"\sqrt{7}"]
    compiled = json.loads(subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout)
    assert compiled  # sympy does read a lone number, such as 7, with `eval`
    assert not [code for code in compiled if "qqzebra" in code or ("8642" in code and "9753" in code)]
