"""Timing candidates against each other, and printing tables."""

import gc
import statistics
import time
import tracemalloc

ROUNDS = 15
SLICE_SECONDS, WARM_UP_SECONDS = 0.004, 0.3


def race(candidates, rounds=ROUNDS):
    """Median seconds per call. Candidates take turns, so that drift hits them all alike.

    Each round is scaled to the median pace first. Otherwise, on a machine whose speed jumps, one
    candidate's median can come from a fast spell and another's from a slow one.
    """
    calls = {name: _calls_per_slice(run) for name, run in candidates.items()}
    laps = [
        {name: time_per_call(run, calls[name]) for name, run in candidates.items()}
        for _ in range(rounds)
    ]
    paces = [statistics.geometric_mean(lap.values()) for lap in laps]
    scales = [statistics.median(paces) / pace for pace in paces]
    return {
        name: statistics.median(lap[name] * scale for lap, scale in zip(laps, scales, strict=True))
        for name in candidates
    }


def race_in_a_loop(candidates, rounds=45):
    """`race`, after so many calls that the row functions have unrolled each structure."""
    for run in candidates.values():
        end = time.perf_counter() + WARM_UP_SECONDS
        while time.perf_counter() < end:
            run()
    return race(candidates, rounds)


def _calls_per_slice(run):
    run()
    return max(1, round(SLICE_SECONDS / time_per_call(run, 3)))


def time_per_call(run, calls):
    gc.disable()
    try:
        start = time.perf_counter()
        for _ in range(calls):
            run()
        return (time.perf_counter() - start) / calls
    finally:
        gc.enable()


def peak_bytes(run):
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def table(header, rows):
    lines = [header, ["---"] + ["--:"] * (len(header) - 1), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def micros(seconds):
    if seconds is None:
        return "wrong"
    return f"{seconds * 1e6:.2f}" if seconds < 1e-5 else f"{seconds * 1e6:,.0f}"
