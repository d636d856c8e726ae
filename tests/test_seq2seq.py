"""examples/dpo_seq2seq.py, through its command line."""

import functools
import json
import os
import shutil

import peft
import pytest
import torch
from datasets import Dataset
from helpers import ROOT, assert_refused, follow_advice, run
from tiny import BOS, EOS, VOCAB_SIZE, make_rows, make_tokenizer, save, write_rows
from tokenizers import processors
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer
from variant_support import BROKEN_PIPE, FULL_DISK, IN_EVALUATION, SIGNAL, Case, write_splits

from tools.sync_helpers import helpers

SCRIPT = ROOT / "examples/dpo_seq2seq.py"
T5 = dict(d_kv=8, d_ff=32, num_layers=1, num_heads=2, decoder_start_token_id=0, pad_token_id=0)
BART = dict(encoder_layers=1, decoder_layers=1, encoder_ffn_dim=32, decoder_ffn_dim=32, pad_token_id=0, init_std=0.2)
LANGUAGE = 3

# The model's shape, the ids that its tokenizer puts around a text, and the decoder's first input. All have dropout.
FAMILIES = {
    "t5": (T5, [], [EOS], 0),
    "bart": (BART, [BOS], [EOS], EOS),
    "mbart": (BART, [], [EOS, LANGUAGE], LANGUAGE),  # a target's last token starts the decoder
    "marian": (BART | dict(decoder_start_token_id=0), [], [], 0),  # this tokenizer writes no EOS
}


def build(folder, family, lora_r):
    shape, before, after, decoder_start = FAMILIES[family]
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, vocab_size=VOCAB_SIZE, d_model=32, eos_token_id=EOS, **shape)
    tokenizer = make_tokenizer(pad="<unk>")
    marks = [(tokenizer.convert_ids_to_tokens(i), i) for i in before + after]
    template = tokenizer.convert_ids_to_tokens(before) + ["$A"] + tokenizer.convert_ids_to_tokens(after)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=marks)
    save(folder / "model", AutoModelForSeq2SeqLM.from_config(config), tokenizer)

    def logp(model, row, side):
        """One token a letter. The prompt has room for 20 tokens, and it and an answer for 27."""
        prompt = before + tokenizer.convert_tokens_to_ids(list(row["prompt"]))[len(before + after) - 20 :] + after
        letters = tokenizer.convert_tokens_to_ids(list(row[side].removesuffix("<eos>")))
        room = 27 - len(prompt)
        answer = (before + letters[: room - len(before + after)] + (after or [EOS]))[:room]
        inputs = torch.tensor([[decoder_start] + answer[:-1]])
        logits = model(input_ids=torch.tensor([prompt]), decoder_input_ids=inputs).logits[0]
        return logits.log_softmax(-1)[range(len(answer)), answer].sum()

    train = make_rows(5, seed=0)
    train.append({"prompt": "ef" * 9 + "gh" * 9, "chosen": "ab" * 9, "rejected": "c", "completion": ""})
    train.append({"prompt": "e", "chosen": "ab<eos>", "rejected": "cdc", "completion": ""})
    answers = [("aaa", "c"), ("ab", "d"), ("bab", "cd"), ("a", "c"), ("b", "dd")]
    test = [{"prompt": "efg", "chosen": chosen, "rejected": rejected, "completion": ""} for chosen, rejected in answers]
    flags = dict(max_prompt_length=20, max_length=27, lora_r=lora_r)
    return Case(SCRIPT, AutoModelForSeq2SeqLM, logp, folder, train, test, **flags)


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    return functools.cache(lambda family, lora_r: build(tmp_path_factory.mktemp(family), family, lora_r))


@pytest.mark.parametrize("kind", [("t5", 0), ("bart", 2), ("mbart", 0), ("marian", 0)], ids=str)
def test_losses_gradients_and_the_saved_model_equal_plain_dpo(case, kind):
    case(*kind).assert_equals_plain_dpo()


