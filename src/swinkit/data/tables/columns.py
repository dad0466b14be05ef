"""The headers that tables give their columns, with no case, spaces or punctuation, the preferred first."""

import re
from collections.abc import Sequence

from swinkit._errors import UsageError, quote_some, suggest
from swinkit.data.text import header_key

PATHS = ("path", "filepath", "imagepath", "file", "filename", "image", "imagefile", "imagename", "img")
IMAGE_IDS = ("imageid", "imgid", "imgname", "imgpath", "fname", "imageindex", "idcode", "id")
PLURAL_LABELS = ("labels", "classes", "categories", "tags")
LABELS = ("label", *PLURAL_LABELS, "class", "classname", "category", "target")
OTHER_LABELS = (
    *("labelname", "classlabel", "classid", "labelid", "categoryid", "categoryname", "tag", "groundtruth"),
    *("diagnosis", "dx", "finding", "findings", "findinglabels", "breed", "species", "grade", "level"),
)
SPLITS = ("split", "subset", "set")
GROUPS = ("group", "groupid")
SUBJECTS = (
    *("patientid", "patient", "subjectid", "participantid", "personid", "lesionid"),
    *("caseid", "studyid", "slideid", "videoid"),
    *("patientno", "patientnumber", "subject", "participant"),
)
# About the file, and not about what it shows.
TECHNICAL = re.compile(
    r"(image|img|file|original)?(width|height|size|w|h|bytes|channels|format|url|md5|hash|date|time|timestamp)"
    r"|index|unnamed\d*|k?fold|usage|source|licen[cs]e|author|photographer|annotator|notes?|comments?|caption"
)


def is_id(header: str) -> bool:
    return bool(re.search(r"(^|[\W_])(?i:id|uid|code)$|[a-z](Id|ID|UID)$", header))


def index_of(header: Sequence[str], *keys: str) -> int | None:
    """The column for the first of these keys that the header has."""
    own = [header_key(cell) for cell in header]
    return next((own.index(key) for key in keys if key in own), None)


def named_column(header: Sequence[str], name: str, flag: str, path: object) -> int:
    """The column that an option names, in any letter case."""
    index = header.index(name) if name in header else index_of(header, header_key(name))
    if index is None:
        raise UsageError(f"{flag} is {name!r}, and {path} has only {quote_some(header)}.{suggest(name, header)}")
    return index
