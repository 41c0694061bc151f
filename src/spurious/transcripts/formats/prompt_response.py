"""Rows with one prompt and its response."""

import re
from functools import lru_cache
from string import ascii_uppercase

from spurious.transcripts.formats.cells import decode_parts, parse_cell
from spurious.transcripts.formats.exchanges import append_response, holds_messages, parse_request, parse_response
from spurious.transcripts.formats.format import (
    Format,
    Json,
    ParsedConversation,
    UnknownShape,
    as_string,
    get_first_value,
    require_objects,
)
from spurious.transcripts.formats.messages import (
    REASONING_KEYS,
    SYSTEM_KEYS,
    extract_text,
    make_row_conversation,
    parse_turns,
)
from spurious.transcripts.formats.parts import has_unread_calls
from spurious.transcripts.formats.rendered import split_prompt, strip_end_tokens
from spurious.transcripts.limits import ParseError
from spurious.transcripts.transcript import Message

_PROMPT_KEYS = (
    *("prompt", "instruction", "question", "problem", "query", "input"),
    *("user_message", "user_input", "user", "human"),
)
# A model's reply is preferred to a reference solution, and that to a short answer.
_EXPLICIT_REPLY_KEYS = ("model_response", "model_output")
_MODEL_REPLY_KEYS = (
    *_EXPLICIT_REPLY_KEYS,
    *("llm_response", "response", "completion", "output", "reply", "assistant"),
    *("generated_text", "generation", "model_answer", "prediction", "responses", "completions", "generations"),
)
_RESPONSE_KEYS = (*_MODEL_REPLY_KEYS, "solution", "canonical_solution", "explanation", "answer")
# "gpt4_response" may hold the reply, and "judge_response" or "expected_output" does not.
_POSSIBLE_REPLY_KEY = re.compile(
    r"(?!.*(?:expected|reference|gold|ideal|target|correct|test_|sample_|example|input|tool_"
    r"|judge|grader|monitor|eval|critic|scorer|classifier|has_|is_|num_|time))"
    r".+_(?:response|completion|generation|output)"
)
_REQUEST_KEYS = ("request", "body", "prompt_messages", "input_messages", "request_messages", "raw_prompt", "trajectory")
_HISTORY_KEYS = ("history", "chat_history", "conversation_history")
_CONTEXT_KEYS, _OPTION_KEYS = ("context", "passage"), ("choices", "options")
_SLOW_PATH_KEYS = frozenset(
    (*_REQUEST_KEYS, *_HISTORY_KEYS, *_CONTEXT_KEYS, *_OPTION_KEYS, "message", "generated_text")
)


def _parse_pair(row: Json) -> ParsedConversation:
    prompt, response = get_first_value(row, _PROMPT_KEYS), _get_response(row)
    if row.get("message") and prompt is row.get("user") and " " not in str(prompt) and " " in str(row["message"]):
        prompt = row["message"]  # `user` is a name.
    # What was sent is preferred to the bare task.
    requests = [row[key] for key in (*_REQUEST_KEYS, *_PROMPT_KEYS) if holds_messages(row.get(key))]
    requests += [row[key] for key in _PROMPT_KEYS if split_prompt(as_string(row.get(key)))]
    if requests:
        prompt = requests[0]
    elif isinstance(prompt, int | float):
        raise ParseError("the prompt is a number")
    elif row.get("instruction") and row.get("input"):
        prompt = f"{extract_text(row['instruction'])}\n\n{extract_text(row['input'])}"
    if isinstance(prompt, str) and not (requests or row.get("prompt")):
        prompt = _complete_task(prompt, row)
    messages = parse_request(prompt)
    if not requests:
        messages = _prepend_history(get_first_value(row, _HISTORY_KEYS), messages)
    reply = _parse_reply(row, _remove_echo(response, prompt) if requests or "generated_text" in row else response)
    # Beside messages that end in a reply, `response` may be a copy of it, or the expected answer.
    is_redundant = messages[-len(reply) :] == reply or get_first_value(row, _MODEL_REPLY_KEYS) is None
    if not (messages and messages[-1].role == "assistant" and is_redundant):
        messages = append_response(messages, reply)
    text_keys = [
        *_PROMPT_KEYS,
        *REASONING_KEYS,
        *_REQUEST_KEYS,
        *_CONTEXT_KEYS,
        *(key for key in _RESPONSE_KEYS if row.get(key) is response),
    ]
    return make_row_conversation(row, messages, text_keys)


