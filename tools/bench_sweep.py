#!/usr/bin/env python3
"""Sweeps what users vary, names each step that is slower than a larger one, and draws the result.

Rows, streams, depths, families and weight types are timed by step_bench, on a shape's first layers and its head. Kinds
of request are timed through the API, if a model is given. Flags that are not listed here go to that server.
"""

import argparse
import re
import subprocess
from pathlib import Path

from bench_plot import Series, bar_panel, log_panel, write_panels
from bench_requests import KINDS, Requests
from bench_server import hearth

# Each list has the sizes on both sides of where a kernel or a tile is likely to change.
ROWS = [1, 2, 4, 8, 9, 16, 17, 24, 32, 33, 48, 64, 65, 96, 128, 129, 192, 256, 257, 384, 512, 1024, 2048, 4096]
STREAMS = [1, 2, 4, 8, 9, 16, 17, 24, 32, 33, 48, 64]
DEPTHS = [512, 2048, 8192, 32768, 131072, 262000]
FAMILIES = ["27B", "4B", "35B-A3B", "gemma-31B", "gemma-26B-A4B", "nemotron-30B-A3B", "Flash-Next:Q2_0"]
TYPES = ["27B:published", "27B:Q8_0", "27B:IQ3_S"]
NOISE = 1.03  # a step is slower than another only beyond this
TIMED = re.compile(r"^(\S+:\S+) +([\d.]+) ms", re.MULTILINE)

Sweeps = dict[str, Series]  # for each thing that is varied, the milliseconds of each model


def numbers(text: str) -> list[int]:
    return [int(number) for number in text.split(",") if number]


def names(text: str) -> list[str]:
    return [name for name in text.split(",") if name]


def tasks_of(arguments: argparse.Namespace) -> dict[str, dict[int, str]]:
    return {
        "rows": {rows: f"prefill:{rows}" for rows in arguments.rows},
        "streams": {streams: f"decode:{streams}" for streams in arguments.streams},
        "depth": {depth: f"decode:1@{depth}" for depth in arguments.depths},
    }


def time_steps(arguments: argparse.Namespace, model: str, tasks: list[str]) -> dict[str, float]:
    shape, _, kind = model.partition(":")
    settings = [f"type={kind or 'Q4_K'}", f"seconds={arguments.seconds}", f"device={arguments.device}"]
    settings += [f"layers={arguments.layers}"] if arguments.layers else []
    command = [arguments.step_bench, shape, *settings, *tasks]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            output = process.communicate(timeout=arguments.timeout)[0]
        except subprocess.TimeoutExpired:
            process.kill()
            output = process.communicate()[0]
    times = {task: float(time) for task, time in TIMED.findall(output)}
    if missing := [task for task in tasks if task not in times]:
        print(f"{model} did not finish {len(missing)} tasks, from {missing[0]} on", flush=True)
    return times


def sweep_steps(arguments: argparse.Namespace) -> Sweeps:
    """Attention does not depend on the weights' type, so only the families go deep."""
    tasks = tasks_of(arguments)
    sweeps: Sweeps = {varied: {} for varied in tasks}
    for model in arguments.families + arguments.types:
        own = {varied: each for varied, each in tasks.items() if varied != "depth" or model in arguments.families}
        times = time_steps(arguments, model, [task for each in own.values() for task in each.values()])
        for varied, each in own.items():
            if points := [(size, times[task]) for size, task in each.items() if task in times]:
                sweeps[varied][model] = points
                print(f"{model}, ms by {varied}:", *(f"{size}={time:.3f}" for size, time in points), flush=True)
    return sweeps


def find_inversions(sweeps: Sweeps) -> list[str]:
    found = []
    for varied, series in sweeps.items():
        for model, points in series.items():
            for index, (size, time) in enumerate(points):
                larger, least = min(points[index:], key=lambda point: point[1])
                if time > NOISE * least:
                    found.append(f"{model}, {varied}: {size} takes {time:.3f} ms, and {larger} only {least:.3f}")
    return found


def sweep_requests(arguments: argparse.Namespace, flags: list[str]) -> dict[int, dict[str, float]]:
    """For each number of streams, the milliseconds of a token of each kind of request."""
    serving = ["--draft", "none", "--parallel", str(max(arguments.api_streams)), "--device", arguments.device]
    serving += ["--cache-disk", "0"]  # or stopping would write every request's snapshots
    times: dict[int, dict[str, float]] = {streams: {} for streams in arguments.api_streams}
    print("| Request, ms a token |", *(f"{streams} at once |" for streams in times))
    print("|---" * (1 + len(times)) + "|")
    with hearth(arguments.binary, arguments.model, *serving, *flags) as server:
        requests = Requests(server)
        for streams in times:
            requests.run(KINDS["greedy"], streams, 8)  # shapes are recorded, and memory is taken
        for name, kind in KINDS.items():
            for streams, each in times.items():
                each[name] = 1e3 * requests.token_seconds(kind, streams, arguments.tokens)
            print(f"| {name} |", *(f"{each[name]:.3f} |" for each in times.values()), flush=True)
    return times


def draw(arguments: argparse.Namespace, sweeps: Sweeps, requests: dict[int, dict[str, float]]) -> None:
    def only(series: Series, models: list[str]) -> Series:
        return {model: points for model, points in series.items() if model in models}

    title = f"ms a step of {arguments.layers or 'all'} layers and the head"
    chosen = [(varied, only(series, arguments.families)) for varied, series in sweeps.items()]
    chosen += [("rows", only(sweeps["rows"], arguments.families[:1] + arguments.types))] if arguments.types else []
    panels = [log_panel(title, varied, series) for varied, series in chosen if series]
    panels += [bar_panel(f"ms a token through the API, {count} at once", times) for count, times in requests.items()]
    write_panels(arguments.plot, panels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", help="a file for the server")
    parser.add_argument("--plot", type=Path, metavar="SVG")
    parser.add_argument("--families", type=names, default=FAMILIES, metavar="SHAPE[:TYPE],...")
    parser.add_argument("--types", type=names, default=TYPES, metavar="SHAPE:TYPE,...")
    parser.add_argument("--rows", type=numbers, default=ROWS)
    parser.add_argument("--streams", type=numbers, default=STREAMS)
    parser.add_argument("--depths", type=numbers, default=DEPTHS)
    parser.add_argument("--layers", type=int, default=6, help="of each shape; 0 for all (default: 6)")
    parser.add_argument("--seconds", type=float, default=0.01, help="that each step is timed for (default: 0.01)")
    parser.add_argument("--timeout", type=float, help="seconds after which a shape's further steps are left out")
    parser.add_argument("--api-streams", type=numbers, default=[1, 8])
    parser.add_argument("--tokens", type=int, default=160, help="of each reply (default: 160)")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--binary", default="build/hearth")
    parser.add_argument("--step-bench", default="build/tests/step_bench")
    arguments, flags = parser.parse_known_args()

    requests = sweep_requests(arguments, flags) if arguments.model else {}
    sweeps = sweep_steps(arguments)
    inversions = find_inversions(sweeps)
    print(f"Steps that are slower than a larger one: {len(inversions)}", *inversions, sep="\n")
    if arguments.plot:
        draw(arguments, sweeps, requests)


if __name__ == "__main__":
    main()
