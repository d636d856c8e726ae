"""The manual's laptop commands run, at a tiny size, and the flags, functions and metrics that it names exist."""

import ast
import dataclasses
import functools
import importlib
import json
import re
import shlex
import shutil
import string
import subprocess
import textwrap
import tomllib
from types import SimpleNamespace

import pytest
import tyro
from helpers import OFFLINE, ONLINE, ROOT, SCRIPTS, need, run_command, section
from test_seq2seq import T5
from test_vision import make_family
from tiny import CHATML, END, EOS, make_model, make_rows, make_tokenizer, save, write_rows
from transformers import AutoConfig, AutoModelForSeq2SeqLM

from benchmark.demo import stages
from examples import experiment, learn_calculator, learn_treasure

PAGES = {path.stem: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
# These need outside data or an account, or take minutes. They have their own tests, as do the tools in console blocks.
TESTED_ELSEWHERE = re.compile(r"benchmark\.(demo|prepare|speed)|tools/upload")
# Names that belong to TRL and transformers.
FOREIGN = {"attention_dropout", "disable_dropout", "environment_factory", "llava_next", "src_lang", "tgt_lang"}
FEW_STEPS = ["--max_steps", "2"]
FEW_EPISODES = ["--total_episodes", "1", "--response_length", "8", "--max_eval_samples", "2"]


def blocks(page, languages):
    return re.findall(rf"(?ms)^```(?:{languages})\n(.*?)^```", PAGES[page])


def laptop_commands(page):
    """Each as its words. A block that launches on GPUs is left out, and a sweep's loop gives its first run."""
    commands = []
    for block in blocks(page, "sh|bash"):
        if re.search(r"accelerate launch (?!--cpu)", block):
            continue
        block = block.replace("\\\n", " ").replace("$beta", "2").replace("$seed", "1")
        for line in block.replace("accelerate launch --cpu", "python").splitlines():
            if line.lstrip().startswith(("python ", "patch ")) and not TESTED_ELSEWHERE.search(line):
                commands.append(shlex.split(line, comments=True))
    return commands


def parse(script, words):
    return tyro.cli(importlib.import_module(script).Args, args=words, use_underscores=True)


# ---- Running the commands ----


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A folder like the repository after `make demo`. A hub id names a tiny model there, as a folder comes first."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in ["tools", "benchmark", "examples", *(f"{script}.py" for script in SCRIPTS)]:
        (folder / name).symlink_to(ROOT / name)
    (folder / "module.py").write_text(
        "import runpy, sys\nsys.path.insert(0, '')\n"
        "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
    )

    tokenizer = make_tokenizer(string.printable, template=CHATML)
    shape = dict(vocab_size=len(tokenizer), hidden_size=16, num_hidden_layers=1, max_position_embeddings=1024)
    policy = make_model(**shape)
    policy.generation_config.eos_token_id = [EOS, END]
    for name in ("distilbert/distilgpt2", "EleutherAI/pythia-14m", "HuggingFaceTB/SmolLM2-135M-Instruct"):
        save(folder / name, policy, tokenizer)
    save(folder / "runs/demo/sft", policy, tokenizer)
    save(folder / "runs/demo/reward_model", make_model(reward=True, **shape), tokenizer)

    pairs = ["prompt", "chosen", "rejected"]
    files = {
        "runs/demo/data/sft": ["prompt", "completion"],
        "runs/demo/data/prompts": ["prompt"],
        "runs/demo/data/pairs": pairs,
        "runs/demo/data/validation_pairs": pairs,
        "data/tldr/preferences/train": pairs,
        "data/tldr/preferences/validation": pairs,
    }
    for name, columns in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_rows(folder / f"{name}.jsonl", [{key: row[key] for key in columns} for row in make_rows(8, seed=0)])
    return folder


def execute(checkout, words, *more):
    """A command of the manual. Flags that come later replace its own."""
    if words[0] == "patch":
        return subprocess.run([*words, "--follow-symlinks"], cwd=checkout, check=True, capture_output=True, text=True)
    program = ["module.py", *words[2:]] if words[1] == "-m" else words[1:]
    result = run_command([*program, *more], check=True, before=f"import os; os.chdir({str(checkout)!r})")
    if "--output_dir" in words:
        result.folder = checkout / words[words.index("--output_dir") + 1]
    return result


def assert_prints_as_shown(printed, shown):
    """The page's lines are there, but for numbers, quoted text and the `...` that stands for what is left out."""
    for line in shown.splitlines():
        line = re.sub(r"'.*'$", "...", line)
        parts = [re.escape(part) for part in re.split(r"\.\.\.|-?\d[\d.e+-]*| {2,}|-{3,}", line)]
        assert re.search(".*".join(parts), printed), line


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_scripts_laptop_command_trains_and_prints_what_its_page_shows(script, checkout):
    [command] = laptop_commands(script)
    result = execute(checkout, command, *(FEW_STEPS if script in OFFLINE else FEW_EPISODES))
    assert_prints_as_shown(result.stdout, blocks(script, "text")[1])
    assert result.args["finished"] and min(result.metric("train/grad_norm")) > 0


@pytest.mark.parametrize("stage", stages.plan(ROOT / "runs/demo", False, 1, 0), ids=lambda stage: stage.script)
def test_a_laptop_command_is_the_demos_whose_output_and_picture_its_page_shows(stage):
    [command] = laptop_commands(stage.script)
    demo = [word.removeprefix(f"{ROOT}/") for word in stage.command()]
    ours, theirs = [vars(parse(stage.script, [*words, "--output_dir", "out"])) for words in (command[2:], demo[1:])]
    assert ours == theirs


def test_dpo_on_a_spreadsheet(checkout):
    (checkout / "pairs.csv").write_text(*blocks("data", "csv"))
    conversion, training = [execute(checkout, command) for command in laptop_commands("data")]
    assert_prints_as_shown(conversion.stdout + training.stdout, blocks("data", "text")[0])
    assert r"France?<|end|>\n<|start|>assistant\n[[Paris.<|end|>]]" in training.stdout
    assert training.metric("train/rewards/margins")[-1] > 0


def test_grpo_on_a_reward_of_ones_own_is_stopped_resumed_and_plotted(checkout):
    (checkout / "prompts.jsonl").write_text(*blocks("rewards", "json"))
    (checkout / "my_rewards.py").write_text(blocks("rewards", "python")[0])
    command, *reports = laptop_commands("runs")
    assert command == laptop_commands("rewards")[0]
    command += ["--total_episodes", "48", "--log_completions"]
    stop = f"""
import os, signal
from torch.optim.optimizer import register_optimizer_step_pre_hook
os.chdir({str(checkout)!r})
register_optimizer_step_pre_hook(lambda *_: os.kill(os.getpid(), signal.SIGTERM))
"""
    stopped = run_command(command[1:], check=False, before=stop)
    resumed = execute(checkout, command)
    for name in ("weak", "strong", "old", "new"):
        shutil.copytree(resumed.folder, checkout / "runs" / name)
    report, labelled, rerun = [execute(checkout, command) for command in reports]

    assert "strong KL" in labelled.stdout and "How far apart they end" in rerun.stdout
    assert_prints_as_shown(stopped.stdout + resumed.stdout, blocks("rewards", "text")[0])
    for printed, shown in zip((stopped.stderr, resumed.stdout, report.stdout), blocks("runs", "text")[:3], strict=True):
        assert_prints_as_shown(printed, shown)
    assert resumed.metric("step") == [1, 2, 3]
    wanted = {row["prompt"]: row["words"] for row in map(json.loads, blocks("rewards", "json")[0].splitlines())}
    for line in resumed.lines("completions/step-3.jsonl"):
        assert line["score"] == -abs(len(line["completion"].split()) - wanted[line["prompt"]])
    assert (checkout / "report/train_objective_scores.png").exists()


def test_a_patch_is_applied_swept_and_plotted(checkout):
    [distill] = laptop_commands("README")
    execute(checkout, distill)
    assert "teacher" in (checkout / "distill.py").read_text()
    patch, training, report = laptop_commands("editing")
    assert execute(checkout, patch).stdout == blocks("editing", "text")[0]
    execute(checkout, training, *FEW_STEPS)
    execute(checkout, report)
    assert (checkout / "report/eval_rewards_above_margin.png").exists()


def test_the_command_for_trls_users_trains_an_adapter(checkout):
    [command] = laptop_commands("trl")
    result = execute(checkout, command, *FEW_STEPS)
    assert_prints_as_shown(result.stdout, *blocks("trl", "text"))
    assert result.metric("train/rewards/margins")[-1] > 0 and (result.folder / "adapter").is_dir()


def test_the_scaling_pages_line_follows_from_its_command():
    launcher, flags = blocks("scaling", "sh")[0].replace("\\\n", " ").split(" ppo.py ")
    args = parse("ppo", shlex.split(flags))
    args.derive_sizes(int(launcher.split("--num_processes ")[1]), num_rows=1)
    line = f"{args.num_updates} updates of {args.batch_size} on {args.world_size} × "
    assert blocks("scaling", "text")[0].startswith(line)


def test_dpo_on_an_encoder_decoder_and_on_pictures(checkout):
    tokenizer = make_tokenizer(pad="<unk>")
    config = AutoConfig.for_model("t5", vocab_size=len(tokenizer), d_model=32, eos_token_id=EOS, **T5)
    save(checkout / "google/flan-t5-small", AutoModelForSeq2SeqLM.from_config(config), tokenizer)
    save(checkout / "HuggingFaceTB/SmolVLM-256M-Instruct", *make_family("idefics3"))
    seq2seq, pictures, vision = laptop_commands("variants")
    execute(checkout, pictures, "--train_rounds", "1", "--test_rounds", "1")
    sizes = json.loads(vision[-1]) | {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 16}}
    vision[-1] = json.dumps(sizes | {"image_seq_len": 1})  # those of the tiny tower
    for command in (seq2seq, vision):
        result = execute(checkout, command, *FEW_STEPS)
        assert result.metric("train/loss")[0] == pytest.approx(0.6931, abs=1e-4) and result.metric("eval/loss")


