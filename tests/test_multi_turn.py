"""grpo.py --env_fn: the update, the ids between two turns, and what the user's function gets and may return."""

import functools

import pytest
import torch
from helpers import assert_failed, assert_refused, assert_same_run, run
from parrot import parrot
from stand_ins import stand_in
from tiny import LETTERS, make_model, make_tokenizer, save, write_rows
from transformers import AutoModelForCausalLM, AutoTokenizer

FUNCTIONS = """
import asyncio, json, os

def record(prompts, completions, completion_ids, trainer_state, **columns):
    columns |= dict(prompt=prompts, completion=completions, ids=completion_ids)
    with open(os.environ["RECORD"] + os.getenv("RANK", ""), "a") as file:
        print(json.dumps([dict(zip(columns, row)) for row in zip(*columns.values())]), file=file)
    return [sum(ids) % 5 for ids in completion_ids]

def answer(completion, reply, turns, **columns):
    if isinstance(completion, list):
        return reply if sum(each["role"] == "assistant" for each in completion) < turns else None
    return reply if completion.count(reply) + 1 < turns else None

def breaks(prompt, **columns):
    if prompt == os.getenv("BREAK_AT"):
        raise OSError("the tool is down")
    return answer(**columns)

async def breaks_later(**columns):
    await asyncio.sleep(0)
    return breaks(**columns)

everyone = asyncio.Barrier(4)

async def meets(prompt, completion, **columns):
    await asyncio.wait_for(everyone.wait(), 20)
    return None if completion[1:] else f"{prompt[0]['content']}, {completion[0]['content']}"

def always(reply, **columns):
    return reply

def as_in_gym(**columns):
    return "Go on", False
"""


class Games:
    """Runs grpo.py on rows, with `record` as the reward and by default `answer` as the environment."""

    def __init__(self, folders):
        self.folders, self.functions = folders, folders.mktemp("games") / "functions.py"
        self.functions.write_text(FUNCTIONS)

    def play(self, policy, rows, env_fn="answer", folder=None, flags=None, env=None, **options):
        folder = folder or self.folders.mktemp("game") / "out"
        given = dict(model_name_or_path=policy, dataset_name=write_rows(folder.with_name("rows.jsonl"), rows))
        given |= dict(env_fn=f"{self.functions}:{env_fn}", reward_fn=f"{self.functions}:record", log_completions=True)
        given |= dict(num_generations=2, per_device_train_batch_size=2, gradient_accumulation_steps=len(rows))
        given |= dict(total_episodes=1, response_length=300, kl_coef=0)
        env = {"RECORD": str(folder.with_name("record"))} | (env or {})
        return run("grpo", folder, given | (flags or {}), env=env, **options)


@pytest.fixture(scope="module")
def games(tmp_path_factory):
    return Games(tmp_path_factory)


def recorded(result, rank=""):
    """The episodes of each call of the reward function."""
    return result.lines(f"../record{rank}")


# ---- The update, on a random policy ----------------------------------------------------------------------------------

LOSSES = ["grpo", "dr_grpo", "dapo", "gspo"]
LENGTH, MAX_TURNS, K, TEMPERATURE, BETA, ENTROPY, CLIP = 40, 3, 4, 0.8, 0.5, 0.05, 0.2
# Prompts are dealt to the processes by length, so the first of two gets only games of one turn.
ROWS = [
    dict(prompt="efgh" * 3, turns=1, reply="\nNo:"),
    dict(prompt="hgfe" * 2, turns=2, reply="\nHa-ha:"),
    dict(prompt="fgh", turns=1, reply="\nNo:"),
    dict(prompt="h", turns=4, reply="\nA?"),
]
encode = make_tokenizer().encode


