"""The demo's parts that need no training. `make demo` is the test of the whole."""

import gzip
import importlib
import json
from pathlib import Path

import pytest
import torch
import tyro
from transformers import GPT2Config, GPT2LMHeadModel

from benchmark.demo import __main__ as demo
from benchmark.demo import data, models, prompts, report, stages


def test_unseen_openings_share_no_subject_or_frame_with_training():
    train, unseen = prompts.written_openings()
    assert (len(set(train)), len(set(unseen))) == (200, 64)
    assert not set(prompts.UNSEEN_SUBJECTS) & {word for opening in train for word in opening.split()}
    assert not set(prompts.UNSEEN_FRAMES) & set(prompts.TRAIN_FRAMES)


def test_draw_uses_every_opening_before_it_repeats_one():
    drawn = prompts.draw(list("abcde"), 7, seed=0)
    assert sorted(drawn[:5]) == list("abcde")
    assert drawn[5:] == drawn[:2]


def write_reviews(folder, **splits):
    for split, texts in splits.items():
        lines = "".join(json.dumps({"text": text, "label": 1}) + "\n" for text in texts)
        (folder / f"{split}.jsonl.gz").write_bytes(gzip.compress(lines.encode()))


def test_imdb_openings_are_three_words_and_never_on_both_sides(tmp_path):
    write_reviews(tmp_path, train=["a b<br /><br />c d", "too short"], test=["a b c other", "u v w x y z"])
    assert prompts.imdb_openings(tmp_path) == (["a b c"], ["u v w"])


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        ({}, "train.jsonl.gz must be gzipped JSON lines"),
        ({"train": ["short"]}, "no review of more than 3 words"),
        ({"train": ["a b c d e f"], "test": ["a b c d e g"]}, "opens like a training review"),
    ],
)
def test_a_useless_imdb_folder_is_refused_before_anything_is_written(tmp_path, splits, message):
    write_reviews(tmp_path, **splits)
    with pytest.raises(SystemExit, match=message):
        demo.main(demo.Args(out=tmp_path / "out", imdb=tmp_path))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("text", "sentence"),
    [
        (" great, wasn't it!\"", " great, wasn't it!"),
        (" dull. And", " dull."),
        (" long and", None),
        (" at: http://www.", None),
        (" odd\nReally.", None),
        (" .", None),
    ],
)
def test_first_sentence(text, sentence):
    assert data.first_sentence(text) == sentence


def test_pairs_set_clear_positives_against_clear_negatives_of_the_same_opening():
    labelled = [("A", "good", 0.95), ("B", "fine", 0.99), ("A", "bad", 0.02), ("A", "meh", 0.4), ("A", "great", 1.0)]
    labelled += [("C", "awful", 0.0), ("B", "so-so", 0.2)]
    rows = [{"prompt": prompt, "completion": completion} for prompt, completion, _ in labelled]
    assert data.make_pairs(rows, [score for *_, score in labelled]) == [
        {"prompt": "A", "chosen": "good", "rejected": "bad"},
        {"prompt": "A", "chosen": "great", "rejected": "bad"},
    ]


def test_validation_pairs_have_their_own_openings():
    train, validation = data.split_pairs([{"prompt": str(i % 16)} for i in range(48)], seed=0)
    assert (len(train), len(validation)) == (42, 6)
    assert not {pair["prompt"] for pair in train} & {pair["prompt"] for pair in validation}


@pytest.fixture
def model():
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=5, n_embd=8, n_layer=1, n_head=1, initializer_range=0.3, eos_token_id=0)
    return GPT2LMHeadModel(config).eval().requires_grad_(False)


def plain_logprobs(model, ids):
    return (model(torch.tensor([ids])).logits[0, -1] / 0.7).log_softmax(-1)


