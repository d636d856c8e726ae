"""Reward functions, stop strings, and what a run shows of them."""

import pytest
import torch
from helpers import ONLINE, assert_refused, run
from reference_support import TWO_PROCESSES, assert_follows, flags_for, train_reference
from safetensors.torch import load_file
from tiny import CHATML, make_model, make_tokenizer, save, write_rows
from transformers import AutoModelForSequenceClassification

FUNCTIONS = """
import asyncio, concurrent.futures

def has_a(completions, **_): return [float("a" in text) for text in completions]
def odd(completions, **_): return [2.0 if len(text) % 2 else None for text in completions]
def tokens(completion_ids, **_): return [len(ids) for ids in completion_ids]
def strict(prompts, completions, chosen, rejected, completion): return [0.5] * len(prompts)
def count(text): return text.count("b")
def pooled(completions, **_):
    with concurrent.futures.ProcessPoolExecutor(1) as pool:
        return list(pool.map(count, completions))

def cost_or_none(completions, **_): return [None if "a" <= text[:1] < "k" else -1 - len(text) for text in completions]
def constant(completions, **_): return [1000.1] * len(completions)
def on_sums(task, **_): return [1.0 if each == "sum" else None for each in task]
def planned(n, **_): return [float(i % 4 < each) for i, each in enumerate(n)]
def answered(answer, **_): return answer

def transcript(prompts, completions, notes, **_):
    for chat, answer, own in zip(prompts, completions, notes):
        chat += answer
        own.append(answer.pop())
    return [len(chat) + 10 * len(own) for chat, own in zip(prompts, notes)]
again = transcript

meeting = asyncio.Barrier(2)
async def left(completions, **_):
    await asyncio.wait_for(meeting.wait(), 20)
    return [len(text) for text in completions]
right = left

def huge(completions, **_): return [1e20] * len(completions)
def nan(completions, **_): return [float("nan")] * len(completions)
def short(completions, **_): return [1.0] * (len(completions) - 1)
"""


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    return tmp_path / "mine.py"


@pytest.fixture
def flags(world, mine):
    """One update of 16 responses, scored by these functions alone."""

    def build(script, names, **changes):
        base = dict(reward_model_path=None, reward_fn=f"{mine}:{names}", missing_eos_penalty=None)
        return world.flags(script, **base, eval_dataset_name=None, total_episodes=1, log_completions=True) | changes

    return build


def completions(result):
    return result.lines("completions/step-1.jsonl")


@pytest.mark.parametrize("script", ONLINE)
def test_named_rewards_are_weighted_and_logged(script, flags, world, tmp_path):
    weights = dict(has_a=1, odd=-0.5, tokens=0.1, strict=2, vowels=1)
    names = f"has_a,odd,tokens,strict,{world.vowels}"
    result = run(script, tmp_path / "out", flags(script, names, reward_weights=list(weights.values())))
    lines = completions(result)
    for line in lines:
        text = line["completion"]
        assert line["rewards/odd"] == (2 if len(text) % 2 else None)
        assert line["rewards/tokens"] == min(len(text) + 1, 10)
        odd = max(each["rewards/odd"] or 0 for each in lines if each["row"] == line["row"])  # which None counts as
        rewards = line | {"rewards/odd": odd}
        assert line["score"] == pytest.approx(sum(w * rewards[f"rewards/{name}"] for name, w in weights.items()))
    assert len(lines) == 16 and {line["rewards/odd"] for line in lines} == {2, None}
    assert result.metric("train/rewards/odd/mean") == [2]
    assert result.metric("train/rewards/tokens/mean") == pytest.approx([sum(x["rewards/tokens"] for x in lines) / 16])


def test_a_function_may_use_a_pool_of_fresh_processes(flags, tmp_path):
    """Under the tests, workers come from a fork server, and so must import the function's file."""
    lines = completions(run("rloo", tmp_path / "out", flags("rloo", "pooled")))
    assert [line["score"] for line in lines] == [line["completion"].count("b") for line in lines]


def test_one_of_trls_rewards_runs_unchanged(flags, tmp_path):
    source = "from trl.rewards import get_soft_overlong_punishment\noverlong = get_soft_overlong_punishment(10, 5)"
    (tmp_path / "theirs.py").write_text(source)
    for line in completions(run("rloo", tmp_path / "out", flags("rloo", f"tokens,{tmp_path}/theirs.py:overlong"))):
        assert line["rewards/overlong"] == pytest.approx(min(0, (5 - line["rewards/tokens"]) / 5))


@pytest.mark.parametrize("script", ONLINE)
def test_a_response_that_nothing_judged_is_in_no_gradient_baseline_pair_or_mean(script, world, mine, tmp_path):
    flags = flags_for(script, world, reward_model_path=None, reward_fn=f"{mine}:cost_or_none", missing_eos_penalty=1)
    flags |= dict(loss_type="dapo") if script == "grpo" else {}  # whose mean length must leave it out too
    result = run(script, tmp_path / "out", flags | TWO_PROCESSES | dict(log_completions=True), "ddp")
    assert_follows(result, train_reference(script, flags))
    assert 1 < [line["score"] for line in completions(result)].count(None) < 12


@pytest.mark.parametrize("script", ONLINE)
def test_pass_at_k_counts_the_rows_to_which_the_function_applies(script, flags, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "e", "task": task} for task in ("poem", "sum") * 2])
    line = run(script, tmp_path / "out", flags(script, "on_sums", dataset_name=data, eval_dataset_name=data)).lines()[0]
    assert {line[name] for name in line if "pass@" in name} == {1} == {line["eval/objective/scores"]}


