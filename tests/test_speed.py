"""The speed benchmark's arithmetic, against numbers worked by hand. Nothing here is timed."""

import json

import helpers
import pytest
import tyro

from benchmark.speed import arithmetic, plans, report, workload
from benchmark.speed.__main__ import Args
from benchmark.speed.arithmetic import Shape, Tokens
from benchmark.speed.job import Job, Setting
from benchmark.speed.runs import Run, our_flags, read_steps

SHAPE = Shape(layers=2, hidden=4, heads=1, vocabulary=10)
PAIR = [(3, [2, 1])]  # 6 tokens, which attend to 1+2+3, 4+5 and 4 positions: 19 in all
SINGLE = [(3, [2])]  # 5 tokens, which attend to 15
# One forward pass. A token meets 2 layers of 12 * 4**2 weights, an attended position costs 2 layers of 4 * 4.
PAIR_PASS, SINGLE_PASS, HEAD = 6 * 768 + 19 * 32, 5 * 768 + 15 * 32, 2 * 4 * 10


@pytest.mark.parametrize(
    ("script", "lengths", "tokens", "flops"),
    [
        ("sft", SINGLE, Tokens(5, 0), 3 * SINGLE_PASS + 3 * 2 * HEAD),
        ("reward_model", PAIR, Tokens(6, 0), 3 * PAIR_PASS),
        ("dpo", PAIR, Tokens(6, 6), 4 * PAIR_PASS + 4 * 3 * HEAD),
        ("online_dpo", PAIR, Tokens(6, 18), 6 * PAIR_PASS + 5 * 3 * HEAD),
        ("rloo", PAIR, Tokens(6, 18), 6 * PAIR_PASS + 5 * 3 * HEAD),
        ("grpo", PAIR, Tokens(6, 12), 5 * PAIR_PASS + 5 * 3 * HEAD),
        ("ppo", SINGLE, Tokens(40, 20), 28 * SINGLE_PASS + 14 * 2 * HEAD),
    ],
)
def test_needed_work(script, lengths, tokens, flops):
    assert arithmetic.needed_tokens(script, lengths) == tokens
    assert arithmetic.useful_flops(script, SHAPE, lengths) == pytest.approx(flops)


def test_padding_is_a_share_of_the_training_passes_alone():
    assert arithmetic.padding_share("dpo", PAIR, Tokens(train=8, inference=100)) == 0.25


@pytest.mark.parametrize(
    ("script", "lengths", "ours", "peer", "ratio"),
    [
        ("sft", SINGLE, Tokens(5, 0), Tokens(5, 0), 1),
        ("reward_model", PAIR, Tokens(6, 0), Tokens(9, 0), 1.5),
        ("dpo", PAIR, Tokens(6, 6), Tokens(9, 9), (6 * PAIR_PASS + 15 * HEAD) / (4 * PAIR_PASS + 15 * HEAD)),
        # TRL's PPO: 5 positions in 4 epochs of 3 passes and in the reference, and 2 while sampling.
        (
            "ppo",
            SINGLE,
            Tokens(40, 20),
            Tokens(40, 20),
            (28 * SINGLE_PASS + 67 * HEAD) / (28 * SINGLE_PASS + 38 * HEAD),
        ),
    ],
)
def test_flop_ratio_counts_the_head_as_it_runs_on_a_gpu(script, lengths, ours, peer, ratio):
    assert arithmetic.gpu_flop_ratio(script, SHAPE, lengths, ours, peer) == pytest.approx(ratio)


def test_a_ppo_update_is_four_optimizer_steps_and_the_first_update_is_not_timed():
    clocks, peaks = [50, 51, 52, 53, 60, 61, 62, 64], [900, 500, 500, 500, 700, 600, 600, 600]
    steps = [
        {"clock": clock, "train": 10 * (i + 1), "inference": 99 if i < 4 else 119, "peak": peak, "held": 400}
        | {"compiling": 7}
        for i, (clock, peak) in enumerate(zip(clocks, peaks, strict=True))
    ]
    job = Job("ppo", "models", "rows", 4, Setting(1), updates=2)
    assert read_steps(job, steps) == Run(Setting(1), [11], Tokens(40, 20), 900, 300, compile_seconds=7)
    with pytest.raises(SystemExit, match="16 optimizer steps, not 8"):
        read_steps(job, 2 * steps)


def test_the_peer_gets_its_fastest_time_and_its_lowest_memory_from_different_settings():
    def run(micro_batch, seconds, mib):
        return Run(Setting(micro_batch), seconds, Tokens(5, 0), mib * 2**20, 0)

    ours = [run(1, [1, 9], 100), run(1, [2], 110)]
    peers = [run(1, [5, 12, 13], 200), run(2, [7, 8, 10], 300)]
    useful = 3 * SINGLE_PASS + 6 * HEAD
    result = report.summarize("sft", SHAPE, SINGLE, ours, peers, [run(1, [0.1], 150)], matmul_rate=useful)
    assert (result["speedup"], result["peer_setting"]) == (4, "micro-batch 2")
    assert (result["peak_memory_mib"], result["peer_lowest_peak_memory_mib"]) == (110, 150)
    assert (result["matmul_share"], result["peer_matmul_share"]) == pytest.approx((1 / 2, 1 / 8))
    table = report.markdown({"sft": result | {"batch_size": 4}}, "")
    assert "| sft | 4 | 2.00 [1.00, 9.00] | – | 8.00 [7.00, 10.00] | – | **4.00×** | – |" in table


