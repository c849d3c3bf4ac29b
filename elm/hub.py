"""The files of a folder on disk, or of a repository on the Hugging Face hub."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from elm.errors import CheckpointError

if TYPE_CHECKING:
    from huggingface_hub.errors import HfHubHTTPError

# Small files, of which every model, adapter and tokenizer has one.
_CONFIGS = ["config.json", "adapter_config.json", "tokenizer_config.json"]
# A model loads without one of these, but gives other results. Any other file is required or changes nothing.
_DECISIVE = re.compile(
    r"(modules|sentence_bert_config|config_sentence_transformers|generation_config|tokenizer_config"
    r"|preprocessor_config|new_tokens|labels|head)\.json|chat_template\.jinja|.*/config\.json"
)


class OutOfReachError(CheckpointError):
    """A file is not cached, and the hub cannot be asked for it."""


@dataclass(frozen=True)
class Repository:
    """A folder or a hub id. A hub file is downloaded when it is first needed."""

    name: str
    revision: str | None = None

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_dir()

    @property
    def is_on_hub(self) -> bool:
        return not (Path(self.name).is_absolute() or Path(self.name).exists())

    @cached_property
    def commit(self) -> str:
        """The commit that `revision` points to. All files come from it, so cached ones need no request."""
        import huggingface_hub as hub

        with self._translated_errors():
            resolve = partial(hub.resolve_revision, self.name, revision=self.revision)
            try:
                return resolve(local_files_only=hub.is_offline_mode()).resolved
            except hub.errors.HfHubHTTPError as error:
                if not _is_busy(error):
                    raise
                with suppress(hub.errors.RevisionResolutionError):
                    return resolve(local_files_only=True).resolved
                raise

    @cached_property
    def files(self) -> frozenset[str]:
        """Every file's relative path. No weights are downloaded."""
        return files_in(Path(self.name)) if self.is_local else self._files_on_hub()

    def _files_on_hub(self) -> frozenset[str]:
        """List the commit's files. A download leaves the listing in the hub's cache, where it is found offline too."""
        import httpx2
        import huggingface_hub as hub
        from huggingface_hub.utils import tqdm

        class Silent(tqdm):
            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(*args, **options | {"disable": True})

        def listing() -> frozenset[str]:
            return frozenset(file.path for file in hub.get_cached_repo_tree(self.name, revision=self.commit))

        with self._translated_errors():
            with suppress(hub.errors.CachedRepoTreeNotFoundError):
                return listing()
            folder = hub.snapshot_download(self.name, revision=self.commit, allow_patterns=_CONFIGS, tqdm_class=Silent)
            with suppress(hub.errors.CachedRepoTreeNotFoundError):
                return listing()
            try:  # The cache may be read-only.
                return frozenset(hub.list_repo_files(self.name, revision=self.commit))
            except (hub.errors.OfflineModeIsEnabled, httpx2.TransportError, hub.errors.HfHubHTTPError) as error:
                if isinstance(error, hub.errors.HfHubHTTPError) and not _is_busy(error):
                    raise
            return _CachedFiles(self, files_in(Path(folder)))

    def path(self, file: str) -> Path:
        """Return where `file` is on disk, after downloading it if necessary."""
        if self.is_local:
            if not (path := Path(self.name, file)).is_file():
                raise self._lacks(file)
            return path
        import huggingface_hub as hub

        with self._translated_errors(file):
            return Path(hub.hf_hub_download(self.name, file, revision=self.commit))

    def read_json(self, file: str) -> Any:
        try:
            return json.loads(self.path(file).read_bytes())
        except ValueError as error:
            raise CheckpointError(f"{self.name}/{file} is not valid JSON: {error}.") from error

    def read_mapping(self, file: str) -> dict[str, Any]:
        if not isinstance(content := self.read_json(file), dict):
            raise CheckpointError(f"{self.name}/{file} must hold a mapping.")
        return content

    def read_optional_json(self, file: str) -> Any:
        return self.read_json(file) if file in self.files else {}

    def _lacks(self, file: str) -> CheckpointError:
        advice = f" If it holds GGUF files, name one, as {self.name}/FILE.gguf." if file == "config.json" else ""
        return CheckpointError(f"{self.name} has no {file}.{advice}")

    @contextmanager
    def _translated_errors(self, file: str = "") -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except errors.GatedRepoError as error:
            remedy = "Accept its terms on the hub, then run `hf auth login` or set HF_TOKEN."
            raise CheckpointError(f"{self.name} is gated. {remedy}") from error
        except errors.RevisionNotFoundError as error:
            raise CheckpointError(f"{self.name} has no revision {self.revision}.") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise CheckpointError(
                f"{self.name} is neither a folder nor a hub repository that you can read. "
                "Check the spelling; a private one needs `hf auth login`."
            ) from error
        except (errors.LocalEntryNotFoundError, errors.RevisionResolutionError) as error:
            cause = f"{f'its {file} is' if file else 'is'} not cached, and the hub is out of reach."
            raise OutOfReachError(f"{self.name} is not a folder, {cause}") from error
        except errors.EntryNotFoundError as error:
            raise self._lacks(file) from error
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            if _is_busy(error):
                cause = f"is not cached, and the hub is busy (status {status}). Try again later."
            else:
                remedy = "Check the spelling; a gated or private repository needs `hf auth login`."
                cause = f"and the hub refused it with status {status}. {remedy}"
            raise CheckpointError(f"{self.name} is not a folder, {cause}") from error


class _CachedFiles(frozenset[str]):
    """The cached files of a repository whose listing is not cached. Other files may exist too."""

    _repository: Repository

    def __new__(cls, repository: Repository, cached: frozenset[str]) -> "_CachedFiles":
        files = super().__new__(cls, cached)
        files._repository = repository
        return files

    def __contains__(self, file: object) -> bool:
        import huggingface_hub as hub

        if super().__contains__(file):
            return True
        name, commit = self._repository.name, self._repository.commit
        # transformers and sentence-transformers leave a mark in the cache for each file that they found absent.
        if _DECISIVE.fullmatch(str(file)) and hub.try_to_load_from_cache(name, str(file), revision=commit) is None:
            raise OutOfReachError(
                f"{name} may be only partly cached, and the hub is out of reach, so elm cannot tell whether it has "
                f"a {file}. Run this, or `hf download {name}`, once with the hub in reach."
            )
        return False


def files_in(folder: Path) -> frozenset[str]:
    return frozenset(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def _is_busy(error: "HfHubHTTPError") -> bool:
    """Whether the hub is overloaded. Such an answer says nothing about the repository, so the cache is used."""
    return error.response.status_code == 429 or error.response.status_code >= 500
