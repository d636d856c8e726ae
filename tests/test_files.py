"""Files as people save them give the rows of a clean file, or a message that names the cause."""

import csv
import gzip
import io
import json
import os
import re
from functools import partial

import datasets
import pandas as pd
import pytest
from helpers import assert_refused, run
from reading import chat, command, read_all, show
from stand_ins import stand_in
from tiny import write_rows
from transformers import AutoTokenizer

ROWS = [
    {"prompt": "007", "completion": "2024-01-01"},
    {"prompt": "NA", "completion": "None"},
    {"prompt": 'a "b", c; é\nd', "completion": "null"},
    {"prompt": " 1e3", "completion": "007"},
]
EXPECTED = [f"{row['prompt']}[[{row['completion']}<|im_end|>]]" for row in ROWS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
BOM = "\ufeff"
PROMPTS = ["Hello, you", "Dear John,", "a; b", "if a:\n\tb", "a\tb", 'say "c"']


def table(delimiter=",", header=("prompt", "completion")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([header, *(row.values() for row in ROWS)])
    return text.getvalue()


GOOD = {
    "clean.jsonl": LINES,
    "bom_crlf.jsonl": BOM + LINES.replace("\n", "\r\n"),
    "blank_rows.jsonl": "\n" + LINES.replace("\n", "\n \n"),
    "names.jsonl": LINES.replace('"prompt"', '" Prompt"').replace('"completion"', '"COMPLETION "'),
    "lines.json": LINES,
    "array.json": BOM + "\n " + json.dumps(ROWS, indent=2),
    "comma.csv": table(),
    "excel.CSV": BOM + table(";") + ";\r\n\r\n",
    "names.csv": "\r\n" + table(header=(" Prompt ", "Completion")),
    "empty_first_row.csv": ",\r\n" + table(),
    "crlf_in_cells.csv": table().replace("\r\n", "\n").replace("\n", "\r\n"),
    "tabs.tsv": table("\t"),
    "packed.csv.gz": gzip.compress(table().encode()),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "odd [1].jsonl": LINES,
    "wrapped.json": json.dumps({"version": 3, "data": ROWS}, indent=2),
    "wrapped_in_one_line.jsonl": json.dumps({"id": 3, "rows": ROWS}),
    "splits.json": json.dumps({"test": ROWS[:1], "train": ROWS}),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "other_names.jsonl": LINES.replace('"prompt"', '"question"').replace('"completion"', '"answer"'),
}
BAD = {
    "missing.jsonl": ('{"title": "a", "body": "b"}', ["row 1", "`completion`", "title"]),
    "title.csv": ("My data\n" + table(), ["title above", "my data"]),
    "padded_title.csv": ("My data,\n" + table(), ["`completion`", "my data"]),
    "empty.jsonl": ("\n", ["no rows"]),
    "header_only.csv": ("prompt,completion\n", ["no rows"]),
    "unusable.csv": ("prompt,completion\na,\n", ["no usable row", "an empty answer"]),
    "twice.csv": ("prompt,Prompt,completion\na,b,c\n", ["twice"]),
    "unquoted.csv": ("prompt,completion\na,b\nc,d, e\n", ["line 3", "quote cells"]),
    "inner_quote.tsv": ('prompt\tcompletion\na\tb\n"Hi" he said\tc\n', ["line 3", "quote cells"]),
    "open_quote.csv": ('prompt,completion\n"a\nb",c\n"d,e\nf,g\n', ["line 4", "quote cells"]),
    "strings.json": ('["a", "b"]', ["row 1", "name its columns"]),
    "nan.jsonl": ('{"prompt": "a", "completion": NaN}', ["no usable row", "an empty answer"]),
    "broken.jsonl": (LINES + '{"prompt": \n', ["row 5", "not JSON"]),
    "stray_quotes.tsv": ('prompt\tcompletion\na\t"To be\nb\tIt is 12"\nc\td\n', ["line 2", "quote cells"]),
    "book.xlsx": (b"PK\x03\x04\x14\x00\xe9\x9b\xff", ["as CSV"]),
    "latin.csv": (table().encode("latin-1"), ["save it as UTF-8"]),
    "utf16.csv": (table().encode("utf-16"), ["save it as UTF-8"]),
    "cut_off.json": (json.dumps({"data": ROWS}, indent=2)[:-9], ["not JSON", "line"]),
    "only_test.json": (json.dumps({"test": ROWS}), ["`train`", "--split test"]),
    "null.jsonl": ("null\n" + LINES, ["row 1", "name its columns"]),
    "twice.jsonl": ('{"prompt": "a", "Prompt": "b", "completion": "c"}', ["row 1", "two columns", "`prompt`"]),
    "not_gzip.jsonl.gz": (LINES, ["gzip"]),
    "not_parquet.parquet": (LINES, ["Parquet"]),
    "deep.jsonl": (
        LINES + f'{{"prompt": "a", "completion": "b", "c": {"[" * 600}{"]" * 600}}}',
        ["row 5", "100 levels"],
    ),
    "deeper.jsonl": (f'{{"prompt": "a", "completion": "b", "c": {"[" * 10**5}{"]" * 10**5}}}', ["row 1", "100 levels"]),
    "columns.json": ('{"prompt": ["a", "b"], "completion": ["c", "d"]}', ["row 1", "neither text nor messages"]),
    "half_an_emoji.jsonl": ('{"prompt": "cut \\ud83d", "completion": "b"}', ["row 1", "\\ud83d"]),
    "absent.jsonl": (None, ["No such file"]),
}
SHARDS = [
    ["train-00000-of-00002.jsonl", "train-00001-of-00002.jsonl"],
    ["train_0.csv", "train_1.csv"],
    ["train/0.jsonl", "train/1.jsonl"],
    ["harmless/train.jsonl", "helpful/train.jsonl"],
    ["train.csv"],
    ["rows.csv"],
]
NO_SHARDS = [
    ["train.jsonl", "train_old.jsonl"],
    ["train.jsonl", "train.csv"],
    ["train_v1.jsonl", "train_v2.jsonl"],
    ["train_1k.jsonl", "train_10k.jsonl"],
    ["heldout.jsonl", "prompts.jsonl"],
    ["train_2024.jsonl", "train_2024_heldout.jsonl"],
    ["train.jsonl", "train_5.jsonl", "train_20261201.jsonl"],
    ["train.jsonl", "train_1.jsonl"],
    ["train_5.jsonl", "train_20261202.jsonl"],
    ["train-00000-of-00003.jsonl", "train-00002-of-00003.jsonl"],
]
OTHERS = ["shards/data/train-00000.parquet", "shards", "w[1].parquet", "loud.PARQUET", "one", "splits", "link.csv.gz"]
SLICED = ["splits", "one", "folder 0", "folder 4", "shards", "w[1].parquet", "clean.jsonl", "array.json", "comma.csv"]


def write_folder(folder, names):
    """Spread ROWS over the files, in order."""
    for i, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        rows = ROWS[i * len(ROWS) // len(names) : (i + 1) * len(ROWS) // len(names)]
        if name.endswith(".csv"):
            pd.DataFrame(rows).to_csv(folder / name, index=False)
        else:
            write_rows(folder / name, rows)
    return folder


def write_others(folder):
    (folder / "shards/data").mkdir(parents=True)
    pd.DataFrame(ROWS).rename(columns={"prompt": "Prompt "}).to_parquet(folder / OTHERS[0])
    pd.DataFrame(ROWS[::-1]).to_parquet(folder / "w1.parquet")  # what "w[1]" matches as a pattern
    for name in ("w[1].parquet", "loud.PARQUET"):
        pd.DataFrame(ROWS).to_parquet(folder / name)
    datasets.Dataset.from_list(ROWS).save_to_disk(folder / "one")
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk(folder / "splits")
    (folder / "3f2a").write_bytes(GOOD["packed.csv.gz"])  # as the hub's cache and git-annex store files
    (folder / "link.csv.gz").symlink_to(folder / "3f2a")
    write_folder(folder / "clone", ["train_en.jsonl", "train_de.jsonl"])
    configs = "".join(f"- config_name: {name}\n  data_files: train_{name}.jsonl\n" for name in ("en", "de"))
    (folder / "clone/README.md").write_text(f"---\nconfigs:\n{configs}---\n")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return stand_in("brief", tmp_path_factory.mktemp("model"), weights=True)


@pytest.fixture(scope="module")
def read(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for name, content in (GOOD | {name: content for name, (content, _) in BAD.items()}).items():
        if content is not None:
            (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    write_others(folder)
    folders = [write_folder(folder / f"folder {i}", names).name for i, names in enumerate(SHARDS + NO_SHARDS)]
    commands = {name: command("sft", model, folder / name) for name in [*GOOD, *BAD, *OTHERS, *folders]}
    for name in SLICED:
        slices = dict(dataset_train_split="train[:3]", dataset_eval_split="train[3:]")
        commands[name, "sliced"] = command("sft", model, folder / name, **slices)
    commands["joined"] = command("sft", model, folder / "comma.csv", dataset_train_split="train[-1:]+train[:50%]")
    commands["limit"] = command(
        "sft", model, folder / "one", eval_dataset_name=folder / "splits/train", max_eval_samples=2
    )
    for name in ("one", "splits", "folder 5"):
        commands[name, "validation"] = command("sft", model, folder / name, dataset_eval_split="validation")
    commands["config"] = command("sft", model, folder / "clone", dataset_config="de")
    for i, delimiter in enumerate(",;\t"):
        pd.DataFrame({"prompt": PROMPTS}).to_csv(folder / f"prompts{i}.csv", sep=delimiter, index=False)
        commands[delimiter] = command("ppo", model, folder / f"prompts{i}.csv")
    (folder / "answers.csv").write_text("Prompt,Answer\na,007\nb,1.50\n")
    commands["answers"] = command("grpo", model, folder / "answers.csv")
    (folder / "long.csv").write_text(f"prompt,completion\n{'字' * 140_000},a\n", encoding="utf-8")
    commands["long"] = command("sft", model, folder / "long.csv", max_length=20)
    return read_all(commands)


@pytest.fixture(scope="module")
def texts(read, model):
    tokenizer = AutoTokenizer.from_pretrained(model)

    def texts_of(key):
        assert read[key].code == 0, read[key].stderr
        return [show(tokenizer, row) for row in read[key].rows]

    return texts_of


@pytest.mark.parametrize("name", [*GOOD, *OTHERS, *(f"folder {i}" for i in range(len(SHARDS)))])
def test_a_saved_file_or_folder_gives_the_clean_rows(name, texts):
    assert texts(name) == EXPECTED


@pytest.mark.parametrize("name", BAD)
def test_a_broken_file_names_the_cause(name, read):
    assert_refused(read[name], name, *BAD[name][1])


@pytest.mark.parametrize("names", NO_SHARDS, ids=lambda names: names[1])
def test_files_that_are_not_all_the_shards_are_not_joined(names, read):
    assert_refused(read[f"folder {len(SHARDS) + NO_SHARDS.index(names)}"], "give one file", *names)


def test_a_folders_config_joined_slices_and_a_limit(texts):
    assert texts("config") == EXPECTED[2:]
    assert texts("joined") == EXPECTED[-1:] + EXPECTED[:2]
    assert texts("limit") == EXPECTED + EXPECTED[:2]


@pytest.mark.parametrize("name", SLICED)
def test_two_slices_of_any_source_train_and_evaluate(name, read, texts):
    assert texts((name, "sliced")) == EXPECTED
    assert re.findall(r"(\d) whole", read[name, "sliced"].stdout) == ["3", "1"]


@pytest.mark.parametrize("name", ["one", "splits", "folder 5"])
def test_the_training_rows_never_stand_in_for_a_missing_split(name, read):
    assert_refused(read[name, "validation"], name, "validation")


def test_one_chat_is_one_row_and_json_that_is_no_chat_is_text(model, tmp_path):
    (tmp_path / "chat.json").write_text(json.dumps({"messages": chat("q", "4")}, indent=2))
    answers = [
        '[{"from": "LIS", "to": "OSL"}]',
        '[{"role": "pilot", "name": "Ada"}]',
        '[{"from": "A", "value": 5, "to": 1}]',
    ]
    write_rows(tmp_path / "flights.jsonl", [{"prompt": "Legs: ", "completion": answer} for answer in answers])
    one, flights = read_all({path.name: command("sft", model, path) for path in sorted(tmp_path.iterdir())}).values()
    tokenizer = AutoTokenizer.from_pretrained(model)
    expected = "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n[[4<|im_end|>]]"
    assert [show(tokenizer, row) for row in one.rows] == [expected]
    assert [show(tokenizer, row) for row in flights.rows] == [f"Legs: [[{answer}<|im_end|>]]" for answer in answers]


def test_a_huge_row_is_refused_before_it_is_tokenized(model, tmp_path):
    rows = pd.DataFrame([ROWS[0], {"prompt": "a b " * 2_600_000, "completion": "c"}])
    rows.to_json(tmp_path / "huge.jsonl", orient="records", lines=True)
    rows.to_parquet(tmp_path / "huge.parquet")
    rows.to_csv(tmp_path / "huge.csv", index=False)
    for name, result in read_all({path.name: command("sft", model, path) for path in tmp_path.iterdir()}).items():
        assert_refused(result, name, "row 2", "limit is 10,000,000")


@pytest.mark.parametrize("ending", ["jsonl", "parquet", "csv"])
def test_a_link_that_is_moved_to_a_file_of_the_same_date_gives_the_new_rows(ending, model, tmp_path):
    link = tmp_path / f"latest.{ending}"
    for name in ("old", "new"):
        rows = pd.DataFrame([{"prompt": "a", "completion": name}])
        writers = dict(
            jsonl=partial(rows.to_json, orient="records", lines=True), parquet=rows.to_parquet, csv=rows.to_csv
        )
        writers[ending](path := tmp_path / f"{name}.{ending}", index=False)
        os.utime(path, (0, 0))
        link.unlink(missing_ok=True)
        link.symlink_to(path)
        result = run("sft", tmp_path / name, dict(model_name_or_path=model, dataset_name=link, max_steps=1))
        assert f"a[[{name}<|im_end|>]]" in result.stdout


def test_nothing_is_written_into_a_saved_folder(model, tmp_path):
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    before = {path: path.read_bytes() for path in (tmp_path / "saved").iterdir()}
    flags = dict(
        model_name_or_path=model, dataset_name=tmp_path / "saved", dataset_train_split="train[1:]", max_steps=1
    )
    assert "3 whole" in run("sft", tmp_path / "run", flags).stdout
    assert {path: path.read_bytes() for path in (tmp_path / "saved").iterdir()} == before


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_table_of_one_column_has_no_separator(delimiter, texts):
    assert texts(delimiter) == PROMPTS


def test_other_columns_stay_text_for_the_reward_function(read):
    assert [row["columns"]["answer"] for row in read["answers"].rows] == ["007", "1.50"]


def test_a_cell_may_be_longer_than_the_csv_modules_limit(texts):
    assert texts("long") == ["字" * 6 + "[[a<|im_end|>]]"]


def test_rows_are_tokenized_once_into_the_cache_and_again_after_an_edit(model, tmp_path):
    def first_row():
        flags = dict(model_name_or_path=model, dataset_name=tmp_path / "rows.jsonl", max_steps=1)
        result = run("sft", tmp_path / f"run{len(list(tmp_path.iterdir()))}", flags, before=use_cache)
        return result.stdout, {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").rglob("*.arrow")}

    use_cache = f"import datasets; datasets.config.HF_DATASETS_CACHE = {str(tmp_path / 'cache')!r}"
    write_rows(tmp_path / "rows.jsonl", ROWS[::-1])
    (before, cache), (_, same_cache) = first_row(), first_row()
    assert repr(EXPECTED[-1]) in before and len(cache) == 2 and same_cache == cache  # the text, and the tokens
    write_rows(tmp_path / "rows.jsonl", ROWS)
    assert repr(EXPECTED[0]) in first_row()[0]


def test_start_up_counts_every_row_names_unread_columns_and_shows_the_first_row(model, tmp_path):
    pairs = [("a", "b", "b"), ("a" + "b" * 300 + "c", " d", "e\n"), ("a", "b", "c"), ("a" * 500, "b", "c")]
    pairs += [("a", " ", "c"), ("a", "b", None), ("", "b", "c")]
    rows = [dict(zip(("prompt", "chosen", "rejected"), pair, strict=True), margin=1, id=0) for pair in pairs]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    printed = read_all({"": command("dpo", model, data, max_prompt_length=400)})[""].stdout
    counts = ["2 whole", "1 truncated", "2 skipped for an empty answer", "1 skipped for two equal answers"]
    counts += ["1 skipped for an empty prompt", "max 402", "not read: ['id', 'margin']"]
    assert all(part in printed for part in counts), printed
    for answer in (" d", "e\n"):
        text = f"a{'b' * 89} ... {'b' * 89}c[[{answer}<|im_end|>]]"
        assert f"row 2 as the model reads it, with its [[trained part]]: {text!r}" in printed
