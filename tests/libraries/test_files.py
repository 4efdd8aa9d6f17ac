"""Other libraries' batches, through `save` and `load`."""

import re

import msgspec
import pydantic
import pytest
import torch
from transformers import BatchEncoding, BertConfig, BertModel, LlamaConfig, LlamaForCausalLM

import transferable as tr
from tests.core.storage.files import reloaded
from tests.libraries.ordinary import ORDINARY, Model, rows
from tests.support import same, t
from tests.tokenizing import tokenizer
from transferable import RebuildError, StructureError

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
REFUSED = [
    *("TensorDict", "tensorclass", "lazy stack", "cache", "Packed"),
    *(name for name in ORDINARY if name.startswith("PyG") or name.endswith("distribution")),
]


@pytest.mark.parametrize("name", [name for name in ORDINARY if name not in REFUSED])
def test_a_type_comes_back_and_outlives_its_class(name):
    batch = ORDINARY[name](*rows())
    assert same(reloaded(batch, type(batch)), batch)
    found = tr.leaves(batch)  # It leaves out the `batch_sizes` of a PackedSequence.
    assert same(tr.leaves(reloaded(batch))[: len(found)], found)


@pytest.mark.parametrize("name", REFUSED)
def test_a_type_that_batches_itself_is_refused_with_a_cure(name):
    batch = ORDINARY[name](*rows())
    with pytest.raises(StructureError, match=r"At batch\['it'\]: .* hold .* whole") as error:
        reloaded({"it": batch})
    method = re.search(r"save its \.(\w+)\(\)", str(error.value))
    stand_in = getattr(batch, method[1])() if method else tr.leaves(batch)
    assert tr.leaves(stand_in)
    assert same(tr.leaves(reloaded(stand_in)), tr.leaves(stand_in))


@pytest.mark.parametrize("tensors", ["pt", "np", None])
def test_a_tokenizers_output_loses_only_its_offsets(tensors):
    batch = tokenizer()(["the cat sat", "a mat"], padding=True, return_tensors=tensors)
    back = reloaded(batch, BatchEncoding)
    assert (type(back), back.encodings, back.n_sequences) == (BatchEncoding, None, 1)
    assert same(back.data, batch.data)
    assert same(reloaded(batch), batch.data)
    assert batch.word_ids(1) == [0, 1, None]


def test_a_models_output():
    model = BertModel(BertConfig(vocab_size=8, **SIZES))
    output = model(t([1, 2, 3]), output_hidden_states=True)
    back = reloaded(output, type(output))
    assert same(back, tr.detach(output))
    assert back.hidden_states is back["hidden_states"] is back[2]
    assert back.attentions is None
    assert same(reloaded(output), dict(tr.detach(output)))


def test_a_language_models_cache_is_named_and_its_tied_weights_are_kept(tmp_path):
    config = LlamaConfig(vocab_size=8, tie_word_embeddings=True, **SIZES)
    model, ids = LlamaForCausalLM(config), t([1, 2, 3])
    with pytest.raises(StructureError, match=r"At batch\.\w+: .* DynamicCache"):
        reloaded(model(ids))
    assert list(reloaded(model(ids, use_cache=False))) == ["logits"]
    tr.save(model.state_dict(), tmp_path / "model.safetensors")
    config.save_pretrained(tmp_path)
    assert torch.equal(LlamaForCausalLM.from_pretrained(tmp_path)(ids).logits, model(ids).logits)


def test_a_pydantic_model_keeps_what_it_knows_and_runs_no_validator():
    class Open(pydantic.BaseModel, extra="allow"):
        x: int
        y: int = 0
        _note: str = "none"

        @pydantic.field_validator("x")
        @classmethod
        def doubled(cls, x):
            return x * 2

    batch = Open(x=1, z=3)
    batch._note = "mine"
    back = reloaded(batch, Open)
    assert (back, back.model_fields_set, back._note) == (batch, {"x", "z"}, "mine")
    assert reloaded(batch) == {"x": 2, "y": 0, "z": 3}


def test_a_pydantic_model_that_has_gained_a_field_is_refused():
    with pytest.raises(RebuildError, match="has the field 'z'"):
        reloaded(Model(x=1, y=2), pydantic.create_model("Model", __base__=Model, z=(int, 0)))


def test_a_struct_whose_constructor_runs_code_is_refused():
    class Doubling(msgspec.Struct):
        x: int

        def __post_init__(self):
            self.x *= 2

    with pytest.raises(RebuildError, match="without this class"):
        reloaded(Doubling(1), Doubling)
    assert reloaded(Doubling(1)) == {"x": 2}
