"""The algorithms' pure functions, against hand-worked numbers."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch import tensor

import dpo
import online_dpo
import ppo
import reward_model
import rloo
import sft

pytestmark = pytest.mark.usefixtures("accelerator")


def near(values, expected):
    return values.flatten().tolist() == pytest.approx(expected, abs=1e-4)


def test_temperature_divides_the_logits_once():
    logprob, entropy = ppo.Policy(None, temperature=0.5, width=1).read(tensor([[0.0, 1.0]]), tensor([1]))
    assert near(logprob, [-0.1269]) and near(entropy, [0.3653])


def test_token_losses():
    assert near(sft.token_losses(tensor([[0.0, 2.0]] * 2), tensor([1, 0])), [0.1269, 2.1269, 0.3653, 0.3653, 1, 0])


def test_bradley_terry_with_centering():
    assert near(reward_model.bradley_terry_loss(tensor([2.0]), tensor([1.0]), 0.0), [0.3133])
    assert near(reward_model.bradley_terry_loss(tensor([2.0]), tensor([1.0]), 0.01), [0.3133 + 0.09])


def test_the_score_lands_on_eos():
    mask = tensor([[True, True, True, False]])
    rewards = ppo.token_rewards(tensor([1.0]), torch.zeros(1, 4), mask, kl_coef=0.05)
    assert near(ppo.gae(rewards, torch.zeros(1, 4), mask, gamma=1, lam=0.95), [0.9025, 0.95, 1, 0])


def test_gae_with_kl_values_and_discount():
    mask = tensor([[True, True, False]])
    rewards = ppo.token_rewards(tensor([2.0]), tensor([[1.0, -2.0, 9.0]]), mask, kl_coef=0.1)
    assert near(rewards, [-0.1, 2.2, 0])
    # δ = (−0.1 + 0.9·1 − 0.5, 2.2 − 1) = (0.3, 1.2). The value past the end must not count.
    assert near(ppo.gae(rewards, tensor([[0.5, 1.0, 7.0]]), mask, gamma=0.9, lam=0.5), [0.3 + 0.45 * 1.2, 1.2, 0])


def test_whitening():
    values, mask = tensor([[1.0, 5.0, 99.0]]), tensor([[True, True, False]])
    assert near(ppo.whiten(values, mask), [-1, 1, 0])
    assert near(ppo.whiten(values, mask, keep_mean=True), [2, 4, 0])
    assert near(ppo.whiten(values, tensor([[True, False, False]])), [0, 0, 0])
    assert near(ppo.whiten(torch.full((1, 3), 4.0), mask), [0, 0, 0])


def test_clipped_losses():
    losses, clipped = ppo.policy_loss(tensor([1.5, 1.5, 0.5, 0.5]).log(), tensor([1.0, -1.0, 1.0, -1.0]), 0.2)
    assert near(losses, [-1.2, 1.5, -0.5, 0.8]) and clipped.tolist() == [True, False, False, True]
    losses, clipped = ppo.value_loss(tensor([1.0, 1.0]), tensor([0.0, 0.0]), tensor([2.0, -1.0]), 0.2)
    assert near(losses, [1.8**2 / 2, 2]) and clipped.tolist() == [True, False]


def test_leave_one_out_keeps_groups_apart():
    assert near(rloo.leave_one_out(tensor([1.0, 3, 10, 30, 100, 300]), 2), [-2, 2, -20, 20, -200, 200])
    assert near(rloo.leave_one_out(tensor([1.0, 2, 6]), 3), [-3, -1.5, 4.5])


# a = 3 over 3 tokens and b = 1 over 4, at β = 0.5: z = 1, and the per-token gap is 0.75.
@pytest.mark.parametrize(
    ("loss_type", "epsilon", "expected"),
    [
        ("sigmoid", 0, 0.3133),
        ("sigmoid", 0.1, 0.4133),
        ("robust", 0.1, (0.9 * 0.31326 - 0.1 * 1.31326) / 0.8),
        ("ipo", 0, 0.0625),
        ("sigmoid_norm", 0, 0.5231),
        ("sigmoid_norm", 0.1, 0.5606),
    ],
)
def test_dpo_losses(loss_type, epsilon, expected):
    pair = tensor([[3.0, 1.0]]), tensor([[3, 4]])
    assert near(dpo.dpo_loss(*pair, loss_type, 0.5, epsilon), [expected])
    if loss_type in ("sigmoid", "ipo") and not epsilon:
        assert near(online_dpo.preference_loss(*pair, loss_type, 0.5), [expected])


def test_hinge():
    assert near(dpo.dpo_loss(tensor([[1.5, 1.0], [9.0, 1.0]]), torch.ones(2, 2), "hinge", 0.5, 0), [0.75, 0])


def test_wpo_weights():
    """π = (0.8, 0.2), so Σπ² = 0.68. Chosen is the likely token twice; rejected is the other once."""
    read = dpo.PairPolicy(None, weighting=True).read(tensor([[0.8, 0.2]] * 3).log(), tensor([0, 0, 1]))
    logps, log_collisions, _ = torch.stack([read[:, :2].sum(1), read[:, 2]], dim=1)[:, None]
    assert near(dpo.wpo_weights(logps, log_collisions, tensor([[2, 1]])), [0.8 / 0.68 * 0.2 / 0.68])


def test_a_mean_is_not_a_mean_of_means():
    meter = sft.Meter()
    meter.add({"loss": torch.full((100,), 2.0)}, torch.ones(100))
    meter.add({"loss": torch.full((900,), 0.5)}, torch.ones(900))
    assert meter.means() == pytest.approx({"loss": 0.65})


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("constant", [0, 0.5, 1, 1, 1, 1]),
        ("linear", [0, 0.5, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0, 0.5, 1, (2 + math.sqrt(2)) / 4, 0.5, (2 - math.sqrt(2)) / 4]),
    ],
)
def test_schedules(kind, expected):
    args = SimpleNamespace(learning_rate=1.0, lr_scheduler_type=kind, warmup_steps=2, num_updates=6)
    optimizer = SimpleNamespace(param_groups=[{}])
    assert [sft.set_learning_rate(args, optimizer, step) for step in range(1, 7)] == pytest.approx(expected)
