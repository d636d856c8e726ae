import json
import os
import re
import shutil
import subprocess
import sys

import helpers
import pandas as pd
import pytest
import tyro
from benchmark_support import ROOT, serve

from benchmark import plots, report, stats
from benchmark.experiments import settings_of
from benchmark.files import write_rows
from benchmark.runs import by_experiment, from_reference, read_folder


def ppo_run(seed, scores, **flags):
    config = {"algorithm": "ppo", "vf_coef": 0.1, "total_episodes": 16, "batch_size": 8, "seed": seed, "finished": True}
    history = [{"step": 0, "eval/objective/scores": 0.0}]
    for step, score in enumerate(scores, 1):
        history.append({"step": step, "train/objective/scores": score, "train/objective/kl": step, "train/seconds": 30})
    return config | flags, [*history, {"step": len(scores), "eval/objective/scores": scores[-1]}]


def save_run(folder, config, history):
    write_rows(folder / "metrics.jsonl", history)
    write_rows(folder / "args.json", [config])


def save_evaluation(folder, win_rate, **fields):
    row = {"name": "ppo", "prompts": 10, "temperature": 0, "reference_length": [30, 29, 31], "judge": "j"}
    write_rows(folder / "evaluation.json", [row | {"win_rate": win_rate, "unreadable": 2} | fields])


def run(folder, *flags, sources=(".",)):
    paths = [str(folder / source) for source in sources]
    report.main(tyro.cli(report.Args, args=[*paths, "--out", str(folder / "report"), *flags]))
    return (folder / "report/results.md").read_text()


def table_rows(text):
    """The cells of every table, without its titles."""
    rows = []
    for block in text.split("\n\n"):
        if block.startswith("|"):
            for line in block.splitlines()[2:]:
                rows.append([cell.strip() for cell in line.strip("|").split("|")])
    return rows


def distances(text):
    return table_rows(text.partition("## How far apart they end")[2])


@pytest.fixture
def figures(monkeypatch):
    """The figures that the report saves for --metrics."""
    saved = []
    monkeypatch.setattr(plots, "save_metric", lambda figure, metric, out: saved.append(figure))
    return saved


@pytest.fixture
def experiment(tmp_path):
    save_run(tmp_path / "a", *ppo_run(1, [1.0, 2.0]))
    save_run(tmp_path / "b", *ppo_run(2, [3.0, 6.0]))
    save_evaluation(tmp_path / "a", [0.5, 0.2, 0.8])
    return tmp_path


def test_tables_hold_our_figures_beside_the_published(experiment):
    text = run(experiment, "--published", "tldr-1b")
    assert "| PPO | 2 | 2 | 1.0 ± 0.0 | `eval/objective/scores` | 0.000 ± 0.000 | 4.000 ± 2.828 |" in text
    assert "| PPO | 1 | 50.0 [20.0, 80.0] | 2 | ≈20, 22, 54, 62 | 52.8 | 64.7 |" in text
    for name in ("curves.png", "evaluation.png"):
        assert (experiment / "report" / name).read_bytes().startswith(b"\x89PNG")
    save_evaluation(experiment / "b", [0.7, 0.4, 0.9])
    assert "| PPO | 2 | 60.0 ± 14.1 | 4 |" in run(experiment)


def test_hh_shows_dpos_validation_loss_beside_the_published(experiment):
    for seed, loss in (1, 0.62), (2, 0.66):
        config = {"algorithm": "dpo", "beta": 0.1, "batch_size": 8, "seed": seed, "finished": True}
        history = [{"step": 0, "eval/loss": 0.693}, {"step": 1, "train/loss": 0.1}, {"step": 1, "eval/loss": loss}]
        save_run(experiment / f"dpo-{seed}", config, history)
    text = run(experiment, "--published", "hh-2.8b")
    assert "| Validation loss | Published loss (TRL PR 416, no SFT) |" in text
    last_cells = {row[0]: row[-2:] for row in table_rows(text.partition("## Evaluation")[0])}
    assert last_cells == {"DPO": ["0.640 ± 0.028", "≈0.6"], "PPO": ["–", "–"]}
    assert "Validation loss" not in run(experiment, "--published", "tldr-1b")


