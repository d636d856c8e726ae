import pytest
import tyro
from benchmark_support import made_up_data, word_tokenizer

from benchmark import prepare
from benchmark.files import read_rows, write_rows


def run(task, data, out, *flags):
    prepare.main(tyro.cli(prepare.Args, args=[task, "--data", str(data), "--out", str(out), *map(str, flags)]))
    return {f"{path.parent.name}/{path.stem}": read_rows(path) for path in out.glob("*/*.jsonl")}


@pytest.mark.parametrize(
    ("room", "kept"), [(14, "one\n\ntwo\nthree"), (13, "one\n\ntwo"), (7, "one\n"), (3, "one"), (2, "on"), (0, "")]
)
def test_a_long_post_loses_lines_and_then_characters(room, kept):
    frame = "SUBREDDIT: r/s\n\nTITLE: {t}\n\nPOST: %s\n\nTL;DR:"
    prompt = prepare.tldr_prompt("s", "{t}", "one\n\ntwo\nthree", lambda text: len(text) <= len(frame % "") + room)
    assert prompt == frame % kept


def test_a_long_paragraph_is_cut_in_few_tries_where_the_plain_rule_cuts_it():
    tries = []

    def fits(prompt):  # like a tokenizer, it spends more on a part of a word than on the whole
        tries.append(prompt)
        return sum(1 if word == "wonderful" else 3 for word in prompt.split()) <= 100

    post = "wonderful " * 800
    prompt = prepare.tldr_prompt("s", "t", post, fits)
    assert len(tries) < 50
    frame = prepare.TLDR_TEMPLATE.format(subreddit="s", title="t", post="%s")
    while not fits(frame % post):
        post = post[:-1]
    assert prompt == frame % post


def test_a_title_that_cannot_fit_is_refused():
    with pytest.raises(SystemExit, match="even without its post"):
        prepare.tldr_prompt("s", "t", "post", lambda text: False)


def test_tldr_layouts_become_our_columns(tmp_path, capsys):
    word_tokenizer().save_pretrained(tmp_path / "tokenizer")
    post = {"subreddit": "cats", "title": "Hi", "post": "a b\nc d"}  # 6 words of template and 4 of post
    news = {"subreddit": None, "title": "News", "post": None, "article": "Today"}
    summaries = [{"text": " first"}, {"text": " second"}]
    for split in ("train", "valid"):
        write_rows(tmp_path / f"raw/posts/{split}.jsonl", [{**post, "summary": "short"}])
        rows = [{"info": info, "summaries": summaries, "choice": 1} for info in (post | {"article": None}, news)]
        write_rows(tmp_path / f"raw/comparisons/{split}.jsonl", rows)
    flags = ["--tokenizer", tmp_path / "tokenizer", "--max_prompt_length", 9]
    files = run("tldr", tmp_path / "raw", tmp_path / "out", *flags)
    prompt = "SUBREDDIT: r/cats\n\nTITLE: Hi\n\nPOST: a b\n\nTL;DR:"
    for split in ("train", "validation"):
        assert files[f"sft/{split}"] == [{"prompt": prompt, "completion": " short"}]
        assert files[f"preferences/{split}"] == [{"prompt": prompt, "chosen": " second", "rejected": " first"}]
    assert "left out 1 rows" in capsys.readouterr().out


def test_hh_is_cut_at_the_last_shared_marker(tmp_path):
    first = "\n\nHuman: a\n\nAssistant:"
    second = " b\n\nHuman: c\n\nAssistant:"
    rows = [
        {"chosen": first + second + " yes", "rejected": first + second + " yet"},
        {"chosen": first + second + " yes", "rejected": first + " other\n\nHuman: c\n\nAssistant: no"},
    ]
    for split in ("train", "test"):
        write_rows(tmp_path / f"raw/{split}.jsonl", rows)
    files = run("hh", tmp_path / "raw", tmp_path / "out")
    assert files["sft/train"] == [{"prompt": first + second, "completion": " yes"}]  # once for each prompt
    assert sorted(files["preferences/validation"], key=lambda row: row["prompt"]) == [
        {"prompt": first, "chosen": second + " yes", "rejected": " other\n\nHuman: c\n\nAssistant: no"},
        {"prompt": first + second, "chosen": " yes", "rejected": " yet"},
    ]


def test_ultrafeedback_without_a_test_split_holds_out_whole_prompts(tmp_path):
    good = {"role": "assistant", "content": "good"}
    bad = {"role": "assistant", "content": "bad"}
    questions = [{"role": "user", "content": str(n % 3)} for n in range(6)]
    write_rows(tmp_path / "raw/sample.jsonl", [{"chosen": [q, good], "rejected": [q, bad]} for q in questions])
    files = run("ultrafeedback", tmp_path / "raw", tmp_path / "out")
    held_out = files["sft/validation"][0]["prompt"]
    assert files["sft/validation"] == [{"prompt": held_out, "completion": [good]}] * 2
    assert files["preferences/validation"] == [{"prompt": held_out, "chosen": [good], "rejected": [bad]}] * 2
    assert [row["prompt"] != held_out for row in files["preferences/train"]] == [True] * 4


def test_a_smaller_sample_is_the_start_of_a_larger_one(tmp_path):
    data = made_up_data("hh", tmp_path / "raw")
    whole = run("hh", data, tmp_path / "whole")
    sample = run("hh", data, tmp_path / "sample", "--max_train_rows", 3, "--max_validation_rows", 1)
    assert sample == {name: rows[: 3 if "train" in name else 1] for name, rows in whole.items()}


@pytest.mark.parametrize(
    ("task", "folder", "message"),
    [
        ("hh", "absent", "not a folder"),
        ("tldr", "raw", "posts and comparisons"),
        ("hh", "raw", "row 0 .*KeyError.*chosen.*text"),
    ],
)
def test_bad_data_is_named(tmp_path, task, folder, message):
    write_rows(tmp_path / "raw/train.jsonl", [{"text": "hello"}])
    with pytest.raises(SystemExit, match=message):
        run(task, tmp_path / folder, tmp_path / "out")
