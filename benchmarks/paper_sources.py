"""The shared corpus, in the roles that the paper gives its own sources."""

import spurious as sp
from benchmarks.corpus import get_first_exchange, load_conversations

SCREENED = {"eval": ["bbh", "gsm8k", "swebench_mini"], "real": ["sharegpt", "claude_code"]}
HELD_OUT = {"eval": ["mmlu_pro", "humaneval"], "real": ["wildchat", "aider"]}
_MAX_CHARACTERS = {"user": 280, "assistant": 200}  # characters


def load_short_exchanges(names, selection=slice(None)):
    """Short enough to train on with one core."""

    def truncate_exchange(conversation):
        messages = get_first_exchange(conversation)["messages"]
        return [
            {"role": message["role"], "content": message["content"][: _MAX_CHARACTERS[message["role"]]]}
            for message in messages
        ]

    return [
        sp.Source(
            [truncate_exchange(conversation) for conversation in load_conversations(label, name)[selection]],
            label,
            name,
        )
        for label in names
        for name in names[label]
    ]
