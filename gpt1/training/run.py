"""A run's folder: its lock, its settings and its checkpoint."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from gpt1.io import atomic
from gpt1.io.tensor_files import write_tensors
from gpt1.messages import PlainConsole
from gpt1.training.world import World, join
from gpt1_kernels import restore_tuning, tuning_choices

FORMAT = 1
CHECKPOINT = "checkpoint.safetensors"


class Run:
    """`step` counts the steps done. `state` is for the job: any JSON, saved and restored with the checkpoint."""

    def __init__(self, folder: Path, world: World) -> None:
        self.folder, self.world = folder, world
        self.console = PlainConsole(soft_wrap=True, quiet=not world.is_main)
        self._path = folder / CHECKPOINT
        self.resumed = self._path.exists()
        saved = _read_header(self._path) if self.resumed else {}
        self.step: int = saved.get("step", 0)
        self.state: dict[str, Any] = saved.get("state", {})
        self.settings: dict[str, Any] = saved.get("settings", {})
        if self.resumed:
            self.use_tuning(folder)

    def use_tuning(self, folder: Path) -> None:
        """Make the kernels' choices those of the run in `folder`. They decide the order of sums, so the last bits."""
        by_rank = _read_header(folder / CHECKPOINT)["tuning"]
        restore_tuning(by_rank[self.world.rank % len(by_rank)])

    def require(self, **settings: Any) -> None:
        """Record JSON-safe settings that decide the result, and refuse any that differ from the saved run's."""
        settings = json.loads(json.dumps(settings))
        conflicts = [
            f"{name} is {value}, but was {self.settings[name]}"
            for name, value in settings.items()
            if self.settings.get(name, value) != value
        ]
        if conflicts:
            raise ValueError(
                f"{self.folder} holds a run with other settings: {'; '.join(conflicts)}. "
                "Repeat its settings, or choose another --out"
            )
        self.settings |= settings

    def note_backend(self, backend: str) -> None:
        """Each backend draws other dropout masks and rounds in its own way, so a change makes this another run."""
        if (before := self.state.get("backend", backend)) != backend:
            self.console.print(
                f"The backend was {before} and is now {backend}. Their dropout masks differ, so from here the run "
                "is as good as an unbroken one, but not the same."
            )
        self.state["backend"] = backend

    def save(self, tensors: dict[str, Tensor]) -> None:
        """Every process calls this, and the main one writes."""
        tuning = self.world.gather(tuning_choices())
        if not self.world.is_main:
            return
        header = {"format": FORMAT, "step": self.step, "settings": self.settings, "state": self.state, "tuning": tuning}
        try:
            with atomic.write_file(self._path) as path:
                write_tensors(path, tensors, {"gpt1.run": json.dumps(header)})
        except (SafetensorError, OSError) as error:
            raise OSError(f"could not save {self._path}; any earlier checkpoint is intact: {error}") from error

    def load(self) -> dict[str, Tensor]:
        """The checkpoint's tensors, on the CPU."""
        return load_file(self._path)


def saved_settings(folder: Path) -> dict[str, Any]:
    """Those of the run in `folder`, or none."""
    return _read_header(folder / CHECKPOINT)["settings"] if (folder / CHECKPOINT).exists() else {}


def _read_header(path: Path) -> dict[str, Any]:
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["gpt1.run"])
    except (SafetensorError, KeyError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or is not a run's checkpoint: {error}") from error
    if header["format"] > FORMAT:
        raise ValueError(f"{path} has format {header['format']}; this gpt1 reads up to {FORMAT}: upgrade it")
    return header


def begins_with(path: Path, start: bytes) -> bool:
    """Whether a killed run could have left this file, which may be missing or cut short."""
    if not path.exists():
        return True
    with path.open("rb") as file:
        return start.startswith(file.read(len(start)))


@contextmanager
def open_run(folder: str | Path, device: str = "auto") -> Iterator[Run]:
    """Join the other processes, if any, and hold the folder against a second run. A kill releases it too."""
    folder = Path(folder)
    with join(device) as world, ExitStack() as stack:
        with world.main_first():
            if world.is_main:
                try:
                    folder.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(FileLock(folder / ".run.lock", timeout=0))
                except Timeout:
                    raise ValueError(f"another run is using {folder}; stop it, or choose another --out") from None
                except OSError as error:
                    raise OSError(f"cannot write to the folder {folder}: {error.strerror}") from error
        run = Run(folder, world)
        if len(set(world.gather((folder.exists(), run.step)))) > 1:
            raise ValueError(f"the processes see different contents in {folder}; put --out on a disk that all share")
        yield run