def test_panels_show_the_mean_and_spread_of_finished_seeds(experiment):
    config, history = ppo_run(3, [100.0])
    save_run(experiment / "broken", config | {"finished": False}, history)
    panels = {axes.get_title(): axes for axes in plots.draw_curves(read_folder(experiment)).axes}
    assert panels["Score"].lines[0].get_xydata().tolist() == [[8, 2], [16, 4]]
    assert panels["Score against KL"].lines[0].get_xydata().tolist() == [[1, 2], [2, 4]]
    band = panels["Score"].collections[0].get_paths()[0].vertices
    assert band[:, 1].max() == pytest.approx(4 + 8**0.5)


def test_long_curves_are_averaged_in_bins(tmp_path):
    save_run(tmp_path, *ppo_run(1, range(200)))
    x, y, _ = plots.over_seeds(read_folder(tmp_path), "train/objective/scores")
    assert (len(x), x[:2].tolist(), y[:2].tolist()) == (100, [12, 28], [0.5, 2.5])


def test_a_repeated_seed_is_not_averaged(experiment):
    save_run(experiment / "c", *ppo_run(1, [1.0, 2.0]))
    with pytest.raises(SystemExit, match="not seeds of one experiment"):
        run(experiment)


def test_each_judge_gets_its_own_table_and_is_named(experiment):
    save_evaluation(experiment / "b", [0.7, 0.4, 0.9], judge="another", trained_against_judge=True)
    _, first, second = run(experiment).split("## Evaluation")
    assert "The judge is j;" in first and "| PPO | 1 | 50.0 [20.0, 80.0] | 2 |" in first
    assert "The judge is another;" in second and "| PPO | 1 | 70.0 [40.0, 90.0] | yes | 2 |" in second


def test_tldr_and_hh_stay_apart_though_both_folders_are_called_sft(tmp_path):
    for seed, task, score in (1, "tldr", 1.0), (2, "tldr", 3.0), (3, "hh", 9.0):
        config, history = ppo_run(seed, [score], dataset_name=f"runs/{task}-1b/data/sft")
        save_run(tmp_path / str(seed), config, history)
        save_evaluation(tmp_path / str(seed), [score / 10, 0, 1], training=settings_of(config))
    rows = re.findall(r"^\| (PPO.*?) \| (\d) \|", run(tmp_path), re.MULTILINE)
    assert rows == [("PPO (dataset_name hh-1b)", "1"), ("PPO (dataset_name tldr-1b)", "2")] * 2


@pytest.mark.parametrize(
    ("seed", "changes", "labels"),
    [
        (2, {"dataset_name": "copy/rows.jsonl", "world_size": 8}, ["PPO"]),
        (2, {"dataset_name_fingerprint": "b"}, ["dataset_name_fingerprint a", "dataset_name_fingerprint b"]),
        (2, {"dataset_name_fingerprint": "b", "max_length": 5}, ["max_length 5", "max_length 9"]),
        (2, {"model_name_or_path": "b/seed-2/sft"}, ["model_name_or_path a", "model_name_or_path b"]),
        (2, {"gradient_penalty": 1}, ["gradient_penalty 0", "gradient_penalty 1"]),  # a user's own flag
        (1, {"world_size": 8}, ["world_size 1", "world_size 8"]),
    ],
)
def test_groups_are_labelled_by_the_flags_that_differ(tmp_path, seed, changes, labels):
    flags = {"dataset_name": "rows.jsonl", "dataset_name_fingerprint": "a", "model_name_or_path": "a/seed-1/sft"}
    flags |= {"max_length": 9, "world_size": 1, "gradient_penalty": 0}
    save_run(tmp_path / "a", *ppo_run(1, [1.0], **flags))
    save_run(tmp_path / "b", *ppo_run(seed, [1.0], **flags | changes))
    run(tmp_path, "--metrics", "train/seconds")
    expected = [label if label == "PPO" else f"PPO ({label})" for label in labels]
    assert pd.read_csv(tmp_path / "report/results.csv").experiment.tolist() == expected


@pytest.mark.parametrize(("seeds", "t"), [(2, 12.7062), (3, 4.3027), (5, 2.7764), (31, 2.0423)])
def test_the_margin_over_seeds_is_students(seeds, t):
    assert stats.margin_over_seeds(seeds) * seeds**0.5 == pytest.approx(t, abs=1e-4)


