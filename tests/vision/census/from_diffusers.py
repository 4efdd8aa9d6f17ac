"""Outputs of diffusers' models and schedulers."""

import diffusers
import torch

from tests.vision.census.cases import case, forward, noises
from transferable import Keep

SMALL = {"block_out_channels": (8, 8), "norm_num_groups": 4, "layers_per_block": 1}


@case()
def an_image_posterior():
    model = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 2,
        up_block_types=["UpDecoderBlock2D"] * 2,
        **SMALL,
    )
    return lambda ids: model.encode(noises(ids, 3, 8, 8))


@case()
def an_audio_posterior():
    model = diffusers.AutoencoderOobleck(
        8, [2], channel_multiples=[1], decoder_channels=4, decoder_input_channels=4
    )
    return lambda ids: model.encode(noises(ids, 2, 16))


@case()
def a_controlnet():
    model = diffusers.ControlNetModel(
        down_block_types=["DownBlock2D"] * 2,
        cross_attention_dim=8,
        attention_head_dim=2,
        conditioning_embedding_out_channels=(4, 4),
        **SMALL,
    )
    trained(model)
    return lambda ids: model(noises(ids, 4, 8, 8), 1, noises(ids, 2, 8), noises(ids, 3, 16, 16))


@case()
def a_controlnet_of_transformer_blocks():
    widths = ("joint_attention_dim", "caption_projection_dim", "pooled_projection_dim")
    model = diffusers.SD3ControlNetModel(
        sample_size=8,
        in_channels=4,
        num_layers=2,
        attention_head_dim=4,
        num_attention_heads=2,
        **dict.fromkeys(widths, 8),
    )
    trained(model)

    def build(ids):
        latents, steps = noises(ids, 4, 8, 8), torch.tensor(ids)
        return model(latents, latents, 1.0, noises(ids, 2, 8), noises(ids, 8), steps)

    return build


@case(keep=Keep.FIELDS)
def an_adapters_feature_maps():
    model = diffusers.T2IAdapter(channels=[4, 4], num_res_blocks=1, downscale_factor=2)
    return forward(model, 3, 8, 8)


@case()
def a_schedulers_step():
    scheduler = diffusers.DDIMScheduler()
    scheduler.set_timesteps(4)
    return lambda ids: scheduler.step(noises(ids, 3, 4, 4), 500, noises(ids, 3, 4, 4))


def trained(controlnet):
    """A new ControlNet gives only zeros, in which a misplaced row would not show."""
    for weight in controlnet.parameters():
        torch.nn.init.normal_(weight, std=0.2)
