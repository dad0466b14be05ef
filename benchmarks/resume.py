"""Checks that many small files give one table, whether they run at once, are killed and resumed, or are shared.

    python benchmarks/resume.py [--files 100000] [--kills 5] [--seed 0]

The model is tiny, so the time and the memory are nearly all those of listing, reading and keeping results.
"""

import argparse
import hashlib
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

PREDICT = ["-m", "swinkit", "predict", "--model", "model", "--device", "cpu", "--resume"]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
SAVE_MODEL = (
    "import swinkit; "
    "swinkit.save(swinkit.create('swin_t', num_classes=10, width=8, depths=(1, 1), heads=(1, 2), size=16), 'model')"
)


def write_files(count: int, rng: np.random.Generator) -> None:
    """In folders of 1,000, each with one file that is no image."""
    for index in range(count):
        path = Path("images", f"{index // 1000:04}", f"{index:07}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        if index % 1000 == 500:
            path.write_text("not an image")
        else:
            Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8)).save(path, compress_level=0)


def run(name: str, images: str, table: str, *, kill_at: int | None = None, launcher: tuple[str, ...] = ()) -> None:
    """Print one row. `kill_at` is the size of the journal at which the process gets SIGKILL."""
    command = [sys.executable, *launcher, *PREDICT, images, "--csv", table]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    journal = Path(f"{table}.partial.jsonl")
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        if kill_at is not None and journal.exists() and journal.stat().st_size >= kill_at:
            process.kill()
        time.sleep(0.02)
    usage = ended[2]
    if Path(table).exists():
        data = Path(table).read_bytes()
        outcome = f"{len(data.splitlines()) - 1:,} rows, SHA-256 {hashlib.sha256(data).hexdigest()[:12]}"
    else:
        with journal.open("rb") as lines:
            outcome = f"killed after {sum(1 for _ in lines) - 1:,} results"
    print(
        f"| {name} | {usage.ru_utime + usage.ru_stime:.0f} s | {usage.ru_maxrss / 1024:.0f} MB | {outcome} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=100_000)
    parser.add_argument("--kills", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        subprocess.run([sys.executable, "-c", SAVE_MODEL], check=True)
        write_files(options.files, np.random.default_rng(options.seed))
        print("| Run | Processor time | Peak memory | Outcome |\n|---|---|---|---|")
        run("the first 1,000 files", "images/0000", "few.csv")
        run("all, in one run", "images", "one.csv")
        table = Path("one.csv").read_bytes()
        # A journal is over twice as large as its table, so every one of these sizes is reached.
        for size in sorted(random.Random(options.seed).sample(range(2 * len(table)), options.kills)):
            run("killed", "images", "resumed.csv", kill_at=size)
        run("resumed to the end", "images", "resumed.csv")
        run("two processes", "images", "two.csv", launcher=tuple(TORCHRUN))
        if not table == Path("resumed.csv").read_bytes() == Path("two.csv").read_bytes():
            sys.exit("The tables differ.")


if __name__ == "__main__":
    main()