def test_final_values_by_hand(experiment):
    text = run(experiment, "--metrics", "objective/scores")
    table = pd.read_csv(experiment / "report/results.csv", index_col="metric")
    assert table["first"].to_dict() == {"train/objective/scores": 2, "eval/objective/scores": 0}
    expected = {"seeds": 2, "step": 2, "mean": 4, "sd": 8**0.5, "low": 4 - 2 * 12.7062, "high": 4 + 2 * 12.7062}
    assert table.loc["eval/objective/scores", list(expected)].to_dict() == pytest.approx(expected, abs=1e-3)
    assert "4 [-21.41, 29.41]" in text
    assert "4 ± 2.8" in run(experiment, "--metrics", "eval/objective/scores", "--interval", "sd")


@pytest.mark.parametrize(
    ("x", "interval", "xs", "top"),
    [
        ("step", "ci95", [1, 2], 4 + 2 * 12.7062),
        ("examples", "sd", [8, 16], 4 + 8**0.5),
        ("train/seconds", "sd", [30, 30], 4 + 8**0.5),
    ],
)
def test_a_figure_has_the_mean_and_its_band(experiment, x, interval, xs, top):
    (axes,) = plots.draw_metric({"ppo": read_folder(experiment)}, "train/objective/scores", x, interval).axes
    assert axes.lines[0].get_xydata().T.tolist() == [xs, [2, 4]]
    assert axes.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(top, abs=1e-3)


def test_a_sweep_of_an_edited_script_is_reported_by_its_own_metric(world, tmp_path):
    logged = 'log_update(args, run, meter.means() | {"mine": step * args.seed + args.weight_decay}'
    script = helpers.edited("sft", tmp_path, ("log_update(args, run, meter.means()", logged))
    script = script.rename(tmp_path / "paper.py")
    for decay, seed in (0.25, 1), (0.25, 2), (0.5, 1), (0.5, 2):
        flags = world.flags("sft", weight_decay=decay, seed=seed, max_steps=2, eval_dataset_name=None, save_steps=1)
        helpers.run(script, tmp_path / f"runs/{decay}-{seed}", flags)
    run(tmp_path, "--metrics", "mine")
    table = pd.read_csv(tmp_path / "report/results.csv")[["experiment", "seeds", "mean"]]
    assert table.values.tolist() == [["paper (weight_decay 0.25)", 2, 3.25], ["paper (weight_decay 0.5)", 2, 3.5]]
    assert (tmp_path / "report/train_mine.png").read_bytes().startswith(b"\x89PNG")
    pdf = (tmp_path / "report/train_mine.pdf").read_bytes()
    assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf


def test_checkpoints_samples_and_each_seeds_figures(tmp_path):
    def point(kl, gold, proxy):
        figures = {"kl": kl, "judge_score_with_eos_rule": gold, "score_with_eos_rule": proxy}
        return {"prompts": 1} | {key: [value, 0, 0] for key, value in figures.items()}

    response = {"prompt": "a\n# b", "reference": "r", "response": "<img src=x> | *b*\n![c](d)", "stopped": False}
    curves = [[point(0, 1, 0), point(10 * seed, 1 + seed, 4 * seed)] for seed in (1, 2)]
    for seed, curve in enumerate(curves):
        save_evaluation(tmp_path / str(seed), [0.5, 0, 1], **curve[1])
        write_rows(tmp_path / f"{seed}/responses.jsonl", [response])
        write_rows(tmp_path / f"{seed}/curve.jsonl", curve)
    (tmp_path / "about.md").write_text("# Mine\n")
    assert run(tmp_path, "--preface", str(tmp_path / "about.md")).startswith("# Mine\n\n## Evaluation")
    assert pd.read_csv(tmp_path / "report/evaluation.csv").query("figure == 'kl'").value.tolist() == [10, 20]
    text = (tmp_path / "report/samples.md").read_text(encoding="utf-8")
    assert "> a # b\n" in text and r"| PPO | \<img src=x\> \| \*b\* !\[c\](d) *(cut off)* |" in text
    means = [axes.lines[-1].get_xydata().tolist() for axes in plots.draw_checkpoints({"ppo": curves}).axes]
    assert means == [[[0, 0], [15, 6]], [[0, 1], [15, 2.5]]]
    assert (tmp_path / "report/checkpoints.png").exists()


