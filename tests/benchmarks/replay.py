"""The data handling of the replay buffer example, against TensorDict and plain tensors."""

import torch
from tensordict import TensorDict

import transferable as tr
from docs.examples.workflows import replay_buffer as example
from docs.examples.workflows.replay_buffer import BATCH_SIZE, CAPACITY, Step
from tests.benchmarks.timing import micros, race, table


class Ours(example.Replay):
    record, collate = Step, staticmethod(tr.collate)

    def draw(self):
        return tr.transfer(self.sample(BATCH_SIZE), "cpu", torch.float32)


class Ring:
    """What the peers share. Their steps are flat dicts, stored batch first and in float32."""

    def __init__(self, capacity):
        self.capacity, self.written, self.steps = capacity, 0, None

    @staticmethod
    def record(observation, state, action, reward, next_observation, done):
        return {
            "observation": observation,
            "h": state[0],
            "c": state[1],
            "action": action,
            "reward": reward,
            "next_observation": next_observation,
            "done": done,
        }

    @staticmethod
    def columns(steps):
        return {
            key: (torch.stack if torch.is_tensor(first) else torch.tensor)([s[key] for s in steps])
            for key, first in steps[0].items()
        }

    def advance(self, size):
        self.written += size
        return torch.arange(self.written - size, self.written) % self.capacity

    def draw(self):
        rows = self.read(torch.randint(min(self.written, self.capacity), (BATCH_SIZE,)))
        state = tuple(rows[key].transpose(0, 1).contiguous() for key in "hc")
        rest = (rows[key] for key in ("action", "reward", "next_observation", "done"))
        return Step(rows["observation"], state, *rest)


class WithTensorDict(Ring):
    def collate(self, steps):
        return TensorDict(self.columns(steps), [len(steps)])

    def write(self, batch):
        if self.steps is None:
            self.steps = batch.new_zeros(self.capacity).to("cpu")
        self.steps[self.advance(len(batch))] = batch

    def read(self, index):
        return self.steps[index].to("cpu")


class WithTensorDictPerStep(WithTensorDict):
    collate = staticmethod(torch.stack)

    def record(self, *values):
        return TensorDict(super().record(*values), [])


class ByHand(Ring):
    collate = staticmethod(Ring.columns)

    def write(self, batch):
        if self.steps is None:
            self.steps = {k: v.new_zeros(self.capacity, *v.shape[1:]) for k, v in batch.items()}
        index = self.advance(len(batch["done"]))
        for key, value in batch.items():
            self.steps[key][index] = value

    def read(self, index):
        return {key: value.index_select(0, index).to("cpu") for key, value in self.steps.items()}


BUFFERS = {
    "transferable": Ours,
    "TensorDict for each batch": WithTensorDict,
    "TensorDict for each step": WithTensorDictPerStep,
    "by hand": ByHand,
}


def _collate(buffer, played):
    return buffer.collate([buffer.record(*values) for values in played])


def _loop(buffer, played):
    buffer.write(_collate(buffer, played))
    return buffer.draw()


def _jobs(buffer, played):
    batch = _collate(buffer, played)
    return {
        f"make and collate {len(played)} steps": lambda: _collate(buffer, played),
        "write them": lambda: buffer.write(batch),
        f"sample {BATCH_SIZE}, for the LSTM": buffer.draw,
        "the whole loop": lambda: _loop(buffer, played),
    }


def replay_buffer():
    agent, size = example.Agent(), example.EPISODES * example.LENGTH
    rounds = [
        [
            tuple(vars(step).values())
            for _ in range(example.EPISODES)
            for step in example.play(agent)
        ]
        for _ in range(2 * CAPACITY // size)
    ]
    jobs, drawn = {}, {}
    for name, kind in BUFFERS.items():
        buffer = kind(CAPACITY)
        torch.manual_seed(0)
        drawn[name] = [vars(_loop(buffer, played)) for played in rounds]
        torch.testing.assert_close(drawn[name], drawn["transferable"], rtol=0, atol=0)
        jobs[name] = _jobs(buffer, rounds[0])

    rows = []
    for job in jobs["transferable"]:
        times = race({name: jobs[name][job] for name in BUFFERS})
        rows.append([job, *map(micros, times.values())])
    yield "### The replay buffer example's data handling, in microseconds"
    yield table(["job", *BUFFERS], rows)
    yield (
        "A step has seven values. With a TensorDict for each batch, the fields are stacked by hand "
        "and wrapped once. With one for each step, `torch.stack` collates. The last three columns "
        "store the state batch first, and transpose what they sample."
    )
