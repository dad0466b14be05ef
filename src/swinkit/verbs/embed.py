"""`swinkit.embed`."""

import os
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from swinkit._errors import SwinkitError, UsageError
from swinkit._files import atomic_path, expand_home, write_errors
from swinkit.data.lists import with_list
from swinkit.data.stream import Images, Input
from swinkit.inference.jobs import Job, Work
from swinkit.inference.options import RunOptions
from swinkit.inference.runner import Model, Runner
from swinkit.inference.streams import Stream, streaming
from swinkit.verbs.overrides import check_overrides


@dataclass(frozen=True, eq=False)
class Embedding:
    path: str | None  # None for an image given in memory
    vector: np.ndarray | None = None  # float32
    error: str | None = None  # why the image could not be read


@streaming
def embed(
    model: Model,
    images: Images | None = None,
    *,
    list: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    resume: bool = False,
    distributed: bool = False,
    size: int | Sequence[int] | None = None,
    range: Sequence[float] | None = None,
    bands: int | Sequence[int] | None = None,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    precision: str | None = None,
    runtime: str | None = None,
    workers: int | None = None,
    **overrides: Any,
) -> Stream[Embedding]:
    """Give one vector for each image: what a classifier's head sees. The arguments are those of `predict`.

    A segmenter or a detector gives its backbone's vector.
    `out` names a .npz file for the arrays `paths` and `vectors`. With it, all the work is done before returning.
    """
    check_overrides(embed, overrides)
    images = with_list(images, list)
    file = None if out is None else _archive_path(out)
    job = Job({"out": file}, None, overwrite=overwrite, resume=resume, distributed=distributed)
    options = RunOptions(device, precision, batch_size, workers, runtime)
    runner = Runner(model, options, size=size, range=range, bands=bands, overrides=overrides, backbone_only=True)

    def compute(inputs: Iterable[Input]) -> Iterator[Embedding]:
        for item in runner.run(runner.model.embed, inputs):
            yield Embedding(item.input.path, item.value.values.numpy() if item.value else None, item.reason)

    def write(results: Iterable[Embedding]) -> None:
        if file:
            _write_archive(results, file, job.overwrite)

    return job.stream(Work(compute, Embedding, runner.batch_size, runner.settings, write), images, "Embedding")


def _archive_path(out: str | os.PathLike[str]) -> Path:
    out = Path(expand_home(out))
    with write_errors(out):
        if out.suffix.lower() != ".npz" or out.is_dir():
            raise UsageError(f"The vectors go in a NumPy archive, so {out} must be a file ending in .npz.")
    return out


def _write_archive(results: Iterable[Embedding], out: Path, overwrite: bool) -> None:
    """Goes over the results three times, so that they never need to fit in memory."""

    def rows() -> Iterator[tuple[str, np.ndarray]]:
        return ((result.path or "", result.vector) for result in results if result.vector is not None)

    count, width, longest = 0, 0, 1
    for path, vector in rows():
        count, width, longest = count + 1, len(vector), max(longest, len(path))
    if not count:
        raise SwinkitError(f"No image could be read, so {out} was not written.")
    with atomic_path(out, overwrite) as draft, zipfile.ZipFile(draft, "w") as archive:
        with _start_array(archive, "vectors", "<f4", (count, width)) as member:
            member.writelines(vector.astype("<f4").tobytes() for _, vector in rows())
        with _start_array(archive, "paths", f"<U{longest}", (count,)) as member:
            member.writelines(np.array(path, f"<U{longest}").tobytes() for path, _ in rows())


def _start_array(archive: zipfile.ZipFile, name: str, dtype: str, shape: tuple[int, ...]) -> IO[bytes]:
    member = archive.open(f"{name}.npy", "w", force_zip64=True)
    np.lib.format.write_array_header_1_0(member, {"descr": dtype, "fortran_order": False, "shape": shape})
    return member
