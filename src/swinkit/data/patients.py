"""A DICOM file or a folder may name a patient, whose images must all stay in one split."""

import os
import re
from dataclasses import replace
from typing import TypeVar

import numpy as np

from swinkit._log import log
from swinkit._progress import with_progress
from swinkit.data.files import IMAGE_SUFFIXES
from swinkit.data.readers.dicom import DicomReader, patient_id
from swinkit.data.samples import LabelledData, Samples, stable_hash

D = TypeVar("D", bound=LabelledData)

_OTHER_SUFFIXES = tuple(set(IMAGE_SUFFIXES) - set(DicomReader.suffixes))
_PATIENT_FOLDER = re.compile(rb"(?:patient|subject|case)[ _-]?[0-9]+(?=/)", re.I)


def with_patient_groups(data: D) -> D:
    """A table's groups take precedence."""
    data = _with_groups(data, {split: _in_tags(each) for split, each in data.splits.items()}, "DICOM files")
    return _with_groups(
        data, {split: _in_folders(each, data.classes) for split, each in data.splits.items()}, "folders"
    )


def _with_groups(data: D, patients: dict[str, dict[int, int]], source: str) -> D:
    """If all files have one id, as after anonymising, it is not used."""
    if (count := len({patient for each in patients.values() for patient in each.values()})) < 2:
        return data
    log.info(f"The {source} name {count:,} patients, and each stays in one split. --group-column none turns that off.")
    splits = {}
    for split, samples in data.splits.items():
        groups = samples.groups.copy()
        groups[list(patients[split])] = np.array(list(patients[split].values()), np.uint64)
        splits[split] = replace(samples, groups=groups)
    return replace(data, splits=splits)


def _in_tags(samples: Samples) -> dict[int, int]:
    """A hash of the patient's id, by the index of each DICOM file that is still its own group."""
    files = [
        (index, path)
        for index, path in enumerate(samples.paths())
        if not path.lower().endswith(_OTHER_SUFFIXES)
        and samples.groups[index] == stable_hash(os.fsencode(samples.name(index)))
    ]
    ids = ((index, patient_id(path)) for index, path in with_progress(files, len(files), "Reading patients' ids"))
    return {index: stable_hash(id.encode(errors="replace")) for index, id in ids if id} if files else {}


def _in_folders(samples: Samples, classes: tuple[str, ...]) -> dict[int, int]:
    """As `_in_tags`, of the path to a folder such as patient_07. Each class or split may number its own from 1."""
    patients = {}
    for index in range(len(samples) if _PATIENT_FOLDER.search(samples.text) else 0):
        match = _PATIENT_FOLDER.search(name := os.fsencode(samples.name(index)))
        if match and samples.groups[index] == stable_hash(name):
            folder = name[: match.end()]
            if os.fsdecode(folder).rpartition("/")[2] not in classes:
                patients[index] = stable_hash(folder)
    return patients
