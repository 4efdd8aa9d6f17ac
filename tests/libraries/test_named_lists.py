"""The lists that adapters know by name or by their items. tests/vision/ has real ones."""

import pytest
import torch
from torch_geometric.data import Batch, Data, HeteroData
from transformers import BatchFeature
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.oneformer.modeling_oneformer import OneFormerModelOutput

import transferable as tr
from tests.support import offered, same, t, unmarked
from transferable import Keep, Rows, StructureError


class Molecule(Data): ...


def graph(cls=Data, **attributes):
    return cls(x=torch.rand(2, 3), **attributes)


@pytest.mark.parametrize(
    ("cls", "name", "layer"),
    [
        (BaseModelOutput, "hidden_states", lambda rows: rows),
        (BaseModelOutput, "attentions", lambda rows: (rows,)),
        (OneFormerModelOutput, "transformer_decoder_auxiliary_predictions", lambda x: {"x": x}),
    ],
)
def test_a_list_with_an_item_for_each_layer_holds_fields(cls, name, layer):
    def output(rows):
        made = cls()
        made[name] = [layer(rows), layer(-rows)]
        return made

    assert same(unmarked(tr.take(output(t(1, 2)), [1])), output(t(2)))


def test_attention_by_window_is_not_offered_as_samples():
    output = BaseModelOutput(torch.ones(2, 3), attentions=(torch.ones(8, 3), torch.ones(4, 3)))
    assert {"attentions": Keep.LIST} not in offered(tr.batch_size, output)


def test_labels_hold_samples_only_if_they_are_mappings():
    assert tr.batch_size(BatchFeature({"labels": [{"boxes": t()}] * 3})) == 3
    with pytest.raises(StructureError, match="could hold samples or fields"):
        tr.batch_size(BatchFeature({"labels": [t()] * 3}))


@pytest.mark.parametrize("second", [graph(), graph(Molecule), HeteroData(y=t()), None])
def test_a_list_of_graphs_of_any_classes_holds_samples(second):
    graphs = [graph(), second, graph()]
    assert tr.batch_size(graphs) == 3
    assert tr.take(graphs, 1) is second
    assert tr.batch_size([second, graph()]) == 2


def test_a_list_of_batches_holds_fields_unless_it_is_rows():
    batches = [Batch.from_data_list([graph()] * 3)] * 2
    assert (tr.batch_size(batches), tr.batch_size(Rows(batches))) == (3, 2)


def test_a_list_of_sampled_subgraphs_is_refused():
    subgraphs = [graph(input_id=t(0, 1), batch_size=2)] * 3
    assert set(offered(tr.batch_size, subgraphs)) == {Keep.LIST, Keep.FIELDS}