def test_a_task_of_reasoning_gym(checkout):
    need("reasoning_gym")
    *_, rows, training = laptop_commands("rewards")
    execute(checkout, rows, "--num_train", "4", "--num_held_out", "2")
    assert len(execute(checkout, training, *FEW_EPISODES).metric("eval/rewards/task_score/mean")) == 2


@pytest.mark.parametrize("program, row", [(learn_treasure, "Held-out games won"), (learn_calculator, "control")])
def test_a_small_experiment_ends_with_its_table(program, row, checkout, monkeypatch, capsys):
    def run_small(words):
        is_sft = words[1].endswith("sft.py")
        return SimpleNamespace(returncode=execute(checkout, words, *(FEW_STEPS if is_sft else FEW_EPISODES)).code)

    assert ["python", "-m", program.__name__] in laptop_commands("rewards")
    monkeypatch.setattr(experiment, "subprocess", SimpleNamespace(run=run_small))
    monkeypatch.setattr(learn_calculator, "HELD_OUT_ROWS", 2)
    monkeypatch.chdir(checkout)
    program.main()
    assert re.search(rf"\| {row} \| \d+% \(\d+% to \d+%\) \|", capsys.readouterr().out)


def test_no_laptop_command_is_left_out_above():
    """test_benchmark_*.py run the recipes, their evaluation and their reports."""
    counts = {page: len(laptop_commands(page)) for page in PAGES if page != "benchmarks"}
    run_above = dict.fromkeys([*SCRIPTS, "README", "trl"], 1)
    run_above |= {"data": 2, "editing": 3, "variants": 3, "rewards": 5, "runs": 4}
    assert {page: count for page, count in counts.items() if count} == run_above


