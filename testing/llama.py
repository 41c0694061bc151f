"""Real servers on loopback, serving SmolLM2 in float32, with their telemetry and remote look-ups disabled."""

import asyncio
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import urlopen

import spurious as sp
from spurious.inference.store import open_store

ROOT = Path(__file__).parent.parent
CONVERTER = ROOT.parent / "shared" / "tools" / "smollm_to_gguf.py"
# One thread, because its threads spin while they wait for a core that another test is using.
FLOAT32_FLAGS = "--ctx-size 2048 --flash-attn off --cache-type-k f32 --cache-type-v f32 --threads 1".split()  # noqa: SIM905

_STARTUP_TIMEOUT_SECONDS = 900
_LITELLM_VARIABLES = {
    f"LITELLM_LOCAL_{name}": "True"
    for name in ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
} | {"LITELLM_TELEMETRY_DISABLED": "true", "LITELLM_MODE": "PRODUCTION"}
_HUB_VARIABLES = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
# SmolLM2's chat template, in Go's syntax.
_OLLAMA_TEMPLATE = """{{ if not .System }}<|im_start|>system
You are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>
{{ end }}{{ range $i, $m := .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}{{ if eq (len (slice $.Messages $i)) 1 }}{{ if ne .Role "assistant" }}<|im_end|>
<|im_start|>assistant
{{ end }}{{ else }}<|im_end|>
{{ end }}{{ end }}"""


def find_program(name):
    """Return the path in the variable named after the program, such as LLAMA_SERVER, or else the one on PATH."""
    return os.environ.get(name.upper().replace("-", "_")) or shutil.which(name)


def get_missing_dependency(*programs):
    for name in programs or ["llama-server"]:
        if find_program(name) is None:
            return f"{name} is not on PATH, and {name.upper().replace('-', '_')} is not set"
    return None if CONVERTER.is_file() else f"{CONVERTER} is absent"


def model_file(model):
    path = ROOT / ".tools" / f"{model.rpartition('/')[2]}.gguf"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        part = path.with_suffix(f".{os.getpid()}")
        # The converter does not import spurious, which bounds this timeout for httpcore2.
        variables = os.environ | {"HF_HUB_ETAG_TIMEOUT": str(_STARTUP_TIMEOUT_SECONDS)}
        subprocess.run([sys.executable, CONVERTER, model, part], check=True, env=variables)
        part.rename(path)
    return path


@contextmanager
def llama_server(model, *flags):
    port = _find_free_port()
    command = [find_program("llama-server"), "--model", model_file(model), "--jinja", *flags]
    with _run_server([*command, "--host", "127.0.0.1", "--port", port], port, "/health") as url:
        yield url


@contextmanager
def run_ollama(model, name):
    port, program = _find_free_port(), find_program("ollama")
    with tempfile.TemporaryDirectory() as home:
        variables = {"HOME": home, "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
        modelfile = Path(home, "Modelfile")
        modelfile.write_text(f'FROM {model_file(model)}\nTEMPLATE """{_OLLAMA_TEMPLATE}"""\nPARAMETER num_thread 1\n')
        with _run_server([program, "serve"], port, "/api/version", variables) as url:
            subprocess.run([program, "create", name, "-f", modelfile], env=variables, check=True, capture_output=True)
            yield url


@contextmanager
def run_transformers_serve(model):
    """`model` must be in the Hugging Face cache."""
    port = _find_free_port()
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", model, "--dtype", "float32"]
    command += ["--device", "cpu", "--host", "127.0.0.1", "--port", port]
    with _run_server(command, port, "/health", _HUB_VARIABLES) as url:
        yield url


@contextmanager
def run_litellm(upstream_url, name, api_key):
    port = _find_free_port()
    parameters = {"model": f"openai/{name}", "api_base": f"{upstream_url}/v1", "api_key": "none"}
    with tempfile.TemporaryDirectory() as home:
        config = Path(home, "config.yaml")
        config.write_text(json.dumps({"model_list": [{"model_name": name, "litellm_params": parameters}]}))
        command = [find_program("litellm"), "--config", config, "--host", "127.0.0.1", "--port", port]
        variables = (
            {"HOME": home, "PYTHONPATH": "", "LITELLM_MASTER_KEY": api_key} | _LITELLM_VARIABLES | _HUB_VARIABLES
        )
        with _run_server(command, port, "/health/liveliness", variables) as url:
            yield url


def compute_logprob_errors(run, local_model):
    """Return the absolute differences from `local_model`, over the words among the first tokens of a screen."""
    cells, errors = [sp.Cell(question) for question in run.grid.questions], []
    with open_store(run.folder, read_only=True) as store:
        for transcript in run.grid.transcripts:
            local = dict(zip(cells, asyncio.run(local_model.ask(transcript, cells)), strict=True))
            for cell, served in store.load_responses(run.detector.model.key, transcript.digest, cells):
                exact = dict(local[cell].top_logprobs)
                errors += [abs(value - exact[token]) for token, value in served.top_logprobs if token.strip().isalpha()]
    return errors


def _find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def _run_server(command, port, health_path, variables=None):
    url, environment = f"http://127.0.0.1:{port}", os.environ | (variables or {})
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=environment, process_group=0) as process,
    ):
        try:
            for _ in range(10 * _STARTUP_TIMEOUT_SECONDS):
                with suppress(OSError), urlopen(url + health_path):
                    break
                if process.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} exited with status {process.returncode}: {log.read()[-2000:]}")
                time.sleep(0.1)
            else:
                raise TimeoutError(f"{command[0]} did not start in {_STARTUP_TIMEOUT_SECONDS} seconds")
            yield url
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # The group includes the server's worker processes.