def test_pass_at_k_and_the_share_of_tied_groups(flags, tmp_path):
    """The function passes the first n responses to a prompt, where n is in the row."""
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "e" * (n + 1), "n": n} for n in (0, 1, 4, 2, 0)])
    changes = dict(eval_dataset_name=data, dataset_name=data, rloo_k=4, per_device_train_batch_size=4)
    line = run("rloo", tmp_path / "out", flags("rloo", "planned", **changes), "ddp").lines()[0]
    assert (line["eval/pass@1"], line["eval/pass@4"], line["eval/frac_reward_zero_std"]) == (7 / 20, 0.6, 0.6)


def test_a_column_that_only_other_rows_have_is_none(flags, tmp_path):
    """Each update has one prompt, so one of them has no row with an answer."""
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "e", "answer": 7}, {"prompt": "f"}])
    changes = dict(dataset_name=data, rloo_k=16, total_episodes=32)
    result = run("rloo", tmp_path / "out", flags("rloo", "answered", **changes))
    assert result.metric("train/rewards/answered/mean") == [7] and len(result.metric("train/loss")) == 2


@pytest.mark.parametrize("script", ONLINE)
def test_each_call_and_each_response_gets_its_own_cells(script, flags, tmp_path):
    prompt = [{"role": "user", "content": "q"}]
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": prompt, "notes": ["mine"]}])
    policy = save(tmp_path / "policy", make_model(), make_tokenizer(template=CHATML))
    changes = dict(model_name_or_path=policy, dataset_name=data)
    for line in completions(run(script, tmp_path / "out", flags(script, "transcript,again", **changes))):
        assert (line["rewards/transcript"], line["rewards/again"], line["prompt"]) == (22, 22, prompt)


@pytest.mark.parametrize("script", ONLINE)
def test_async_rewards_run_side_by_side_on_one_loop(script, flags, tmp_path):
    """Each waits for the other, at a barrier that belongs to the loop of the first update."""
    result = run(script, tmp_path / "out", flags(script, "left,has_a,right", total_episodes=32))
    for line in result.lines("completions/step-2.jsonl"):
        assert line["score"] == 2 * len(line["completion"]) + ("a" in line["completion"])


@pytest.mark.parametrize(
    ("script", "changes"),
    [
        ("grpo", dict(num_generations=8)),
        ("grpo", dict(num_generations=8, loss_type="dr_grpo")),
        ("rloo", dict(rloo_k=8)),
        ("online_dpo", {}),
    ],
)
def test_equal_rewards_move_no_weight(script, changes, flags, world, tmp_path):
    result = run(script, tmp_path / "out", flags(script, "constant", weight_decay=0, adam_epsilon=1e-8, **changes))
    torch.testing.assert_close(result.weights, load_file(world.policy / "model.safetensors"), rtol=0, atol=0)
    assert result.metric("train/grad_norm") == [0] and result.metric("train/frac_reward_zero_std") == [1]


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ("has_a,huge", ["huge gave 1e+20 for row"]),
        ("nan", ["nan gave nan for row"]),
        ("short", ["short must return", "each of 16"]),
    ],
)
def test_rewards_that_would_ruin_a_run(names, words, flags, tmp_path):
    assert_refused(run("rloo", tmp_path / "out", flags("rloo", names), check=False), "--reward_fn", *words)


def test_a_second_reward_fn_flag_does_not_replace_the_first(flags, mine, tmp_path):
    twice = flags("rloo", "odd") | {"reward-fn": f"{mine}:has_a"}
    assert_refused(run("rloo", tmp_path / "out", twice, check=False), "once", "a.py:f,g")


def test_a_template_that_opens_the_reasoning_keeps_its_tag_out_of_the_completion(flags, tmp_path):
    template = CHATML.replace("assistant\n{% endif", "assistant\n<think>{% endif")
    tokenizer = make_tokenizer(template=template)
    tokenizer.add_tokens(["<think>", "</think>"])
    model = make_model(vocab_size=len(tokenizer))
    model.gpt_neox.final_layer_norm.weight.data[0], model.gpt_neox.final_layer_norm.bias.data[0] = 0, 1
    model.get_output_embeddings().weight.data[-1, 0] = 50  # it writes nothing but the closing tag
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": [{"role": "user", "content": "q"}]}])
    changes = dict(model_name_or_path=save(tmp_path / "policy", model, tokenizer), dataset_name=data, response_length=1)
    result = run("grpo", tmp_path / "out", flags("grpo", "tokens", **changes))
    assert "<think>'" in result.stdout and {line["completion"] for line in completions(result)} == {"</think>"}


def test_a_stop_string_cuts_the_same_sample_and_counts_as_finished(flags, world, tmp_path):
    changes = dict(response_length=12, per_device_train_batch_size=32, missing_eos_score=-100)
    free = completions(run("rloo", tmp_path / "free", flags("rloo", "tokens", **changes)))
    stops = [next(x["completion"][2:4] for x in free if x["score"] < 0 and "-" not in x["completion"]), "q"]
    changes |= dict(stop_strings=stops, reward_model_path=world.reward_model)
    cut = completions(run("rloo", tmp_path / "cut", flags("rloo", "tokens", **changes)))
    scorer = AutoModelForSequenceClassification.from_pretrained(world.reward_model)
    for before, after in zip(free, cut, strict=True):
        text = before["completion"]
        ends = [text.index(stop) + len(stop) for stop in stops if stop in text]
        assert after["completion"] == text[: min(ends, default=None)]
        if ends:  # the reward model reads an EOS there, as in its training
            ids = make_tokenizer().encode(after["prompt"] + after["completion"] + "<eos>")
            assert after["score"] == pytest.approx(min(ends) + scorer(torch.tensor([ids])).logits.item(), abs=1e-4)
        else:
            assert (after["score"] == -100) == (before["score"] == -100)
