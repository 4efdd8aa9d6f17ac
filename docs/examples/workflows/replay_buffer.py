"""Q-learning with an LSTM, from a replay buffer that stores its state with each step."""

from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor, nn

import transferable as tr

CAPACITY, BATCH_SIZE, UPDATES, EPISODES, LENGTH, LAYERS, WIDTH = 500, 64, 50, 8, 3, 2, 32


@dataclass(frozen=True)
class Step:
    """One step, or a batch of them. A batch's state is [layers, batch, width], as for nn.LSTM."""

    observation: Tensor
    state: Annotated[tuple[Tensor, Tensor], tr.Axis(1)]
    action: int | Tensor
    reward: float | Tensor
    next_observation: Tensor
    done: bool | Tensor


class Replay:
    """A ring buffer, which takes its layout from the first batch that is written."""

    def __init__(self, capacity):
        self.capacity, self.written, self.steps = capacity, 0, None

    def write(self, batch):
        if self.steps is None:
            self.steps = tr.take(batch, [0] * self.capacity)
        start, self.written = self.written, self.written + tr.batch_size(batch)
        tr.put(self.steps, torch.arange(start, self.written) % self.capacity, batch)

    def sample(self, size):
        return tr.take(self.steps, torch.randint(min(self.written, self.capacity), (size,)))


class Agent(tr.DeviceDtypeModuleMixin):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(2, WIDTH, LAYERS), nn.Linear(WIDTH, 2)

    def forward(self, observation, state):
        output, state = self.lstm(observation[None], state)
        return self.head(output[0]), state


@torch.no_grad()
def play(agent):
    """One episode. A cue is shown once, and each action that repeats it earns a reward."""
    cue = int(torch.randint(2, ()))
    observation, blank = torch.eye(2)[cue], torch.zeros(2)
    state = (torch.zeros(LAYERS, WIDTH), torch.zeros(LAYERS, WIDTH))
    for time in range(1, LENGTH + 1):
        outputs = agent(*tr.transfer((observation, state), agent.device))
        values, next_state = tr.transfer(outputs, "cpu")
        action = int(torch.randint(2, ()) if torch.rand(()) < 0.1 else values.argmax())
        yield Step(observation, state, action, float(action == cue), blank, time == LENGTH)
        observation, state = blank, next_state


def learn(agent, optimizer, batch):
    values, state = agent(batch.observation, batch.state)
    with torch.no_grad():
        future = agent(batch.next_observation, state)[0].amax(1) * ~batch.done
    chosen = values.gather(1, batch.action[:, None])[:, 0]
    optimizer.zero_grad()
    nn.functional.mse_loss(chosen, batch.reward + 0.5 * future).backward()
    optimizer.step()


def main(device):
    torch.manual_seed(0)
    agent, replay = Agent().to(device), Replay(CAPACITY)
    optimizer = torch.optim.Adam(agent.parameters(), lr=1e-2)
    for update in range(UPDATES):
        fresh = tr.collate([step for _ in range(EPISODES) for step in play(agent)])
        replay.write(fresh)
        # The cast is for the rewards, since Python's floats collate to float64.
        learn(agent, optimizer, tr.transfer(replay.sample(BATCH_SIZE), device, agent.dtype))
        if update % 10 == 0 or update == UPDATES - 1:
            print(f"update {update:2}  mean reward {fresh.reward.mean():.2f}")
    return agent, replay


if __name__ == "__main__":
    main(torch.accelerator.current_accelerator() if torch.accelerator.is_available() else "cpu")
