"""`swinkit.embed`."""

import json
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from swinkit._errors import SwinkitError, UsageError
from swinkit._files import atomic_path, expand_home, refuse_existing
from swinkit.data.stream import Images, expand
from swinkit.inference.options import RunOptions
from swinkit.inference.runner import Model, Runner
from swinkit.inference.streams import Stream, streaming
from swinkit.tasks import TASKS
from swinkit.verbs.overrides import check_overrides


@dataclass(frozen=True, eq=False)
class Embedding:
    path: str | None  # None for an image given in memory
    vector: np.ndarray | None = None  # float32
    error: str | None = None  # why the image could not be read


@streaming
def embed(
    model: Model,
    images: Images,
    *,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    size: int | Sequence[int] | None = None,
    range: Sequence[float] | None = None,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    precision: str | None = None,
    runtime: str | None = None,
    workers: int | None = None,
    **overrides: Any,
) -> Stream[Embedding]:
    """Give one vector for each image: what the model's head sees. The arguments are those of `predict`.

    `out` names a .npz file for the arrays `paths` and `vectors`. With it, all the work is done before returning.
    """
    file = _check_destination(out, overwrite) if out is not None else None
    check_overrides(embed, overrides)
    options = RunOptions(device, precision, batch_size, workers, runtime)
    runner = Runner(model, options, size=size, range=range, overrides=overrides)
    if TASKS[runner.model.task].is_dense:
        raise UsageError("embed takes a classifier. For the backbone of this model, give --num-classes 0.")
    results: Iterator[Embedding] = (
        Embedding(item.input.path, item.value.values.numpy() if item.value else None, item.reason)
        for item in runner.run(runner.model.embed, expand(images))
    )
    return Stream(_write_archive(results, file, overwrite) if file else results, images, "Embedding", bool(file))


def _check_destination(out: str | os.PathLike[str], overwrite: bool) -> Path:
    out = Path(expand_home(out))
    if out.suffix.lower() != ".npz" or out.is_dir():
        raise UsageError(f"The vectors and their paths go in a NumPy archive, so {out} must be a file ending in .npz.")
    refuse_existing(out, overwrite)
    return out


def _write_archive(results: Iterable[Embedding], out: Path, overwrite: bool) -> Iterator[Embedding]:
    """Pass the results on, and write `out` after the last. Rows wait in scratch files until their count is known."""
    with (
        atomic_path(out, overwrite) as draft,
        tempfile.TemporaryFile(dir=draft.parent) as vectors,
        tempfile.TemporaryFile("w+", dir=draft.parent) as paths,
    ):
        count, width, longest = 0, 0, 1
        for result in results:
            if result.vector is not None:
                path = result.path or ""
                vectors.write(result.vector.astype("<f4").tobytes())
                print(json.dumps(path), file=paths)
                count, width, longest = count + 1, len(result.vector), max(longest, len(path))
            yield result
        if not count:
            raise SwinkitError(f"No image could be read, so {out} was not written.")
        vectors.seek(0)
        paths.seek(0)
        with zipfile.ZipFile(draft, "w") as archive:
            with _start_array(archive, "vectors", "<f4", (count, width)) as member:
                shutil.copyfileobj(vectors, member)
            with _start_array(archive, "paths", f"<U{longest}", (count,)) as member:
                member.writelines(np.array(json.loads(line), f"<U{longest}").tobytes() for line in paths)


def _start_array(archive: zipfile.ZipFile, name: str, dtype: str, shape: tuple[int, ...]) -> IO[bytes]:
    member = archive.open(f"{name}.npy", "w", force_zip64=True)
    np.lib.format.write_array_header_1_0(member, {"descr": dtype, "fortran_order": False, "shape": shape})
    return member
