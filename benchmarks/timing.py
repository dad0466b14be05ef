"""Interleaved timing: contenders take turns, so that a slow spell of the machine hits them all."""

import statistics
import time
from collections.abc import Callable, Mapping

Rounds = dict[str, list[float]]


def interleave(
    contenders: Mapping[str, Callable[[], object]],
    rounds: int,
    calls: int = 1,
    warmup: int = 2,
    synchronize: Callable[[], object] = lambda: None,
    settle: float = 0.0,
) -> Rounds:
    """Each contender's seconds a call, in each round. `settle` lets the last one's threads stop spinning."""
    for run in contenders.values():
        for _ in range(warmup):
            run()
    names = list(contenders)
    seconds: Rounds = {name: [] for name in names}
    for index in range(rounds):
        first = index % len(names)
        for name in names[first:] + names[:first]:
            time.sleep(settle)
            synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                contenders[name]()
            synchronize()
            seconds[name].append((time.perf_counter() - start) / calls)
    return seconds


def lead(ours: list[float], theirs: list[float]) -> tuple[float, float, float]:
    """How many times as fast we were, round by round: the median and the two quartiles."""
    low, median, high = statistics.quantiles([t / o for o, t in zip(ours, theirs, strict=True)], method="inclusive")
    return median, low, high
