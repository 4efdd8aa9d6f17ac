"""Tensors, modules, torch's return types and PackedSequence."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from transferable._core.keep import AS_IS
from transferable._core.protocols import Handler, Target
from transferable._core.register import Leaf, register_collection
from transferable._types.indivisible import refuse_empty_parts
from transferable._types.sequences import NamedTuple

register_collection(Tensor)(Leaf)
register_collection(torch.Size)(Leaf)
register_collection(when=lambda cls: cls.__module__ == "torch.return_types")(NamedTuple)


@register_collection(nn.Module)
class Module(Handler[nn.Module]):
    def transfer(self, module: nn.Module, target: Target) -> nn.Module:
        # Not `module.to`: an override of it has had its turn already.
        return nn.Module.to(module, **target._asdict())


@register_collection(PackedSequence)
class PackedSequences(NamedTuple):
    # torch requires it on the CPU.
    rules: ClassVar = {"batch_sizes": AS_IS}

    def batch_size(self, obj: PackedSequence) -> int:
        return int(obj.batch_sizes[0])

    def split(self, obj: PackedSequence, sizes: Sequence[int]) -> list[PackedSequence]:
        refuse_empty_parts(obj, sizes)
        sequences = iter(unpack_sequence(obj))
        return [self._pack([next(sequences) for _ in range(size)], like=[obj]) for size in sizes]

    def concat(self, obj: PackedSequence, others: Sequence[PackedSequence]) -> PackedSequence:
        batches = [obj, *others]
        return self._pack(
            [one for batch in batches for one in unpack_sequence(batch)], like=batches
        )

    collate = concat

    def _pack(self, sequences: list[Tensor], like: list[PackedSequence]) -> PackedSequence:
        lengths = [len(sequence) for sequence in sequences]
        is_sorted = all(batch.sorted_indices is None for batch in like)
        is_sorted = is_sorted and lengths == sorted(lengths, reverse=True)
        packed = pack_sequence(sequences, enforce_sorted=is_sorted)
        parts, frame = self.parts(like[0])
        new: PackedSequence = self.assemble({**parts, **packed._asdict()}, frame)
        return new
