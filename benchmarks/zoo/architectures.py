"""Small architectures of timm, torchvision and transformers, and some that those lack. Each gives a module and its inputs."""

from functools import partial

import timm
import torch
import torchvision
import transformers
from torch import nn


def image(size=64):
    return {"image": torch.randn(1, 3, size, size)}


def tokens():
    return {
        "input_ids": torch.randint(3, 200, (1, 24)),
        "attention_mask": (torch.arange(24) < 19)[None].long(),
    }


def from_timm(name, size=64, **config):
    return timm.create_model(name, num_classes=10, **config), image(size)


def from_torchvision(name, size=64, **config):
    return torchvision.models.get_model(name, weights=None, num_classes=10, **config), image(size)


class FirstResult(nn.Module):
    def __init__(self, inner, names):
        super().__init__()
        self.inner, self.names = inner, names

    def forward(self, *inputs):
        found = self.inner(**dict(zip(self.names, inputs, strict=True)))
        return next(iter(found.values()))


def from_transformers(kind, inputs=tokens, part=lambda model: model, **config):
    config = transformers.AutoConfig.for_model(kind, **config)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    feed = inputs()
    return FirstResult(part(model), list(feed)), feed


def segmenter(name):
    model = torchvision.models.get_model(name, weights=None, weights_backbone=None, num_classes=5)
    return FirstResult(model, ["input"]), image(96)


class Recurrent(nn.Module):
    def __init__(self, cell, **config):
        super().__init__()
        self.cell = cell(40, 48, batch_first=True, **config)
        self.head = nn.Linear(48 * (1 + self.cell.bidirectional), 12)

    def forward(self, frames):
        return self.head(self.cell(frames)[0]).log_softmax(-1)


def recurrent(cell, batch=1, **config):
    return Recurrent(cell, **config), {"frames": torch.randn(batch, 12, 40)}


class UNet(nn.Module):
    def __init__(self, up, norm, activation):
        super().__init__()

        def block(wide, narrow):
            return nn.Sequential(nn.Conv2d(wide, narrow, 3, padding=1), norm(narrow), activation())

        self.down, self.middle, self.last = block(3, 16), block(16, 32), block(48, 16)
        self.up, self.head = up, nn.Conv2d(16, 2, 1)

    def forward(self, x):
        skip = self.down(x)
        deep = self.up(self.middle(nn.functional.max_pool2d(skip, 2)))
        return self.head(self.last(torch.cat([skip, deep], 1))).softmax(1)


def unet(up, norm=nn.BatchNorm2d, activation=nn.ReLU):
    return UNet(up(), norm, activation), image(48)


def stylizer():
    def block(wide, narrow, stride):
        norm = nn.InstanceNorm2d(narrow, affine=True)
        return [nn.ReflectionPad2d(1), nn.Conv2d(wide, narrow, 3, stride), norm, nn.ReLU()]

    up = [nn.ConvTranspose2d(32, 16, 3, 2, 1, output_padding=1), nn.ELU(), nn.ReplicationPad2d(1)]
    return nn.Sequential(*block(3, 16, 1), *block(16, 32, 2), *up, nn.Conv2d(16, 3, 3), nn.Tanh()), image(48)


def upscaler(factor):
    head = [nn.Conv2d(3, 24, 5, padding=2), nn.PReLU(24), nn.Conv2d(24, 8 * factor**2, 3, padding=1)]
    return nn.Sequential(
        *head, nn.PixelShuffle(factor), nn.LeakyReLU(0.2), nn.Conv2d(8, 3, 3, padding=1)
    ), image(32)


def generator():
    def block(wide, narrow):
        return [nn.ConvTranspose2d(wide, narrow, 4, 2, 1, bias=False), nn.BatchNorm2d(narrow), nn.ReLU()]

    layers = [
        nn.ConvTranspose2d(32, 64, 4),
        *block(64, 32),
        *block(32, 16),
        nn.Conv2d(16, 3, 1),
        nn.Sigmoid(),
    ]
    return nn.Sequential(*layers), {"noise": torch.randn(1, 32, 1, 1)}


def vocoder():
    dilated = [nn.Conv1d(32, 32, 3, padding=3, dilation=3), nn.GLU(1), nn.AvgPool1d(3, 1, 1), nn.Softplus()]
    layers = [
        nn.Conv1d(20, 64, 7, padding=3),
        nn.LeakyReLU(0.1),
        nn.ConvTranspose1d(64, 32, 8, 4, 2),
        *dilated,
    ]
    return nn.Sequential(*layers, nn.Conv1d(16, 1, 7, padding=3), nn.Tanh()), {"mel": torch.randn(1, 20, 32)}


def video():
    layers = [nn.Conv3d(3, 16, 3, (1, 2, 2), 1), nn.BatchNorm3d(16), nn.ReLU(), nn.MaxPool3d(2)]
    head = [
        nn.Conv3d(16, 24, (3, 1, 1), padding=(1, 0, 0)),
        nn.AdaptiveAvgPool3d(1),
        nn.Flatten(),
        nn.Linear(24, 10),
    ]
    return nn.Sequential(*layers, *head), {"clip": torch.randn(1, 3, 8, 32, 32)}


