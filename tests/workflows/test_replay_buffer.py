"""The replay buffer example, against a list of steps that is stacked by hand."""

from dataclasses import fields

import pytest
import torch
from torch.testing import assert_close

from docs.examples.workflows import replay_buffer as example
from docs.examples.workflows.replay_buffer import Step

# On a busy machine, threads wait for each other at each of the many small calls.
pytestmark = pytest.mark.usefixtures("one_thread")


def stack(steps):
    return Step(
        observation=torch.stack([step.observation for step in steps]),
        state=tuple(torch.stack([step.state[n] for step in steps], dim=1) for n in range(2)),
        action=torch.tensor([step.action for step in steps]),
        reward=torch.tensor([step.reward for step in steps]),
        next_observation=torch.stack([step.next_observation for step in steps]),
        done=torch.tensor([step.done for step in steps]),
    )


def train_by_hand():
    torch.manual_seed(0)
    agent, ring, written = example.Agent(), {}, 0
    optimizer = torch.optim.Adam(agent.parameters(), lr=1e-2)
    for _ in range(example.UPDATES):
        for _ in range(example.EPISODES):
            for step in example.play(agent):
                ring[written % example.CAPACITY] = step
                written += 1
        index = torch.randint(len(ring), (example.BATCH_SIZE,)).tolist()
        example.learn(agent, optimizer, stack([ring[row] for row in index]))
    return agent, stack(list(ring.values()))


def test_the_buffer_and_the_weights_equal_those_made_by_hand():
    agent, replay = example.main("cpu")
    expected_agent, expected = train_by_hand()

    assert replay.written > 2 * example.CAPACITY
    assert example.CAPACITY % (example.EPISODES * example.LENGTH), "a write must straddle the end"
    assert expected.state[0].shape == (example.LAYERS, example.CAPACITY, example.WIDTH)
    for field in fields(Step):
        stored, wanted = getattr(replay.steps, field.name), getattr(expected, field.name)
        assert_close(stored, wanted, rtol=0, atol=0, check_dtype=field.name != "reward")
    assert_close(agent.state_dict(), expected_agent.state_dict(), rtol=0, atol=0)
    # The last step shows no cue, so only the state can lift its reward above one half.
    assert expected.reward[expected.done].mean() > 0.85
