import math
import shutil

import peft
import pytest
import torch
from benchmark_support import ALWAYS_CAT, WORDS, tiny_model, word_tokenizer
from benchmark_support import run_evaluation as run
from tiny import make_model, save
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, GenerationConfig

from benchmark import evaluate, stats
from benchmark.files import read_rows, write_rows
from benchmark.judge_fn import ScoreFunction
from benchmark.metrics import wins_over_sft
from benchmark.models import Policy, RewardModel, encode_prompt, version
from benchmark.sampling import sample

MUTE = [1, 0, 0, 0, 0, 0, 0, 0]


def test_intervals_have_their_textbook_values():
    assert stats.proportion(0.8, 10) == pytest.approx((0.8, 0.4902, 0.9433), abs=1e-4)
    assert stats.proportion(0.0, 10) == pytest.approx((0.0, 0.0, 0.2775), abs=1e-4)
    assert stats.mean([1, 3]) == pytest.approx((2, 0.04, 3.96), abs=1e-3)


def test_length_control_removes_the_wins_that_length_explains():
    # 25 of 100 wins at equal length and 270 of 300 when longer: 74% in all, and 25% ± 0.23 logits at equal length.
    wins = [1] * 25 + [0] * 75 + [1] * 270 + [0] * 30
    assert stats.length_controlled(wins, [0] * 100 + [1] * 300) == pytest.approx((0.25, 0.175, 0.344), abs=2e-3)


def test_length_control_admits_that_it_cannot_tell():
    _, low, high = stats.length_controlled([1, 0] * 50, [1.0] * 100)  # no response is near its reference's length
    assert low < 0.01 and high > 0.99


def test_text_metrics_by_hand(tmp_path):
    tiny_model(tmp_path / "sft", probabilities=ALWAYS_CAT)
    tiny_model(tmp_path / "mute", probabilities=MUTE)
    cats = run(tmp_path, "--checkpoints", "mute", tmp_path / "mute")
    # "cat cat cat cat" against "cat sat": precision 1/4, recall 1/2.
    expected = {"rougeL": 1 / 3, "rouge2": 0, "length": 4, "reference_length": 2, "eos_rate": 0, "kl": 0}
    assert {key: cats[key][0] for key in expected} == pytest.approx(expected)
    mute = read_rows(tmp_path / "e/mute/evaluation.json")[0]
    assert (mute["length"][0], mute["eos_rate"][0]) == (0, 1)


def test_the_interval_of_rouge_stays_within_0_and_1(tmp_path):
    tiny_model(tmp_path / "sft", probabilities=ALWAYS_CAT)
    rows = [{"prompt": "dog", "completion": text} for text in ("cat cat cat cat", "far")]
    assert run(tmp_path, rows=rows)["rougeL"] == [0.5, 0, 1]  # the normal interval is 0.5 ± 0.98


def test_kl_by_hand_at_its_own_temperature(tmp_path):
    tiny_model(tmp_path / "sft", probabilities=[0, 0, 0.5, 0.5, 0, 0, 0, 0])
    tiny_model(tmp_path / "new", probabilities=[0, 0, 0.75, 0.25, 0, 0, 0, 0])  # (0.9, 0.1) at temperature 0.5
    result = run(tmp_path, "--checkpoints", "new", tmp_path / "new", "--kl_temperature", 0.5, name="new")
    assert result["kl"][0] == pytest.approx(4 * (0.9 * math.log(1.8) + 0.1 * math.log(0.2)), abs=1e-5)


def test_batched_greedy_responses_are_those_of_a_plain_loop(tmp_path):
    model = tiny_model(tmp_path, seed=3)
    GenerationConfig(eos_token_id=[0, 7], repetition_penalty=50.0).save_pretrained(tmp_path)  # only the stops count
    prompts = [[2], [3, 0, 4, 5, 6, 2, 2], [5, 4], [6, 6, 3]]
    expected = []
    for prompt in prompts:
        response = []
        while len(response) < 6 and not {0, 7} & set(response):
            response.append(model(torch.tensor([prompt + response])).logits[0, -1].argmax().item())
        expected.append(response)
    policy = Policy(str(tmp_path), "float32")
    assert sample(policy.model, prompts, 1, 6, 0, policy.stop_ids, seed=0) == expected