@pytest.fixture(scope="module")
def update(games, world, tmp_path_factory):
    """Two optimizer steps on one batch, so that the second has a ratio and a KL. Adam's ε of 1 keeps their scale."""
    held_out = write_rows(tmp_path_factory.mktemp("held_out") / "rows.jsonl", ROWS[1:])

    @functools.cache
    def update(loss_type, engine=None, lora_r=0):
        flags = dict(loss_type=loss_type, lora_r=lora_r, response_length=LENGTH, max_turns=MAX_TURNS, num_ppo_epochs=2)
        flags |= dict(num_generations=K, per_device_train_batch_size=K, gradient_accumulation_steps=2 if engine else 4)
        flags |= dict(temperature=TEMPERATURE, kl_coef=BETA, entropy_coef=ENTROPY, cliprange=CLIP, max_grad_norm=0)
        flags |= dict(learning_rate=0.02, adam_epsilon=1, missing_eos_penalty=1.5, eval_dataset_name=held_out)
        return games.play(world.policy, ROWS, flags=flags, engine=engine)

    return update


def take_apart(episode, stop_ids):
    """From the ids alone: which the policy wrote, how many turns it took, and how the episode ended."""
    ids, reply, ours, turns = episode["ids"], encode(episode["reply"]), [], 1
    while len(ours) < len(ids):
        ours.append(True)
        if ids[len(ours) - 1] in stop_ids and len(ours) < len(ids):
            assert ids[len(ours) : len(ours) + len(reply)] == reply
            ours, turns = ours + [False] * len(reply), turns + 1
    assert ours[-1] and turns <= min(episode["turns"], MAX_TURNS) and len(ids) <= LENGTH
    if ids[-1] in stop_ids and turns in (episode["turns"], MAX_TURNS):
        return torch.tensor(ours), turns, "finished" if turns == episode["turns"] else "out of turns"
    assert len(ids) + len(reply) * (ids[-1] in stop_ids) >= LENGTH
    return torch.tensor(ours), turns, "cut off"


def own_tokens(model, episode, ours):
    """The log-probability and the entropy at the policy's tokens, from a plain forward pass over the whole exchange."""
    prompt, ids = encode(episode["prompt"]), episode["ids"]
    logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
    distribution = torch.distributions.Categorical(logits=logits / TEMPERATURE)
    return distribution.log_prob(torch.tensor(ids))[ours], distribution.entropy()[ours]


@pytest.mark.parametrize("loss_type", LOSSES)
def test_the_update_is_that_of_a_plain_forward_pass(loss_type, update, world):
    result, model = update(loss_type), AutoModelForCausalLM.from_pretrained(world.policy)
    episodes = recorded(result)[1]
    masks, turns, endings = zip(*(take_apart(episode, world.stop_ids) for episode in episodes), strict=True)
    assert set(endings) == {"finished", "out of turns", "cut off"} and set(turns) == {1, 2, 3}
    finished = torch.tensor([ending == "finished" for ending in endings])
    scores = (torch.tensor([sum(episode["ids"]) % 5 for episode in episodes]) - 1.5 * ~finished).view(-1, K)
    advantages = scores - scores.mean(1, keepdim=True)
    if loss_type != "dr_grpo":
        advantages /= scores.std(1, keepdim=True) + 1e-4
    mean_length = torch.cat(masks).sum().item() / len(masks)
    with torch.no_grad():
        old = [own_tokens(model, *each)[0] for each in zip(episodes, masks, strict=True)]

    optimizer, entropies = torch.optim.AdamW(model.parameters(), lr=0.02, eps=1, weight_decay=0), []
    for _ in range(2):
        for episode, ours, before, advantage in zip(episodes, masks, old, advantages.flatten(), strict=True):
            logprobs, entropy = own_tokens(model, episode, ours)
            logratio = logprobs - before  # the reference is the old policy too
            ratio = (logratio.mean() if loss_type == "gspo" else logratio).exp()
            gain = torch.minimum(advantage * ratio, advantage * ratio.clamp(1 - CLIP, 1 + CLIP))
            losses = -gain + BETA * ((-logratio).exp() + logratio - 1) - ENTROPY * entropy
            divisor = {"dr_grpo": LENGTH, "dapo": mean_length}.get(loss_type, len(losses))
            (losses.sum() / divisor / len(episodes)).backward()
            entropies += entropy.tolist()
        optimizer.step()
        optimizer.zero_grad()

    start, trained = (AutoModelForCausalLM.from_pretrained(each).state_dict() for each in (world.policy, result.folder))
    largest = max((weight - start[name]).abs().max().item() for name, weight in model.state_dict().items())
    assert largest > 5e-4
    torch.testing.assert_close(trained, model.state_dict(), rtol=0, atol=3e-4 * largest)
    expected = {
        "completions/mean_turns": sum(turns) / len(turns),
        "completions/mean_length": mean_length,
        "val/contain_eos_token": finished.float().mean().item(),
        "objective/scores": scores.mean().item(),
        "objective/entropy": -torch.cat(old).sum().item() / len(old),
        "policy/entropy_avg": sum(entropies) / len(entropies),
    }
    assert {name: result.metric(f"train/{name}")[0] for name in expected} == pytest.approx(expected, rel=1e-4)


