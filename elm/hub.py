"""Files of a model, whether it is a folder on disk, a repository on the Hugging Face hub, or a GGUF file."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from elm.errors import CheckpointError

if TYPE_CHECKING:
    from elm.gguf_file.folder import GgufFolder


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str | None = None

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_dir()

    @property
    def is_gguf(self) -> bool:
        if not self.name.lower().endswith(".gguf") or self.is_local:
            return False
        return self.name.count("/") != 1 or Path(self.name).exists()  # OWNER/NAME.gguf is a repository.

    @property
    def gguf(self) -> "GgufFolder":
        from elm.gguf_file.folder import open_gguf

        return open_gguf(self._gguf_paths)

    @cached_property
    def _gguf_paths(self) -> tuple[Path, ...]:
        """A file on the hub is named as OWNER/REPOSITORY/FILE.gguf."""
        from elm.gguf_file.container import parts_of

        if Path(self.name).exists():
            return tuple(map(Path, parts_of(self.name)))
        owner, name, file = (*self.name.split("/", 2), "", "")[:3]
        if not file or not owner.strip(".") or Path(owner).is_dir():
            raise CheckpointError(f"{self.name} does not exist. On the hub, name a file as OWNER/REPOSITORY/FILE.gguf.")
        return tuple(map(Repository(f"{owner}/{name}", self.revision).path, parts_of(file)))

    @cached_property
    def commit(self) -> str:
        """Where `revision` points on the hub. All files then come from one commit, and cached ones need no request."""
        import huggingface_hub as hub

        with self._named_faults():
            resolve = partial(hub.resolve_revision, self.name, revision=self.revision)
            try:
                return resolve(local_files_only=hub.is_offline_mode())
            except hub.errors.HfHubHTTPError as error:
                if not _is_busy(error):
                    raise
                with suppress(hub.errors.RevisionResolutionError):
                    return resolve(local_files_only=True)
                raise

    @cached_property
    def files(self) -> frozenset[str]:
        """Every file's relative path. Nothing is downloaded."""
        if self.is_gguf:
            return self.gguf.files
        root = Path(self.name)
        if not self.is_local:
            import httpx2
            import huggingface_hub as hub

            with self._named_faults():
                try:
                    return frozenset(hub.list_repo_files(self.name, revision=self.commit))
                except (hub.errors.OfflineModeIsEnabled, httpx2.TransportError, hub.errors.HfHubHTTPError) as error:
                    if isinstance(error, hub.errors.HfHubHTTPError) and not _is_busy(error):
                        raise
                    root = self.path("config.json").parent
        return frozenset(path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file())

    def path(self, file: str) -> Path:
        """Where `file` is on disk, after downloading it if need be."""
        if self.is_gguf:
            return self.gguf.path(file)
        if self.is_local:
            if not (path := Path(self.name, file)).is_file():
                raise self._lacks(file)
            return path
        import huggingface_hub as hub

        with self._named_faults(file):
            return Path(hub.hf_hub_download(self.name, file, revision=self.commit))

    def read_json(self, file: str) -> Any:
        try:
            return json.loads(self.path(file).read_bytes())
        except ValueError as error:
            raise CheckpointError(f"{self.name}/{file} is not valid JSON: {error}.") from error

    def read_optional_json(self, file: str) -> Any:
        return self.read_json(file) if file in self.files else {}

    def _lacks(self, file: str) -> CheckpointError:
        advice = f" If it holds GGUF files, name one, as {self.name}/FILE.gguf." if file == "config.json" else ""
        return CheckpointError(f"{self.name} has no {file}.{advice}")

    @contextmanager
    def _named_faults(self, file: str = "") -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.GatedRepoError as error:
            raise CheckpointError(
                f"{self.name} is gated. Accept its terms on the hub, then run `hf auth login` or set HF_TOKEN."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise CheckpointError(f"{self.name} has no revision {self.revision}.") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise CheckpointError(
                f"{self.name} is neither a folder nor a hub repository that you can read. "
                "Check the spelling; a private one needs `hf auth login`."
            ) from error
        except (errors.LocalEntryNotFoundError, errors.RevisionResolutionError) as error:
            raise CheckpointError(
                f"{self.name} is not a folder, is not cached, and the hub is out of reach."
            ) from error
        except errors.EntryNotFoundError as error:
            raise self._lacks(file) from error
        except errors.HfHubHTTPError as error:
            if _is_busy(error):
                raise CheckpointError(
                    f"{self.name} is not a folder, is not cached, and the hub is busy "
                    f"(status {error.response.status_code}). Try again later."
                ) from error
            raise CheckpointError(
                f"{self.name} is not a folder, and the hub refused it with status {error.response.status_code}. "
                "Check the spelling; a gated or private repository needs `hf auth login`."
            ) from error


def _is_busy(error: Any) -> bool:
    """Such an answer says nothing about the repository, so the cache stands in."""
    return error.response.status_code == 429 or error.response.status_code >= 500
