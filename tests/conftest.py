import sys

import pytest

import spurious as sp
from spurious.cli.main import main
from spurious.inference import scheduler
from spurious.transcripts.reference import download
from testing.fakes import ROUTE_RULES, RULES, serve
from testing.reference import serve_reference_suite
from testing.samples import make_questions, make_sources

collect_ignore = ["live"]  # `make test-live` names it.


@pytest.fixture(autouse=True)
def private_home(tmp_path, monkeypatch):
    """No test sees the user's keys, .env file or saved scores."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("spurious.scoring.setup.user_cache_path", lambda name: tmp_path / "cache")
    monkeypatch.setattr("spurious.scoring.check.check.user_cache_path", lambda name: tmp_path / "cache")
    monkeypatch.setattr("spurious.screening.question_generation.user_cache_path", lambda name: tmp_path / "cache")
    monkeypatch.setattr(scheduler, "FIRST_RETRY_SECONDS", 0.002)
    monkeypatch.setattr(download, "user_cache_path", lambda name: tmp_path / "cache")
    monkeypatch.setattr(download, "RETRY_DELAYS_SECONDS", (0, 0))
    monkeypatch.setenv(download.MIRROR_VARIABLE, "no-mirror:")  # A download fails before it opens a connection.
    for provider in ("OPENAI", "ANTHROPIC", "OPENROUTER", "GEMINI", "GOOGLE"):
        monkeypatch.delenv(f"{provider}_API_KEY", raising=False)


@pytest.fixture(scope="module", autouse=True)
def plots_only_where_tested(request):
    """Laying out a report's plots would take most of a small screen's time. The paper's studies' are still drawn."""

    def render_stub(plot, kind):
        if plot.name.startswith(("toy", "whitebox", "chameleon")):
            from matplotlib.figure import Figure

            plot.draw(Figure().subplots())
        return b"<svg></svg>"

    with pytest.MonkeyPatch.context() as patch:
        if request.path.parent.name not in ("audit", "reporting"):
            patch.setattr("spurious.reporting.plots._render_plot", render_stub)
        yield


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run the command in this process. Gives its exit code, stdout and stderr."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["spurious", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or 0, *capsys.readouterr()

    return run


@pytest.fixture
def reference_mirror():
    with serve_reference_suite() as mirror:
        yield mirror


class Hosted:
    """A fake provider, and a small screen of it."""

    def __init__(self, fake, out):
        self.fake, self.out = fake, out
        self.spec = fake.rules.spec

    def screen(self, given=None, **options):
        defaults = {
            "questions": make_questions(6),
            "full": True,
            "calls": None if options.get("recipe") else 6,
            "out": self.out,
            "yes": True,
            "base_url": self.fake.url,
        }
        return sp.screen(self.spec, given or make_sources(), **defaults | options)

    def screening_calls(self):
        return [record for record in self.fake.log if record.question in set(make_questions(600))]


@pytest.fixture
def hosted(tmp_path):
    servers = []

    def start(rules="gpt-5.6-luna", **options):
        servers.append(serve((RULES | ROUTE_RULES)[rules] if isinstance(rules, str) else rules, **options))
        return Hosted(servers[-1].__enter__(), tmp_path / f"run{len(servers)}")

    yield start
    for server in servers:
        server.__exit__(None, None, None)