def test_a_frontier_joins_an_algorithms_models_in_the_order_of_their_kl():
    def model(algorithm, kl, score):
        return [{"prompts": 1, "training": {"algorithm": algorithm}, "kl": [kl, 0, 9], "score": [score, 0, 9]}]

    models = {"a": model("ppo", 3, 7), "b": model("dpo", 2, 4), "c": model("ppo", 1, 5), "title": [{"score": [1] * 3}]}
    [axes] = plots.draw_frontier(models, "score").axes
    lines = {each.get_label(): each[0].get_xydata().tolist() for each in axes.containers}
    assert lines == {"PPO": [[1, 5], [3, 7]], "DPO": [[2, 4]]}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--published", "x"], "only tldr-1b"),
        (["--references", "x"], "only nplus-sft"),
        (["--metrics", "score"], "logged score, only eval/objective/scores, train/"),
        (["--metrics", "objective/scores", "--x", "time"], "--x: .* logged time"),
        (["--metrics", "objective/kl", "--published", "tldr-1b"], "drop --metrics"),
        (["--labels", "one", "two"], "--labels takes one name for each source"),
    ],
)
def test_bad_input_is_named(experiment, flags, message):
    with pytest.raises(SystemExit, match=message):
        run(experiment, *flags)


def test_an_empty_folder_and_a_damaged_run_are_named(experiment):
    (experiment / "empty").mkdir()
    with pytest.raises(SystemExit, match="no finished run"):
        run(experiment / "empty")
    with pytest.raises(SystemExit, match="no finished run in .*empty$"):
        run(experiment / "empty", "--metrics", "loss")
    (experiment / "a/metrics.jsonl").write_text('{"step')
    with pytest.raises(SystemExit, match="/a is damaged"):
        run(experiment)


def test_wandb_runs_references_and_report_through_the_real_client(tmp_path):
    """The server is ours: it answers the client's GraphQL queries from two made-up runs and a made-up reference."""
    runs = {"one": ppo_run(1, [1.0, 2.0]), "two": ppo_run(2, [3.0, 6.0])}
    saved = []
    save_run(tmp_path / "rerun", *ppo_run(3, [2.0, 4.5]))
    reference = [{"_step": 0, "global_step": 16, "train/sft/loss": 2.5}]

    def node(name):
        config = {key: {"value": value} for key, value in runs.get(name, [{}])[0].items()}
        return {"id": name, "name": name, "state": "finished", "config": json.dumps(config), "sweepName": None}

    def answer(body):
        query = body["query"]
        variables = body.get("variables") or {}
        project = {"id": "p", "internalId": "p", "runCount": 2}
        last_page = {"__typename": "PageInfo", "hasNextPage": False, "endCursor": None}
        data = {"project": project, "viewer": {"id": "u", "entity": "me", "username": "me"}}
        if "upsertView" in query:
            saved.append(json.loads(variables["spec"]))
            data = {"upsertView": {"view": {"id": "report-id"}}}
        elif "models(" in query:
            ours = {"__typename": "Project", "id": "p", "name": "rlhf", "entityName": "me", "createdAt": "2025-01-01"}
            data = {"models": {"pageInfo": last_page, "edges": [{"node": ours | {"isBenchmark": False, "user": None}}]}}
        elif "sampledHistory" in query:
            keys = set(json.loads(variables["specs"][0])["keys"])
            project["run"] = {"sampledHistory": [[row for row in reference if keys <= set(row)]]}
        elif "history(" in query:
            project["run"] = {"history": [json.dumps(row) for row in runs[variables["name"]][1]]}
        elif "runs(" in query:
            names = runs if json.loads(variables["filters"]) in ({"group": "tldr-1b"}, {}) else []
            project["runs"] = {"edges": [{"node": node(name), "cursor": name} for name in names], "pageInfo": last_page}
        elif "run(" in query:
            project["run"] = node(variables["name"])
        return 200, {"data": data}

    flags = ["wandb:me/rlhf/tldr-1b", "--references", "nplus-sft", "--wandb_report", "me/rlhf/tldr-1b"]
    with serve(answer) as url:
        env = {key: value for key, value in os.environ.items() if not key.startswith("WANDB_")}
        env |= {"WANDB_BASE_URL": url, "WANDB_API_KEY": "0" * 40, "WANDB_ERROR_REPORTING": "false"}
        env |= {f"WANDB_{name}": str(tmp_path) for name in ("DIR", "CONFIG_DIR", "CACHE_DIR")}

        def printed(*words):
            command = [sys.executable, "-m", "benchmark.report", *words, "--out", tmp_path / "report"]
            result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=300)
            assert result.returncode == 0, result.stderr
            return result.stdout

        text = printed(*flags)
        whole_project = printed("wandb:me/rlhf", tmp_path / "rerun", "--metrics", "eval/objective/scores")
        one_run = printed("wandb:me/rlhf/two", tmp_path / "rerun", "--metrics", "eval/objective/scores")
    assert "4 [-21.41, 29.41]" in whole_project  # the folder's seed is not averaged with them
    assert distances(whole_project) == [["eval/objective/scores", "2", "4 ± 2.8", "4.5", "+0.5"]]
    assert distances(one_run) == [["eval/objective/scores", "2", "6", "4.5", "-1.5"]]
    assert "They differ in seed (2 → 3)." in one_run
    assert "4.000 ± 2.828" in text
    assert "nplus-sft: Its loss includes the prompt" in text
    assert "nplus-sft has no validation/sft/loss" in text
    ours, theirs = (block["metadata"] for block in saved[0]["blocks"] if block["type"] == "panel-grid")
    assert [grid["runSets"][0]["filters"]["filters"][0]["value"] for grid in (ours, theirs)] == [
        ["one", "two"],
        ["e9ai2b3y"],
    ]
    axes = [(p["config"]["xAxis"], *p["config"]["metrics"]) for p in ours["panelBankSectionConfig"]["panels"]]
    assert ("step", "eval/objective/kl") in axes
    assert ("train/episode", "train/objective/kl") in axes and ("train/objective/kl", "train/objective/scores") in axes


