"""Models on the Hugging Face Hub."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from swinkit._errors import SwinkitError, UsageError
from swinkit.weights.sources import SUFFIXES, WEIGHT_FILES, Folder

_NAME = r"\w[\w.+-]*"
_ID = re.compile(rf"(?:hf[-_]hub:)?({_NAME}/{_NAME})(?:@({_NAME}(?:/{_NAME})*))?/?", re.ASCII)
_URL = re.compile(rf"https://huggingface\.co/({_NAME}/{_NAME})(?:/(?:tree|commit)/(refs/pr/\d+|{_NAME}))?/?", re.ASCII)


class Repository(NamedTuple):
    id: str
    revision: str | None = None  # a branch, a tag or a commit


def parse_name(name: str) -> Repository | None:
    """From org/name, org/name@revision, or the address of the model's page."""
    match = _ID.fullmatch(name) or _URL.fullmatch(unquote(name))
    return Repository(*match.groups()) if match and not match[1].endswith((*SUFFIXES, ".onnx")) else None


def folder(repository: Repository, preset: bool = False) -> Folder:
    """A preset's weights do not change, so once downloaded they cost no request."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

    model, revision = repository

    def has_cached_weights() -> bool:
        return any(isinstance(try_to_load_from_cache(model, name, revision=revision), str) for name in WEIGHT_FILES)

    def fetch(name: str) -> Path | None:
        cached = None
        try:
            cached = try_to_load_from_cache(model, name, revision=revision)
            if preset and cached is not None:
                return Path(cached) if isinstance(cached, str) else None
            if not isinstance(cached, str):
                with suppress(errors.HfHubHTTPError):  # fails at once offline, where a download retries for 30 s
                    get_hf_file_metadata(hf_hub_url(model, name, revision=revision))
            return Path(hf_hub_download(model, name, revision=revision))
        except (errors.HFValidationError, errors.RepositoryNotFoundError) as error:
            raise UsageError(
                f"{model} is not a file or folder here, nor a Hugging Face model that you can read. "
                "Check the name; for a private or gated model, run `hf auth login`."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise UsageError(f"{model} has no branch, tag or commit {revision!r} on Hugging Face.") from error
        except Exception as error:  # the Hub's client lets its HTTP library's errors through
            response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
            status = getattr(response, "status_code", None)
            if status == 404 or not isinstance(cached, str | None):  # the cache also records that a file is absent
                return None
            if isinstance(error, OSError) and error.errno and error.filename:
                cause = f"{error.strerror}: {error.filename}"
            elif status:
                cause = f"it answered {status}"
            elif has_cached_weights():  # a repository that was fetched whole has no record of the files that it lacks
                return None
            else:
                cause = "no connection"
            nor_here = "" if preset else ", and there is no folder of that name"
            raise SwinkitError(
                f"Could not download {model} from Hugging Face ({cause}){nor_here}. "
                "Check the name and the network, or copy the model's folder to this machine and give its path."
            ) from error

    return fetch
