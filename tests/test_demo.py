"""The demo's parts that need no training. `make demo` is the test of the whole."""

import gzip
import importlib
import json
from pathlib import Path

import pytest
import tyro
from benchmark_support import ALWAYS_CAT, tiny_model

from benchmark.demo import __main__ as demo
from benchmark.demo import classifier, data, prompts, stages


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


@pytest.mark.parametrize(("frontier", "count"), [(False, 6), (True, 13)])
def test_the_scripts_accept_every_command(frontier, count):
    plan = stages.plan(Path("out"), frontier, scale=1.0, seed=0)
    assert len({stage.folder for stage in plan}) == count
    for stage in plan:
        args = tyro.cli(importlib.import_module(stage.script).Args, args=stage.command()[1:])
        args.derive_sizes(1, 400)
        if stage.script in ("ppo", "rloo", "online_dpo"):
            sources = (None, "benchmark/demo/classifier.py:reward") if frontier else ("out/reward_model", None)
            assert (args.reward_model_path, args.reward_fn) == sources
            assert args.batch_size * (2 if stage.script == "online_dpo" else 1) == 32
        if frontier and stage.script != "sft":
            assert stage.folder.name == f"{stage.script}-{args.beta if 'dpo' in stage.script else args.kl_coef}"


def test_finished_work_is_skipped_and_broken_work_is_not(tmp_path):
    with pytest.raises(ZeroDivisionError):
        demo.once(tmp_path, "sum", lambda: 1 / 0)
    calls = []
    demo.once(tmp_path, "sum", lambda: calls.append(1))
    demo.once(tmp_path, "sum", lambda: calls.append(2))
    assert calls == [1]


def test_a_folder_from_other_settings_is_refused(tmp_path):
    demo.claim(demo.Args(out=tmp_path))
    demo.claim(demo.Args(out=tmp_path))
    with pytest.raises(SystemExit, match="other settings"):
        demo.claim(demo.Args(out=tmp_path, scale=2.0))


@pytest.mark.slow
def test_the_classifier_judges_whole_sentences_in_the_report(tmp_path):
    praise, blame = classifier.p_positive(["It was", "It was not"], [" good.", " good."])
    assert praise > 0.99 and blame < 0.01
    tiny_model(tmp_path / "sft", probabilities=[1, 0, 0, 0, 0, 0, 0, 0])
    tiny_model(tmp_path / "ppo", probabilities=ALWAYS_CAT)
    demo.judge(demo.Args(out=tmp_path), [tmp_path / "ppo"], ["It was good.", "It was bad."])
    rows = (tmp_path / "results.md").read_text(encoding="utf-8").splitlines()
    sft, ppo = (next(row for row in rows if row.startswith(f"| {name} ")).split(" | ") for name in ("SFT", "PPO"))
    assert sft[-2].startswith("0.50 ") and ppo[-2] == "0.00"  # with the EOS rule: one of two, and no sentence ends
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")