@pytest.mark.parametrize("kind", [("t5", 0), ("bart", 2)], ids=str)
def test_two_processes_equal_one(case, kind, tmp_path):
    case(*kind).assert_two_processes_with_recomputed_layers_equal_one(tmp_path)


def test_a_run_killed_in_a_save_resumes_to_the_unbroken_one(case, tmp_path):
    case("t5", 0).assert_resumes_after_a_kill_in_a_save(tmp_path)


def test_sigterm_to_one_of_two_processes_keeps_the_work(case, tmp_path):
    case("t5", 0).assert_resumes_after_a_signal(tmp_path, "SIGTERM", "ddp")


def test_a_dropped_connection_keeps_the_work(case, tmp_path):
    case("t5", 0).assert_resumes_after_a_signal(tmp_path, "SIGHUP", None)


def test_a_run_under_nohup_outlives_its_connection(case, tmp_path):
    before = SIGNAL.replace("NAME", "SIGHUP") + "signal.signal(signal.SIGHUP, signal.SIG_IGN)"
    assert run(SCRIPT, tmp_path, case("t5", 0).flags, before=before).lines() == case("t5", 0).result.lines()


def test_ctrl_c_keeps_the_work_when_it_has_ended_tee_too(case, tmp_path):
    before = f"exec({BROKEN_PIPE!r}, {{}})\n" + SIGNAL.replace("NAME", "SIGINT")
    assert run(SCRIPT, tmp_path, case("t5", 0).flags, before=before, check=False).code != 0
    assert len(case("t5", 0).spy(tmp_path, resume=True).gradients) == 2


HANGS = """
import os, signal, time
from torch.optim.optimizer import register_optimizer_step_pre_hook

def hang(*_):
    for pause in (0.1, 3.1, 60):  # a launcher repeats the first signal at once
        os.kill(os.getpid(), signal.SIGINT)
        print("waits", pause, flush=True)
        time.sleep(pause)

register_optimizer_step_pre_hook(hang)
"""


def test_the_first_signal_is_acknowledged_and_a_later_one_stops_at_once(case, tmp_path):
    result = run(SCRIPT, tmp_path, case("t5", 0).flags, before=HANGS, check=False)
    assert_refused(result, "stopped at once")
    assert "signal 2: saving and stopping" in result.stderr
    assert "waits 3.1" in result.stdout and "waits 60" not in result.stdout


# Each update takes 40 seconds, and each save SAVING. The process is killed in its last update.
SLOW_THEN_KILLED = """
import os, time, torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
updates, saves, save = [], [], torch.save
time.monotonic = lambda: 40 * len(updates) + SAVING * len(saves)

def update(*_):
    updates.append(1)
    if len(updates) == 8:
        os._exit(9)

def slow_save(*arguments):
    saves.append(1)
    save(*arguments)

torch.save = slow_save
register_optimizer_step_pre_hook(update)
"""


@pytest.mark.parametrize(("saving", "saved_step"), [(0, 6), (2, 5)])
def test_a_timed_checkpoint_comes_whatever_save_steps_says(saving, saved_step, case, tmp_path):
    """The first comes after a minute, at update 2. Others follow a minute apart, or 50 times 2 seconds."""
    flags = dict(max_steps=8, save_steps=100)
    before = SLOW_THEN_KILLED.replace("SAVING", str(saving))
    assert run(SCRIPT, tmp_path, case("t5", 0).flags | flags, before=before, check=False).code == 9
    assert len(case("t5", 0).spy(tmp_path, resume=True, **flags).gradients) == 8 - saved_step


def test_the_model_is_saved_before_the_evaluation(case, tmp_path):
    case("bart", 2).assert_the_model_is_saved_before_the_evaluation(tmp_path)