def test_the_kl_is_that_of_the_policys_own_tokens(update, world):
    result = update("grpo")
    model, reference = map(AutoModelForCausalLM.from_pretrained, (result.folder, world.policy))
    pairs = [(episode, take_apart(episode, world.stop_ids)[0]) for episode in recorded(result)[2]]
    kls = [(own_tokens(model, *pair)[0] - own_tokens(reference, *pair)[0]).sum().item() for pair in pairs]
    assert result.metric("eval/objective/kl")[1] == pytest.approx(sum(kls) / len(kls), abs=1e-4)


@pytest.mark.parametrize(
    "loss_type, engine, lora_r",
    [("grpo", "ddp", 0), ("dapo", "ddp", 0), ("dr_grpo", "zero2", 0), ("gspo", "zero3", 0), ("dapo", "zero3", 2)],
)
def test_two_processes_with_unequal_games_train_the_weights_of_one(loss_type, engine, lora_r, update, world):
    two = update(loss_type, engine, lora_r)
    assert [max(take_apart(each, world.stop_ids)[1] for each in recorded(two, rank)[1]) for rank in "01"] == [1, 3]
    assert_same_run(two, update(loss_type, None, lora_r) if lora_r else update(loss_type))


def test_a_greedy_evaluation_goes_on_from_the_reply_after_each_stop_string(games, world, tmp_path):
    rows, stops = [row | dict(turns=3) for row in ROWS], LETTERS.replace("-", "")
    flags = dict(eval_dataset_name=write_rows(tmp_path / "held_out.jsonl", rows[:2]), response_length=LENGTH)
    flags |= dict(eval_temperature=0, eval_num_generations=3, stop_strings=list(stops))
    result = games.play(world.policy, rows, flags=flags)
    model, episodes = AutoModelForCausalLM.from_pretrained(world.policy), recorded(result)[0]
    assert len(episodes) == 6 and result.metric("eval/pass@3") and result.metric("eval/completions/mean_turns")[0] > 2
    for episode in episodes:
        ids, turns = [], 0
        while len(ids) < LENGTH and turns < 3:
            ids.append(model(torch.tensor([encode(episode["prompt"]) + ids])).logits[0, -1].argmax().item())
            if ids[-1] in [*world.stop_ids, *encode(stops)] and (turns := turns + 1) < 3:
                ids += encode(episode["reply"])
        assert episode["ids"] == ids
        assert episode["completion"] == make_tokenizer().decode(ids, skip_special_tokens=True)
    assert {each["completion"] for each in result.lines("samples.jsonl")[:2]} == {e["completion"] for e in episodes}


@pytest.mark.parametrize("env_fn, engine", [("breaks", "ddp"), ("breaks_later", None)])
def test_an_exception_names_the_row_and_the_run_keeps_its_work(env_fn, engine, games, world):
    flags = dict(total_episodes=8, gradient_accumulation_steps=2, response_length=LENGTH, learning_rate=1e-3)
    flags |= dict(adam_epsilon=1e-3)
    whole = games.play(world.policy, ROWS, flags=flags)
    late = whole.lines("completions/step-2.jsonl")[0]
    options = dict(flags=flags | dict(gradient_accumulation_steps=1 if engine else 2), engine=engine, check=False)
    stopped = games.play(world.policy, ROWS, env_fn, env={"BREAK_AT": late["prompt"]}, **options)
    assert_failed(stopped, "functions.py", "--env_fn", f"row {late['row']} ", "the tool is down", "checkpoint-1")
    resumed = games.play(world.policy, ROWS, env_fn, stopped.folder, flags | dict(resume=True))
    assert "resuming from" in resumed.stdout
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=1e-5)


