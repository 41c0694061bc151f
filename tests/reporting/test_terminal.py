import os
import pty
import re
import subprocess
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import pytest

from spurious.inference import progress
from spurious.inference.progress import Progress
from testing.samples import COMMAND, TOY, make_sources, run_command_line, write_source_flags

COLOR_CODE = re.compile(r"\x1b\[(\d+;)*(3[0-8]|4[0-8]|9[0-7])[;m]")


def run_in_terminal(*arguments, **variables):
    master_fd, slave_fd = pty.openpty()
    environment = {"HOME": str(Path.cwd()), "PATH": os.environ["PATH"], "TERM": "xterm-256color", **variables}
    with subprocess.Popen([*COMMAND, *arguments], stdout=slave_fd, stderr=slave_fd, env=environment):
        os.close(slave_fd)
        output = b""
        with (
            os.fdopen(master_fd, "rb", buffering=0) as stream,
            suppress(OSError),
        ):  # Linux raises EIO when the terminal closes
            while chunk := stream.read(4096):
                output += chunk
    return output.decode()


def test_version(cli):
    assert cli("--version")[:2] == (0, f"spurious {version('spurious')}\n")


@pytest.mark.slow
def test_the_shell_completes_commands_and_flags():
    def get_completions(line):
        variables = {"_SPURIOUS_COMPLETE": "complete_bash", "COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
        executable = Path(COMMAND[0]).with_name("spurious")
        return subprocess.check_output([executable], env=os.environ | variables, text=True).split()

    assert sorted(get_completions("spurious sc")) == ["score", "screen"]
    assert get_completions("spurious report --no-e") == ["--no-excerpts"]


@pytest.mark.slow
def test_no_color_disables_color_in_help():
    assert COLOR_CODE.search(run_in_terminal("--help"))
    assert not COLOR_CODE.search(run_in_terminal("--help", NO_COLOR="1"))


@pytest.mark.parametrize("no_color", ["", "1"])
def test_no_color_disables_color_in_progress_bar(monkeypatch, capsys, no_color):
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm-256color", "NO_COLOR": no_color}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(progress, "_BAR_SECONDS", 0)
    with progress.open_terminal_reporter() as reporter:
        reporter.update_progress(Progress(5, 10, 0.0, None))
    output = capsys.readouterr().err
    assert "5/10" in output and bool(COLOR_CODE.search(output)) != bool(no_color)


@pytest.mark.slow
def test_piped_output_is_plain_and_user_text_is_escaped(tmp_path):
    (tmp_path / "questions").write_text("[bold]\x1b[2J :smile:")
    process = run_command_line(
        "screen",
        "--model",
        TOY,
        "--questions",
        "questions",
        "--out",
        "run",
        *write_source_flags(tmp_path, make_sources()),
    )
    assert "[bold]\\x1b[2J :smile:" in process.stdout and "\x1b" not in process.stdout + process.stderr
    assert process.stderr == "Saved run/detector.json and run/report.html.\n"
