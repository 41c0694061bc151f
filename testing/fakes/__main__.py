"""Runs one fake server until interrupted, so that a benchmark's client runs in a separate process."""

import argparse
import threading
from contextlib import suppress

from . import ROUTE_RULES, RULES, serve

parser = argparse.ArgumentParser(
    prog="python -m testing.fakes", description="Prints the URL. Totals are at GET /stats."
)
parser.add_argument("--rules", choices=RULES | ROUTE_RULES, default="gpt-5.6-luna")
parser.add_argument("--latency", type=float, default=0, help="seconds")
arguments = parser.parse_args()

with suppress(KeyboardInterrupt), serve((RULES | ROUTE_RULES)[arguments.rules], latency=arguments.latency) as fake:
    print(fake.url, flush=True)
    threading.Event().wait()
