"""Checkpoints: transformers' folders of any age, and the 2018 release. Each tensor is checked by name."""

import dataclasses
import json
import math
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor

from gpt1.io import atomic
from gpt1.io.hub import ModelFiles
from gpt1.io.tensor_files import read_json, read_tensors, write_tensors
from gpt1.messages import gist, name_some
from gpt1.model.config import Config

FORMAT = 1
TABLE, POSITIONS, HEAD = "transformer.tokens_embed.weight", "transformer.positions_embed.weight", "lm_head.weight"

_RELEASE = "params_shapes.json"
# The file that marks each format, best first.
_FORMATS = [weights + index for weights in ("model.safetensors", "pytorch_model.bin") for index in ("", ".index.json")]
_HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only", "subfolder")
_NOT_IN_THE_TENSORS = ("n_head", "afn", "layer_norm_epsilon")  # settings that change the model's outputs
_RESPELLINGS = (
    (r"^(module\.)+|_orig_mod\.", ""),  # saved through DistributedDataParallel or torch.compile
    (r"^(?=h\.|tokens_embed\.|positions_embed\.|position_ids)", "transformer."),
    (r"^lm_head\.decoder\.", "lm_head."),
    (r"\.(w|g|gamma)$", ".weight"),
    (r"\.(b|beta)$", ".bias"),
)
# Constant buffers, and the task heads of transformers' other classes.
_UNUSED = re.compile(r"transformer\.(h\.\d+\.attn\.bias|position_ids)|(score|multiple_choice_head)\..*")


def load(folder_or_hub_name: str | os.PathLike[str], **options: Any) -> tuple[Config, dict[str, Tensor]]:
    """The config, and exactly the tensors that it calls for, as they were stored. The tied table appears once.

    `options` are those of `ModelFiles`, and fields of `Config` to replace.
    """
    files = ModelFiles(folder_or_hub_name, **{name: options.pop(name) for name in _HUB_OPTIONS if name in options})
    config_path = files.find("config.json")
    config = _read_config(config_path, options) if config_path else None  # a refusal comes before the long download
    path = files.require(*_FORMATS, _RELEASE)
    if path.name == _RELEASE:
        stored = _read_release(path, files)
    else:
        stored = _read_shards(path, files) if path.suffix == ".json" else read_tensors(path)
    state = _respelled(stored, str(path))
    config = config or _config_from_tensors(state, options, path)
    return config, _checked(state, config, str(path))