# ---- What the pages name ----


def flags_of(script):
    names = {field.name for field in dataclasses.fields(importlib.import_module(script).Args) if field.init}
    return names | {f"no_{name}" for name in names}


@functools.cache
def sources():
    paths = [*ROOT.glob("*.py"), ROOT / "Makefile", ROOT / "pyproject.toml", ROOT / ".ci/run"]
    for folder in ("tools", "examples", "benchmark"):
        paths += [path for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".patch", ".sh", ".sbatch")]
    return "\n".join(path.read_text() for path in paths)


@pytest.mark.parametrize("page", PAGES)
def test_each_flag_exists(page):
    """On a script's page it is that script's. Elsewhere it is a field, a parameter or argparse's, in any program."""
    text = PAGES[page]
    known = {"help", "config_file", "num_processes", "cpu", "mixed_precision", "out"}  # accelerate's, and prepare's
    if page in SCRIPTS:
        known |= flags_of(page)
    else:
        fields = re.findall(r"(?m)(?:^\+? {4}|[(,] ?)(\w+): ", sources() + text)
        known |= {*fields, *(f"no_{name}" for name in fields), *re.findall(r'(?:"|SBATCH )--(\w+)["=]', sources())}
    if page == "reward_model":  # it says how the online scripts use the model
        known |= flags_of("ppo")
    if page == "trl":  # the first column is TRL's, and so is the flag that its opening leaves out
        text = re.sub(r"(?m)^\| .*? \|", "", text)
        known.add("use_peft")
    assert set(re.findall(r"(?<![\w-])--([a-z]\w+)", text)) - known == set()