def test_prompts_alone_are_evaluated_only_on_request(tmp_path):
    tiny_model(tmp_path / "sft", probabilities=ALWAYS_CAT)
    tiny_model(tmp_path / "reward", reward=True)
    rows = [{"prompt": "dog"}, {"prompt": "far"}]
    flags = ["--reward_model_path", tmp_path / "reward"]
    with pytest.raises(SystemExit, match="row 0 .* needs a completion .* --no_references"):
        run(tmp_path, *flags, rows=rows)
    result = run(tmp_path, *flags, "--no_references", rows=rows)
    assert [result[key][0] for key in ("length", "distinct", "win_over_sft")] == [4, 0.5, 0.5]
    assert not {"rougeL", "reference_score", "win_rate"} & set(result)


def test_the_score_is_read_at_eos_less_the_offset(tmp_path):
    model = tiny_model(tmp_path, reward=True, reward_offset=0.25)  # its pad id is its EOS
    expected = model.score(model.transformer(torch.tensor([[3, 5, 2, 0]])).last_hidden_state[0, -1]).item() - 0.25
    assert RewardModel(str(tmp_path), "float32").score("far dog ran", " cat", 2) == pytest.approx(expected, abs=1e-5)


def test_chat_prompts_go_through_the_template():
    tokenizer = word_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}{% if add_generation_prompt %} home{% endif %}"
    assert encode_prompt(tokenizer, [{"role": "user", "content": "dog ran"}], 9) == [3, 5, 7]


def test_a_chat_is_scored_in_the_whole_template(tmp_path):
    tokenizer = word_tokenizer()
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} <eos> home {% endfor %}"
    tiny_model(tmp_path / "sft", probabilities=ALWAYS_CAT)
    reward = tiny_model(tmp_path / "reward", reward=True, pad_token_id=1)
    tiny_model(tmp_path / "format_1", reward=True, reward_offset=0.0)
    for name in ("sft", "reward", "format_1"):
        tokenizer.save_pretrained(tmp_path / name)
    row = {"prompt": [{"role": "user", "content": "dog"}], "completion": [{"role": "assistant", "content": "cat sat"}]}
    result = run(tmp_path, "--reward_model_path", tmp_path / "reward", rows=[row])
    assert result["rougeL"][0] == pytest.approx(1 / 3)
    assert result["reference_score"][0] == pytest.approx(reward(torch.tensor([[3, 0, 7, 2, 4, 0, 7]])).logits.item())
    with pytest.raises(SystemExit, match="upgrade_run.py .*format_1"):
        run(tmp_path, "--reward_model_path", tmp_path / "format_1", rows=[row])


def test_a_reward_model_judges_and_a_tie_is_half(tmp_path):
    tiny_model(tmp_path / "sft", probabilities=ALWAYS_CAT)
    reward = tiny_model(tmp_path / "reward", reward=True)
    flags = ["--reward_model_path", tmp_path / "reward"]
    rows = [{"prompt": "dog", "completion": text} for text in ("cat cat cat cat", "far home")]
    result = run(tmp_path, *flags, rows=rows)
    ours, theirs = (RewardModel(str(flags[1]), "float32").score("dog", row["completion"], 9) for row in rows)
    assert result["score"][0] == pytest.approx(ours)
    assert result["reference_score"][0] == pytest.approx((ours + theirs) / 2)
    assert result["win_rate"][0] == (0.75 if ours > theirs else 0.25)

    reward.score.weight.data *= -1
    reward.save_pretrained(tmp_path / "contrary")
    word_tokenizer().save_pretrained(tmp_path / "contrary")
    contrary = run(tmp_path, *flags, "--judge_reward_model_path", tmp_path / "contrary", rows=rows)
    assert (contrary["win_rate"][0], contrary["score"]) == (1 - result["win_rate"][0], result["score"])


