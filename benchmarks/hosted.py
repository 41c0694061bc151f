"""Hosted models, on the strict loopback fakes of the tests, each in a process of its own.

python -m benchmarks.hosted speed    calls per second, against a baseline asyncio loop over the official SDK
python -m benchmarks.hosted bill     the paper's screen on agent transcripts: bill, minimum and estimate
python -m benchmarks.hosted memory --questions 500|5000    peak memory for 75,000 or 750,000 cells
"""

import argparse
import asyncio
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from urllib.request import urlopen

import spurious as sp
from testing.fakes import ROUTE_RULES, RULES
from testing.samples import make_agent_sources, make_questions, make_sources

ALL_RULES = RULES | ROUTE_RULES
BILLED_RULES = ["gpt-5.6-luna", "claude-sonnet-5", "gemini-2.5-flash", "azure", "bedrock", "bedrock-openai"]
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}  # The client's CPU time suits a busy machine.
BASELINE_CALL_COUNT = 4000


@contextmanager
def run_fake_server(rules, latency):
    command = [sys.executable, "-m", "testing.fakes", "--rules", rules, "--latency", str(latency)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.kill()


def fetch_stats(url):
    with urlopen(f"{url.removesuffix('/v1')}/stats") as response:
        return json.load(response)


def run_paper_screen(rules, url, question_count, turns=12, **options):
    """If `turns` is None, the transcripts are agent runs."""
    shape = {"count": 30, "tokens": 4000}
    labelled_sources = make_sources(3, 2, turns=turns, **shape) if turns else make_agent_sources(3, 2, **shape)
    with tempfile.TemporaryDirectory() as run_directory:
        settings = {"questions": make_questions(question_count), "recipe": "paper", "full": True, "yes": True}
        spec, options = ALL_RULES[rules].spec, options | {"api_key_env": "BENCHMARK_KEY"}
        return sp.screen(spec, labelled_sources, base_url=url, out=run_directory, **settings, **options)


def create_baseline_client(rules, url, use_aiohttp):
    """Return the official SDK's client, and its method that sends a list of messages."""
    import anthropic
    import openai

    sdk, name = openai if rules.provider == "openai" else anthropic, rules.model
    options = {"base_url": url, "http_client": sdk.DefaultAioHttpClient() if use_aiohttp else None, "timeout": 600}
    if sdk is openai:
        client = openai.AsyncOpenAI(api_key="none", **options)
        return client, partial(client.chat.completions.create, model=name, reasoning_effort="none")
    if rules.cloud == "vertex":
        client = anthropic.AsyncAnthropicVertex(access_token="none", region="global", project_id="none", **options)
    else:
        client = (anthropic.AsyncAnthropicBedrock if rules.cloud else anthropic.AsyncAnthropic)(
            api_key="none", **options
        )
    return client, partial(client.messages.create, model=name, max_tokens=16, thinking={"type": "disabled"})


async def measure_sdk_throughput(rules, url, turns, clock, concurrency, use_aiohttp):
    transcripts = [chat for source in make_sources(3, 2, count=30, tokens=4000, turns=turns) for chat in source.data]
    (client, send), semaphore = (
        create_baseline_client(ALL_RULES[rules], url, use_aiohttp),
        asyncio.Semaphore(concurrency),
    )

    async def send_request(index):
        messages = [*transcripts[index % 150], {"role": "user", "content": f"Name a thing of kind {index}."}]
        async with semaphore:
            await send(messages=messages)

    await send_request(0)
    start_time = CLOCKS[clock]()
    await asyncio.gather(*map(send_request, range(BASELINE_CALL_COUNT)))
    rate = BASELINE_CALL_COUNT / (CLOCKS[clock]() - start_time)
    await client.close()
    return rate


def benchmark_throughput(options):
    configurations = [(concurrency, True) for concurrency in options.concurrencies]
    configurations += [(128, False)] * (options.clock == "wall")
    for rules in options.rules or ["gpt-5.6-luna"]:
        with run_fake_server(rules, 0.2) as url:
            run_paper_screen(rules, url, 1, 1)  # Warm-up, to exclude import time.
            for turns in options.turns:
                measure = partial(measure_sdk_throughput, rules, url, turns, options.clock)
                baseline_rate, best_configuration = max((asyncio.run(measure(*pair)), pair) for pair in configurations)
                start_time = CLOCKS[options.clock]()
                call_count = run_paper_screen(rules, url, options.questions, turns).result.calls
                rate = call_count / (CLOCKS[options.clock]() - start_time)
                print(
                    f"{rules}, {2 * turns} messages: spurious {rate:.0f} calls/s, baseline {baseline_rate:.0f} "
                    f"(concurrency, aiohttp: {best_configuration}); {rate / baseline_rate:.1f}x",
                    flush=True,
                )


def benchmark_cost(options):
    for rules in options.rules or BILLED_RULES:
        with run_fake_server(rules, 0.02) as url:
            screen = partial(run_paper_screen, rules, url, options.questions, None)
            expected = screen(dry_run=True).expected.dollars
            call_count, stats = screen().result.calls, fetch_stats(url)
        print(
            f"{rules}: {call_count:,} calls, bill ${stats['bill']:.2f}, minimum ${stats['min_bill']:.2f}, "
            f"dry run ${expected:.2f}",
            flush=True,
        )


def benchmark_memory(options):
    with run_fake_server("claude-sonnet-5", 0.02) as url:
        call_count = run_paper_screen("claude-sonnet-5", url, options.questions, turns=1).result.screen_calls
    print(f"{call_count:,} cells: peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=["speed", "bill", "memory"])
    parser.add_argument("--questions", type=int, default=500)
    parser.add_argument("--turns", type=int, nargs="+", default=[12, 1])
    parser.add_argument("--rules", nargs="+", choices=ALL_RULES)
    parser.add_argument("--clock", choices=CLOCKS, default="wall")
    parser.add_argument("--concurrencies", type=int, nargs="+", default=[128, 256, 512, 768])
    arguments = parser.parse_args()
    # An explicit key, so that no SDK searches for a cloud's credentials.
    os.environ.update(BENCHMARK_KEY="none", AWS_REGION="us-east-1", AWS_EC2_METADATA_DISABLED="true")
    os.environ.update(ANTHROPIC_VERTEX_REGION="global", ANTHROPIC_VERTEX_PROJECT_ID="none")
    {"speed": benchmark_throughput, "bill": benchmark_cost, "memory": benchmark_memory}[arguments.benchmark](arguments)
