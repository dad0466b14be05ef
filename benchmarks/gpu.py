"""swinkit beside timm on one CUDA GPU, on random weights: `python benchmarks/gpu.py`. docs/gpu.md has the method.

Each contender is a process, because both libraries choose their kernels by environment variables and because
`torch.compile` then works on all cases at once. Only one of them uses the GPU at a time.
"""

import argparse
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from importlib.metadata import version
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch
import torch.nn.functional as F
from timing import Rounds, lead

from swinkit.models import SwinConfig, ViTConfig, build

SWIN_B = {"width": 128, "depths": (2, 2, 18, 2), "heads": (4, 8, 16, 32), "window": (12,) * 4}
MODELS = {  # our config, timm's name, the image's side
    "Swin-T": (SwinConfig(drop_path=0.1), "swin_tiny_patch4_window7_224", 224),
    "SwinV2-T": (SwinConfig(drop_path=0.1, version=2, window=(8,) * 4), "swinv2_tiny_window8_256", 256),
    "Swin-B 384": (SwinConfig(drop_path=0.1, **SWIN_B), "swin_base_patch4_window12_384", 384),
    "ViT-B": (ViTConfig(drop_path=0.1), "vit_base_patch16_224", 224),
}
CONTENDERS = {
    "swinkit": {"SWINKIT_KERNEL": "triton"},
    "swinkit sdpa": {"SWINKIT_KERNEL": "sdpa"},
    "timm": {"TIMM_FUSED_ATTN": "1"},
    "timm fused": {"TIMM_FUSED_ATTN": "2"},
}
TURN = 0.15  # seconds that a contender is timed for in each round


class Case(NamedTuple):
    model: str
    batch: int
    training: bool = False
    precision: str = "autocast"  # bf16 autocast over fp32 weights; or "bf16" or "fp32" throughout
    compiled: bool = False

    def contenders(self) -> list[str]:
        skipped = {"swinkit sdpa"} if self.compiled else set()
        if self.model in ("SwinV2-T", "ViT-B"):  # timm has one way to attend in these
            skipped.add("timm fused")
        return [name for name in CONTENDERS if name not in skipped]

    def __str__(self) -> str:
        mode = ("training" if self.training else "inference") + (", compiled" if self.compiled else "")
        return f"{self.model} | {self.batch} | {mode} | {self.precision}"


CASES = [
    *(Case("Swin-T", 256, training, precision) for precision in ("autocast", "bf16") for training in (False, True)),
    Case("Swin-T", 256, compiled=True),
    Case("Swin-T", 256, training=True, compiled=True),
    Case("Swin-T", 256, precision="bf16", compiled=True),
    *(Case("Swin-T", 64, training, "fp32") for training in (False, True)),
    *(Case("SwinV2-T", 256, training) for training in (False, True)),
    *(Case("Swin-B 384", 64, training) for training in (False, True)),
    *(Case("ViT-B", 256, training) for training in (False, True)),
    *(Case(model, 1, precision="bf16") for model in MODELS),
]


def make_step(contender: str, case: Case, backend: Callable | str = "inductor") -> Callable[[], object]:
    """One forward pass, or one whole training step."""
    config, timm_name, side = MODELS[case.model]
    torch.manual_seed(0)
    dtype = torch.bfloat16 if case.precision == "bf16" else torch.float32
    with torch.device("cuda"):
        images, labels = torch.randn(case.batch, 3, side, side, dtype=dtype), torch.randint(1000, (case.batch,))
    if contender.startswith("timm"):
        import timm

        model = timm.create_model(timm_name, drop_path_rate=config.drop_path)
    else:
        model = build(config)
    layout = torch.channels_last  # spares timm a copy after its patch embedding
    model, images = model.to("cuda", dtype, memory_format=layout), images.contiguous(memory_format=layout)
    model.train(case.training)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    if case.compiled:
        model.compile(fullgraph=True, backend=backend)

    def step() -> None:
        with torch.inference_mode(not case.training):
            with torch.autocast("cuda", torch.bfloat16, enabled=case.precision == "autocast"):
                logits = model(images)
            if case.training:
                F.cross_entropy(logits.float(), labels).backward()
                optimizer.step()
                optimizer.zero_grad()

    return step


