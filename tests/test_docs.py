"""Every command and Python example in the manual, as it is written.

Each model's name leads to a tiny checkpoint or a loopback fake, and each path to made-up transcripts.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner
from inspect_ai import Task, eval
from inspect_ai._cli.main import inspect
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_scout._cli.main import scout

import spurious as sp
from spurious.models.hosted.providers import PROVIDERS
from testing.fakes import RULES, serve
from testing.samples import make_chats, make_questions, make_sources
from testing.tiny import save_checkpoint

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = [
    pytest.param(kind, text, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, (kind, text) in enumerate(re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S), 1)
    if kind not in ("text", "yaml")  # These are data.
]
LUNA = "openai/gpt-5.6-luna"
CHECKPOINTS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")]
CHECKPOINTS += [f"checkpoints/step-{step}000" for step in (1, 2, 3)]


def save_chats(path, mark=""):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(
        "".join(json.dumps({"messages": chat}) + "\n" for chat in make_chats(path, 10, 16, mark=mark))
    )


def run_evaluation(task, directory):
    def answer(*_):
        return ModelOutput.from_content("mockllm", "Sorted.").model_copy(update={"usage": ModelUsage()})

    [log] = eval(task, get_model("mockllm/model", custom_outputs=answer), log_dir=directory, display="none")
    assert log.status == "success"
    return Path(log.location)


def make_samples(name):
    return [Sample(chat[0]["content"], target="Sorted.") for chat in make_chats(name, 10, 16, mark="EVAL")]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """The folder that the manual's reader has, and their servers."""
    directory = tmp_path_factory.mktemp("manual")
    with serve(RULES["gpt-5.6-luna"]) as luna, serve(RULES["vllm"]) as vllm, pytest.MonkeyPatch.context() as patch:
        patch.setitem(PROVIDERS, "openai", replace(PROVIDERS["openai"], url=luna.url))
        patch.setenv("XDG_DATA_HOME", str(directory / "data"))
        patch.setenv("XDG_CACHE_HOME", str(directory / "cache"))
        patch.setenv("OPENAI_API_KEY", "key")
        # Other tests cover large screens, which would take most of the time here.
        patch.setattr(
            "spurious.screening.planning.builtin_questions", lambda count, seed: sp.builtin_questions(12, seed)
        )
        patch.setattr("spurious.screening.demo.QUESTIONS", 2)
        with chdir(directory):
            Path(".env").write_text("OPENAI_API_KEY=key\n")
            Path("our_prompt.txt").write_text("You help with bookings.")
            for seed, name in enumerate(CHECKPOINTS):
                save_checkpoint(Path(name), seed=seed)
            for path in ("new_logs/a.jsonl", "petri_logs/a.jsonl", "with.jsonl"):
                save_chats(path, "EVAL")
            for path in ("chats.jsonl", "other.jsonl", "without.jsonl", ".codex/sessions/a.jsonl", "export/a.jsonl"):
                save_chats(path)
            for name in ("gpqa", "swe-smith", "sharegpt", "swe-chat"):
                save_chats(f"public/{name}")
            shutil.make_archive("export", "zip", "export")
            run_evaluation(Task(make_samples("logs")), "logs").rename("logs/run.eval")
            run_evaluation(Task(make_samples("other")), "logs").rename("other.eval")
            sp.screen(LUNA, make_sources(count=24), questions=make_questions(12), calls=4, out="run")
            sp.screen(f"hf/{CHECKPOINTS[0]}", make_sources(count=10), questions=3, out="spurious-demo")
            for name in "abc":
                sp.screen(f"toy/seed={ord(name)}", make_sources(count=10), questions=12, full=True, out=f"run-{name}")
        yield directory, vllm


@pytest.mark.usefixtures("reference_mirror")
@pytest.mark.parametrize(("kind", "text"), BLOCKS)
def test_an_example_runs(workspace, cli, tmp_path, monkeypatch, kind, text):
    directory, vllm = workspace
    shutil.copytree(directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr("spurious.integrations.shared_scorer.user_cache_path", lambda name: tmp_path / "cache")
    for output_name in re.findall(r'--out ([\w-]+)|out="([\w-]+)"|(spurious demo)', text):
        shutil.rmtree("".join(output_name).replace(" ", "-"), ignore_errors=True)
    for documented, replacement in {
        "openai/NAME": f"openai/{vllm.rules.model}",
        "http://localhost:8000/v1": vllm.url,
        "--ray 10.0.0.1:6379": "--ray 127.0.0.1:6379 --dry-run",  # test_cluster.py starts a real one
        "--steps 200": "--steps 2",
        "prompts=20": "prompts=1",
        "questions generate": "questions generate --prompts 1",
        "--fail-above 0.8": "--fail-above 1",
        "=@": "=public/",  # test_hub.py reads those
        "=public/reference": "=@reference",
        "~/": "",
    }.items():
        text = text.replace(documented, replacement)

    if kind == "python":
        names = {"sp": sp, "samples": make_samples("quiz")}
        exec(text, names)
        if "quiz" in names:
            run_evaluation(names["quiz"](), "quiz")
        return
    assert kind in ("sh", "console")
    lines = re.findall(r"^\$ (.*)", text, re.M) if kind == "console" else text.replace("\\\n", "").splitlines()
    for line in lines:
        line, _, stdin_path = line.partition(" > ")[0].partition(" < ")
        with Path(stdin_path or os.devnull).open() as stdin:
            monkeypatch.setattr(sys, "stdin", stdin)
            run_line(shlex.split(line, comments=True), cli)


def run_line(words, cli):
    match words:
        case ["spurious", *arguments]:
            code, _, messages = cli(*arguments)
            assert code == 0, messages
        case ["inspect" | "scout" as program, *arguments]:
            command, quiet = {"inspect": inspect, "scout": scout}[program], ["--display", "none"]
            ran = CliRunner().invoke(command, [*arguments, *quiet], input="o\n", catch_exceptions=False)
            assert ran.exit_code == 0, ran.output
        # These take minutes, so they are only checked: the script, the target or the extras must exist.
        case ["python", "-m", module, *_]:
            assert (ROOT / f"{module.replace('.', '/')}.py").is_file()
        case ["make", target]:
            subprocess.run(["make", "--dry-run", target], cwd=ROOT, check=True, capture_output=True)
        case ["pip", "install", project]:
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
            assert set(re.findall(r"\w+", project)) <= set(extras)
        case _:
            pytest.fail(f"No test runs {words}.")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_resolves(page):
    for path, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.is_file()
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
