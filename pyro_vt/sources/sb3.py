"""Sources from Stable-Baselines3's archives, read without that package."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces as gs
from torch import Tensor

from pyro_vt.core.source import Network, Source, named_files
from pyro_vt.core.spaces import Array, Spaces, entries
from pyro_vt.core.storage import INCONSISTENT, PathLike
from pyro_vt.models import ACTIVATIONS, MLP, Bounded, ConvNet, Ensemble, Features, Image, Standardised
from pyro_vt.sources.archives import Archive, members, statistics_for

BY_HAND = (
    "Load it with Stable-Baselines3, and pass a DQN's model.q_net to Sources.from_modules, or "
    "lambda obs: model.predict(obs, deterministic=True)[0] to Sources.from_policies"
)

_UNCHANGED = np.array([[0.0], [1.0], [np.inf]])
"""The centre, scale and bound that leave an input as it is."""

_EXTRACTORS = (
    r"<class 'stable_baselines3\.common\.torch_layers\.(FlattenExtractor|NatureCNN|CombinedExtractor)'>"
)


@dataclass(frozen=True)
class Chain:
    """Where one network lies in ``policy.pth``.

    Attributes:
        extractors: Names that its feature extractor may have, the most specific first.
        layers: The modules that hold its linear layers, in order. An activation lies between any two layers.
    """

    extractors: tuple[str, ...]
    layers: tuple[str, ...]


@dataclass(frozen=True)
class Structure:
    """The networks of one kind of policy, and the defaults of its ``policy_kwargs``."""

    q: Chain | None = None
    policy: Chain | None = None
    value: Chain | None = None
    critics: bool = False
    activation: str = "ReLU"
    squash_output: bool = False


_LOGITS_OR_MEAN = Chain(
    ("pi_features_extractor", "features_extractor"),
    ("mlp_extractor.shared_net", "mlp_extractor.policy_net", "action_net"),
)
_STATE_VALUE = Chain(
    ("vf_features_extractor", "features_extractor"),
    ("mlp_extractor.shared_net", "mlp_extractor.value_net", "value_net"),
)
_ON_POLICY = Structure(policy=_LOGITS_OR_MEAN, value=_STATE_VALUE, activation="Tanh")
_OFF_POLICY = Structure(
    policy=Chain(("actor.features_extractor",), ("actor.latent_pi", "actor.mu")),
    critics=True,
    squash_output=True,
)

STRUCTURES = {
    "stable_baselines3.dqn.policies": Structure(q=Chain(("q_net.features_extractor",), ("q_net.q_net",))),
    "sb3_contrib.qrdqn.policies": Structure(
        q=Chain(("quantile_net.features_extractor",), ("quantile_net.quantile_net",))
    ),
    "stable_baselines3.common.policies": _ON_POLICY,  # PPO, A2C and TRPO.
    "sb3_contrib.common.maskable.policies": _ON_POLICY,
    "stable_baselines3.sac.policies": _OFF_POLICY,
    "sb3_contrib.tqc.policies": _OFF_POLICY,
    "stable_baselines3.td3.policies": _OFF_POLICY,  # And DDPG.
    "sb3_contrib.ars.policies": Structure(policy=_LOGITS_OR_MEAN, squash_output=True),
}
"""By the module that defines the policy's class."""


