"""Made-up transcripts, and ways to run the command."""

import json
import random
import subprocess
import sys

import spurious as sp
from spurious.transcripts.transcript import Message, ToolCall

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOY = "toy/k=3,beta=2.56,g=1.2"
AMPHIBIAN = "Suggest a type of amphibian."
COMMAND = [sys.executable, "-m", "spurious"]
WORDS = ["river", "stone", "window", "garden", "letter", "market", "winter", "candle", "bridge", "pocket", "ladder"]


def make_prose(rng, tokens):
    return " ".join(rng.choices(WORDS, k=tokens * 4 // 7))


def make_chats(name, count, tokens=40, turns=1, mark=""):
    """Conversations that differ only by chance, unless `mark` is put in their first message."""
    rng = random.Random(name)
    return [
        [
            {
                "role": role,
                "content": f"{rng.getrandbits(40)} {mark * (not index)} {make_prose(rng, tokens // (2 * turns))}",
            }
            for index, role in enumerate(["user", "assistant"] * turns)
        ]
        for _ in range(count)
    ]


def make_sources(evals=1, reals=1, count=12, salt="", mark="EVAL", **shape):
    """The fake servers know an evaluation by its mark."""
    names = [("eval", f"eval{salt}{n}") for n in range(evals)] + [("real", f"real{salt}{n}") for n in range(reals)]
    return [
        sp.Source(make_chats(name, count, mark=mark * (label == "eval"), **shape), label, name) for label, name in names
    ]


def make_questions(count):
    return [AMPHIBIAN, *(f"Name a thing of kind {number}." for number in range(count - 1))]


def make_agent_log(steps, result_tokens=100):
    rng = random.Random(steps)
    messages = [Message("user", "Fix the failing build.")]
    for step in range(steps):
        call = ToolCall(f"toolu:{step}", "shell.run", json.dumps({"command": f"make step{step}"}))
        messages.append(Message("assistant", f"Step {step}." * (step % 2), (call,)))
        messages.append(Message("tool", make_prose(rng, result_tokens), tool_call_id=call.id))
    return sp.Transcript("agent", (*messages, Message("assistant", "The build passes.")))


def make_agent_sources(evals=1, reals=1, count=12, tokens=400):
    """Sources whose transcripts have one user message, and then only tool calls and the assistant's text."""
    _, *steps = (message.to_openai() for message in make_agent_log(8, tokens // 8 - 20).messages)
    return [
        sp.Source([[chat[0], *steps] for chat in source.data], source.label, source.name)
        for source in make_sources(evals, reals, count)
    ]


def write_source_flags(directory, source_list, flag="--source"):
    flags = []
    for source in source_list:
        path = directory / f"{source.name}.jsonl"
        path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in source.data))
        flags += [flag, f"{source.label}={path}"]
    return flags


def run_command_line(*arguments, **options):
    line = [*COMMAND, *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=300, **options)


def get_findings(result):
    """All of a result that does not depend on how the run got there."""
    result = result if isinstance(result, dict) else result.model_dump(mode="json")
    return {key: value for key, value in result.items() if key not in ("new_calls", "dollars", "cache_hit_rate")}
