"""Model outputs whose rows lie in dimension 1, with a dimension 0 as long as the batch."""

import pytest
import torch
import transformers as hf

import transferable as tr

# Also the number of layers, of queries and of tokens.
ROWS = 3
DECODER = {
    "encoder_layers": 1,
    "decoder_layers": ROWS,
    "num_queries": ROWS,
}
WIDTHS = {
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 8,
    "decoder_ffn_dim": 8,
}


def backbone(*stages):
    features = [f"stage{n}" for n in stages]
    return hf.ResNetConfig(
        embedding_size=8, hidden_sizes=[32] * 4, depths=[1] * 4, out_features=features
    )


def detector(family, *stages, width="d_model"):
    config = getattr(hf, f"{family}Config")(
        backbone_config=backbone(*stages), auxiliary_loss=True, **{width: 32}, **DECODER, **WIDTHS
    )
    return getattr(hf, f"{family}Model")(config), torch.rand(ROWS, 3, 64, 64)


def mask2former():
    widths = dict.fromkeys(("feature_size", "mask_feature_size", "hidden_dim"), 32)
    config = hf.Mask2FormerConfig(
        backbone_config=backbone(1, 2, 3, 4), num_attention_heads=2, **widths, **DECODER
    )
    return hf.Mask2FormerModel(config), torch.rand(ROWS, 3, 64, 64)


def xlnet():
    config = hf.XLNetConfig(vocab_size=99, d_model=8, n_layer=2, n_head=2, d_inner=8)
    return hf.XLNetLMHeadModel(config), torch.randint(99, (ROWS, ROWS))


MODELS = {
    "DETR": lambda: detector("Detr", 4),
    "Conditional DETR": lambda: detector("ConditionalDetr", 4),
    "Table Transformer": lambda: detector("TableTransformer", 4),
    "DAB-DETR": lambda: detector("DabDetr", 4, width="hidden_size"),
    "Deformable DETR, whose rows come first": lambda: detector("DeformableDetr", 2, 3, 4),
    "Mask2Former": mask2former,
    "XLNet": xlnet,
}


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_the_rows_of_an_output_are_the_output_of_those_rows(name):
    model, inputs = MODELS[name]()
    whole, part = (model.eval()(x, output_hidden_states=True) for x in (inputs, inputs[[2, 0]]))
    close = {"rtol": 1e-3, "atol": 1e-3}
    torch.testing.assert_close(tr.leaves(tr.take(whole, [2, 0])), tr.leaves(part), **close)
    for joined in (tr.concat(tr.split(whole, 2)), tr.collate(tr.uncollate(whole))):
        torch.testing.assert_close(tr.leaves(joined), tr.leaves(whole))
