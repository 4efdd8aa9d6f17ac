"""The recurrent PPO example, against the same job in plain torch."""

from types import SimpleNamespace

import pytest
import torch
from torch.distributions import Categorical
from torch.testing import assert_close

from docs.examples.workflows import recurrent_ppo as example
from docs.examples.workflows.recurrent_ppo import ENVS, GAMMA, LAMBDA, LAYERS, STEPS, WIDTH, WINDOW

# On a busy machine, threads wait for each other at each of the many small calls.
pytestmark = pytest.mark.usefixtures("one_thread")


def tensors(observation):
    return {key: torch.tensor(array) for key, array in observation.items()}


def reset(state, done):
    return tuple(part.masked_fill(done[:, None], 0) for part in state)


def stack(dicts):
    return {key: torch.stack([each[key] for each in dicts]) for key in dicts[0]}


@torch.no_grad()
def play(agent, envs):
    observation = tensors(envs.reset(seed=0)[0])
    state = (torch.zeros(LAYERS, ENVS, WIDTH), torch.zeros(LAYERS, ENVS, WIDTH))
    while True:
        observations, states, steps = [], [], []
        for _ in range(STEPS):
            observations.append(observation)
            states.append(state)
            policy, value, state = agent(observation, state)
            action = policy.sample()
            observation, reward, done, _, _ = envs.step(action.numpy())
            step = tensors({"reward": reward.astype("float32"), "done": done})
            steps.append(dict(step, action=action, log_prob=policy.log_prob(action), value=value))
            observation, state = tensors(observation), reset(state, step["done"])
        states = tuple(torch.stack(parts, dim=1) for parts in zip(*states, strict=True))
        rollout = SimpleNamespace(observation=stack(observations), state=states, **stack(steps))
        yield rollout, agent(observation, state)[1]


def estimate_advantages(rollout, next_value):
    values, advantages = torch.cat([rollout.value, next_value[None]]), torch.zeros(STEPS + 1, ENVS)
    for time in reversed(range(STEPS)):
        future = GAMMA * ~rollout.done[time] * (values[time + 1] + LAMBDA * advantages[time + 1])
        advantages[time] = rollout.reward[time] + future - values[time]
    return advantages[:-1]


def loss(agent, rollout, advantages, windows):
    starts, envs = windows // ENVS * WINDOW, windows % ENVS
    times = torch.stack([starts + offset for offset in range(WINDOW)])
    state, logits, values = tuple(part[:, starts, envs] for part in rollout.state), [], []
    for time in times:
        observation = {key: column[time, envs] for key, column in rollout.observation.items()}
        policy, value, state = agent(observation, state)
        logits.append(policy.logits)
        values.append(value)
        state = reset(state, rollout.done[time, envs])
    policy = Categorical(logits=torch.stack(logits))
    policy.logits = torch.stack(logits)  # the constructor normalises them again, which rounds
    window = {key: getattr(rollout, key)[times, envs] for key in ("action", "log_prob", "value")}
    return example.ppo_loss(
        policy, torch.stack(values), SimpleNamespace(**window), advantages[times, envs]
    )


def train_by_hand():
    torch.manual_seed(0)
    agent, rollouts = example.Agent(), []
    optimizer = torch.optim.Adam(agent.parameters(), lr=1e-2)
    player = play(agent, example.make_envs())
    for _ in range(example.UPDATES):
        rollout, next_value = next(player)
        advantages = estimate_advantages(rollout, next_value)
        for _ in range(example.EPOCHS):
            for windows in torch.randperm(STEPS // WINDOW * ENVS).chunk(example.MINIBATCHES):
                optimizer.zero_grad()
                loss(agent, rollout, advantages, windows).backward()
                optimizer.step()
        rollouts.append(rollout)
    return agent, rollouts


def test_it_learns_with_the_rollouts_and_the_weights_that_are_made_by_hand():
    agent, rollouts = example.main("cpu")
    expected_agent, expected = train_by_hand()

    assert_close(list(map(vars, rollouts)), list(map(vars, expected)), rtol=0, atol=0)
    assert_close(agent.state_dict(), expected_agent.state_dict(), rtol=0, atol=0)

    first, last = rollouts[0], rollouts[-1]
    assert last.state[0].shape == (LAYERS, STEPS, ENVS, WIDTH)
    assert last.done.any(1).all(), "episodes must end inside windows and at their edges"
    # An episode starts at once after the last, with its cue and a blank state.
    starts = last.observation["cue"].any(-1)
    assert torch.equal(starts[1:], last.done[:-1])
    assert torch.equal(starts, (last.state[0] == 0).all(-1).all(0))
    # The last step shows no cue, so only the state can lift its reward above one half.
    assert first.reward[first.done].mean() < 0.65
    assert last.reward[last.done].mean() > 0.95
