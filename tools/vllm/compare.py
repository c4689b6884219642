"""Times stock vLLM and vLLM with moe_hal by `vllm bench serve`, one request at a time.

Every server stays up, and they take turns, so that a change in the machine's speed falls on all alike. Other flags go
to each `vllm serve`.
"""

import argparse
import io
import os
from contextlib import ExitStack, redirect_stdout
from statistics import median

from servers import GRANITE, LOOPBACK_ONLY, Server, serving

Rates = tuple[float, float]


def measure(server: Server, options: argparse.Namespace, seed: int) -> Rates:
    """Tokens a second in prefill and in decoding. It calls the command's function, to import vLLM only once."""
    from vllm.benchmarks import serve
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    flags = {
        "--base-url": server.url,
        "--model": server.model,
        "--tokenizer": options.model,
        "--dataset-name": "random",
        "--random-input-len": options.prompt_tokens,
        "--random-output-len": options.new_tokens,
        "--num-prompts": 1,
        "--temperature": 0,
        "--seed": seed,
    }
    parser = FlexibleArgumentParser()
    serve.add_cli_args(parser)
    arguments = parser.parse_args(
        [*(f"{flag}={value}" for flag, value in flags.items()), "--ignore-eos", "--disable-tqdm"]
    )
    with redirect_stdout(io.StringIO()) as output:
        result = serve.main(arguments)
    if result["completed"] != 1:
        raise SystemExit(f"{output.getvalue()}\nthe request failed")
    return 1000 * result["total_input_tokens"] / result["median_ttft_ms"], 1000 / result["median_tpot_ms"]


def take_turns(servers: dict[str, Server], options: argparse.Namespace) -> dict[str, list[Rates]]:
    names = list(servers)
    rounds: dict[str, list[Rates]] = {name: [] for name in names}
    for turn in range(options.rounds + 1):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            prefill, decoding = measure(servers[name], options, seed=turn)
            print(f"{f'round {turn}' if turn else 'warm-up'}, {name}: {prefill:.1f} and {decoding:.1f}", flush=True)
            if turn:
                rounds[name].append((prefill, decoding))
    return rounds


def print_table(rounds: dict[str, list[Rates]]) -> None:
    """Medians. A ratio is the median of each round's own, with the least and the most."""
    print("\n| | Prefill, tokens/s | Against stock | Decoding, tokens/s | Against stock |\n|---|---|---|---|---|")
    for name, own in rounds.items():
        cells = [name]
        for phase in range(2):
            ratios = [ours[phase] / stock[phase] for ours, stock in zip(own, rounds["stock"], strict=True)]
            cells.append(f"{median(each[phase] for each in own):.1f}")
            cells.append("" if name == "stock" else f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
        print("|", " | ".join(cells), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=GRANITE, help="a float model: a name on the Hub, or a folder")
    parser.add_argument("--quantized", action="append", default=[], help="a quantised copy, to time with moe_hal too")
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    options, flags = parser.parse_known_args()

    # Left to itself, vLLM keeps a core for its scheduler. With the scheduler in the worker's process it needs none.
    threads = {"OMP_NUM_THREADS": str(options.threads), "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    os.environ.update(LOOPBACK_ONLY, **threads, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    contenders = {"stock": (options.model, "0"), "moe_hal": (options.model, "1")}
    contenders |= {f"moe_hal, {folder}": (folder, "1") for folder in options.quantized}
    with ExitStack() as stack:
        servers = {}
        for name, (model, switch) in contenders.items():
            servers[name] = stack.enter_context(serving(model, ["--no-enable-prefix-caching", *flags], switch=switch))
            print(f"{name}: {servers[name].summary or 'ready'}", flush=True)
        print_table(take_turns(servers, options))


if __name__ == "__main__":
    main()
