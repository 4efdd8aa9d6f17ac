"""Batches from Hugging Face's processors and models."""

import numpy as np
import torch
import transformers as hf

from tests.tokenizing import tokenizer
from tests.vision.census.cases import case, forward, noise, noises, picture
from transferable import Axis, Keep

SQUARE = {"height": 32, "width": 32}
PADDED = {"padding": "max_length", "max_length": 12, "return_tensors": "pt"}


def sentence(n):
    return " ".join(["the", *["cat"] * n, "sat"])


def token_ids(ids):
    return (noises(ids, 5) * 20).long()


def resnet(**options):
    return hf.ResNetConfig(embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, **options)


def swin(**options):
    return hf.SwinConfig(embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, window_size=2, **options)


def generation(**options):
    model = hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=8, n_layer=2, n_head=1, vocab_size=20)).eval()
    options |= {"max_new_tokens": 6, "return_dict_in_generate": True, "output_scores": True}
    return lambda ids: model.generate(token_ids(ids), **options)


@case()
def tokens():
    encode = tokenizer()
    return lambda ids: encode([*map(sentence, ids)], **PADDED)


@case()
def unpadded_tokens():
    encode = tokenizer()
    return lambda ids: encode([*map(sentence, ids)])


@case()
def texts_and_images():
    images = hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE)
    process = hf.CLIPProcessor(images, tokenizer())
    return lambda ids: process(text=[*map(sentence, ids)], images=[*map(picture, ids)], **PADDED)


@case(keep={"pixel_values": Keep.LIST})
def images_in_a_list():
    process = hf.ViTImageProcessor(size=SQUARE)
    return lambda ids: process([*map(picture, ids)])


@case()
def waveforms_as_arrays():
    process = hf.EncodecFeatureExtractor()
    return lambda ids: process([noise(n, 50).numpy() for n in ids], sampling_rate=24_000)


@case(keep={"pixel_values_videos": Axis(counts="video_grid_thw")})
def patches_of_videos():
    process = hf.Qwen2VLVideoProcessor(do_resize=False)
    return lambda ids: process(
        [np.stack([picture(n, 28, 28 * (n + 1))] * 2) for n in ids], return_tensors="pt"
    )


@case()
def detection_labels():
    def annotations(n):
        box = {"bbox": [n, 1, 5, 5], "category_id": n, "area": 25, "iscrowd": 0}
        return {"image_id": n, "annotations": [box] * n}

    process = hf.RTDetrImageProcessor(size=SQUARE)
    return lambda ids: process([*map(picture, ids)], [*map(annotations, ids)], return_tensors="pt")


@case()
def segmentation_labels():
    def classes(n):
        return (noise(n, 32, 32) * (n + 2)).byte().numpy()

    process = hf.Mask2FormerImageProcessor(size=SQUARE, ignore_index=255)
    return lambda ids: process([*map(picture, ids)], [*map(classes, ids)], return_tensors="pt")


@case(refused_at="pixel_values")
def two_queries_for_each_image():
    process = hf.OwlViTProcessor(hf.OwlViTImageProcessor(size=SQUARE), tokenizer())
    return lambda ids: process(
        text=[["a cat", "a mat"] for _ in ids], images=[*map(picture, ids)], **PADDED
    )


@case()
def hidden_states_that_shrink():
    return forward(hf.SwinModel(swin()), 3, 64, 64, output_hidden_states=True)


@case(refused_at="attentions")
def attention_by_window():
    model = hf.SwinModel(swin(attn_implementation="eager"))
    return forward(model, 3, 64, 64, output_attentions=True)


@case()
def feature_maps():
    return forward(hf.ResNetBackbone(resnet(out_indices=[2, 3, 4])), 3, 32, 32)


@case()
def auxiliary_logits():
    config = hf.Mask2FormerConfig(
        backbone_config=swin(out_indices=[1, 2, 3, 4]),
        **dict.fromkeys(("feature_size", "mask_feature_size", "hidden_dim"), 32),
        **dict.fromkeys(("dim_feedforward", "encoder_feedforward_dim", "num_queries"), 8),
        encoder_layers=1,
        decoder_layers=3,
    )
    model = hf.Mask2FormerForUniversalSegmentation(config)
    return forward(model, 3, 64, 64, output_auxiliary_logits=True)


@case()
def an_encoder_decoder_with_its_cache():
    config = hf.T5Config(vocab_size=20, d_model=8, d_kv=4, d_ff=8, num_layers=2, num_heads=2)
    model = hf.T5Model(config).eval()
    return lambda ids: model(token_ids(ids), decoder_input_ids=torch.tensor(ids)[:, None])


@case()
def greedy_generation():
    return generation(output_hidden_states=True)


@case(refused_at="scores")
def beam_search():
    return generation(num_beams=2)