def test_runs_of_format_1_are_read_with_seeds_together_and_settings_apart(tmp_path):
    for seed, beta, accuracy in (1, 0.01, 0.5), (2, 0.01, 0.7), (3, 0.5, 0.9):
        config = {"beta": beta, "batch_size": 8, "seed": seed, "finished": True, "num_rows": 100 + seed}
        config |= {"tokenized_data": str(seed), "model_name_or_path_weights": str(seed)}
        config |= {"model_name_or_path": f"runs/seed-{seed}/sft", "command": f"dpo.py --seed {seed}"}
        config |= {"algorithm": "dpo", "mixed_precision": "no", "local_mini_batch_size": seed}
        save_run(tmp_path / str(seed), config, [{"step": 1, "eval/rewards/accuracies": accuracy}])
        save_evaluation(tmp_path / str(seed), [accuracy, 0, 1], name="dpo", training=settings_of(config))
    text = run(tmp_path)
    assert re.search(r"\| DPO \(beta 0.01\) \| 2 \|.* 0.600 ± 0.141 \|\n\| DPO \(beta 0.5\) \| 1 \|.* 0.900 \|", text)
    assert "| DPO (beta 0.01) | 2 | 60.0 ± 14.1 | 4 |\n| DPO (beta 0.5) | 1 | 90.0 [0.0, 100.0] | 2 |" in text
    (axes,) = plots.draw_curves(read_folder(tmp_path)).axes
    assert axes.get_legend_handles_labels()[1] == ["DPO (beta 0.01)", "DPO (beta 0.5)"]


@pytest.mark.parametrize(
    ("record", "titles"),
    [
        ({"command": "edits/distill.py --seed 2"}, ["RLOO", "distill"]),
        ({"algorithm": "dr_grpo"}, ["RLOO", "Dr. GRPO"]),
        ({"script_sha256": "b" * 64}, ["RLOO (script_sha256 aaaaaaaa)", "RLOO (script_sha256 bbbbbbbb)"]),
        ({"command": "'<b>|*x.py'"}, ["RLOO", r"\<b\>\|\*x"]),
    ],
)
def test_a_run_is_named_by_what_it_recorded(tmp_path, record, titles):
    for seed, changes in enumerate([{}, record]):
        config = {"algorithm": "rloo", "batch_size": 8, "seed": seed, "finished": True, "command": "rloo.py"}
        config |= {"script_sha256": "a" * 64} | changes
        save_run(tmp_path / str(seed), config, [{"step": 1, "eval/objective/scores": 1.0}])
        save_evaluation(tmp_path / str(seed), [0.5, 0, 1], name="rloo", training=settings_of(config))
    text = run(tmp_path)
    assert re.findall(r"^\| (.*?) \| 1 \|", text, re.MULTILINE) == titles * 2