def from_sb3(
    paths: PathLike | Iterable[PathLike],
    env: gym.Env[Any, Any] | Spaces | None = None,
    *,
    names: Sequence[str] | None = None,
    normalisation: Any = None,
) -> tuple[list[Source], Spaces]:
    """Read archives of DQN, QR-DQN, PPO, MaskablePPO, A2C, TRPO, SAC, TQC, TD3, DDPG and ARS.

    The activation must be ReLU, LeakyReLU, ELU, GELU, SiLU, Tanh or Sigmoid. An archive is refused if a
    member has over 512 MiB, or over 16 MiB and is compressed more than 100-fold. Weights go through Torch's
    ``weights_only`` loader, and other pickles are read with inert stand-ins for their classes.

    Args:
        paths: One or more files from ``model.save``; the ``.zip`` may be left off. A folder, or a pattern
            such as ``agents/*.zip``, stands for its archives in alphabetical order.
        env: An environment with their spaces, or those spaces. Only images need it.
        names: A name for each. By default the file's, with as many of its folders as tell them apart.
        normalisation: For models trained under ``VecNormalize``: that wrapper, its file, or a mapping with
            its ``mean`` and ``var`` (and ``clip``, ``epsilon``, ``return_var``). By default, the file beside
            the archive. False declares that there was none. One value serves all; a list has one each.
    """
    files, names = named_files(paths, names, ".zip", "Stable-Baselines3 archive", "model.save")
    each = normalisation if isinstance(normalisation, list | tuple) else [normalisation] * len(files)
    if len(each) != len(files):
        raise ValueError(
            f"normalisation needs an entry for each of {', '.join(names)}, but has {len(each)}. "
            "Give False for an archive that was trained without."
        )
    wanted, sets = None if env is None else Spaces.of(env), []
    for file, name, statistics in zip(files, names, each, strict=True):
        try:
            reader = _Reader(Archive(file), wanted, statistics)
            sets.append((reader.source(name), reader.spaces))
        except ValueError as error:
            raise ValueError(f"Cannot use {file} as a source: {str(error).rstrip('.')}.") from None
        except INCONSISTENT as error:
            raise ValueError(
                f"Cannot use {file} as a source: it is not laid out as model.save writes ({error!r})."
            ) from error
    for source, spaces in sets:
        sets[0][1].require_match(spaces, f"source {source.name!r}")
    return [source for source, _ in sets], sets[0][1]


def is_image(space: gym.Space[Any]) -> bool:
    """Say whether Stable-Baselines3 takes a space for an image, whose pixels it divides by 255."""
    if not isinstance(space, gs.Box) or len(space.shape) != 3 or space.dtype != np.uint8:
        return False
    return bool((space.low == 0).all() and (space.high == 255).all())


def arrangement(ours: gym.Space[Any], theirs: gym.Space[Any]) -> Array | None:
    """Find how Stable-Baselines3 rearranges an environment's Box into the one that its networks take.

    It joins stacked frames along their channels, and moves an image's channels to the front.

    Returns:
        The position in `ours`, flattened, of each entry of `theirs`, in its shape. None if it does not fit.
    """
    if not isinstance(ours, gs.Box) or not isinstance(theirs, gs.Box):
        return None
    positions = np.arange(ours.low.size).reshape(ours.shape)
    forms = [positions]
    if positions.ndim == len(theirs.shape) + 1 > 1:
        forms = [np.concatenate(list(positions), axis) for axis in (-1, 0)]
    if is_image(theirs):
        forms += [form.transpose(2, 0, 1) for form in forms if form.ndim == 3]
    return next((form for form in forms if form.shape == theirs.shape), None)