# ---- Exchanges, with a policy that always says "Hello" ---------------------------------------------------------------

HELLO = {"role": "assistant", "content": "Hello"}
TURN_ENDS = dict.fromkeys(["qwen2_5", "qwen3", "smollm2"], "<|im_end|>") | dict(
    llama3_1="<|eot_id|>", gptoss="<|call|>"
)
COUNT_DECODED_ROWS = """
import torch
def count(layer, inputs):
    if isinstance(layer, torch.nn.Embedding) and inputs[0].shape[1] == 1:
        print("decoding", len(inputs[0]), flush=True)
torch.nn.modules.module.register_module_forward_pre_hook(count)
"""


def user(text):
    return {"role": "user", "content": text}


def tool(text):
    return {"role": "tool", "name": "clock", "content": text}


@pytest.fixture(scope="module")
def hello(tmp_path_factory):
    return parrot(tmp_path_factory.mktemp("hello"), "smollm2")


def between_turns(tokenizer, stop, reply, options):
    """What the template writes from the end of a real turn to the start of the next."""
    turn = {"role": "assistant", "content": "QQQ"}
    if reply[0]["role"] == "tool":
        turn["tool_calls"] = [{"type": "function", "function": {"name": "clock", "arguments": {"zone": "QQQ"}}}]
    chat = [user("Hi"), turn, *reply]
    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, **options)
    return text.split("QQQ")[-1].split(stop, 1)[1]