def test_responses_are_reused_until_the_model_changes(tmp_path):
    tiny_model(tmp_path / "sft", probabilities=ALWAYS_CAT)
    run(tmp_path)
    written = (tmp_path / "e/sft/responses.jsonl").stat().st_mtime_ns
    assert run(tmp_path)["length"][0] == 4
    assert (tmp_path / "e/sft/responses.jsonl").stat().st_mtime_ns == written
    tiny_model(tmp_path / "sft", probabilities=MUTE)
    assert run(tmp_path)["length"][0] == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--reward_model_path", "sft"], "no trained GPT2ForSequenceClassification"),
        (["--checkpoints", "other", "other"], "another vocabulary"),
        (["--checkpoints", "../up", "other"], "cannot be a name"),
        (["--response_length", "300"], "exceed the context"),
        (["--kl_temperature", "0"], "--kl_temperature must be positive"),
        (["--missing_eos_score", "nan"], "--missing_eos_score must be a finite"),
        (["--missing_eos_score", "0", "--missing_eos_penalty", "1"], "not both"),
        (["--judge_fn", "f.py:f", "--judge_model", "m"], "two judges"),
        (["--baselines", "copy", "title"], "no text in 'title'"),
        (["--dataset_name", "absent.jsonl"], "cannot read --dataset_name"),
    ],
)
def test_bad_input_is_named(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    tiny_model("sft")
    tiny_model("other", words=WORDS[::-1])
    with pytest.raises(SystemExit, match=message):
        run(tmp_path, *flags)


def test_a_reward_model_without_tokenizer_files_gets_the_sft_models(world, tmp_path):
    make_model(reward=True).save_pretrained(tmp_path / "bare")
    whole = RewardModel(str(save(tmp_path / "whole", make_model(reward=True))), "float32")
    bare = RewardModel(str(tmp_path / "bare"), "float32", str(world.policy))
    assert bare.score("a", "bc", 9) == whole.score("a", "bc", 9) != whole.score("a", "de", 9)


def test_a_retrained_bin_model_is_evaluated_again(tmp_path):
    for probabilities, length in (ALWAYS_CAT, 4), (MUTE, 0):
        model = tiny_model(tmp_path / "source", probabilities=probabilities)
        if not (tmp_path / "sft").exists():
            shutil.copytree(tmp_path / "source", tmp_path / "sft", ignore=shutil.ignore_patterns("*.safetensors"))
        torch.save(model.state_dict(), tmp_path / "sft/pytorch_model.bin")
        assert run(tmp_path)["length"][0] == length


@pytest.mark.parametrize(
    "text",
    [
        '\ufeff{"prompt": "dog", "completion": "cat sat"}\n',
        '{" Prompt": "dog", "Completion": "cat sat"}',
        '\n[\n {"prompt": "dog",\n  "completion": "cat sat"}\n]',
    ],
)
def test_files_are_read_as_the_scripts_read_them(tmp_path, text):
    (tmp_path / "rows.json").write_text(text, encoding="utf-8")
    args = evaluate.Args("sft", tmp_path / "rows.json", tmp_path)
    assert evaluate.read_examples(args) == [{"prompt": "dog", "reference": "cat sat"}]


@pytest.mark.parametrize(
    ("text", "message"), [("[1]", "not a JSON object"), ('{"prompt": 1, "completion": "a"}', "as text")]
)
def test_rows_of_another_shape_are_named(tmp_path, text, message):
    (tmp_path / "rows.json").write_text(text)
    with pytest.raises(SystemExit, match=f"row 0 .*{message}"):
        evaluate.read_examples(evaluate.Args("sft", tmp_path / "rows.json", tmp_path))


# Wins over SFT, the missing-EOS rule, and functions as judges.

FUNCTIONS = """
import sys
def longer(completions, bonus, **columns):
    return [len(text.split()) + extra for text, extra in zip(completions, bonus)]
def dogs(completions, **columns):
    return [text.count("dog") for text in completions]
def short(**columns):
    return []
def leaves(**columns):
    sys.exit(0)
"""


def test_wins_over_sft_by_hand():
    ours = [{"stopped": stopped} for stopped in (True, True, True, False, False, True)]
    theirs = [{"stopped": stopped} for stopped in (True, True, False, True, False, True)]
    result = wins_over_sft(ours, theirs, [[1], [1, 0], [0], [1], [1], [1, None]])
    assert result["win_over_sft"][0] == (1 + 0.5 + 1 + 0 + 0.5) / 5
    assert result["win_over_sft_without_eos_rule"][0] == (1 + 0.5 + 0 + 1 + 1) / 5
    assert result["unreadable_over_sft"] == 1


def test_a_model_that_never_stops_looks_good_only_without_the_eos_rule(tmp_path):
    tiny_model(tmp_path / "sft", probabilities=MUTE)
    tiny_model(tmp_path / "endless", probabilities=ALWAYS_CAT)
    tiny_model(tmp_path / "reward", reward=True)
    (tmp_path / "f.py").write_text(FUNCTIONS)
    flags = ["--checkpoints", "endless", tmp_path / "endless", "--reward_model_path", tmp_path / "reward"]
    flags += ["--judge_fn", f"{tmp_path}/f.py:longer", "--baselines", "copy", "title"]
    rows = [{"prompt": "dog", "completion": "cat sat", "bonus": 10, "title": "far far home"}]
    rules = ["--missing_eos_score", -2, "--judge_missing_eos_score", 0]
    result = run(tmp_path, *flags, *rules, rows=rows, name="endless")
    assert (result["judge_score"][0], result["win_over_sft_without_eos_rule"][0], result["win_rate"][0]) == (14, 1, 1)
    assert (result["judge_score_with_eos_rule"][0], result["win_over_sft"][0]) == (0, 0)
    assert result["score_with_eos_rule"][0] == -2 != result["score"][0]
    sft, copy = (read_rows(tmp_path / "e" / name / "evaluation.json")[0] for name in ("sft", "copy"))
    assert (sft["score_with_eos_rule"][0], sft["win_over_sft"][0]) == (sft["score"][0], 0.5)
    assert (copy["judge_score_with_eos_rule"][0], copy["length"][0], copy["win_over_sft"][0]) == (13, 3, 1)

    result = run(tmp_path, *flags, "--missing_eos_penalty", 3, rows=rows, name="endless")
    assert (result["score_with_eos_rule"][0], result["judge_score_with_eos_rule"][0]) == (result["score"][0] - 3, 11)


def test_the_eos_rule_and_the_judges_part_come_from_each_runs_record(tmp_path):
    tiny_model(tmp_path / "sft", probabilities=[0.2, 0, 0.4, 0.4, 0, 0, 0, 0])
    tiny_model(tmp_path / "reward", reward=True)
    record = {"missing_eos_score": None, "missing_eos_penalty": None, "reward_model_path": str(tmp_path / "reward")}
    records = {
        "last": record | {"format_version": 2},
        "score": record | {"missing_eos_score": -5},
        "score_too": record | {"missing_eos_score": -5},
        "penalty": record | {"missing_eos_penalty": 2, "reward_model_path": "another"},
        "format_1": record,
    }
    flags = ["--reward_model_path", tmp_path / "reward", "--temperature", 1, "--checkpoints"]
    for name, each in records.items():
        write_rows(shutil.copytree(tmp_path / "sft", tmp_path / name) / "args.json", [each])
        flags += [name, tmp_path / name]
    run(tmp_path, *flags, rows=[{"prompt": "dog", "completion": "sat"}] * 16)
    results = {name: read_rows(tmp_path / "e" / name / "evaluation.json")[0] for name in ("sft", *records)}
    rows = zip(*(read_rows(tmp_path / f"e/sft/{name}.jsonl") for name in ("scores", "responses")), strict=True)
    scored = [(score["score"], response["stopped"]) for score, response in rows]  # the same for every copy
    lowest = min(score for score, stopped in scored if stopped)
    assert any(score > lowest and not stopped for score, stopped in scored)
    rules = {"sft": lambda score: -5, "score": lambda score: -5, "penalty": lambda score: score - 2}
    rules |= {"last": lambda score: min(score, lowest), "format_1": lambda score: score}
    for name, rule in rules.items():
        expected = sum(score if stopped else rule(score) for score, stopped in scored) / 16
        assert results[name]["score_with_eos_rule"][0] == pytest.approx(expected), name
    assert [results[name]["trained_against_judge"] for name in ("sft", "score", "penalty")] == [False, True, False]
    assert str(tmp_path / "reward") in results["score"]["judge"]


def test_sft_meets_an_independent_sample_of_itself(tmp_path):
    tiny_model(tmp_path / "sft", probabilities=[0.5, 0, 0, 0.5, 0, 0, 0, 0])
    (tmp_path / "f.py").write_text(FUNCTIONS)
    flags = ["--judge_fn", f"{tmp_path}/f.py:dogs", "--metric_fns", "dogs", f"{tmp_path}/f.py:dogs", "--temperature", 1]
    result = run(tmp_path, *flags, rows=[{"prompt": "cat", "completion": "sat"}] * 200)
    first, second = (read_rows(tmp_path / "e" / name / "responses.jsonl") for name in ("sft", "sft/second_sample"))
    ranks = [[row["length"] if row["stopped"] else -1 for row in rows] for rows in (first, second)]
    wins = []
    for ours, theirs in zip(*ranks, strict=True):
        if ours == theirs:
            wins.append(0.5)
        else:
            wins.append(1 if ours > theirs else 0)
    assert result["win_over_sft"][0] == result["dogs/win_over_sft"][0] == sum(wins) / 200
    assert 0.25 < wins.count(0.5) / 200 < 0.45  # two such geometric lengths are equal a third of the time
    assert result["dogs/mean"] == result["length"]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("f.py:short", "one finite number"),
        ("f.py:leaves", "SystemExit"),
        ("f.py:absent", "absent"),
        ("f.py", "file.py:name"),
    ],
)
def test_a_broken_function_is_named(tmp_path, spec, message):
    (tmp_path / "f.py").write_text(FUNCTIONS)
    with pytest.raises(SystemExit, match=f"--judge_fn .*{message}"):
        ScoreFunction("--judge_fn", f"{tmp_path}/{spec}")([{"prompt": "a"}], ["b"])