def own_encoder():
    layer = nn.TransformerEncoderLayer(64, 4, 128, activation="gelu", batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), {"x": torch.randn(1, 20, 64)}


def pixels(size=64):
    return lambda: {"pixel_values": torch.randn(1, 3, size, size)}


SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
TEXT = SMALL | {"vocab_size": 200}
DECODER = TEXT | {"num_key_value_heads": 2, "use_cache": False, "pad_token_id": 0}
STAGES = {"depths": (1, 1, 1, 1)}
POOLING = {"dims": (32, 64, 96, 128), "norm_layers": timm.layers.GroupNorm1, "mlp_act": nn.GELU}

# In this order, so that each third has some of every kind.
ARCHITECTURES = {
    "resnet18": partial(from_torchvision, "resnet18"),
    "mobilenet_v3": partial(from_torchvision, "mobilenet_v3_small"),
    "mobilenet_v2": partial(from_torchvision, "mobilenet_v2", width_mult=0.5),
    "squeezenet": partial(from_torchvision, "squeezenet1_1", 96),
    "shufflenet": partial(from_torchvision, "shufflenet_v2_x0_5"),
    "googlenet": partial(from_torchvision, "googlenet", aux_logits=False, init_weights=False),
    "regnet_y": partial(from_torchvision, "regnet_y_400mf"),
    "lraspp": partial(segmenter, "lraspp_mobilenet_v3_large"),
    "mnasnet": partial(from_torchvision, "mnasnet0_5"),
    "densenet": partial(from_timm, "densenet121", block_config=(2, 2, 2, 2), growth_rate=16),
    "tf_efficientnet": partial(from_timm, "tf_efficientnet_lite0"),
    "ghostnet": partial(from_timm, "ghostnet_050"),
    "convnext": partial(from_timm, "convnext_atto", **STAGES),
    "poolformer": lambda: (timm.models.MetaFormer(**POOLING, **STAGES, num_classes=10), image()),
    "convnext_v2": partial(from_timm, "convnextv2_atto", **STAGES),
    "vit": partial(from_timm, "vit_tiny_patch16_224", img_size=64, depth=2),
    "swin": partial(
        from_timm, "swin_tiny_patch4_window7_224", 56, img_size=56, depths=(2, 2), num_heads=(3, 6)
    ),
    "mixer": lambda: (timm.models.MlpMixer(10, img_size=64, num_blocks=2, embed_dim=96), image()),
    "mobilevit": partial(from_timm, "mobilevit_xxs", 128),
    "eca_resnet": partial(from_timm, "ecaresnet26t", layers=(1, 1, 1, 1), channels=(16, 32, 48, 64)),
    "pvt_v2": partial(from_timm, "pvt_v2_b0", **STAGES),
    "bert": partial(from_transformers, "bert", **TEXT),
    "gpt2": partial(from_transformers, "gpt2", **TEXT, use_cache=False),
    "roberta": partial(from_transformers, "roberta", **TEXT),
    "llama": partial(from_transformers, "llama", **DECODER),
    "t5_encoder": partial(
        from_transformers,
        "t5",
        part=lambda model: model.encoder,
        vocab_size=200,
        d_model=64,
        d_ff=128,
        num_layers=2,
    ),
    "qwen2": partial(from_transformers, "qwen2", **DECODER),
    "wav2vec2": partial(
        from_transformers,
        "wav2vec2",
        lambda: {"input_values": torch.randn(1, 4000)},
        conv_dim=[32] * 7,
        **SMALL,
    ),
    "clip_vision": partial(
        from_transformers, "clip_vision_model", pixels(), image_size=64, patch_size=16, **SMALL
    ),
    "segformer": partial(from_transformers, "segformer", pixels(), **STAGES),
    "lstm": partial(recurrent, nn.LSTM, num_layers=2),
    "gru": partial(recurrent, nn.GRU, 2, bidirectional=True),
    "small_gru": partial(recurrent, nn.GRU),
    "bilstm": partial(recurrent, nn.LSTM, 3, bidirectional=True),
    "unet_nearest": partial(unet, partial(nn.Upsample, scale_factor=2), partial(nn.GroupNorm, 4), nn.SiLU),
    "unet_transposed": partial(unet, partial(nn.ConvTranspose2d, 32, 32, 2, 2)),
    "unet_corners": partial(unet, partial(nn.UpsamplingBilinear2d, scale_factor=2), activation=nn.Mish),
    "stylizer": stylizer,
    "upscaler_3": partial(upscaler, 3),
    "upscaler_2": partial(upscaler, 2),
    "vocoder": vocoder,
    "generator": generator,
    "video": video,
    "torch_encoder": own_encoder,
    "forward_gru": partial(recurrent, nn.GRU, num_layers=2),
}
