"""Where a model's files are: in a folder, or on the Hugging Face hub."""

import os
import re
from pathlib import Path

from gpt1.io import atomic
from gpt1.messages import gist

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


class ModelFiles:
    """One model's files. A hub model's are fetched one by one and by name, so a mirror needs no listing."""

    def __init__(
        self,
        folder_or_hub_name: str | os.PathLike[str],
        *,
        revision: str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        token: str | bool | None = None,
        local_files_only: bool = False,
        subfolder: str | None = None,
    ):
        self._name, self._subfolder = os.fspath(folder_or_hub_name), Path(subfolder or "")
        self._revision, self._token, self._cache_only = revision, token, local_files_only
        self._cache_dir = Path(cache_dir).expanduser() if cache_dir else None
        self._commit: str | None = None  # known from the first file on
        self._failure = ""
        folder = Path(self._name).expanduser()
        self._folder = folder / self._subfolder if folder.is_dir() else None
        if self._folder:
            if revision is not None:
                raise ValueError(f"revision is {revision!r}, but {folder} is a folder; only a hub model has revisions")
            atomic.recover(self._folder)
        elif folder.exists():
            raise NotADirectoryError(f"{self._name} is a file; pass the folder that holds it")
        elif not _HUB_NAME.fullmatch(self._name):
            raise FileNotFoundError(f"{self._name}: no such folder")

    def find(self, name: str) -> Path | None:
        """None if the model has no such file or, without a network, if the cache has none."""
        if self._folder:
            return self._folder / name if (self._folder / name).is_file() else None
        return self._fetch(self._subfolder / name)

    def require(self, *names: str) -> Path:
        """The first of these files that the model has."""
        for name in names:
            if path := self.find(name):
                return path
        if self._failure and not self._commit:
            raise self._not_supplied(self._failure)
        cause = f" ({self._failure})" if self._failure else ""
        raise FileNotFoundError(f"{Path(self._name, self._subfolder)} holds no {' or '.join(names)}{cause}")

    def _fetch(self, file: Path) -> Path | None:
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        if self._commit and (
            cached := try_to_load_from_cache(self._name, file.as_posix(), self._cache_dir, self._commit)
        ):
            return Path(cached) if isinstance(cached, str) else None  # the cache also remembers what a commit lacks
        try:
            path = hf_hub_download(
                self._name,
                file.as_posix(),
                revision=self._revision,
                cache_dir=self._cache_dir,
                token=self._token,
                local_files_only=self._cache_only,
            )
        except errors.LocalEntryNotFoundError as error:
            response = getattr(error.__cause__, "response", None)
            if response is None:  # no network: do not wait for it again
                self._cache_only, self._failure = True, self._failure or gist(error)
            elif response.status_code != 404:  # a server's fault must not pass for a file that is not there
                raise self._not_supplied(gist(error.__cause__ or error)) from error
            return None
        except errors.EntryNotFoundError:
            return None
        except Exception as error:  # the client's network errors share no base class
            raise self._not_supplied(gist(error)) from error
        self._commit = Path(path).parents[len(file.parts) - 1].name
        return Path(path)

    def _not_supplied(self, cause: str) -> FileNotFoundError:
        return FileNotFoundError(f"{self._name} is not a folder, and the hub did not supply it: {cause}")
