"""What the scripts make of data. Many command lines share one process, and each ends where it would load weights."""

import contextlib
import io
import itertools
import json
import runpy
import subprocess
import sys
import tempfile
import uuid
from dataclasses import dataclass
from pathlib import Path

import datasets
import pyarrow
import transformers
from helpers import ONLINE, ROOT, Result, command_line, run_command

# As `before` of a run. The converter's own process would spend seconds on importing transformers.
CONVERT_HERE = "import reading; reading.run_the_converter_here()"


def user(content, **more):
    return {"role": "user", "content": content} | more


def assistant(content, **more):
    return {"role": "assistant", "content": content} | more


def system(content):
    return {"role": "system", "content": content}


def chat(*contents):
    return [(user, assistant)[i % 2](content) for i, content in enumerate(contents)]


@dataclass
class Reading(Result):
    passes: list[list[dict]]  # each time that the script went over some rows, what it made of each

    @property
    def rows(self):
        """Each row's tokens, or as text why it was skipped or would stop the run."""
        return [row for rows in map(outcomes, self.passes) if None not in rows for row in rows]


def outcomes(records):
    """As `Reading.rows`, with None for a row that the script found not plain."""
    rows = []
    for each in records:
        if each.get("outcome") == "NotPlain":
            rows.append(None)
        elif each.get("outcome") == "BadRow":
            rows.append(f"error: {each['note']}")
        elif each.get("row"):
            rows.append(json.loads(each["row"]))
        else:
            rows.append(each["note"].replace("skipped for error: ", "error: "))
    return rows


def spans(row, side=0):
    """A row's ids in runs, as (whether they are trained, the ids)."""
    response, mask = (row["responses"][side], row["masks"][side]) if row["responses"] else ([], [])
    tokens = zip([False] * len(row["prompt"]) + mask, row["prompt"] + response, strict=True)
    return [(trained, [i for _, i in run]) for trained, run in itertools.groupby(tokens, key=lambda pair: pair[0])]


def show(tokenizer, row, side=0, special="{}"):
    """A row as text, with its [[trained part]], and its special tokens in the format `special`."""
    if isinstance(row, str):
        return row
    names, text = tokenizer.added_tokens_decoder, ""
    for trained, ids in spans(row, side):
        runs = itertools.groupby(ids, key=lambda i: i if i in names else None)
        words = "".join(tokenizer.decode(list(run)) if i is None else special.format(names[i]) for i, run in runs)
        text += f"[[{words}]]" if trained else words
    return text


def command(script, model, data, **flags):
    if Path(script).stem in ONLINE:  # any function will do, as none is called
        flags = dict(reward_fn=f"{__file__}:unused_reward", response_length=4) | flags
    return command_line(script, "OUTPUT", dict(model_name_or_path=model, dataset_name=data) | flags)


def unused_reward(**columns):
    raise AssertionError


def read_all(commands, each_row=False, all_by_tool=False):
    """A Reading for each of a dict's command lines, which may be a tool's too.

    With `each_row`, a row that the converter refuses hides no other. With `all_by_tool`, a script is made to ask it for
    the ids of every row, and `passes` has what the script would have made of the rows by itself.
    """
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "commands.json")
        path.write_text(json.dumps([list(commands.values()), each_row, all_by_tool], default=str))
        run_command([__file__, path], check=True)
        return {key: Reading(None, *each) for key, each in zip(commands, json.loads(path.read_text()), strict=True)}


class WeightsWanted(BaseException):
    pass


def stop(*args, **options):
    raise WeightsWanted


def run_here(words, stdin=""):
    """`python words` in this process: its exit code, stdout and stderr."""
    before = sys.argv, sys.stdin
    sys.argv, sys.stdin = words, io.StringIO(stdin)
    code = 0
    with contextlib.redirect_stdout(io.StringIO()) as stdout, contextlib.redirect_stderr(io.StringIO()) as stderr:
        try:
            runpy.run_path(words[0], run_name="__main__")
        except WeightsWanted:
            pass
        except SystemExit as error:
            code = error.code or 0
            if isinstance(code, str):
                print(code, file=sys.stderr)
                code = 1
    sys.argv, sys.stdin = before
    return code, stdout.getvalue(), stderr.getvalue()


def run_the_converter_here():
    real_run = subprocess.run

    def run(words, **options):
        if "--request" not in words:
            return real_run(words, **options)
        return subprocess.CompletedProcess(words, *run_here(words[1:], options["input"]))

    subprocess.run = run


def turn_refusals_into_skips():
    sys.path.insert(0, str(ROOT / "tools"))
    from conversion import request

    real_answer = request.answer_line

    def answer(*args):
        try:
            return real_answer(*args)
        except request.DataError as error:
            return request.to_line({"skipped_for": f"error: {error}"})

    request.answer_line = answer


def watch_passes(passes, all_by_tool):
    real_map = datasets.Dataset.map

    def spy(data, function, *args, **options):
        records = []
        passes.append(records)
        for i, record in enumerate(data):
            try:
                records.append(function(record, i))
            except ValueError as error:  # as the released scripts refuse a row
                records.append({"note": f"error: {error}"})
        if "NotPlain" not in function.func.__globals__:  # a released script, which has no more to show
            raise WeightsWanted
        if not records:
            return real_map(data, function, *args, **options)
        if all_by_tool and len(passes) < 3:
            records = [record | {"outcome": "NotPlain"} for record in records]
        return datasets.Dataset(pyarrow.Table.from_pylist(records), fingerprint=uuid.uuid4().hex)

    datasets.Dataset.map = spy


def main(path):
    commands, each_row, all_by_tool = json.loads(path.read_text())
    passes, results = [], []
    watch_passes(passes, all_by_tool)
    run_the_converter_here()
    if each_row:
        turn_refusals_into_skips()
    transformers.AutoModelForCausalLM.from_pretrained = stop
    transformers.AutoModelForSequenceClassification.from_pretrained = stop
    for number, words in enumerate(commands):
        words = [str(path.with_name(str(number))) if word == "OUTPUT" else word for word in words]
        results.append((*run_here(words), passes.copy()))
        passes.clear()
    path.write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
