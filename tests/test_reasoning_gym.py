"""reasoning-gym's tasks: the rows, the reward, and that no answer is run as Python."""

import importlib
import json
import re
import shlex
import time

import pytest
from helpers import ROOT, need, run, run_command, section
from parrot import parrot

RUN_ANSWERS = ["binary_matrix", "n_queens", "spiral_matrix", "string_insertion", "countdown", "puzzle24"]
RUN_ANSWERS += ["intermediate_integration", "polynomial_multiplication", "simple_integration"]


@pytest.fixture(scope="module")
def tasks():
    need("reasoning_gym")
    return importlib.import_module("examples.reasoning_tasks")


def write(tasks, task, out, **changes):
    tasks.main(tasks.Args(task, out, **dict(num_train=1, num_held_out=1) | changes))
    texts = [(out / f"{split}.jsonl").read_text() for split in ("train", "validation")]
    return [[json.loads(line) for line in text.splitlines()] for text in texts]


def scores(row, *texts):
    from examples.reasoning_rewards import task_score

    columns = {name: [row[name]] * len(texts) for name in ("task", "config", "entry")}
    return task_score([[{"role": "assistant", "content": text}] for text in texts], **columns)


def row_of(task, **entry):
    return dict(task=task, config="{}", entry=json.dumps(entry))


def test_the_splits_share_no_question_even_where_the_task_repeats_itself(tasks, tmp_path):
    """Two digits and a sign make 200 questions."""
    small = dict(config=json.dumps(dict(min_terms=2, max_terms=2, min_digits=1, max_digits=1)), num_held_out=50)
    train, held_out = write(tasks, "chain_sum", tmp_path / "a", num_train=100, **small)
    assert (len(train), len(held_out)) == (100, 50)
    assert len({row["prompt"][-1]["content"] for row in train + held_out}) == 150
    assert write(tasks, "chain_sum", tmp_path / "b", num_train=100, **small) == [train, held_out]
    with pytest.raises(SystemExit, match="error: chain_sum gave only 200 questions"):
        write(tasks, "chain_sum", tmp_path / "c", num_train=151, **small)
    with pytest.raises(SystemExit, match="holds other rows"):
        write(tasks, "chain_sum", tmp_path / "a", num_train=100, seed=1, **small)


@pytest.mark.parametrize(
    "task, config, cause",
    [
        ("sums", "{}", "no task sums.*chain_sum"),
        ("chain_sum", '{"terms": 2}', "'terms'"),
        ("chain_sum", "{", "--config"),
    ],
)
def test_a_wrong_task_or_setting_is_named(task, config, cause, tasks, tmp_path):
    with pytest.raises(SystemExit, match=f"error: .*{cause}"):
        write(tasks, task, tmp_path, config=config)


def test_the_answer_is_in_the_last_tags_or_on_the_last_line(tasks):
    texts = ["<answer>b</answer> or <answer> cat </answer>!", "Well.\ncat\n", "<answer>a cat.</answer>", "cat\ndog"]
    texts.append("<think><answer>cat</answer></think>")
    assert scores(row_of("word_sequence_reversal", answer="cat"), *texts) == [1, 1, 3 / 6, 0, 0]


@pytest.mark.parametrize("task", [*RUN_ANSWERS, "game_of_life_halting", "rearc", "prime_factorization"])
def test_the_tasks_own_answer_passes_and_code_is_neither_paid_nor_run(task, tasks, tmp_path):
    [row], _ = write(tasks, task, tmp_path)
    code = f"open('{tmp_path}/ran', 'w').close()"
    right, wrong = scores(row, f"<answer>{json.loads(row['entry'])['answer']}</answer>", code)
    assert right == 1 and wrong <= 0.05
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_every_task_can_be_written_and_won_and_none_runs_code(tasks, tmp_path):
    names = sorted(tasks.reasoning_gym.factory.DATASETS.keys() - {"composite"})
    code = f"open('{tmp_path}/ran', 'w').close()"
    for task in names:
        [row], _ = write(tasks, task, tmp_path / task)
        assert tasks.is_solvable(row), task
        assert max(scores(row, code, f"[{code}]", "")) < 0.5, task
        assert not (tmp_path / "ran").exists(), task
    assert len(names) == 105


def test_formulas_and_lists_are_still_understood(tasks):
    countdown = row_of("countdown", metadata=dict(numbers=[2, 3, 4], target=6))
    began = time.process_time()
    assert scores(countdown, "4 / 2 * 3", "(4 - 2)*3", "2 + 3 + 4", "9**9**9") == [1, 1, 0.05, 0.01]
    assert time.process_time() - began < 2
    integral = row_of("simple_integration", metadata=dict(variable="x", integrand="2*x"))
    assert scores(integral, "x*x + C", "x**2 + sin(pi)", "x**3", "Integral(2*x, x)") == [1, 1, 0, 0]
    assert scores(row_of("spiral_matrix", answer="1 2"), "[1, 2]") == [0.1]


def test_grpo_is_paid_by_the_task(tasks, tmp_path):
    config = json.dumps(dict(min_terms=2, max_terms=2, min_digits=1, max_digits=1))
    _, held_out = write(tasks, "chain_sum", tmp_path / "data", config=config, num_held_out=8)
    answers = [json.loads(row["entry"])["answer"] for row in held_out]
    flags = dict(model_name_or_path=parrot(tmp_path / "policy", "smollm2", f"<answer>{answers[0]}</answer>"))
    flags |= dict(dataset_name=tmp_path / "data", dataset_eval_split="validation", total_episodes=0, kl_coef=0)
    flags |= dict(reward_fn=f"{ROOT}/examples/reasoning_rewards.py:task_score", eval_num_generations=1)
    assert run("grpo", tmp_path / "out", flags).metric("eval/pass@1") == [answers.count(answers[0]) / 8]


def test_the_manuals_command_writes_the_data_of_its_next_one(tasks, tmp_path):
    manual = section("rewards", "Tasks from reasoning-gym").replace("\\\n", " ")
    words, folder = re.search(r"python -m examples.reasoning_tasks (.*)\n.*--dataset_name (\S+)", manual).groups()
    before = f"import os; os.chdir({str(tmp_path)!r})"
    run_command([ROOT / "examples/reasoning_tasks.py", *shlex.split(words)], check=True, before=before)
    assert len((tmp_path / folder / "train.jsonl").read_text().splitlines()) == 2000