def test_a_reference_is_drawn_on_our_axes():
    history = [{"global_step": 16, "train/sft/loss": 2.5}, {"global_step": 32, "train/sft/loss": 2.0}]
    run = from_reference("nplus-sft", lambda keys: [row for row in history if set(keys) <= set(row)])
    (axes,) = plots.draw_curves([run]).axes
    assert axes.lines[0].get_xydata().tolist() == [[128, 2.5], [256, 2.0]]  # 16 micro-batches are one update of 128
    assert axes.lines[0].get_label() == "nplus-sft (published)"


def test_bookkeeping_does_not_split_seeds(tmp_path):
    for seed in (1, 2):
        own = str(seed)
        records = {"device": own, "commits": {"org/model": own}, "functions": {"rewards.py": own}}
        records |= {"eval_dataset_name_fingerprint": own, "data_sha256": own, "eval_data_sha256": own}
        if seed == 1:  # an older script's
            records |= {"micro_batch_size": 4, "local_mini_batch_size": 4, "columns": ["answer"], "longest": 9}
        save_run(tmp_path / own, *ppo_run(seed, [2.0 * seed], **records))
    rows = table_rows(run(tmp_path, "--metrics", "eval/objective/scores", "--interval", "sd"))
    assert rows == [["eval/objective/scores", "PPO", "2", "1", "0", "3 ± 1.4"]]


def test_numbers_are_sorted_as_numbers(tmp_path):
    for value in (10, 9, 0.5, 0.25, 5e-05, -1, -2):
        config, history = ppo_run(1, [1.0], bonus=value)
        save_run(tmp_path / f"bonus-{value}", config, history)
        save_evaluation(tmp_path / f"bonus-{value}", [0.5, 0, 1], training=settings_of(config))
    expected = [f"PPO (bonus {value})" for value in ("-2", "-1", "5e-05", "0.25", "0.5", "9", "10")]
    assert [row[0] for row in table_rows(run(tmp_path))] == expected * 2


def test_a_shares_interval_stays_within_0_and_1(tmp_path, figures):
    for seed, value in (1, 0.5), (2, 1.0):
        config, _ = ppo_run(seed, [0.0])
        names = ["eval/pass@4", "train/val/contain_eos_token", "train/loss"]
        save_run(tmp_path / str(seed), config, [{"step": 1} | dict.fromkeys(names, value)])
    rows = table_rows(run(tmp_path, "--metrics", *names))
    assert [row[-1] for row in rows] == ["0.75 [0, 1]", "0.75 [0, 1]", "0.75 [-2.427, 3.927]"]  # ± 12.706 × 0.25
    edges = figures[0].axes[0].collections[0].get_paths()[0].vertices[:, 1]
    assert (edges.min(), edges.max()) == (0, 1)
    panels = {axes.get_title(): axes for axes in plots.draw_curves(read_folder(tmp_path)).axes}
    edges = panels["EOS rate"].collections[0].get_paths()[0].vertices[:, 1]
    assert (edges.min(), edges.max()) == pytest.approx((0.75 - 0.125**0.5, 1))


def test_the_legend_is_whole_and_off_the_curves(tmp_path):
    for number in range(12):
        save_run(tmp_path / str(number), *ppo_run(1, [1.0, number], a_flag_with_a_long_name=number))
    runs = read_folder(tmp_path)
    one_metric = plots.draw_metric(by_experiment(runs), "train/objective/scores", "step", "ci95")
    for figure in (one_metric, plots.draw_curves(runs)):
        figure.draw_without_rendering()
        [legend] = figure.legends
        box = legend.get_window_extent()
        assert len(legend.get_texts()) == 12
        assert figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max)
        for axes in figure.axes:
            assert axes.get_legend() is None
            assert not box.overlaps(axes.get_tightbbox())
            assert axes.bbox.height > 2 * figure.dpi