def save(folder: str | os.PathLike[str], config: Config, state: Mapping[str, Tensor]) -> None:
    """Write `config.json` and `model.safetensors` as transformers' `OpenAIGPTLMHeadModel` does."""
    if any(hasattr(tensor, "full_tensor") for tensor in state.values()):  # shards, which all ranks gather together
        state = {name: getattr(tensor, "full_tensor", tensor.detach)().cpu() for name, tensor in state.items()}
        if torch.distributed.get_rank():
            return
    # What could not be loaded must not replace a good checkpoint.
    tensors = _checked(_respelled(state, "the model"), config, "the model")
    settings = {
        "gpt1_format": FORMAT,
        "model_type": "openai-gpt",
        "architectures": ["OpenAIGPTLMHeadModel"],
        "dtype": str(tensors[TABLE].dtype).removeprefix("torch."),
        **dataclasses.asdict(config),
    }
    if config.afn == "gelu_exact":
        settings |= {"afn": "gelu", "gpt1_afn": config.afn}
        warnings.warn(
            "transformers has no exact GELU for GPT-1: it will run these weights on the tanh form", stacklevel=3
        )
    with atomic.write_folder(Path(folder).expanduser()) as staged:
        (staged / "config.json").write_text(json.dumps(settings, indent=2) + "\n")
        try:
            dense = {name: tensor.contiguous() for name, tensor in tensors.items()}
            write_tensors(staged / "model.safetensors", dense, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write the weights to {folder}: {error}") from error


def _shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """Every tensor of the model, in the order of the 2018 release."""
    width = config.n_embd
    block = {
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_1": (width,),
        "mlp.c_fc": (width, 4 * width),
        "mlp.c_proj": (4 * width, width),
        "ln_2": (width,),
    }
    shapes: dict[str, tuple[int, ...]] = {POSITIONS: (config.n_positions, width), TABLE: (config.vocab_size, width)}
    for layer in range(config.n_layer):
        for part, shape in block.items():
            shapes[f"transformer.h.{layer}.{part}.weight"] = shape
            shapes[f"transformer.h.{layer}.{part}.bias"] = shape[-1:]
    return shapes


def _respelled(stored: Mapping[str, Tensor], source: str) -> dict[str, Tensor]:
    state = {}
    for name, tensor in stored.items():
        for old, new in _RESPELLINGS:
            name = re.sub(old, new, name)
        if name in state:
            raise ValueError(f"{source} holds {name} under two spellings")
        if not _UNUSED.fullmatch(name):
            state[name] = tensor
    if (head := state.pop(HEAD, None)) is not None:
        table = state.setdefault(TABLE, head)  # the double-heads class stores the table only as the head
        if head.shape != table.shape or not (head.data_ptr() == table.data_ptr() or torch.equal(head, table)):
            raise ValueError(f"{source}: {HEAD} differs from {TABLE}; GPT-1 ties them")
    return state


def _checked(state: dict[str, Tensor], config: Config, source: str) -> dict[str, Tensor]:
    shapes = _shapes(config)
    if missing := [name for name in shapes if name not in state]:
        raise ValueError(f"{source} lacks {name_some(missing)}")
    if extra := [name for name in state if name not in shapes]:
        raise ValueError(f"{source} holds {name_some(extra)}, which the config has no place for")
    for name, shape in shapes.items():
        if state[name].shape != shape:
            raise ValueError(
                f"{source}: {name} has shape {list(state[name].shape)}; the config calls for {list(shape)}"
            )
        if not state[name].is_floating_point():
            raise ValueError(f"{source}: {name} has dtype {state[name].dtype}; it must be a floating-point type")
    return state


def _read_config(path: Path, overrides: dict[str, Any]) -> Config:
    stored = read_json(path, dict)
    if stored.get("model_type", "openai-gpt") != "openai-gpt":
        raise ValueError(
            f"{path} describes a {stored['model_type']!r} model, not GPT-1 ('openai-gpt'). For GPT-2 and the BERT "
            "family, load the model with transformers and pass it to gpt1.fuse"
        )
    version = stored.get("gpt1_format", FORMAT)
    if not isinstance(version, int | float):
        raise ValueError(f"{path}: gpt1_format is {version!r}; it must be a number")
    if version > FORMAT:
        raise ValueError(f"{path} has format {version}; this release reads up to {FORMAT}: upgrade gpt1")
    settings = {field.name: stored.get(field.name, field.default) for field in dataclasses.fields(Config)}
    settings["afn"] = stored.get("gpt1_afn", settings["afn"])
    if stored.get("n_special") and "model_type" not in stored:  # the oldest files count added tokens apart
        settings["vocab_size"] += stored["n_special"]
    try:
        return Config(**settings | overrides)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _read_shards(index: Path, files: ModelFiles) -> dict[str, Tensor]:
    weight_map = read_json(index, dict).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ValueError(f"{index} has no weight_map")
    shards = sorted({Path(str(shard)).name for shard in weight_map.values()})
    return {name: tensor for shard in shards for name, tensor in read_tensors(files.require(shard)).items()}


def _read_release(path: Path, files: ModelFiles) -> dict[str, Tensor]:
    """The ten `.npy` files are one flat array, cut without regard to where the tensors end."""
    shapes = read_json(path, list)
    layers, surplus = divmod(len(shapes) - 2, 12)
    if surplus or layers < 1:
        raise ValueError(f"{path} lists {len(shapes)} arrays; it must list 2, and 12 for each layer")
    parts = []
    for part in (files.require(f"params_{index}.npy") for index in range(10)):
        try:
            parts.append(np.load(part, allow_pickle=False).ravel())
        except (ValueError, EOFError) as error:
            raise ValueError(f"{part} is damaged or cut short: {gist(error)}") from error
    values, state = torch.from_numpy(np.concatenate(parts)), {}
    for name, shape in zip(_shapes(Config(n_layer=layers)), shapes, strict=True):
        if not isinstance(shape, list) or not all(isinstance(length, int) for length in shape):
            raise ValueError(f"{path} gives {name} the shape {shape!r}; it must be a list of integers")
        size = math.prod(shape)
        if len(values) < size:
            raise ValueError(f"{path.parent}: the .npy files are cut short in {name}")
        state[name], values = values[:size].view(shape[-2:]), values[size:]  # weights are stored as [1, in, out]
    if len(values):
        raise ValueError(f"{path.parent}: the .npy files hold {len(values)} more values than {path.name} lists")
    return state


def _config_from_tensors(state: dict[str, Tensor], given: dict[str, Any], path: Path) -> Config:
    """Tensors show the sizes alone. The other settings must be given, except those known of the 2018 release."""
    if missing := [name for name in (TABLE, POSITIONS) if name not in state or state[name].ndim != 2]:
        raise ValueError(f"{path} lacks {name_some(missing)}")
    vocab_size, width = state[TABLE].shape
    unknown: tuple[str, ...] = _NOT_IN_THE_TENSORS
    if path.name == _RELEASE:
        unknown = () if width == Config.n_embd else ("n_head",)
    if needed := [f"{name}= (GPT-1's is {getattr(Config, name)!r})" for name in unknown if name not in given]:
        raise ValueError(
            f"{path.parent} has no config.json, and weights do not show every setting. Give GPT.from_pretrained the "
            f"model's {', '.join(needed)}; save_pretrained then records them"
        )
    layers = sum(name.endswith("ln_1.weight") for name in state)
    sizes = {"vocab_size": vocab_size, "n_positions": len(state[POSITIONS]), "n_embd": width, "n_layer": layers}
    settings: dict[str, Any] = sizes | given
    return Config(**settings)