def test_a_signal_stops_the_evaluation(case, tmp_path):
    before = IN_EVALUATION.replace("ACTION", "os.kill(os.getpid(), signal.SIGTERM)")
    stopped = run(SCRIPT, tmp_path, case("t5", 0).flags, before=before, check=False)
    assert_refused(stopped, "--resume goes on from step 4")
    assert stopped.metric("eval/loss") == []


def test_a_run_that_diverges_stops_with_advice_that_works(case, tmp_path):
    t5 = case("t5", 0)
    t5.assert_refuses(tmp_path / "a", "non-finite", "another --output_dir", "lower --learning_rate", learning_rate=1e30)
    assert not (tmp_path / "a/model.safetensors").exists()
    t5.assert_same(run(SCRIPT, tmp_path / "b", t5.flags))


def test_only_a_loss_or_a_gradient_must_be_finite(case, tmp_path):
    t5 = case("t5", 0)
    diagnostic = t5.edited(tmp_path / "a", 'metrics = {"loss"', 'metrics = {"odd": losses * math.nan, "loss"')
    assert run(diagnostic, tmp_path / "a/out", t5.flags).metric("train/odd") == [None] * 4
    steep = t5.edited(
        tmp_path / "b", "losses = -F.log", "losses = (0 * chosen).sqrt() - F.log"
    )  # only its slope is not
    assert_refused(run(steep, tmp_path / "b/out", t5.flags | dict(max_steps=1), check=False), "non-finite gradient")


def test_a_run_of_the_released_script_resumes(case, tmp_path):
    case("t5", 0).assert_a_released_run_resumes(tmp_path)


def test_an_edit_goes_into_an_unfinished_run_and_stops_at_a_finished_one(case, tmp_path):
    t5 = case("t5", 0)
    out = tmp_path / "out"
    flags = t5.flags | dict(save_steps=3, resume=True)
    run(SCRIPT, out, flags, before=SIGNAL.replace("NAME", "SIGTERM"), check=False)
    with_flag = t5.edited(tmp_path / "flag", "    seed: int", "    report_penalty: float = 0.0\n    seed: int")
    assert_refused(run(with_flag, out, flags, check=False), "'report_penalty': 'no such flag'")

    doubled = t5.edited(tmp_path / "loss", "losses = -F", "losses = -2 * F")
    resumed = run(doubled, out, flags)
    assert "dpo_seq2seq.py has changed" in resumed.stdout
    assert resumed.metric("train/loss")[2] == pytest.approx(2 * t5.result.metric("train/loss")[2])
    assert (out / SCRIPT.name).read_text() == doubled.read_text()
    assert [path.read_text() for path in out.glob("earlier/*.py")] == [SCRIPT.read_text()]
    assert_refused(run(SCRIPT, out, flags, check=False), "before dpo_seq2seq.py changed")


def test_registered_state_survives_a_resume(case, tmp_path):
    """After each update the reference becomes the policy, so every margin is 0."""
    t5 = case("t5", 0)
    register = "    accelerator.register_for_checkpointing(reference)\n"
    begin = "    run.begin(accelerator, policy, optimizer)\n"
    script = t5.edited(tmp_path, begin, register + begin)
    follow = "        reference.load_state_dict(policy.state_dict())\n        run.step = step\n"
    script.write_text(script.read_text().replace("        run.step = step\n", follow))
    run(script, tmp_path / "out", t5.flags, before=SIGNAL.replace("NAME", "SIGTERM"), check=False)
    resumed = run(script, tmp_path / "out", t5.flags | dict(resume=True))
    assert resumed.metric("train/rewards/margins") == pytest.approx([0] * 4, abs=1e-5)
    late = t5.edited(tmp_path, begin, begin + register)
    assert_refused(run(late, tmp_path / "late", t5.flags, check=False), "before run.begin")