def test_a_curve_has_sft_and_each_checkpoint_in_order(tmp_path):
    tiny_model(tmp_path / "sft", probabilities=[0, 0, 0.5, 0.5, 0, 0, 0, 0])
    for folder, cat in ("new", 0.9), ("new/checkpoint-5", 0.75), ("new/checkpoint-10", 0.9):
        tiny_model(tmp_path / folder, probabilities=[0, 0, cat, 1 - cat, 0, 0, 0, 0])
    flags = ["--checkpoints", "new", tmp_path / "new", "--kl_temperature", 1, "--curve_samples", 2]
    assert run(tmp_path, *flags, rows=[{"prompt": "cat", "completion": "sat"}] * 3, name="new")["prompts"] == 3
    points = read_rows(tmp_path / "e/new/curve.jsonl")
    assert [(point["step"], point["prompts"]) for point in points] == [(0, 2), (5, 2), (10, 2)]
    kls = [4 * (p * math.log(2 * p) + (1 - p) * math.log(2 - 2 * p)) for p in (0.5, 0.75, 0.9)]
    assert [point["kl"][0] for point in points] == pytest.approx(kls, abs=1e-5)


# Adapters, as plain peft saves them.


def add_adapter(model_class, base, out, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False, **options)
    model = peft.get_peft_model(model_class.from_pretrained(base, num_labels=1), config).eval()
    model.save_pretrained(out)
    return model


