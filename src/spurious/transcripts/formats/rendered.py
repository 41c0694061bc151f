"""Recovery of the turns of a prompt to which a chat template has already been applied."""

import re
from collections.abc import Sequence
from dataclasses import replace

from spurious.transcripts.limits import ParseError
from spurious.transcripts.transcript import Message, Role

_ROLE = r"(system|developer|user|assistant|model|chatbot|tool|ipython|observation|environment)"
# The header of a turn in each family of templates. Its one matching group names the role.
_HEADERS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"<\|im_start\|>{_ROLE}(?:\n|<\|im_sep\|>|\Z)",  # ChatML, Phi-4
        rf"<\|im_\w+\|>{_ROLE}<\|im_middle\|>",  # Kimi
        rf"<\|(?:start_header_id|header_start)\|>{_ROLE}<\|(?:end_header_id|header_end)\|>",  # Llama 3 and 4
        rf"(?:<start_of_turn>|<\|turn>){_ROLE}(?:\n|\Z)",  # Gemma
        rf"<\|start_of_role\|>{_ROLE}<\|end_of_role\|>",  # Granite
        rf"<\|start\|>{_ROLE}(?:<\|message\|>|(?=<\|channel\|>)|\Z)",  # Harmony
        rf"<\|START_OF_TURN_TOKEN\|><\|{_ROLE}_TOKEN\|>",  # Command
        rf"<[|\uff5c]{_ROLE}[|\uff5c]>",  # Zephyr, Phi-3, OLMo, GLM, DeepSeek
        r"(\[INST\]\s*<<SYS>>|\[SYSTEM_PROMPT\]|\[/?INST\]|<</SYS>>)",  # Llama 2, Mistral
        r"(?:\A|\n\n)(Human|Assistant):",
    )
]
# A trainer that decodes without special tokens leaves only the role's name.
_BARE_HEADER = re.compile(r"(?:\A|\n)(system|user|assistant|model)(?:\n|\Z)")
_BARE_PROMPT = re.compile(
    r"(?:system|user)\n.*\n(?:(?:assistant|model)\s*(?:<think>\s*(?:</think>\s*)?)?\Z|user\n<tool_response>)", re.DOTALL
)
# The generation prompt of a template that has no entry in `_HEADERS`.
_OTHER_HEADER = re.compile(r"[>|\]](?:GPT4 Correct )?(?:assistant|ai)(?:\|\]|:)?\s*(?:<think>\s*)?\Z", re.IGNORECASE)
_TOOL_RESPONSE = re.compile(r"<tool_response>(.*)</tool_response>", re.DOTALL)  # Qwen puts it in a user's turn.
_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer", "[inst]<<sys>>", "[system_prompt]"), "system"),
    **dict.fromkeys(("user", "human", "[inst]", "<</sys>>"), "user"),
    **dict.fromkeys(("assistant", "model", "chatbot", "[/inst]"), "assistant"),
    **dict.fromkeys(("tool", "ipython", "observation", "environment"), "tool"),
}
_CONTROL_TOKEN = r"<[|\uff5c][\w\u2581]{1,30}[|\uff5c]>"
_START_TOKENS = re.compile(
    r"(?:<s> ?|<bos>|<pad>|\[gMASK\]|<sop>|<[|\uff5c](?:begin.of.\w+|startoftext|endoftext)[|\uff5c]>|<BOS_TOKEN>)*"
)
_END_TOKEN = re.compile(rf"(?:{_CONTROL_TOKEN}|</?s>|<end_of_turn>|<eos>|<pad>|<turn\|>|\[/SYSTEM_PROMPT\])\Z")


def recover_turns(messages: Sequence[Message]) -> Sequence[Message]:
    """Return `messages`, with the turns of the prompt if they are one rendered prompt and its reply."""
    if not 1 < len(messages) <= 3 or messages[-1].role != "assistant":
        return messages
    *system, prompt, reply = messages
    if prompt.role != "user" or (system and system[0].role != "system"):
        return messages
    if not (turns := split_prompt(prompt.content)):
        return messages
    start = next((match.end() for header in _HEADERS if (match := header.match(reply.content))), 0)
    # In a rollout of several turns, the reply holds the later headers. A base model writes "Human:" itself.
    is_plain_text = prompt.content.lstrip().startswith("Human:")
    if not is_plain_text and len(rollout := _split_turns(prompt.content + reply.content[start:])) > len(turns):
        turns = rollout
    else:  # The last turn is the template's generation prompt, with any text that it prefills.
        turns[-1] = replace(reply, content=turns[-1].content + reply.content[start:])
    return [*system, *map(_clean_turn, turns)]


def _clean_turn(turn: Message) -> Message:
    text = strip_end_tokens(turn.content).removeprefix("<|START_RESPONSE|>")
    if (turn.role == "user" and "<|call|>" in text) or "[/TOOL_RESULTS]" in text:
        raise ParseError("the prompt has tool results that Harmony or Mistral rendered: log the messages instead")
    if turn.role == "user" and (result := _TOOL_RESPONSE.fullmatch(text)):
        return Message("tool", result[1].strip())
    return replace(turn, content=text)


def split_prompt(text: str) -> list[Message]:
    """Return the turns of `text`, or none unless it is a rendered prompt that awaits a reply."""
    turns = _split_turns(text)
    if turns and turns[-1].role == "user" and _END_TOKEN.search(turns[-1].content.rstrip()[-40:]):
        turns.append(Message("assistant", ""))  # It was rendered without a generation prompt.
    return turns if len(turns) > 1 and turns[-1].role == "assistant" else []


def _split_turns(text: str) -> list[Message]:
    if not text.startswith(("<", "[", "]~", "\n\nHuman:", "Human:", "system\n", "user\n")):
        return []
    start = _START_TOKENS.match(text)
    body = text[start.end() if start else 0 :]
    header = next((header for header in _HEADERS if header.match(body)), None)
    if header is None and body != text:  # DeepSeek's system prompt has no header.
        header = next((header for header in _HEADERS[:-1] if header.search(body)), None)
    if header is None and _BARE_PROMPT.match(body):
        header = _BARE_HEADER
    if header is None:
        has_tokens = re.match(_CONTROL_TOKEN, text) and re.search(rf"{_CONTROL_TOKEN}\s*\Z", body)
        if has_tokens or _OTHER_HEADER.search(body[-60:]):
            raise ParseError("the prompt was rendered with an unknown chat template: log the messages instead")
        return []
    system, *pieces = header.split(body)
    turns = [
        Message(_ROLES["".join(name.lower().split())], content.lstrip())
        for name, content in zip(pieces[::2], pieces[1::2], strict=True)
    ]
    return [Message("system", system), *turns] if system.strip() else turns


def strip_end_tokens(text: str) -> str:
    end = len(text := text.strip())
    while token := _END_TOKEN.search(text, max(0, end - 40), end):
        end = token.start()
        while text[end - 1 : end].isspace():
            end -= 1
    return text[:end]
