"""Files of tensors, safetensors and PyTorch's own, and the JSON beside them. A bad file is an error that names it."""

import json
import pickle
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from gpt1.messages import gist


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    """Write safetensors with an ordinary file's permissions. The library leaves one that only its owner can read."""
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, metadata)
    path.chmod(mode)


def read_tensors(path: Path) -> dict[str, Tensor]:
    with path.open("rb") as file:  # a missing or forbidden file is reported as that, not as damage
        if b"git-lfs" in file.read(24):
            raise ValueError(f"{path} is a Git LFS pointer, not the weights: run `git lfs pull`")
    if path.suffix == ".safetensors":
        try:
            return load_file(path)
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged or cut short: {error}") from error
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if "not in the zipfile format" in str(error):
            raise ValueError(
                f"{path} is damaged, or dates from before PyTorch 1.6. torch {torch.__version__} cannot read so old a "
                "file safely: load it and call save_pretrained under torch 2.14 or older"
            ) from error
        raise ValueError(f"{path} is damaged, or holds objects other than tensors, which are never loaded") from error
    except Exception as error:  # a cut file fails in whichever layer of the reader meets its end
        raise ValueError(f"{path} is damaged or cut short: {gist(error)}") from error
    if not isinstance(state, dict) or not all(isinstance(k, str) and isinstance(v, Tensor) for k, v in state.items()):
        raise ValueError(f"{path} is not a state dict: it must map names to tensors")
    return state


def read_json(path: Path, kind: type) -> Any:
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(value, kind):
        raise ValueError(f"{path} holds a {type(value).__name__}; it must hold a {kind.__name__}")
    return value