class _Reader:
    """Turns one archive's networks into ours, which take raw observations and give values of raw rewards."""

    def __init__(self, archive: Archive, wanted: Spaces | None, statistics: Any) -> None:
        self.archive, self.options = archive, archive.data["policy_kwargs"]
        self.structure = _structure(archive)
        self.activation = _activation(self.options.get("activation_fn"), self.structure.activation)
        self.stored = Spaces(archive.space("observation_space"), archive.space("action_space"))
        self.parts = members(self.stored.observation_space)
        if wanted is None and any(map(is_image, self.parts.values())):
            raise ValueError(
                "it takes images, and does not record whether the environment puts their channels first "
                "or last. Pass the environment: Sources.from_sb3(paths, env)"
            )
        self.spaces = wanted or self.stored
        self.own = members(self.spaces.observation_space)
        self.orders = {key: arrangement(self.own.get(key, x), x) for key, x in self.parts.items()}
        fitted = {
            key: x if self.orders[key] is None else self.own.get(key, x) for key, x in self.parts.items()
        }
        observed = fitted[None] if None in fitted else gs.Dict(list(fitted.items()))  # type: ignore[arg-type]
        self.spaces.require_match(Spaces(observed, self.stored.action_space), "the archive")
        self.arrays = archive.weights()
        self.statistics = statistics_for(archive, self.stored.observation_space, statistics)

    def source(self, name: str) -> Source:
        structure, scale, actions = self.structure, self.statistics.reward_scale, self.spaces.actions
        found: dict[str, Any] = {}
        if structure.q:
            q = self._network(structure.q, actions, scale)
            found.update(q=q.q, weights=q.weights)
        if structure.policy:
            found["policy"] = self._bounded(self._network(structure.policy, actions, None))
        if structure.value:
            found["value"] = self._network(structure.value, 1, scale)
        if structure.critics:
            twins = sorted({x[0] for key in self.arrays if (x := re.match(r"critic\.qf\d+", key))})
            each = [self._network(Chain(("critic.features_extractor",), (x,)), 1, scale, True) for x in twins]
            mean = Ensemble(tuple(critic.q for critic in each), "mean")
            found["critic"] = Network(mean, torch.cat([critic.weights for critic in each]))
        seed, gamma = (np.asarray(self.archive.attribute(key)).item() for key in ("seed", "gamma"))
        origin = None if seed is None else f"Stable-Baselines3 seed {seed}"  # It fixes the initial weights.
        return Source(name, origin=origin, gamma=gamma, **found)

    def _bounded(self, policy: Network) -> Network:
        """Keep a policy's outputs within a Box of actions, as its own ``predict`` does."""
        if not isinstance(box := self.stored.action_space, gs.Box):
            return policy
        squash = self.structure.squash_output
        if self.structure.policy is _LOGITS_OR_MEAN and squash:
            squash = self.archive.attribute("policy_class").__name__ != "ARSLinearPolicy"
        clipped = self.structure.critics and self.archive.data.get("use_sde")
        clip = float(self.options.get("clip_mean", 2.0)) if clipped else 0.0
        low, high = (tuple(end.ravel().tolist()) for end in (box.low, box.high))
        squash = bool(self.options.get("squash_output", squash))
        return Network(Bounded(policy.q, low, high, squash, clip if clip > 0 else None), policy.weights)

    def _network(
        self, chain: Chain, outputs: int, scale: float | None, takes_action: bool = False
    ) -> Network:
        """Read one network. With a `scale` it gives values, which are the means of any quantiles."""
        images, convolutions, columns, affine = self._inputs(chain, takes_action)
        layers = [
            x.float()
            for module in chain.layers
            for key, x in self.arrays.items()
            if re.fullmatch(rf"{re.escape(module)}(\.\d+)?\.(weight|bias)", key)
        ]
        matrices = [x for x in layers if x.dim() == 2]
        bias, hidden = len(layers) > len(matrices), tuple(len(matrix) for matrix in matrices[:-1])
        quantiles = len(matrices[-1]) // outputs if matrices and scale is not None else 1
        head = MLP(Features(len(columns)), hidden, quantiles * outputs, self.activation, bias)
        if [x.shape for x in (*convolutions, *layers)] != list(ConvNet(images, head).blocks.values()):
            raise ValueError(f"its layers are not those of a standard policy for {self.stored}. {BY_HAND}")
        layers[0] = torch.nn.functional.pad(layers[0], (0, 1))[:, columns]
        for last in range(-1 - bias, 0):
            layers[last] = layers[last].unflatten(0, (quantiles, outputs)).mean(0) * (scale or 1.0)
        head, features = replace(head, actions=outputs), _standardiser(affine)
        q = ConvNet(images, head, features) if images else replace(head, features=features or head.features)
        return Network(q, torch.cat([x.flatten().float() for x in (*convolutions, *layers)]))

    def _inputs(
        self, chain: Chain, takes_action: bool
    ) -> tuple[tuple[Image, ...], list[Tensor], Array, Array]:
        """Follow each part of an observation to a network's first linear layer.

        Returns:
            The images that go through convolutions, and those layers' arrays; the first linear layer's
            column for each of our inputs to it, or -1 for none; and the centre, scale and bound
            ``(3, inputs)`` of the encoded observation, and of the action after it.
        """
        images, columns = [], [np.zeros(0, int)]
        convolutions, affines = list[Tensor](), list[Array]()
        for key, part in self.parts.items():
            start, size, order = sum(x.shape[1] for x in affines), gs.flatdim(part), self.orders[key]
            back = np.arange(size) if order is None else order.ravel().argsort()
            affine = self.statistics.affine(self.stored.observation_space, key)
            affine = np.tile(_UNCHANGED, size) if affine is None else affine[:, back]
            divisor = 255.0 if is_image(part) and self.options.get("normalize_images", True) else 1.0
            if (arrays := self._convolutions(chain, key)) and order is not None:
                channels, height, width = order.shape
                last, shape = bool((back != np.arange(size)).any()), self.own[key].shape or ()
                frames = shape[0] if last and len(shape) == 4 else 1
                images.append(Image(start, channels, height, width, last, divisor, len(arrays[-1]), frames))
                convolutions, own = convolutions + arrays, np.arange(len(arrays[-1]))
            else:
                affine[1] *= divisor
                own = back if order is not None else _category_columns(part)
            columns.append(np.where(own < 0, -1, own + sum(map(len, columns))))
            affines.append(affine)
        if takes_action:  # Critics take it scaled to [-1, 1].
            low, high, _ = entries(self.stored.action_space)
            columns.append(np.arange(len(low)) + sum(map(len, columns)))
            affines.append(
                np.stack([(low + high) / 2, np.where(high > low, high - low, 2) / 2, low + np.inf])
            )
        return tuple(images), convolutions, np.concatenate(columns), np.hstack(affines)

    def _convolutions(self, chain: Chain, key: str | None) -> list[Tensor]:
        for extractor in chain.extractors:
            prefix = re.escape(extractor if key is None else f"{extractor}.extractors.{key}")
            if found := [
                x for name, x in self.arrays.items() if re.match(rf"{prefix}\.(cnn|linear)\.", name)
            ]:
                return found
        return []