def test_both_modes_are_held_against_trls_best_and_compiling_is_apart():
    def run(compiled, seconds, compiling=0):
        return Run(Setting(1, compiled=compiled), [seconds], Tokens(0 if compiled else 5, 0), 1, 0, compiling)

    ours, peers = [run(False, 3), run(True, 2, 60), run(True, 2, 5)], [run(False, 12), run(True, 6, 90)]
    result = report.summarize("sft", SHAPE, SINGLE, ours, peers, [], matmul_rate=1)
    assert (result["speedup"], result["eager"]["speedup"], result["compiled"]["speedup"]) == (3, 2, 3)
    assert (result["tokens"], result["peer_tokens"]) == (5, 5)
    assert "| sft | 60 | 90 |" in report.markdown({"sft": result | {"batch_size": 4}}, "")


@pytest.mark.parametrize("script", helpers.SCRIPTS)
def test_each_script_runs_under_the_probe_and_computes_the_needed_tokens(script, tmp_path):
    tokenizer = workload.train_tokenizer([], 512)
    workload.save_models(Shape(1, 64, 1, 512), tokenizer, tmp_path)
    row = {"prompt": "p" * 29 + workload.COUNTDOWN[3][0]}
    row |= {"sft": {"completion": "cc"}}.get(script, {"chosen": "cc", "rejected": "rr"})
    k = {"sft": 1, "ppo": 1}.get(script, 2)
    lengths = workload.save_batch([workload.Example(row, 30, [3] * k)], tmp_path / "rows.jsonl")
    size = k if script in arithmetic.GROUPED else 1
    job = Job(script, str(tmp_path), str(tmp_path / "rows.jsonl"), size, Setting(size), updates=2, k=k)
    words = [helpers.ROOT / f"{script}.py", f"--output_dir={tmp_path}/run", *our_flags(job)]
    probe = [helpers.ROOT / "benchmark/speed/probe.py", tmp_path / "steps.json", *words]
    helpers.run_command(probe, check=True, before=f"import os; os.chdir({str(helpers.ROOT)!r})")
    run = read_steps(job, json.loads((tmp_path / "steps.json").read_text()))
    assert run.tokens.train == arithmetic.needed_tokens(script, lengths).train


def test_a_search_tries_only_settings_that_keep_the_batch_and_a_prompts_responses_whole():
    plan = plans.search_plan("rloo", 12, k=4)
    assert plan.ours == [Setting(1), Setting(2), Setting(4)]
    assert plan.peer == [*plan.ours, Setting(1, 4), Setting(2, 4), Setting(4, 4)]


def test_given_micro_batches_replace_the_search(tmp_path):
    def parse(flags):
        args = tyro.cli(Args, args=[f"--data={tmp_path}", f"--out={tmp_path}", "--batch_size=8", *flags.split()])
        args.check()
        return args

    args = parse("--micro_batches dpo 4 2 ppo 1 8")
    assert (args.plan("dpo"), args.plan("sft")) == (
        plans.Plan(8, [Setting(4)], [Setting(2)]),
        plans.search_plan("sft", 8, 4),
    )
    for wrong in ("dpo 3 2", "dpo 2 0", "kto 2 2"):
        with pytest.raises(SystemExit, match="--micro_batches"):
            parse(f"--micro_batches {wrong}")


def test_a_small_batch_takes_evenly_spaced_lengths():
    examples = [workload.Example({}, prompt, [1] * 4) for prompt in reversed(range(80))]
    assert [example.prompt for example in workload.choose("sft", examples, 4)] == [10, 30, 50, 70]
    assert [example.prompt for example in workload.choose("rloo", examples, 8)] == [20, 60]


def test_the_random_policy_stops_after_as_many_tokens_as_its_prompt_says(tmp_path):
    tokenizer = workload.train_tokenizer(["a post about a cat"], 512)
    workload.save_models(Shape(2, 64, 2, 512), tokenizer, tmp_path)
    policy = workload.GPTNeoXForCausalLM.from_pretrained(tmp_path / "policy")
    for length in (1, 9, 53):
        prompt = tokenizer(["a post" + workload.COUNTDOWN[length][0]] * 3, return_tensors="pt")
        sampled = policy.generate(**prompt, do_sample=True, top_k=0, temperature=0.7, max_new_tokens=60)
        responses = sampled[:, prompt.input_ids.shape[1] :].tolist()
        assert [response.index(tokenizer.eos_token_id) + 1 for response in responses] == [length] * 3
    assert len({tuple(response) for response in responses}) == 3