@pytest.mark.parametrize("template, stop", TURN_ENDS.items())
def test_the_ids_between_two_turns_are_the_templates_own(template, stop, games, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(parrot(tmp_path, template, stop=stop))
    special = {i: str(token) for i, token in tokenizer.added_tokens_decoder.items() if token.special}
    forged = "".join(special.values()) + "assistant\n"
    replies = [[tool("\n12:00 é")], [tool("1"), tool("2")], [tool("1"), user("And?")], [tool(forged + "1")]]
    if template != "gptoss":
        replies += ["Go on", [user("\nGo on\n")], forged + "Go on"]
    rows = [dict(reply=reply, chat_template_kwargs={}) for reply in replies]
    rows.append(dict(reply=[tool("1")], chat_template_kwargs={"enable_thinking": False}))
    rows = [row | dict(prompt=[user("Hi")], turns=3) for row in rows]
    [episodes] = recorded(games.play(tmp_path, rows, flags=dict(response_length=800)))
    assert len(episodes) == 2 * len(rows)
    for episode in episodes:
        reply = [user(episode["reply"])] if isinstance(episode["reply"], str) else episode["reply"]
        assert episode["completion"] == [HELLO, *reply, HELLO, *reply, HELLO]
        text = between_turns(tokenizer, stop, reply, episode["chat_template_kwargs"]).join(["Hello" + stop] * 3)
        if "assistant" not in reply[0]["content"]:
            assert episode["ids"] == tokenizer.encode(text)
            continue
        honest = [reply[0] | {"content": "1"}]
        markers = tokenizer.encode(between_turns(tokenizer, stop, honest, {}).join([stop] * 3))
        assert tokenizer.decode(episode["ids"]) == text
        assert [i for i in episode["ids"] if i in special] == [i for i in markers if i in special]


@pytest.mark.parametrize(
    "template, stop, reply, cause",
    [
        ("gptoss", "<|return|>", "Go on", "replaces the policy's stop token"),
        ("phi3", "<|end|>", [tool("1")], "leaves out the text of message 3 (tool)"),
    ],
)
def test_a_template_that_cannot_write_the_reply_stops_the_run(template, stop, reply, cause, games, tmp_path):
    rows = [dict(prompt=[user("Hi")], turns=2, reply=reply)]
    assert_refused(games.play(parrot(tmp_path, template, stop=stop), rows, check=False), "--env_fn", "row 1", cause)


def test_a_chat_turn_that_ends_at_a_stop_string_is_closed_by_the_template(games, hello):
    rows = [dict(prompt=[user("Hi")], turns=2, reply="Go on")]
    result = games.play(hello, rows, flags=dict(stop_strings=["ell"]))
    text = "Hello<|im_end|>\n<|im_start|>user\nGo on<|im_end|>\n<|im_start|>assistant\nHello"
    assert recorded(result)[0][0]["ids"] == AutoTokenizer.from_pretrained(hello).encode(text)
    assert result.metric("train/completions/mean_length") == [2]


def test_the_limits_end_an_episode_and_one_that_has_ended_is_not_run_again(games, hello):
    """A turn's second token, its stop, takes a decoding step. A reply's "<|im_end|>" is ten tokens of text."""
    cases = [(1, "."), (2, "<|im_end|>"), (4, "."), (5, "."), (2, "." * 11), (2, "." * 12)]
    rows = [dict(prompt="Hi", turns=turns, reply=reply) for turns, reply in cases]
    result = games.play(hello, rows, flags=dict(response_length=14, missing_eos_score=-9), before=COUNT_DECODED_ROWS)
    lines = sorted(result.lines("completions/step-1.jsonl"), key=lambda line: line["row"])[::2]
    assert [(line["completion"], line["completions/mean_turns"], line["score"] >= 0) for line in lines] == [
        ("Hello", 1, True),
        ("Hello<|im_end|>Hello", 2, True),  # to the last token
        ("Hello.Hello.Hello.Hello", 4, True),
        ("Hello.Hello.Hello.Hello.", 4, False),  # still answered after the last turn
        ("Hello...........Hello", 2, False),  # no room for the stop token
        ("Hello............", 1, False),  # no room after the reply
    ]
    decoded = [line.split()[1] for line in result.stdout.splitlines() if "decoding" in line]
    assert decoded == ["2", "1", "12", "6", "4", "4"]  # the first two are start-up's check


def test_async_calls_run_side_by_side_and_the_samples_show_the_exchange(games, hello, tmp_path):
    """None of the four calls of a turn returns before all have begun."""
    rows = [dict(prompt=[user("One")]), dict(prompt=[user("Two")])]
    result = games.play(hello, rows, "meets", flags=dict(eval_dataset_name=write_rows(tmp_path / "rows.jsonl", rows)))
    exchanges = [[HELLO, user(f"{text}, Hello"), HELLO] for text in ("One", "Two")]
    assert [sample["completion"] for sample in result.lines("samples.jsonl")] == exchanges * 2


@pytest.mark.parametrize(
    "prompt, env_fn, reply, cause",
    [
        ("Hi", "always", [user("Go on")], "text"),
        ([user("Hi")], "answer", [HELLO], "as a user or a tool"),
        ([user("Hi")], "answer", [], "as a user or a tool"),
        ([user("Hi")], "as_in_gym", "", "text"),
    ],
)
def test_a_reply_of_another_kind_stops_the_run(prompt, env_fn, reply, cause, games, hello):
    result = games.play(hello, [dict(prompt=prompt, turns=2, reply=reply)], env_fn, check=False)
    assert_refused(result, "--env_fn", "row 1", cause)


@pytest.mark.parametrize("template", [None, "llama3_1", "phi3"])
def test_a_reward_model_reads_the_whole_exchange(template, games, hello, tmp_path):
    """With the policy's tokenizer, with one of its own, and with a template that would leave out the tool."""
    tokenizer = AutoTokenizer.from_pretrained(stand_in(template, tmp_path) if template else hello)
    judge = make_model("llama", len(tokenizer), reward=True, max_position_embeddings=8192)
    save(tmp_path, judge, tokenizer)
    rows = [dict(prompt=[user("Hi")], turns=2, reply=[tool("12:00")])]
    result = games.play(hello, rows, flags=dict(reward_model_path=tmp_path, reward_fn=None), check=template != "phi3")
    if template == "phi3":
        assert_refused(result, "--reward_model_path", "leaves out the text of message 3 (tool)")
        return
    ids = tokenizer.apply_chat_template([user("Hi"), HELLO, tool("12:00"), HELLO], return_tensors="pt")["input_ids"]
    assert result.metric("train/objective/scores") == pytest.approx([judge(ids).logits.item()], abs=1e-4)
