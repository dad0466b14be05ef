"""Time and memory on GeoTIFFs of growing size, and the share of the time that files take. Linux only.

    python benchmarks/scenes.py segment detect --sides 7500 15000 30000
    python benchmarks/scenes.py segment detect --sides 2048 --swin-t

Each run has a process of its own, which reads a tiled, compressed RGB scene and writes all that `--out` gives, and a
detector's GeoJSON. The weights are random. Times are processor seconds on one thread.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np
import rasterio
import torch
from PIL import Image

import swinkit
from swinkit.models import DenseNetwork

SMALL = {"patch_size": 16, "width": 8, "depths": (1, 1), "heads": (1, 1), "head_width": 8, "size": 512}
OBJECTS_PER_TILE = 10


def write_scene(path: Path, side: int) -> None:
    """A photo, repeated."""
    import matplotlib.cbook

    photo = np.asarray(Image.open(matplotlib.cbook.get_sample_data("grace_hopper.jpg")))[:512, :512].transpose(2, 0, 1)
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(0.5, 0, 5e5, 0, -0.5, 5e6)}
    layout = {"tiled": True, "blockxsize": 512, "blockysize": 512, "compress": "deflate", "zlevel": 1, "bigtiff": "yes"}
    with (
        rasterio.Env(GDAL_CACHEMAX=2**26),
        rasterio.open(path, "w", "GTiff", side, side, 3, dtype="uint8", **place, **layout) as file,
    ):
        for top, left in product(range(0, side, 512), repeat=2):
            part = photo[:, : side - top, : side - left]
            file.write(part, window=((top, top + part.shape[1]), (left, left + part.shape[2])))


def create(task: str, swin_t: bool) -> DenseNetwork:
    """The heads are as wide as training makes them on a CPU, or else tiny."""
    torch.manual_seed(0)
    if task == "segment":
        fields = {"head_width": 64, "size": 512} if swin_t else SMALL
        model = swinkit.create("upernet_swin_t", num_classes=4, **fields)
        model.preprocessing = type(model.preprocessing)(size=(512, 512), resize=None, interpolation="bilinear")
        return model.eval()
    fields = {"head_width": 96, "size": 512} if swin_t else SMALL | {"box_convs": 1, "min_stride": 16}
    return swinkit.create("atss_swin_t", num_classes=3, **fields).eval()


def threshold(model: DenseNetwork, scene: Path) -> float:
    """The score that about OBJECTS_PER_TILE of a tile's detections reach, since random weights have no sense of one."""
    with rasterio.open(scene) as file:
        tile = file.read(window=((0, 512), (0, 512))).transpose(1, 2, 0)
    (result,) = swinkit.predict(model, tile, min_score=0, max_detections=OBJECTS_PER_TILE)
    return result.boxes[-1].score


def measure(task: str, scene: Path, swin_t: bool) -> None:
    torch.set_num_threads(1)
    model, in_model = create(task, swin_t), [0.0]
    with tempfile.TemporaryDirectory() as folder:
        options = {"out": Path(folder, "out"), "device": "cpu"}
        if task == "detect":
            options |= {"min_score": threshold(model, scene), "annotations": Path(folder, "objects.geojson")}
        model.register_forward_pre_hook(lambda *_: in_model.append(-time.process_time()))
        model.register_forward_hook(lambda *_: in_model.append(time.process_time()))
        start = time.process_time()
        (result,) = swinkit.predict(model, scene, **options)
        seconds = time.process_time() - start
    assert result.error is None, result.error
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    print(json.dumps([seconds, 1 - sum(in_model) / seconds, int(kibibytes) * 1024, len(getattr(result, "boxes", ()))]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="+", choices=("segment", "detect"))
    parser.add_argument("--sides", type=int, nargs="+", default=[7500, 15000, 30000])
    parser.add_argument("--swin-t", action="store_true", help="in place of a tiny backbone")
    parser.add_argument("--folder", type=Path, help="keep the scenes here, and use those that it has")
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        return measure(arguments.tasks[0], arguments.measure, arguments.swin_t)
    print(
        "| Task | Side | Seconds | Seconds a megapixel | Outside the model | Peak memory | Objects |\n"
        + "|---" * 7
        + "|"
    )
    with tempfile.TemporaryDirectory() as scratch:
        for task, side in product(arguments.tasks, arguments.sides):
            if not (scene := Path(arguments.folder or scratch, f"{side}.tif")).exists():
                write_scene(scene, side)
            command = [sys.executable, __file__, task, "--measure", scene, *["--swin-t"] * arguments.swin_t]
            seconds, outside, peak, objects = json.loads(subprocess.check_output(command))
            times = f"{seconds:.0f} | {seconds / side**2 * 1e6:.3f} | {outside:.1%}"
            print(f"| {task} | {side:,} | {times} | {peak / 1e9:.2f} GB | {objects or ''} |", flush=True)


if __name__ == "__main__":
    main()
