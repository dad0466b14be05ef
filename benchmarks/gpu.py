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

import swinkit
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
    "optimize": {"SWINKIT_KERNEL": "triton"},
    "swinkit sdpa": {"SWINKIT_KERNEL": "sdpa"},
    "timm": {"TIMM_FUSED_ATTN": "1"},
    "timm fused": {"TIMM_FUSED_ATTN": "2"},
    "timm compiled": {"TIMM_FUSED_ATTN": "1"},
    "timm fused compiled": {"TIMM_FUSED_ATTN": "2"},
    "timm fused compiled, graphs": {"TIMM_FUSED_ATTN": "2"},  # what mode="reduce-overhead" does
}
TURN = 0.1  # seconds that a contender is timed for in each round


class Case(NamedTuple):
    model: str
    batch: int
    training: bool = False
    precision: str = "bf16"  # bf16 or fp32 throughout, or "autocast" to bf16 over fp32 weights
    compiles: bool = False

    def contenders(self) -> list[str]:
        def takes_part(name: str) -> bool:
            if "compiled" in name:
                return self.compiles and (self.batch == 1 or "graphs" not in name)
            if name == "optimize":
                return not self.training and self.precision == "bf16"
            return name != "timm fused" or self.model not in ("SwinV2-T", "ViT-B")  # these attend in one way only

        return list(filter(takes_part, CONTENDERS))

    def __str__(self) -> str:
        return f"{self.model} | {self.batch} | {'training' if self.training else 'inference'} | {self.precision}"


CASES = [
    Case("Swin-T", 256, compiles=True),
    Case("Swin-T", 256, True, "autocast", compiles=True),
    Case("Swin-T", 1, compiles=True),
    Case("Swin-T", 256, False, "autocast"),
    Case("Swin-T", 64, False, "fp32"),
    *(
        Case(model, batch, *mode)
        for model, batch in (("SwinV2-T", 256), ("Swin-B 384", 64), ("ViT-B", 256))
        for mode in ((False, "bf16"), (True, "autocast"))
    ),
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
    model, images = model.to(dtype=dtype, memory_format=layout), images.contiguous(memory_format=layout)
    model.train(case.training)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True) if case.training else None
    if contender == "optimize":
        model = swinkit.optimize(model, "bf16")
    if "compiled" in contender:
        torch._inductor.config.triton.cudagraphs = "graphs" in contender
        model.compile(fullgraph=True, backend=backend)

    def step() -> None:
        with torch.inference_mode(not case.training):
            with torch.autocast("cuda", torch.bfloat16, enabled=case.precision == "autocast"):
                logits = model(images)
            if optimizer:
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
            if "compiled" not in contender:
                if not contender.startswith("timm"):
                    step()  # compiles our kernels
                    torch.cuda.empty_cache()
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
    ours = "optimize" if "optimize" in median else "swinkit"
    peer = min((name for name in median if name.startswith("timm")), key=median.__getitem__)
    cells = [f"{1000 * median[name]:.2f}" if name in median else "" for name in CONTENDERS]
    cells.append("{:.2f} ({:.2f}-{:.2f})".format(*lead(seconds[ours], seconds[peer])))
    cells.append(f"{memory[ours] / 1e9:.1f} / {memory[peer] / 1e9:.1f}" if case.training else "")
    return f"| {case} | {' | '.join(cells)} |"


def prepare(case: Case, pipes: dict[str, Connection]) -> dict[str, Connection]:
    """Hands the case to those of the processes that take part in it."""
    pipes = {name: pipe for name, pipe in pipes.items() if name in case.contenders()}
    for pipe in pipes.values():
        pipe.send(case)
    return pipes


def wait_for(pipes: dict[str, Connection]) -> dict[str, Connection]:
    for pipe in pipes.values():
        pipe.recv()
    return pipes


def main() -> None:
    parser = argparse.ArgumentParser(description="Time swinkit and timm on a CUDA GPU.")
    parser.add_argument("--model", choices=MODELS, action="append", help="only this model")
    parser.add_argument("--max-batch", type=int, default=256, help="the default is sized for an 80 GB card")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-compile", action="store_true", help="leave out timm under torch.compile")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA GPU")
    if options.rounds < 2 or options.max_batch < 1:
        parser.error("--rounds must be at least 2, and --max-batch at least 1")
    cases = [
        case._replace(batch=min(case.batch, options.max_batch), compiles=case.compiles and not options.no_compile)
        for case in CASES
        if case.model in (options.model or MODELS)
    ]

    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "3")  # in each of up to seven processes
    eager = {name: start(name) for name in CONTENDERS if "compiled" not in name}
    compiled = [
        prepare(case, {name: start(name) for name in case.contenders() if "compiled" in name}) for case in cases
    ]
    print(torch.cuda.get_device_name(), *(f"{name} {version(name)}" for name in ("torch", "triton", "timm")), sep=", ")
    print("Milliseconds a step, and the lead over the fastest timm: median (quartiles) of", options.rounds, "rounds\n")
    titles = ["Model", "Batch", "Mode", "Precision", *CONTENDERS, "Lead", "GB, ours / timm"]
    print("|", " | ".join(titles), "|\n" + "|---" * len(titles) + "|", flush=True)
    for case, pipes in zip(cases, list(map(wait_for, compiled)), strict=True):  # nothing is timed during a compilation
        print(row(case, *measure(wait_for(prepare(case, eager)) | pipes, options.rounds)), flush=True)


if __name__ == "__main__":
    try:
        main()
    except BaseException:  # otherwise the contenders end by themselves, as their pipes close
        for process in multiprocessing.active_children():
            process.terminate()
        raise
