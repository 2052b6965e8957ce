"""timm's plain ResNets are loaded as the ResNet of `transformers`, which needs no torchvision."""

import re
from typing import Any

import transformers

from npu_assets.encoders.tasks import TIMM_RESNETS

_WIDTHS = {"basic": [64, 128, 256, 512], "bottleneck": [256, 512, 1024, 2048]}
_PARTS = {
    **dict.fromkeys(("conv", "downsample.0"), "convolution"),
    **dict.fromkeys(("bn", "downsample.1"), "normalization"),
}
_STEM = re.compile(r"(conv|bn)1\.(\w+)")
_BLOCK = re.compile(r"layer(\d)\.(\d+)\.(?:(conv|bn)(\d)|(downsample\.\d))\.(\w+)")
_RESAMPLING = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3}


def make_config(network: str, **settings: Any) -> Any:
    """Return the `ResNetConfig` of one of timm's networks."""
    layer_type, depths = TIMM_RESNETS[network]
    return transformers.ResNetConfig(
        layer_type=layer_type, depths=list(depths), hidden_sizes=_WIDTHS[layer_type], **settings
    )


def rename_tensor(name: str) -> str:
    """Return the name that `ResNetModel` has for a tensor of timm's. Any other keeps its name."""
    if stem := _STEM.fullmatch(name):
        return f"embedder.embedder.{_PARTS[stem[1]]}.{stem[2]}"
    if block := _BLOCK.fullmatch(name):
        stage, index, part, number, shortcut, tensor = block.groups()
        place = "shortcut" if shortcut else f"layer.{int(number) - 1}"
        layer = f"encoder.stages.{int(stage) - 1}.layers.{index}"
        return f"{layer}.{place}.{_PARTS[part or shortcut]}.{tensor}"
    return name


def rename_in_classifier(name: str) -> str:
    """Return the name that `ResNetForImageClassification` has for a tensor of timm's."""
    if name.startswith("fc."):
        return name.replace("fc.", "classifier.1.")
    return f"resnet.{rename_tensor(name)}"


def rename_in_detector(name: str) -> str:
    """Rename a detector's tensor if it belongs to the backbone."""
    inside = re.fullmatch(r"(.*backbone\.(?:conv_encoder\.)?model\.)(.*)", name)
    return inside[1] + rename_tensor(inside[2]) if inside else name


def make_processor(settings: dict[str, Any]) -> Any:
    """Return an image processor that does what timm's `pretrained_cfg` says."""
    _, height, width = settings["input_size"]
    return transformers.BitImageProcessorPil(
        size={"shortest_edge": int(min(height, width) / settings.get("crop_pct", 0.875))},
        crop_size={"height": height, "width": width},
        resample=_RESAMPLING[settings.get("interpolation", "bicubic")],
        image_mean=settings["mean"],
        image_std=settings["std"],
    )