@pytest.mark.parametrize("script", SCRIPTS)
def test_each_detail_names_a_function_of_its_script(script):
    defined = set()
    for node in ast.walk(ast.parse((ROOT / f"{script}.py").read_text())):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
            defined |= {f"{node.name}.{each.name}" for each in node.body if isinstance(each, ast.FunctionDef)}
    cells = re.findall(r"(?m)\| (`[^|]+`) \|$", section(script, "Details that matter"))
    assert len(cells) >= 5 and set(re.findall(r"`(.+?)`", " ".join(cells))) - defined == set()


@pytest.mark.parametrize("script", SCRIPTS)
def test_each_metric_to_watch_is_logged_by_its_script(script):
    cells = re.findall(r"(?m)^\| (`[^|]+`) \|", section(script, "What to watch"))
    names = {name.removeprefix("eval/") for name in re.findall(r"`(.+?)`", " ".join(cells))}
    assert len(names) >= 3 and names - set(re.findall(r'"([\w/@]+)"', (ROOT / f"{script}.py").read_text())) == set()
    assert ("objective/kl" in names) == (script in ONLINE)


@pytest.mark.parametrize("page", PAGES)
def test_each_other_name_is_in_the_source(page):
    """Those that look like code: snake_case, CamelCase or Class.method."""
    prose = re.sub(r"(?s)```.*?```", "", PAGES[page])
    if page == "trl":
        prose = re.sub(r"(?m)^\| .*? \|", "", prose)
    known = set(re.findall(r"\w+", sources() + "".join(blocks(page, "python|diff")))) | FOREIGN
    known |= {"SFT_FLAGS", "REPORT_FLAGS"}  # a recipe makes these of its stages' names
    names = re.findall(
        r"`(\w+_\w+|[A-Z]\w*[a-z]\w*|\w+\.(?!(?:py|sh|md|png|pdf|jsonl?|csv|yaml|txt|pt|pkl)`)\w+)`", prose
    )
    assert set(re.findall(r"\w+", " ".join(names))) - known == set()


def test_the_readme_quotes_ppos_update_as_it_is():
    [quoted] = blocks("README", "python")
    assert textwrap.indent(quoted, " " * 8) in (ROOT / "ppo.py").read_text()


def test_the_changelog_the_package_and_the_citation_have_one_version():
    newest = re.search(r"(?m)^## (.*)", (ROOT / "CHANGELOG.md").read_text())[1]
    assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"] == newest
    assert f"\nversion: {newest}\n" in (ROOT / "CITATION.cff").read_text()
