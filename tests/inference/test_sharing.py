"""Several real processes over gloo on loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import stop_after, tiny_swin
from image_files import write_images
from training_helpers import loopback

import swinkit
from swinkit.cli import main

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's loopback interface, lo"),
]


def test_torchrun_resumes_one_process_and_gives_its_table_and_output(tmp_path, monkeypatch, capsys):
    names = [f"in/{index}.png" for index in range(23)]
    monkeypatch.chdir(write_images(tmp_path, names))
    Path(names[9]).write_text("not an image")
    Path("list.txt").write_text("\n".join(names))
    swinkit.save(tiny_swin(), "model")
    command = "predict --model model --json --batch-size 2 --device cpu --resume"
    with pytest.raises(SystemExit):
        main(f"{command} --list list.txt --csv one.csv".split())
    stop_after(5, swinkit.predict, "model", names, csv="two.csv", batch_size=2, device="cpu")

    address = loopback()
    launcher = f"-m torch.distributed.run --nproc-per-node=2 --master-port={address['MASTER_PORT']} -m swinkit"
    done = subprocess.run(
        [sys.executable, *f"{launcher} {command} --list - --csv two.csv".split()],
        input="\n".join(names),
        env=os.environ | address,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.stdout == capsys.readouterr().out, done.stderr
    assert Path("two.csv").read_bytes() == Path("one.csv").read_bytes()
    assert done.stderr.count("in/9.png") == done.stderr.count("1 input could not be used") == 1