def _get_response(row: Json) -> object:
    """Return the row's reply. An empty column of model replies is a failed call, which no solution replaces."""
    for keys in (_EXPLICIT_REPLY_KEYS, _MODEL_REPLY_KEYS):
        if not row.keys().isdisjoint(keys):
            return get_first_value(row, keys)
    for key in _find_possible_reply_keys(tuple(row)):
        if row[key] and isinstance(row[key], str | list):
            raise ParseError(f"the model's reply may be in {key[:40]!r}: name the column that holds it response")
    return get_first_value(row, _RESPONSE_KEYS)


@lru_cache(maxsize=64)
def _find_possible_reply_keys(keys: tuple[str, ...]) -> list[str]:
    return [key for key in keys if _POSSIBLE_REPLY_KEY.fullmatch(str(key))]


def _remove_echo(response: object, prompt: object) -> object:
    """A transformers pipeline returns the prompt before its continuation."""
    is_echo = isinstance(prompt, str) and len(prompt.split()) > 1 and as_string(response).startswith(prompt)
    return as_string(response).removeprefix(str(prompt)).lstrip() if is_echo else response


def _complete_task(task: str, row: Json) -> str:
    """Return `task` with the row's passage and lettered options, unless it already contains them."""
    passage, options = as_string(get_first_value(row, _CONTEXT_KEYS)), get_first_value(row, _OPTION_KEYS)
    if isinstance(options, str) and options.startswith("["):
        options = parse_cell(options)
    if isinstance(options, dict):  # ARC has parallel lists of labels and texts.
        options = options.get("text")
    texts = [str(option) for option in options if not isinstance(option, dict)] if isinstance(options, list) else []
    lines = [f"{letter}. {text}" for letter, text in zip(ascii_uppercase, texts, strict=False)]
    has_options = "\n" in task and all(text in task for text in texts)
    return "\n\n".join(filter(None, [passage * (passage not in task), task, "" if has_options else "\n".join(lines)]))


def _parse_reply(row: Json, response: object) -> list[Message]:
    """Return `response` with the row's reasoning and tool calls, or nothing if it is a harness's error."""
    if has_unread_calls(row, ("tool_calls",)):
        raise UnknownShape("the row has tool calls in an unknown form", row)
    if not isinstance(response, str) or holds_messages(response):
        return parse_response(response)
    error, has_failed = as_string(row.get("error")).strip(), row.get("status") in ("error", "failed")
    if (len(error) > 5 and error in response) or (
        (row.get("error") is True or has_failed) and response.lower().startswith("error")
    ):
        return []
    extras = {key: row[key] for key in (*REASONING_KEYS, "tool_calls") if isinstance(row.get(key), str | list)}
    text = strip_end_tokens(response) if response.endswith(("|>", "<eos>", "<end_of_turn>")) else response
    return parse_turns([{"role": "assistant", "content": decode_parts(text), **extras}])


def _prepend_history(history: object, prompt: list[Message]) -> list[Message]:
    """Return `prompt` after `history`: messages or, as in Alpaca, pairs of texts. It may already include the prompt."""
    if isinstance(history, str):
        history = parse_cell(history)
    if isinstance(history, list) and all(isinstance(pair, list | tuple) for pair in history):
        history = [
            {"role": role, "content": text}
            for pair in history
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
    messages = parse_turns(require_objects(history))
    return messages if prompt == [message for message in messages if message.role == "user"][-1:] else messages + prompt


def _extract_pair_text(row: Json) -> str | None:
    prompts = [row[key] for key in _PROMPT_KEYS if row.get(key)]
    if len(prompts) != 1 or not _SLOW_PATH_KEYS.isdisjoint(row) or any(map(row.get, SYSTEM_KEYS)):
        return None
    try:
        response = _get_response(row)
    except ParseError:
        return None
    is_plain = type(prompts[0]) is type(response) is str and prompts[0][0] not in "[{<" and response[0] not in "[{"
    return f"{prompts[0]}\0{response}" if is_plain else None


PROMPT_RESPONSE = Format(
    "prompt and response",
    lambda keys: not keys.isdisjoint(_PROMPT_KEYS) and not keys.isdisjoint(_RESPONSE_KEYS),
    _parse_pair,
    extract_ranking_text=_extract_pair_text,
    priority=10,
)