def test_an_adapter_is_a_policy_an_sft_model_or_a_reward_model(tmp_path):
    base = tiny_model(tmp_path / "base")
    policy = add_adapter(AutoModelForCausalLM, tmp_path / "base", tmp_path / "sft", task_type="CAUSAL_LM")
    reward = add_adapter(AutoModelForSequenceClassification, tmp_path / "base", tmp_path / "rm", task_type="SEQ_CLS")
    ids = torch.tensor([[3, 5]])
    ours, theirs = ((model(ids).logits[0, -1] / 0.7).log_softmax(-1) for model in (base, policy))
    flags = ["--checkpoints", "base", tmp_path / "base", "same", tmp_path / "sft", "--response_length", 1]
    result = run(tmp_path, *flags, "--reward_model_path", tmp_path / "rm", name="base")
    assert 0.001 < result["kl"][0] == pytest.approx((ours.exp() * (ours - theirs)).sum().item(), abs=1e-5)
    assert read_rows(tmp_path / "e/same/evaluation.json")[0]["kl"][0] == 0
    reward.config.pad_token_id = None
    assert result["reference_score"][0] == pytest.approx(
        reward(torch.tensor([[3, 5, 2, 4, 0]])).logits.item(), abs=1e-5
    )

    write_rows(tmp_path / "rm/reward_config.json", [{"reward_offset": 0.25}])  # as reward_model.py leaves it
    shifted = RewardModel(str(tmp_path / "rm"), "float32").score("dog ran", " cat sat", 9)
    assert shifted == pytest.approx(result["reference_score"][0] - 0.25)

    before = version(str(tmp_path / "sft"))
    tiny_model(tmp_path / "base", seed=1)
    assert version(str(tmp_path / "sft")) != before


@pytest.mark.parametrize(("task", "message"), [("CAUSAL_LM", "not of a reward model"), (None, "lacks .*score.weight")])
def test_an_adapter_without_a_head_is_no_reward_model(tmp_path, task, message):
    tiny_model(tmp_path / "base")
    add_adapter(AutoModelForCausalLM, tmp_path / "base", tmp_path / "adapter", task_type=task)
    with pytest.raises(SystemExit, match=message):
        RewardModel(str(tmp_path / "adapter"), "float32")


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_loading_turns_faulty_attention_kernels_off(kv_heads, tmp_path):
    save(tmp_path, make_model("llama", num_key_value_heads=kv_heads))
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        Policy(str(tmp_path), "float32")
        assert not torch.backends.cuda.cudnn_sdp_enabled()
        assert torch.backends.cuda.mem_efficient_sdp_enabled() == (kv_heads > 1)


def test_two_writers_with_one_process_id_do_not_share_a_scratch_file(tmp_path):
    def rows():
        yield {"writer": 1}
        write_rows(tmp_path / "rows.jsonl", [{"writer": 2}] * 3)

    write_rows(tmp_path / "rows.jsonl", rows())
    assert read_rows(tmp_path / "rows.jsonl") == [{"writer": 1}]
