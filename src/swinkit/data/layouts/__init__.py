"""One file for each way of laying out a data set. To add one, write its `find` and list it in LAYOUTS.

`evidence` says what a `find` reports, and `choosing` picks among the reports.
"""

from swinkit.data.layouts import box_table, cityscapes, folders, geojson, masks, objects, run_lengths, table
from swinkit.data.layouts.evidence import Layout

# By the name that --layout takes. Of several that give the same images and labels, the first is read.
LAYOUTS: dict[str, Layout] = {
    "folders": folders.find,
    "table": table.find,
    "masks": masks.find,
    "cityscapes": cityscapes.find,
    "rle": run_lengths.find,
    **objects.LAYOUTS,
    "boxes": box_table.find,
    "geojson": geojson.find,
}
