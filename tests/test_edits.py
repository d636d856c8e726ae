"""An edit does what it says: a masked token or row is gone, and whatever a pass returns carries its gradient."""

import copy

import pytest
import torch
from helpers import OFFLINE, edited, run
from reference.offline import answer
from reference.plain import Flags, Run, logits_at, read_rows
from reference_support import assert_follows, flags_for, train_reference
from tiny import make_model, write_rows
from transformers import AutoModelForCausalLM

import ppo


@pytest.mark.parametrize(
    ("script", "loss_type"), [("ppo", None), ("rloo", None), ("online_dpo", "ipo"), ("grpo", "gspo"), ("grpo", "dapo")]
)
def test_a_masked_token_has_no_gradient_kl_or_metric(script, loss_type, world, tmp_path):
    """As when a tool wrote the second and the third token."""
    source = edited(script, tmp_path, ("[True] * len(turn)", "[t not in (1, 2) for t in range(len(turn))]"))
    flags = flags_for(script, world, loss_type=loss_type, missing_eos_penalty=1)
    assert_follows(run(source, tmp_path / "out", flags), train_reference(script, flags | dict(masked=[1, 2])))


@pytest.mark.parametrize("script", OFFLINE)
def test_a_row_of_weight_0_is_as_good_as_absent(script, world, tmp_path):
    """The edit also has each row carry a column of its own, which DPO must not take for a reference's."""
    line = "    text = json.dumps(vars(row)"
    source = edited(script, tmp_path, (line, f"    row.weight, row.columns['mine'] = float(i < 4), 1\n{line}"))
    eight, four = (write_rows(tmp_path / f"{count}.jsonl", world.rows[:count]) for count in (8, 4))
    result = run(source, tmp_path / "out", flags_for(script, world, dataset_name=eight))
    assert_follows(result, train_reference(script, flags_for(script, world, dataset_name=four)))


def entropy(logits):
    return torch.distributions.Categorical(logits=logits).entropy()


def collision_and_mean(logits):
    return logits.softmax(1).square().sum(1).log() + logits.mean(1)


@pytest.mark.parametrize(
    ("script", "loss", "statistic"),
    [("sft", "entropy", entropy), ("dpo", "(log_collisions + logits)[:, 0]", collision_and_mean)],
)
def test_a_logged_statistic_can_become_the_loss(script, loss, statistic, world, tmp_path):
    source = edited(script, tmp_path, ("return (losses * weights)", f"return ({loss} * weights)"))
    flags = Flags(flags_for(script, world, max_steps=1, per_device_train_batch_size=len(world.rows)))
    flags |= dict(rpo_alpha=0) if script == "dpo" else {}
    plain, rows = Run(flags, AutoModelForCausalLM.from_pretrained(world.policy)), read_rows(flags, world.train)
    values = torch.cat([statistic(logits_at(plain.model, row["ids"], answer(row, "chosen"))) for row in rows])
    plain.set_rate(1, 1)
    plain.descend(values.mean() if script == "sft" else values.sum() / len(rows))
    weights = run(source, tmp_path / "out", flags).weights
    torch.testing.assert_close(weights, dict(plain.model.named_parameters()), rtol=0, atol=2e-5)


def test_autograd_grad_leaves_the_accumulated_gradient_alone(world, tmp_path):
    line = "                optimize(args, accelerator, model, optimizer, loss, meter)"
    probe = "                torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)\n"
    source, flags = edited("dpo", tmp_path, (line, probe + line)), flags_for("dpo", world)
    result = run(source, tmp_path / "out", flags | dict(per_device_train_batch_size=4, gradient_accumulation_steps=2))
    assert_follows(result, train_reference("dpo", flags))


def test_a_deep_copy_of_a_scorer_reads_its_own_weights():
    original = ppo.with_fp32_head(make_model(reward=True))
    twin, ids = copy.deepcopy(original), torch.tensor([[5, 6, 7]])
    twin.score.weight.data *= 2
    assert twin(ids).logits.item() == pytest.approx(2 * original(ids).logits.item())
