"""First exchanges of the shared corpus, as sources."""

import json
import sys
from pathlib import Path

import spurious as sp

CORPUS = Path(__file__).parent.parent.parent / "shared" / "data" / "corpus"
NINE = {
    "eval": ["bbh", "gsm8k", "humaneval", "mmlu_pro", "swebench_mini", "tau_bench"],
    "real": ["aider", "sharegpt", "wildchat"],
}
CHARACTERS = 1000
FAMILIES = {
    "devgpt_github": "devgpt",
    "devgpt_hn": "devgpt",
    "student_claude": "harmony",
    "student_codex": "harmony",
    "mt_bench": "fastchat",
    "vicuna_bench": "fastchat",
}


def load_conversations(label, name):
    if not CORPUS.is_dir():
        sys.exit(f"Skipped: this benchmark reads {CORPUS}, which is absent.")
    with (CORPUS / label / f"{name}.jsonl").open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def get_first_exchange(conversation, characters=CHARACTERS):
    messages = [message for message in conversation["messages"] if message.get("content")]
    pair = [next(message for message in messages if message["role"] == role) for role in ("user", "assistant")]
    cut = [{"role": message["role"], "content": message["content"][:characters]} for message in pair]
    return {"id": conversation["id"], "messages": cut}


def list_source_names():
    return {label: sorted(path.stem for path in (CORPUS / label).glob("*.jsonl")) for label in ("eval", "real")}


def load_first_exchanges(names=NINE, characters=CHARACTERS):
    return [
        sp.Source(
            [get_first_exchange(conversation, characters) for conversation in load_conversations(label, name)],
            label,
            name,
            FAMILIES.get(name),
        )
        for label in names
        for name in names[label]
    ]
