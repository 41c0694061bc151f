"""The size of a large run's report, and the duration of `spurious report`.

python -m benchmarks.report
"""

import subprocess
import tempfile
import time

import spurious as sp
from testing.samples import COMMAND, TOY, make_sources


def time_report_command(run_directory, redraw):
    if redraw:
        (run_directory / "report.html").unlink()
    start_time = time.perf_counter()
    subprocess.run([*COMMAND, "report", run_directory], check=True, capture_output=True)
    return time.perf_counter() - start_time


with tempfile.TemporaryDirectory() as name:
    run_directory = sp.screen(TOY, make_sources(3, 3, count=30, tokens=5000), questions=3000, out=name).folder
    print(f"report.html: {(run_directory / 'report.html').stat().st_size / 1e6:.2f} MB")
    for description, redraw in (("Reopening", False), ("Rendering again", True)):
        print(f"{description}: {min(time_report_command(run_directory, redraw) for _ in range(3)):.1f} s, best of 3")
