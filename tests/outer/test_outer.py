import copy
import math
from dataclasses import replace

import pytest
import torch
from torch import nn

from skerry import codec
from skerry.outer import rule
from skerry.outer.flatten import BAND, flatten_
from skerry.outer.method import Method, settle
from skerry.protocol.state import Schedule

TURN = rule.Turn(islands=2, clock=100, last=False, alone=False)
USUAL = settle(100, Method())
EXACT = settle(100, Method(bits=32))
AVERAGING = settle(100, Method(bits=32, flatten=False, lr=1, momentum=0))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def with_spectrum(values, length):
    left, right = (torch.linalg.qr(torch.randn(rows, len(values))).Q for rows in (len(values), length))
    return left * values @ right.T


def flattened(update):
    update = update.clone(memory_format=torch.contiguous_format)
    flatten_(update, limit=3)
    return update


def commit(shared, momentum, step, method, turn):
    codec.add_into(shared, step)
    rule.commit(momentum, step, method, turn)


def step_for(mean, momentum, method=EXACT, turn=TURN, **facts):
    data = rule.propose(mean.clone(), momentum, method, turn, **facts)
    return codec.decode(data).view(mean.shape)


@pytest.mark.parametrize("tall", [False, True])
def test_flattening_sets_singular_values_to_their_root_mean_square(tall):
    values = torch.linspace(1, 4, 20)
    update = with_spectrum(values, 9000).T if tall else with_spectrum(values, 9000)
    left, _, right = torch.linalg.svd(update, full_matrices=False)
    torch.testing.assert_close(flattened(update), left @ right * values.square().mean().sqrt())


def test_flattening_does_not_trade_a_low_rank_update_for_noise():
    update = with_spectrum(torch.tensor([1] + [0.001] * 49), 80)
    values = torch.linalg.svdvals(flattened(update))
    assert values[0] > 0.99
    assert values[1] == pytest.approx(0.003, rel=0.01)


@pytest.mark.parametrize("shape", [(1000, 16), (16, 1000), (BAND + 1, BAND + 2), (8, 4, 3, 3)])
def test_flattening_keeps_the_norm_and_untouched_rows(shape):
    update = torch.randn(shape)
    update[::3] = 0
    result = flattened(update)
    assert result.norm() / update.norm() == pytest.approx(1, rel=1e-3)
    assert result[::3].abs().max() < 1e-4


@pytest.mark.parametrize("shape", [(), (0,), (0, 3), (1,), (1, 1), (5, 1), (70, 70)])
@pytest.mark.parametrize("size", [0, 1e-35, 1, 1e25])
def test_odd_shapes_and_sizes_give_finite_steps(shape, size):
    shared, momentum = torch.zeros(shape), torch.zeros(shape, dtype=torch.bfloat16)
    for _ in range(3):
        step = rule.propose(torch.randn(shape) * size, momentum, USUAL, TURN, size)
        commit(shared, momentum, step, USUAL, TURN)
    assert shared.isfinite().all()
    assert size or not shared.any()


def test_the_classic_rule_is_torchs_nesterov_momentum():
    method, shared, momentum = settle(100, Method.classic()), torch.zeros(6, 5), torch.zeros(6, 5)
    expected = nn.Parameter(shared.clone())
    optimizer = torch.optim.SGD([expected], lr=0.7, momentum=0.9, nesterov=True)
    for number in range(10):
        mean, turn = torch.randn(6, 5), replace(TURN, last=number == 9)
        expected.grad = -mean
        optimizer.step()
        commit(shared, momentum, rule.propose(mean, momentum, method, turn), method, turn)
    torch.testing.assert_close(shared, expected.detach())


@pytest.mark.parametrize("method", [USUAL, EXACT, replace(USUAL, flatten=False)])
def test_a_proposal_changes_no_state(method):
    momentum = torch.randn(80, 80).to(rule.state_dtype(method))
    before = momentum.clone()
    rule.propose(torch.randn(80, 80), momentum, method, TURN)
    assert torch.equal(momentum, before)


def test_the_step_is_the_plain_mean_wherever_a_bold_one_is_unsafe():
    mean = torch.randn(20, 30)
    assert step_for(mean, mean).norm() > 2 * mean.norm()
    torch.testing.assert_close(step_for(mean, torch.zeros_like(mean)), mean)
    torch.testing.assert_close(step_for(mean, -mean), mean)
    torch.testing.assert_close(step_for(mean, mean, turn=replace(TURN, last=True)), mean)
    torch.testing.assert_close(step_for(mean, mean, turn=replace(TURN, alone=True)), mean)
    torch.testing.assert_close(step_for(mean, mean, turn=replace(TURN, plain=True)), mean)


def test_updates_that_only_nudge_the_weights_are_plainly_averaged():
    mean = torch.randn(20, 30)
    nudge, between, stride = (
        step_for(mean, mean, weights_norm=float(mean.norm()) / share) for share in (0.05, 0.3, 0.6)
    )
    torch.testing.assert_close(nudge, mean)
    torch.testing.assert_close(stride, step_for(mean, mean))
    assert 1.1 * nudge.norm() < between.norm() < 0.9 * stride.norm()
    long_run = replace(TURN, clock=12 * EXACT.every)
    torch.testing.assert_close(
        step_for(mean, mean, turn=long_run, weights_norm=20 * float(mean.norm())), stride
    )