def test_a_file_is_known_by_its_content(case, tmp_path):
    """The link moves to a file of the same size and date. A resume must notice, and a new run must read it."""
    t5 = case("t5", 0)
    link = tmp_path / "data/train.jsonl"
    link.parent.mkdir()
    flags = dict(dataset_name=link.parent, dataset_eval_split="train", max_steps=1, save_steps=1)
    for name, (chosen, rejected) in {"long": ("aa", "c"), "short": ("a", "cc")}.items():
        os.utime(write_rows(tmp_path / name, [dict(prompt="e", chosen=chosen, rejected=rejected)]), (0, 0))
    link.symlink_to(tmp_path / "long")
    assert run(SCRIPT, tmp_path / "a", t5.flags | flags).metric("eval/length_baseline") == [1]
    link.unlink()
    link.symlink_to(tmp_path / "short")
    assert run(SCRIPT, tmp_path / "b", t5.flags | flags).metric("eval/length_baseline") == [0]
    t5.assert_refuses(tmp_path / "a", "data_fingerprint", resume=True, **flags)


@pytest.mark.parametrize(
    ("names", "is_joined"),
    [
        (["train", "train_5"], False),
        (["train_5", "train_20261201"], False),
        (["train-00000-of-00001", "train-00000-of-00002", "train-00001-of-00002"], False),
        (["train_9", "train_10"], True),
        (["train-00000-of-00002-9a", "train-00001-of-00002-b3"], True),
    ],
)
def test_only_shards_are_joined(names, is_joined, case, tmp_path):
    (tmp_path / "data").mkdir()
    for name in names:
        write_rows(tmp_path / f"data/{name}.jsonl", [dict(prompt="e", chosen="a", rejected="c")])
    if is_joined:
        assert "train: 2 usable" in one_step(case("t5", 0), tmp_path / "out", tmp_path / "data").stdout
    else:
        case("t5", 0).assert_refuses(tmp_path / "out", f"{names[-1]}.jsonl", dataset_name=tmp_path / "data")


def test_json_that_is_no_chat_trains_as_text(case, tmp_path):
    data = write_splits(tmp_path / "data", train=[dict(prompt="e", chosen='[{"from": "a", "to": "b"}]', rejected="c")])
    assert "train: 1 usable" in one_step(case("t5", 0), tmp_path / "out", data).stdout


def test_held_out_rows_are_never_the_training_rows_and_a_huge_row_is_refused(case, tmp_path):
    t5 = case("t5", 0)
    row = dict(prompt="e", chosen="a", rejected="c")
    Dataset.from_list([row]).save_to_disk(tmp_path / "saved")
    t5.assert_refuses(tmp_path / "out", "--dataset_name", dataset_name=tmp_path / "saved")
    t5.assert_refuses(tmp_path / "out", "no train[5:] split", dataset_eval_split="train[5:]")
    huge = write_splits(tmp_path / "huge", train=[row, row | {"prompt": "e" * 10_000_000}])
    t5.assert_refuses(tmp_path / "out", "train row 1 has over 10,000,000 characters", dataset_name=huge)


OLD_TRANSFORMERS = """
import importlib.metadata
version = importlib.metadata.version
importlib.metadata.version = lambda name: "5.17.0" if name == "transformers" else version(name)
"""
UNUSABLE_GPU = """
import glob, torch
find = glob.glob
glob.glob = lambda pattern, **options: ["/dev/nvidia0"] if "nvidia" in pattern else find(pattern, **options)
torch.cuda.is_available = lambda: False
"""


def test_an_old_library_or_an_unusable_gpu_stops_the_run(case, tmp_path, monkeypatch):
    flags = case("t5", 0).flags
    header = SCRIPT.read_text().partition("\n# ///\n")[0]
    assert header.startswith("# /// script") and '"transformers>=5.25"' in header
    assert_refused(run(SCRIPT, tmp_path, flags, before=OLD_TRANSFORMERS, check=False), "transformers>=5.25")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert_refused(run(SCRIPT, tmp_path, flags, before=UNUSABLE_GPU, check=False), "GPU", "ACCELERATE_USE_CPU=true")
    on_purpose = run(SCRIPT, tmp_path, flags, env={"ACCELERATE_USE_CPU": "true"}, before=UNUSABLE_GPU)
    assert "4 updates of 4 on 1 × cpu" in on_purpose.stdout