def test_both_log_probabilities_equal_a_token_by_token_forward(model):
    openings = [[1, 2], [3], [4, 1], [2, 2, 3]]
    samples = models.sample(model, openings, k=6, length=4, temperature=0.7, stop_ids={0}, seed=0)
    assert [each.prompt_ids for each in samples] == [opening for opening in openings for _ in range(6)]
    assert {len(each.ids) for each in samples} == {1, 2, 3, 4}
    assert all(0 not in each.ids[:-1] and (each.ids[-1] == 0 or len(each.ids) == 4) for each in samples)
    expected = [
        sum(float(plain_logprobs(model, each.prompt_ids + each.ids[:t])[token]) for t, token in enumerate(each.ids))
        for each in samples
    ]
    assert [each.logprob for each in samples] == pytest.approx(expected, abs=1e-5)
    assert models.logprobs(model, samples, 0.7) == pytest.approx(expected, abs=1e-5)


def test_samples_follow_the_tempered_distribution(model):
    samples = models.sample(model, [[1, 2]], k=5000, length=1, temperature=0.7, stop_ids={0}, seed=0)
    shares = torch.tensor([each.ids[0] for each in samples]).bincount(minlength=5) / 5000
    assert shares.tolist() == pytest.approx(plain_logprobs(model, [1, 2]).exp().tolist(), abs=0.02)


@pytest.mark.parametrize(("frontier", "count"), [(False, 6), (True, 13)])
def test_the_scripts_accept_every_command(frontier, count):
    plan = stages.plan(Path("out"), frontier, scale=1.0, seed=0)
    assert len({stage.folder for stage in plan}) == count
    for stage in plan:
        args = tyro.cli(importlib.import_module(stage.script).Args, args=stage.command()[1:])
        args.derive_sizes(1, 400)
        if stage.script in ("ppo", "rloo", "online_dpo"):
            sources = (None, "benchmark/demo/models.py:reward") if frontier else ("out/reward_model", None)
            assert (args.reward_model_path, args.reward_fn) == sources
            assert args.batch_size * (2 if stage.script == "online_dpo" else 1) == 32
        if stage.beta is not None:
            assert (args.beta if "dpo" in stage.script else args.kl_coef) == stage.beta


def test_finished_work_is_skipped_and_broken_work_is_not(tmp_path):
    with pytest.raises(ZeroDivisionError):
        demo.once(tmp_path, "sum", lambda: 1 / 0)
    assert demo.once(tmp_path, "sum", lambda: [1]) == [1]
    assert demo.once(tmp_path, "sum", lambda: [2]) == [1]


def test_a_folder_from_other_settings_is_refused(tmp_path):
    demo.claim(demo.Args(out=tmp_path))
    demo.claim(demo.Args(out=tmp_path))
    with pytest.raises(SystemExit, match="other settings"):
        demo.claim(demo.Args(out=tmp_path, scale=2.0))


def result(script, beta, scores, kls, completions=(" a", " b")):
    columns = zip(completions, scores, kls, (3, 6), (True, False), strict=True)
    keys = ("completion", "p_positive", "kl", "tokens", "ended")
    return report.Result(script, beta, [dict(zip(keys, row, strict=True), prompt="It is") for row in columns])


def test_table_and_samples():
    results = [result("sft", None, (0.2, 0.6), (0, 0)), result("ppo", 0.1, (0.7, 0.9), (1, 4), (" c\n", " c\n"))]
    cells = [cell.strip() for cell in report.table(results).splitlines()[-1].strip("|").split("|")]
    # The standard error of two values is half their distance. The gains, 0.5 and 0.3, are taken row by row.
    assert cells == ["PPO (β 0.1)", "0.80 ± 0.10", "+0.40 ± 0.10", "2.50 ± 1.50", "4.5", "50%", "50%"]
    assert report.samples(results, 1) == "SFT          0.20  'It is a'\nPPO (β 0.1)  0.70  'It is c\\n'"


def test_plot_puts_each_run_at_its_mean_kl_and_score():
    results = [result(script, 0.1, (0.5, 1.0), (i, i + 2)) for i, script in enumerate(stages.NAMES)]
    results.append(result("ppo", 0.5, (0.0, 0.5), (0, 1)))
    curves = {each.get_label(): each[0].get_xydata().tolist() for each in report.plot(results).axes[0].containers}
    assert list(curves) == ["SFT", "DPO", "PPO", "RLOO", "Online DPO"]
    assert curves["PPO"] == [[3, 0.75], [0.5, 0.25]]