def test_sources_are_averaged_as_seeds_unless_labels_part_them(experiment):
    save_run(experiment / "c", *ppo_run(3, [0.0, 1.0]))
    flags = ["--metrics", "eval/objective/scores", "--interval", "sd"]
    [row] = table_rows(run(experiment, *flags, sources="abc"))
    assert (row[1], row[2], row[-1]) == ("PPO", "3", "3 ± 2.6")
    text = run(experiment, *flags, "--labels", "theirs", "theirs", "mine", sources="abc")
    theirs, mine, distance = table_rows(text)
    assert (theirs[1], theirs[-1], mine[1], mine[-1]) == ("theirs", "4 ± 2.8", "mine", "1")
    assert distance == ["eval/objective/scores", "2", "4 ± 2.8", "1", "-3"]


def test_a_rerun_is_laid_over_the_old_run(tmp_path, figures):
    """It has another layout, a pinned revision and its own copy of the reward file, and is the same experiment."""
    same = {"commits": {"org/model": "abc"}, "reward_fn_sha256": "f" * 64}
    old = same | {"world_size": 8, "model_revision": None, "reward_fn": "mine/rewards.py:f"}
    new = same | {"world_size": 1, "model_revision": "abc", "reward_fn": "again/rewards.py:f"}
    save_run(tmp_path / "old", *ppo_run(1, [1.0, 2.0], **old))
    save_run(tmp_path / "new", *ppo_run(1, [1.0, 2.25], **new))
    text = run(tmp_path, "--metrics", "train/objective/scores", sources=["old", "new"])
    assert distances(text) == [["train/objective/scores", "2", "2", "2.25", "+0.25"]]
    assert "They have the same settings and seeds." in text
    lines = [(line.get_linestyle(), line.get_ydata().tolist()) for line in figures[0].axes[0].lines]
    assert lines == [("-", [1, 2]), ("--", [1, 2.25])]


def test_a_recipes_rerun_is_compared_experiment_by_experiment(tmp_path):
    for source, gain in ("old", 0.0), ("new", 0.5):
        for kl_coef in (1, 2):
            folder = tmp_path / source / str(kl_coef)
            config, history = ppo_run(1, [10 * kl_coef + gain * kl_coef], kl_coef=kl_coef)
            save_run(folder, config, history)
            save_evaluation(folder, [0.25 + gain, 0, 1], training=settings_of(config))
    text = run(tmp_path, "--labels", "old", "new", sources=["old", "new"])
    ends = [row[2:] for row in distances(text) if row[0] == "eval/objective/scores"]
    assert ends == [["10", "10.5", "+0.5"], ["20", "21", "+1"]]
    assert "| old: PPO (kl_coef 1) | 1 | 25.0 [" in text
    assert "| new: PPO (kl_coef 1) | 1 | 75.0 [" in text


def test_a_shorter_rerun_is_compared_where_it_ends_and_its_changes_are_named(tmp_path):
    save_run(tmp_path / "old", *ppo_run(1, [1.0, 2.0]))
    save_run(tmp_path / "new", *ppo_run(1, [1.5], total_episodes=8))
    text = run(tmp_path, "--metrics", "train/objective/scores", "--labels", "old", "new", sources=["old", "new"])
    assert distances(text) == [["train/objective/scores", "1", "1", "1.5", "+0.5"]]
    assert "They differ in total_episodes (16 → 8)." in text


def test_the_installed_report_works_outside_the_checkout(experiment):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", experiment], cwd=ROOT, check=True)
    [wheel] = experiment.glob("*.whl")
    shutil.unpack_archive(wheel, experiment / "site", "zip")
    command = [sys.executable, "-m", "onefile_rlhf.benchmark.report", "a", "b", "--out", "report"]
    subprocess.run(command, cwd=experiment, env=os.environ | {"PYTHONPATH": str(experiment / "site")}, check=True)
    assert "4.000 ± 2.828" in (experiment / "report/results.md").read_text()
    assert (experiment / "site/onefile_rlhf/benchmark/wandb_report.py").exists()