def test_adapters_outlive_a_full_disk_and_resume_only_on_their_own_base(case, tmp_path):
    bart, out = case("bart", 2), tmp_path / "out"
    base = shutil.copytree(bart.flags["model_name_or_path"], tmp_path / "base")
    flags = bart.flags | dict(model_name_or_path=base, resume=True)
    assert "No space left" in run(SCRIPT, out, flags, before=FULL_DISK, check=False).stderr
    shutil.copy(bart.result.folder / "model.safetensors", base)
    assert_refused(run(SCRIPT, out, flags, check=False), "model_fingerprint")
    shutil.copy(bart.flags["model_name_or_path"] / "model.safetensors", base)
    bart.assert_same(run(SCRIPT, out, flags))


def test_the_two_examples_share_their_plumbing():
    """So what is tested of it here holds for the vision script too."""
    ours, theirs = (helpers((ROOT / f"examples/dpo_{name}.py").read_text()) for name in ("seq2seq", "vision"))
    different = {name for name in ours.keys() & theirs.keys() if ours[name] != theirs[name]}
    assert different == {"answer_logps", "load_pairs", "collate"}


def test_gradient_checkpointing_recomputes(case, tmp_path):
    case("t5", 0).assert_layers_are_recomputed(tmp_path)


def test_lora_in_bf16(case, tmp_path):
    case("bart", 2).assert_bf16_reaches_every_layer(tmp_path)


def test_a_run_is_kept_from_other_runs(case, tmp_path):
    case("t5", 0).assert_a_run_is_kept_from_other_runs(tmp_path)


def test_the_encoder_runs_once_for_both_answers(case):
    calls = case("bart", 2).result.calls  # four updates of four pairs, in the policy and in the reference
    assert [size for name, size, _ in calls if name == "BartEncoder"] == [4] * 8
    assert [size for name, size, _ in calls if name == "BartDecoder"] == [8] * 8


def test_the_length_baseline_the_unread_columns_and_the_tokenizer(case):
    result = case("t5", 0).result
    assert result.metric("eval/length_baseline") == [pytest.approx(3.5 / 5)]  # three wins, a tie and a loss
    assert "not read: ['completion']" in result.stdout
    assert AutoTokenizer.from_pretrained(result.folder).encode("ab") == [5, 6, EOS]


def one_step(case, folder, data, **changes):
    flags = dict(dataset_name=data, dataset_eval_split="train", max_steps=1, max_prompt_length=None, max_length=None)
    return case.spy(folder, **flags | changes)


def test_a_csv_is_read_as_typed(case, tmp_path):
    rows = [dict(prompt="e", chosen="007", rejected="NA"), dict(prompt="None", chosen="08", rejected="null")]
    (tmp_path / "csv").mkdir()
    (tmp_path / "csv/train.csv").write_text("prompt,chosen,rejected\ne,007,NA\nNone,08,null\n")
    ours = one_step(case("t5", 0), tmp_path / "a", tmp_path / "csv")
    expected = one_step(case("t5", 0), tmp_path / "b", write_splits(tmp_path / "parquet", train=rows))
    assert "train: 2 usable\n" in ours.stdout
    torch.testing.assert_close(ours.gradients, expected.gradients, rtol=0, atol=0)