def seconds_a_call(step: Callable[[], object], calls: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def serve(contender: str, pipe: Connection) -> None:
    """Given a case, gets ready for it. Given None, takes a turn and replies with the time and the peak memory."""

    def compile_then_wait(graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> Callable:
        compiled = torch._dynamo.lookup_backend("inductor")(graph, inputs)
        pipe.send("ready")  # the first run picks launch settings by timing them, so it needs the GPU to itself
        pipe.recv()
        return compiled

    torch.backends.cudnn.benchmark = True
    while True:
        try:
            case = pipe.recv()
        except EOFError:
            return
        if case:
            step, calls = make_step(contender, case, compile_then_wait), 0
            if not case.compiled:
                pipe.send("ready")
                continue
            with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
                step()
        if not calls:
            seconds_a_call(step, 2)
            calls = max(2, round(TURN / seconds_a_call(step, 1)))
        torch.cuda.reset_peak_memory_stats()
        step()  # fills the allocator again
        reply = seconds_a_call(step, calls), torch.cuda.max_memory_allocated()
        torch.cuda.empty_cache()
        pipe.send(reply)


def start(contender: str) -> Connection:
    ours, theirs = multiprocessing.Pipe()
    os.environ.update(CONTENDERS[contender])
    multiprocessing.get_context("spawn").Process(target=serve, args=(contender, theirs)).start()
    return ours


def measure(pipes: dict[str, Connection], rounds: int) -> tuple[Rounds, dict[str, int]]:
    names, seconds, memory = list(pipes), {name: [] for name in pipes}, {}
    for index in range(rounds):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            pipes[name].send(None)
            elapsed, memory[name] = pipes[name].recv()
            seconds[name].append(elapsed)
    return seconds, memory


def row(case: Case, seconds: Rounds, memory: dict[str, int]) -> str:
    median = {name: statistics.median(times) for name, times in seconds.items()}
    peer = min((name for name in median if name.startswith("timm")), key=median.__getitem__)
    cells = [f"{1000 * median[name]:.1f}" if name in median else "" for name in CONTENDERS]
    for name in ("swinkit", "swinkit sdpa"):
        cells.append("{:.2f} ({:.2f}-{:.2f})".format(*lead(seconds[name], seconds[peer])) if name in seconds else "")
    return f"| {case} | {' | '.join(cells)} | {memory['swinkit'] / 1e9:.1f} / {memory[peer] / 1e9:.1f} |"


def prepare(case: Case, pipes: dict[str, Connection]) -> dict[str, Connection]:
    for name in case.contenders():
        pipes[name].send(case)
    return {name: pipes[name] for name in case.contenders()}


def main() -> None:
    parser = argparse.ArgumentParser(description="Time swinkit and timm on a CUDA GPU.")
    parser.add_argument("--model", choices=MODELS, action="append", help="only this model")
    parser.add_argument("--max-batch", type=int, default=256, help="the default is sized for an 80 GB card")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-compile", action="store_true", help="leave out the torch.compile cases")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    if options.rounds < 2 or options.max_batch < 1:
        parser.error("--rounds must be at least 2, and --max-batch at least 1")
    cases = [
        case._replace(batch=min(case.batch, options.max_batch))
        for case in CASES
        if case.model in (options.model or MODELS) and not (case.compiled and options.no_compile)
    ]

    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")  # in each of up to nine processes
    eager = {name: start(name) for name in CONTENDERS}
    compiled = {
        case: prepare(case, {name: start(name) for name in case.contenders()}) for case in cases if case.compiled
    }
    print(torch.cuda.get_device_name(), *(f"{name} {version(name)}" for name in ("torch", "triton", "timm")), sep=", ")
    print("Milliseconds a step, and the lead over the faster timm: median (quartiles) of", options.rounds, "rounds\n")
    titles = ["Model", "Batch", "Mode", "Precision", *CONTENDERS, "Lead", "SDPA's lead", "GB, ours / timm"]
    print("|", " | ".join(titles), "|\n" + "|---" * len(titles) + "|", flush=True)
    for pipes in compiled.values():  # nothing is timed while anything compiles
        for pipe in pipes.values():
            pipe.recv()
    for case in cases:
        if (pipes := compiled.get(case)) is None:
            for pipe in (pipes := prepare(case, eager)).values():
                pipe.recv()
        print(row(case, *measure(pipes, options.rounds)), flush=True)


if __name__ == "__main__":
    try:
        main()
    except BaseException:  # otherwise the contenders end by themselves, as their pipes close
        for process in multiprocessing.active_children():
            process.terminate()
        raise
