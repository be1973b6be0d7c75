"""An archive's Q-network, as one of our architectures."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces as gs
from torch import Tensor

from pyro_vt.core.spaces import Spaces
from pyro_vt.models import ACTIVATIONS, MLP, ConvNet, Features, Image
from pyro_vt.sources.sb3.archive import LARGEST_MEMBER, Archive
from pyro_vt.sources.sb3.spaces import is_image, read_space, top_parts

BY_HAND = "Load it with Stable-Baselines3, and pass model.q_net to Sources.from_modules"

_EXTRACTORS = (
    r"<class 'stable_baselines3\.common\.torch_layers\.(FlattenExtractor|NatureCNN|CombinedExtractor)'>"
)
_ACTIVATIONS = {name.replace("_", ""): name for name in ACTIVATIONS}


def read_network(archive: Archive, wanted: Spaces | None) -> tuple[MLP | ConvNet, Tensor, Spaces]:
    """Return the architecture, the weights, and the spaces: `wanted` if given and matching."""
    arrays = _q_network(archive)
    options = archive.data["policy_kwargs"]
    spaces = Spaces(*(read_space(archive.data[f"{name}_space"]) for name in ("observation", "action")))
    images = _images(arrays, spaces, wanted, options.get("normalize_images", True))
    if wanted is not None:
        wanted.require_match(_transposed(spaces, images), "the archive")
    head = [array for name, array in arrays.items() if re.fullmatch(r"q_net\.\d+\.weight", name)]
    inputs = spaces.inputs + sum(image.features - (image.stop - image.start) for image in images)
    mlp = MLP(
        Features(inputs), tuple(len(matrix) for matrix in head[:-1]), spaces.actions, _activation(options)
    )
    q = ConvNet(tuple(images), mlp) if images else mlp
    if [tuple(array.shape) for array in arrays.values()] != list(q.blocks.values()):
        raise ValueError(f"its layers are not those of a standard DQN for {spaces}. {BY_HAND}")
    if 4 * q.size > LARGEST_MEMBER:
        raise ValueError(f"its weights would take more than {LARGEST_MEMBER:,} bytes")
    return q, torch.cat([array.flatten().float() for array in arrays.values()]), wanted or spaces


def _q_network(archive: Archive) -> dict[str, Tensor]:
    """Return the online network's arrays in the order of their use, without the target network's."""
    policy = archive.tensors("policy.pth")
    arrays = {name.removeprefix("q_net."): x for name, x in policy.items() if name.startswith("q_net.")}
    home = archive.data["policy_class"].get("__module__", "an unknown module")
    if not arrays:
        raise ValueError(
            f"it is not a DQN: its policy, from {home}, has no Q-network. Train a DQN on that task, with "
            "Stable-Baselines3 or Sources.train, or pass a module that gives action values to "
            "Sources.from_modules"
        )
    extractor = archive.data["policy_kwargs"].get("features_extractor_class")
    if home != "stable_baselines3.dqn.policies" or (extractor and not re.fullmatch(_EXTRACTORS, extractor)):
        raise ValueError(f"its policy or feature extractor is your own code, which is never run. {BY_HAND}")
    return arrays


def _activation(options: Mapping[str, Any]) -> str:
    text = options.get("activation_fn", "<class 'torch.nn.modules.activation.ReLU'>")
    name = text.removeprefix("<class 'torch.nn.modules.activation.").removesuffix("'>").lower()
    if name not in _ACTIVATIONS:
        raise ValueError(f"its activation {text} is not among {', '.join(ACTIVATIONS)}. {BY_HAND}")
    return _ACTIVATIONS[name]


def _images(arrays: Mapping[str, Tensor], spaces: Spaces, wanted: Spaces | None, scaled: bool) -> list[Image]:
    """Find the parts of the observation that go through convolutions."""
    images, start = [], 0
    for key, part in top_parts(spaces).items():
        bias = arrays.get(f"features_extractor.{key and f'extractors.{key}.'}linear.0.bias")
        if bias is None and is_image(part):
            raise ValueError(f"it flattens an image. {BY_HAND}")
        if bias is not None:
            if wanted is None and is_image(part):
                raise ValueError(
                    "it takes images, and does not record whether the environment puts their channels first "
                    "or last. Pass the environment: Sources.from_sb3(paths, env)"
                )
            channels, height, width = part.shape or ()
            last = wanted is not None and top_parts(wanted).get(key, part).shape != part.shape
            divisor = 255.0 if scaled and is_image(part) else 1.0
            images.append(Image(start, channels, height, width, last, divisor, len(bias)))
        start += gs.flatdim(part)
    return images


def _transposed(spaces: Spaces, images: list[Image]) -> Spaces:
    """Undo the transposition of images that Stable-Baselines3 applies before it stores the spaces."""
    parts, start = top_parts(spaces), 0
    for key, part in parts.items():
        for image in images:
            if image.start == start and image.channels_last:
                parts[key] = gs.Box(0, 255, (image.height, image.width, image.channels), np.uint8)
        start += gs.flatdim(part)
    return Spaces(parts.get("") or gs.Dict(list(parts.items())), spaces.action_space)