def _structure(archive: Archive) -> Structure:
    home = archive.data["policy_class"].get("__module__", "an unknown module")
    extractor = archive.data["policy_kwargs"].get("features_extractor_class")
    if home == "sb3_contrib.common.recurrent.policies":
        raise ValueError(
            "its policy is recurrent, and such networks are not read. Load it with sb3_contrib, and give "
            "Sources.from_policies an object that calls model.predict and clears its state in reset()"
        )
    if home not in STRUCTURES:
        raise ValueError(
            f"its policy, from {home}, is your own code or of an algorithm that is not read. {BY_HAND}"
        )
    if extractor and not re.fullmatch(_EXTRACTORS, extractor):
        raise ValueError(f"its feature extractor {extractor} is your own code, which is never run. {BY_HAND}")
    return STRUCTURES[home]


def _activation(text: str | None, default: str) -> str:
    name = (text or default).removeprefix("<class 'torch.nn.modules.activation.").removesuffix("'>").lower()
    known: Mapping[str, str] = {name.replace("_", ""): name for name in ACTIVATIONS}
    if name not in known:
        raise ValueError(f"its activation {text} is not among {', '.join(ACTIVATIONS)}. {BY_HAND}")
    return known[name]


def _category_columns(space: gym.Space[Any]) -> Array:
    """Place our one-hot inputs among Stable-Baselines3's, which count from zero whatever the ``start``."""
    low, high, categorical = entries(space)
    if not categorical.any():
        return np.arange(len(low))
    columns: list[int] = []
    for first, last in zip(low.astype(int), high.astype(int), strict=True):
        done = len(columns)
        columns += [done + x if 0 <= x <= last - first else -1 for x in range(first, last + 1)]
    return np.array(columns)


def _standardiser(affine: Array) -> Standardised | None:
    if (affine == _UNCHANGED).all():
        return None
    centre, scale, bound = map(tuple, affine.tolist())
    clip = bound if len(set(bound)) > 1 else bound[0]
    return Standardised(len(centre), centre, scale, None if clip == np.inf else clip)