def test_nothing_is_cut_unasked_and_no_typed_eos_is_trained(case, tmp_path):
    t5, long = case("t5", 0), dict(prompt="g" + "e" * 600, chosen="a" * 130 + "b", rejected="a" * 130 + "c")
    data = write_splits(tmp_path / "data", train=[long, dict(prompt="e", chosen="a<eos>b", rejected="c")])
    result = one_step(t5, tmp_path / "out", data)
    assert "1 usable, 1 skipped for a special token's name" in result.stdout
    model = AutoModelForSeq2SeqLM.from_pretrained(t5.flags["model_name_or_path"])
    tokenizer = AutoTokenizer.from_pretrained(result.folder)
    prompt, chosen, rejected = (torch.tensor([tokenizer.encode(text)]) for text in long.values())
    ((model(prompt, labels=chosen).loss - model(prompt, labels=rejected).loss) * 132 * 0.5 / 2).backward()  # slope β/2
    torch.nn.utils.clip_grad_norm_(model.parameters(), t5.flags["max_grad_norm"])
    torch.testing.assert_close(result.gradients[0], [each.grad for each in model.parameters()], rtol=1e-3, atol=1e-4)


def test_data_that_would_not_be_read_as_meant_is_refused(case, tmp_path):
    t5, out, row = case("t5", 0), tmp_path / "out", dict(prompt="e", chosen="a", rejected="c")
    t5.assert_refuses(out, "['input']", dataset_name=write_splits(tmp_path / "input", train=[row | {"input": "f"}]))
    as_text = row | {"prompt": str([{"role": "user", "content": "e"}])}
    t5.assert_refuses(out, "row 1 holds a chat", dataset_name=write_splits(tmp_path / "text", train=[row, as_text]))
    (tmp_path / "two").mkdir()
    for name in ("train_2024", "train_2024_heldout"):
        write_rows(tmp_path / f"two/{name}.jsonl", [row])
    t5.assert_refuses(out, "train_2024_heldout.jsonl", dataset_name=tmp_path / "two")
    t5.assert_refuses(out, "--dataset_name", dataset_name=tmp_path / "typo")


def test_an_adapter_is_merged_first_and_a_quantized_model_is_refused(case, tmp_path):
    t5, out = case("t5", 0), tmp_path / "out"
    load, ids = AutoModelForSeq2SeqLM.from_pretrained, torch.tensor([[5, 6, 2]])
    adapted = peft.get_peft_model(load(t5.flags["model_name_or_path"]), peft.LoraConfig(init_lora_weights=False)).eval()
    adapted.save_pretrained(tmp_path / "lora")
    follow_advice(run(SCRIPT, out, t5.flags | dict(model_name_or_path=tmp_path / "lora"), check=False))
    start = tmp_path / "lora-merged"
    torch.testing.assert_close(load(start)(ids, labels=ids).logits, adapted(ids, labels=ids).logits, rtol=0, atol=1e-4)
    config = json.loads((start / "config.json").read_text())
    (start / "config.json").write_text(json.dumps(config | {"quantization_config": {"load_in_8bit": True}}))
    t5.assert_refuses(out, "is quantized", model_name_or_path=start)


def test_refusals(case, tmp_path):
    t5, out = case("t5", 0), tmp_path / "out"
    t5.assert_refuses(out, "no encoder-decoder", model_name_or_path=save(tmp_path / "causal"))
    t5.assert_refuses(out, "no validation split", dataset_eval_split="validation")
    t5.assert_refuses(out, "--max_prompt_length", max_length=20)
    t5.assert_refuses(out, "--beta must be above 0", beta=-0.1)
    t5.assert_refuses(out, "--learning_rate must be 0 or more", learning_rate=-1)
    chats = [{"prompt": [{"role": "user", "content": "e"}], "chosen": "a", "rejected": "c"}]
    t5.assert_refuses(out, "plain text", dataset_name=write_splits(tmp_path / "chats", train=chats))
    ties = [{"prompt": "e", "chosen": "a", "rejected": rejected} for rejected in ("a", " ", None)]
    t5.assert_refuses(out, "two different answers", dataset_name=write_splits(tmp_path / "ties", train=ties))
    assert not out.exists()