def test_short_rounds_take_the_full_step_in_a_fine_tune_but_not_with_adapters_or_islands_that_agree():
    mean, short = torch.randn(20, 30), replace(EXACT, every=8)

    def step(ratio, **facts):
        return step_for(mean, 1e-6 * mean, short, typical_norm=ratio * float(mean.norm()), **facts)

    torch.testing.assert_close(step(1.3, weights_norm=1e6), step(1.3))
    torch.testing.assert_close(step(1.3, weights_norm=math.inf), mean)
    assert (step(1) - mean).norm() < (step(1.3) - mean).norm() / 3


def test_disagreement_lengthens_the_step_up_to_the_root_of_the_islands():
    mean, turn = torch.randn(20, 30), replace(TURN, islands=4)

    def length(ratio):
        return step_for(mean, 1e-6 * mean, turn=turn, typical_norm=ratio * float(mean.norm())).norm()

    assert length(1.5) / length(1) == pytest.approx(1.5, rel=1e-3)
    assert length(50) / length(1) == pytest.approx(math.sqrt(4), rel=1e-3)


@pytest.mark.parametrize(("islands", "limit"), [(1, 3), (2, 3), (8, 6), (18, 9)])
def test_more_islands_may_flatten_further(islands, limit):
    mean = with_spectrum(torch.tensor([1] + [0.001] * 9), 40)
    values = torch.linalg.svdvals(step_for(mean, 1e-6 * mean, turn=replace(TURN, islands=islands)))
    assert values[1] / values[0] == pytest.approx(0.001 * limit, rel=0.03)


def test_only_what_the_run_did_not_choose_follows_the_schedule():
    fitted = Schedule(13, 4.0)
    assert (settle(None, Method(), 2, fitted).every, settle(None, Method(), 2, fitted).bits) == (13, 4)
    assert settle(100, Method(), 16, fitted) == USUAL
    assert settle(None, Method(lr=1), 16, fitted) == settle(112, Method(lr=1))


@pytest.mark.parametrize(
    "given", [{"bits": 3}, {"bits": 2.1}, {"lr": 1.2}, {"momentum": 0.6}, {"momentum": 0}]
)
def test_a_value_that_is_given_is_used(given):
    for every in (None, 7):
        settings = settle(every, Method(**given), 16, Schedule(13, 4.0))
        assert {name: getattr(settings, name) for name in given} == given


def train(model, make_optimizer, target, method, every, steps, islands=2):
    """Islands that fit a noisy linear map, with rounds that arrive two steps late. Returns the final loss."""
    generator = torch.Generator().manual_seed(1)
    model = copy.deepcopy(model).requires_grad_(False)
    models = [copy.deepcopy(model).requires_grad_() for _ in range(islands)]
    optimizers = [make_optimizer(own.parameters()) for own in models]
    tensors = list(zip(model.parameters(), *(own.parameters() for own in models), strict=True))
    momenta = [torch.zeros_like(shared, dtype=rule.state_dtype(method)) for shared, *_ in tensors]

    def loss(own, size):
        inputs, noise = torch.randn(2, size, len(target), generator=generator)
        return (own(inputs) - inputs @ target - 0.1 * noise).square().mean()

    def exchange(clock):
        last = clock == steps
        bits = rule.closing_bits(method) if last else method.bits
        turn, rounds = rule.Turn(islands, clock, last, alone=False), []
        for index, (shared, *weights) in enumerate(tensors):
            sent = [codec.encode(w, shared, bits) for w in weights]
            updates = torch.stack([codec.decode(data) for data in sent])
            mean, typical = updates.mean(0).view(shared.shape), float(updates.norm()) / math.sqrt(islands)
            step = rule.propose(mean, momenta[index], method, turn, typical, float(shared.norm()))
            rounds.append((sent, step, turn))
        return rounds

    def land(rounds):
        for (shared, *weights), momentum, (sent, step, turn) in zip(tensors, momenta, rounds, strict=False):
            commit(shared, momentum, step, method, turn)
            for weight, data in zip(weights, sent, strict=True):
                codec.add_into(weight, step)
                codec.add_into(weight, data, -1)

    in_flight = []
    for number in range(1, steps + 1):
        for own, optimizer in zip(models, optimizers, strict=True):
            loss(own, 32).backward()
            optimizer.step()
            optimizer.zero_grad()
        if number % every == 2:
            land(in_flight)
        if number % every == 0:
            in_flight = exchange(number)
    land(in_flight)
    return loss(model, 2000).item()


@pytest.mark.parametrize(("islands", "every"), [(2, 5), (2, 20), (2, 160), (2, None), (6, 53)])
@pytest.mark.parametrize("toy", ["linear", "rank-one", "mlp", "lora"])
def test_toy_models_converge_about_as_well_as_with_plain_averaging(toy, islands, every):
    method = settle(every, Method(), islands)
    every = method.every
    size = 72  # Large enough to be quantised coarsely.
    model, target = nn.Linear(size, size), torch.randn(size, size) / 8
    if toy == "rank-one":
        target = model.weight.detach().T + torch.randn(size, 1) * torch.randn(1, size) / 4
    if toy == "mlp":
        model = nn.Sequential(model, nn.Tanh(), nn.Linear(size, size))
    if toy == "lora":
        model = nn.Sequential(nn.Linear(size, 4, bias=False), nn.Linear(4, size, bias=False))
        target = torch.randn(size, 4) @ torch.randn(4, size) / 16

    def make_optimizer(weights):
        return torch.optim.SGD(weights, 3.0) if toy == "rank-one" else torch.optim.Adam(weights, 0.01)

    steps = max(200, 4 * every)
    default, plain = (
        train(model, make_optimizer, target, m, every, steps, islands) for m in (method, AVERAGING)
    )
    assert default < 1.2 * plain < 0.1
