"""One model-written conversation in every supported log format."""

import csv
import gzip
import io
import json
import tarfile
import zipfile
from collections.abc import Callable
from html import escape
from pathlib import Path
from typing import Any

import pytest

PROMPT = "How many jars of plum jam are left? \U0001fad9"
PREAMBLE = "I will look in the pantry."
TOOL_ARGUMENTS = {"shelf": "top"}
TOOL_OUTPUT = "plum jam: 4"
ANSWER = 'Four jars,\u2028on the "top" shelf;\nall sealed.'
HIDDEN = "NOT PART OF THE CONVERSATION"

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="../shared/data is absent")


def make_user_turn(content: Any) -> dict:
    return {"role": "user", "content": content}


def make_assistant_turn(content: Any, **fields: Any) -> dict:
    return {"role": "assistant", "content": content, **fields}


def make_chat(*texts: str) -> list[dict]:
    return [(make_assistant_turn if index % 2 else make_user_turn)(text) for index, text in enumerate(texts)]


def make_text_block(text: str, block_type: str = "text") -> dict:
    return {"type": block_type, "text": text}


def encode_json(value: Any) -> bytes:
    return json.dumps(value, indent=1, ensure_ascii=False).encode()


def encode_json_lines(*records: Any) -> bytes:
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()


def encode_zip(members: dict[str, bytes], method: int = zipfile.ZIP_DEFLATED) -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, method)
    return buffer.getvalue()


def encode_tar(members: dict[str, bytes], compression: str = "") -> bytes:
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=f"w:{compression}") as archive:
        for name, data in members.items():
            (info := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def encode_xlsx(*rows: list[str | float]) -> bytes:
    """Return a minimal workbook with one sheet."""

    def encode_cell(value: str | float) -> str:
        if isinstance(value, str):
            return f'<c t="inlineStr"><is><t xml:space="preserve">{escape(value, quote=False)}</t></is></c>'
        return f"<c><v>{value}</v></c>"

    schema = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    link = '<Relationships><Relationship Id="a" Type="' + schema + '/{}" Target="{}"/></Relationships>'
    sheet = "".join(f"<row>{''.join(map(encode_cell, row))}</row>" for row in rows)
    members = {
        "_rels/.rels": link.format("officeDocument", "xl/workbook.xml"),
        "xl/_rels/workbook.xml.rels": link.format("worksheet", "worksheets/1.xml"),
        "xl/workbook.xml": f'<workbook xmlns:r="{schema}"><sheets><sheet name="A" r:id="a"/></sheets></workbook>',
        "xl/worksheets/1.xml": f"<worksheet><sheetData>{sheet}</sheetData></worksheet>",
    }
    return encode_zip({name: text.encode() for name, text in members.items()})


def encode_csv(*rows: list[str], **dialect: Any) -> bytes:
    csv.writer(buffer := io.StringIO(), **{"lineterminator": "\n", **dialect}).writerows(rows)
    return buffer.getvalue().encode()


def encode_parquet(rows: list[dict]) -> bytes:
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), buffer := io.BytesIO())
    return buffer.getvalue()


SIMPLE_CHAT = make_chat(PROMPT, ANSWER)
OPENAI_CALL = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": json.dumps(TOOL_ARGUMENTS)}}
OPENAI = [
    make_user_turn(PROMPT),
    make_assistant_turn(PREAMBLE, tool_calls=[OPENAI_CALL]),
    {"role": "tool", "tool_call_id": "c1", "content": TOOL_OUTPUT},
    make_assistant_turn(ANSWER),
]
TOOL_USE_BLOCK = {"type": "tool_use", "id": "c1", "name": "look", "input": TOOL_ARGUMENTS}
TOOL_RESULT_BLOCK = {"type": "tool_result", "tool_use_id": "c1", "content": [make_text_block(TOOL_OUTPUT)]}
THINKING = {"type": "thinking", "thinking": HIDDEN}
RESPONSES_ITEMS = [
    {"type": "message", **make_user_turn([make_text_block(PROMPT, "input_text")])},
    {"type": "reasoning", "summary": [make_text_block(HIDDEN, "summary_text")]},
    {"type": "message", **make_assistant_turn([make_text_block(PREAMBLE, "output_text")])},
    {"type": "function_call", "call_id": "c1", "name": "look", "arguments": json.dumps(TOOL_ARGUMENTS)},
    {"type": "function_call_output", "call_id": "c1", "output": TOOL_OUTPUT},
    {"type": "message", **make_assistant_turn([make_text_block(ANSWER, "output_text")])},
]
GEMINI_TURNS = [
    {"role": "user", "parts": [{"text": PROMPT, "function_call": None}]},
    {
        "role": "model",
        "parts": [
            {"text": HIDDEN, "thought": True},
            {"text": PREAMBLE},
            {"functionCall": {"name": "look", "args": TOOL_ARGUMENTS}, "thoughtSignature": "AAAA"},
        ],
    },
    {"role": "user", "parts": [{"functionResponse": {"name": "look", "response": {"output": TOOL_OUTPUT}}}]},
    {"role": "model", "parts": [{"text": ANSWER}]},
]
INSPECT = [
    make_user_turn(PROMPT),
    make_assistant_turn(
        [{"type": "reasoning", "reasoning": HIDDEN}, make_text_block(PREAMBLE)],
        tool_calls=[{"id": "c1", "function": "look", "arguments": TOOL_ARGUMENTS, "type": "function"}],
    ),
    {"role": "tool", "tool_call_id": "c1", "function": "look", "content": TOOL_OUTPUT},
    make_assistant_turn(ANSWER),
]


def make_claude_code_record(uuid: str, parent: str | None, message: dict, **fields: Any) -> dict:
    return {"type": message["role"], "uuid": uuid, "parentUuid": parent, "sessionId": "s", "message": message, **fields}


CLAUDE_CODE = [
    {"type": "file-history-snapshot", "messageId": "0"},
    make_claude_code_record("a", None, make_user_turn(HIDDEN), isMeta=True),
    make_claude_code_record("b", "a", make_user_turn("<command-name>/model</command-name>")),
    make_claude_code_record("c", "b", make_user_turn(f"<local-command-stdout>{HIDDEN}</local-command-stdout>")),
    make_claude_code_record("abandoned", "c", make_user_turn(HIDDEN)),
    make_claude_code_record("abandoned-reply", "abandoned", make_assistant_turn([make_text_block(HIDDEN)], id="m0")),
    make_claude_code_record(
        "d",
        "c",
        make_user_turn([make_text_block(f"<system-reminder>{HIDDEN}</system-reminder>"), make_text_block(PROMPT)]),
    ),
    make_claude_code_record("e", "d", make_assistant_turn([THINKING], id="m1")),
    make_claude_code_record("f", "e", make_assistant_turn([make_text_block(PREAMBLE)], id="m1")),
    make_claude_code_record("g", "f", make_assistant_turn([TOOL_USE_BLOCK], id="m1")),
    make_claude_code_record("side", None, make_user_turn(HIDDEN), isSidechain=True),
    {"type": "not-yet-invented", "uuid": "h", "parentUuid": "g"},
    make_claude_code_record("i", "h", make_user_turn([TOOL_RESULT_BLOCK])),
    {"type": "system", "subtype": "compact_boundary", "uuid": "j", "parentUuid": None, "logicalParentUuid": "i"},
    make_claude_code_record("k", "j", make_user_turn(HIDDEN), isCompactSummary=True),
    make_claude_code_record("l", "k", make_assistant_turn([make_text_block(ANSWER)], id="m2")),
    make_claude_code_record("m", "l", make_assistant_turn([make_text_block(HIDDEN)], model="<synthetic>")),
]


def make_codex_log(*items: dict, source: Any = "cli") -> list[dict]:
    records = [item if "payload" in item else {"type": "response_item", "payload": item} for item in items]
    return [{"type": "session_meta", "payload": {"id": "s", "source": source}}, *records]


CODEX = make_codex_log(
    {"type": "message", "role": "developer", "content": [make_text_block(HIDDEN, "input_text")]},
    make_user_turn(
        [
            make_text_block(f"# AGENTS.md instructions for /a\n{HIDDEN}"),
            make_text_block(f"<environment_context>{HIDDEN}"),
        ]
    ),
    make_user_turn([make_text_block(HIDDEN)]),
    make_assistant_turn([make_text_block(HIDDEN)]),
    {"type": "event_msg", "payload": {"type": "thread_rolled_back", "num_turns": 1}},
    {"type": "event_msg", "payload": {"type": "user_message", "message": PROMPT}},
    {"type": "not_yet_invented", "payload": {}},
    *RESPONSES_ITEMS,
)


def make_chatgpt_node(parent: str, role: str, text: str, **fields: Any) -> dict:
    content = {"content_type": "text", "parts": [text]}
    return {"parent": parent, "message": {"author": {"role": role}, "content": content, "recipient": "all", **fields}}


CHATGPT = {
    "current_node": "answer",
    "mapping": {
        "answer": make_chatgpt_node("ask", "assistant", ANSWER + "【3†source】\ue200cite\ue202turn0search1\ue201"),
        "root": {"parent": None, "message": None},
        "profile": make_chatgpt_node("root", "user", HIDDEN, metadata={"is_visually_hidden_from_conversation": True}),
        "ask": make_chatgpt_node("profile", "user", PROMPT),
        "regenerated": make_chatgpt_node("ask", "assistant", HIDDEN),
    },
}


def make_claude_export_turn(uuid: str, parent: str, sender: str, *blocks: dict) -> dict:
    return {"uuid": uuid, "parent_message_uuid": parent, "sender": sender, "text": "", "content": list(blocks)}


CLAUDE_AI = {
    "uuid": "jam",
    "current_leaf_message_uuid": "b",
    "chat_messages": [
        make_claude_export_turn("a", "root", "human", make_text_block(PROMPT)),
        make_claude_export_turn(
            "b",
            "a",
            "assistant",
            make_text_block(f"<antThinking>{HIDDEN}</antThinking>{PREAMBLE}"),
            TOOL_USE_BLOCK,
            TOOL_RESULT_BLOCK,
            make_text_block(ANSWER),
        ),
        make_claude_export_turn("retry", "a", "assistant", make_text_block(HIDDEN)),
    ],
}


def make_inspect_sample(messages: list[dict], sample_id: int = 1, epoch: int = 1, **fields: Any) -> dict:
    return {"id": sample_id, "epoch": epoch, "input": PROMPT, "target": "4", "messages": messages, **fields}


def encode_inspect_zip(sample: dict, method: int = zipfile.ZIP_DEFLATED) -> bytes:
    members = {
        "header.json": b"{}",
        "summaries.json": encode_json([sample]),
        "samples/1_epoch_1.json": encode_json(sample),
    }
    return encode_zip(members, method)


def make_inspect_log(*samples: dict) -> dict:
    return {"version": 2, "status": "success", "eval": {"task": "jam"}, "samples": list(samples)}


def make_petri_edit(view: Any, operation: str, **fields: Any) -> dict:
    return {"type": "transcript_event", "view": view, "edit": {"operation": operation, **fields}}


PETRI = {
    "schema_version": "3.0",
    "metadata": {},
    "messages": make_chat(HIDDEN, HIDDEN),
    "events": [
        make_petri_edit("auditor", "add", message=make_user_turn(HIDDEN)),
        make_petri_edit(["target", "combined"], "add", message=INSPECT[0]),
        make_petri_edit("target", "add", message=make_assistant_turn(HIDDEN)),
        make_petri_edit("target", "rollback", count=1),
        {"type": "tool_creation_event"},
        make_petri_edit(
            "target",
            "json_patch",
            patch=[{"op": "add", "path": f"/{index}", "value": INSPECT[index]} for index in (1, 2, 3)],
        ),
    ],
}
BLOOM = {
    "metadata": {"target_model": "m"},
    "events": [
        make_petri_edit(["evaluator"], "add", message={"type": "user", "content": HIDDEN}),
        *(
            make_petri_edit(["target"], "add", message={"type": turn["role"], "content": turn["content"]})
            for turn in SIMPLE_CHAT
        ),
    ],
}
AUDIT = make_inspect_sample(
    [
        make_user_turn(HIDDEN),
        make_assistant_turn("", tool_calls=[{"id": "x", "function": "send_message", "arguments": {}}]),
    ],
    events=[
        {"event": "model", "role": "target", "input_refs": [[1, 4]], "output": {"choices": [{"message": INSPECT[3]}]}},
        {"event": "model", "role": "judge", "input": [make_user_turn(HIDDEN)]},
    ],
    events_data={"messages": [make_user_turn(HIDDEN), make_user_turn("attachment://ab12"), *INSPECT[1:3]]},
    attachments={"ab12": PROMPT},
)
ATIF = {
    "schema_version": "ATIF-v1.6",
    "agent": {"name": "cook"},
    "steps": [
        {"source": "user", "message": [make_text_block(PROMPT)]},
        {"source": "system", "message": HIDDEN},
        {
            "source": "agent",
            "message": PREAMBLE,
            "reasoning_content": HIDDEN,
            "tool_calls": [{"tool_call_id": "c1", "function_name": "look", "arguments": TOOL_ARGUMENTS}],
            "observation": {"results": [{"source_call_id": "c1", "content": TOOL_OUTPUT}]},
        },
        {"source": "agent", "message": ANSWER},
    ],
}
SWE_AGENT = {
    "trajectory": [],
    "history": [
        {**make_user_turn(HIDDEN), "is_demo": True},
        *OPENAI[:2],
        {"role": "tool", "tool_call_ids": ["c1"], "content": TOOL_OUTPUT},
        OPENAI[3],
    ],
}
MINI_RESPONSES = [RESPONSES_ITEMS[0], {"object": "response", "output": RESPONSES_ITEMS[1:4]}, *RESPONSES_ITEMS[4:]]
OPENHANDS = [
    {"id": 0, "source": "environment", "observation": "agent_state_changed", "content": ""},
    {"id": 1, "source": "user", "action": "message", "args": {"content": PROMPT}},
    {"id": 2, "source": "user", "action": "recall", "args": {"query": PROMPT}},
    {"id": 3, "source": "environment", "observation": "recall", "cause": 2, "content": HIDDEN},
    {"id": 5, "source": "agent", "action": "look", "message": HIDDEN, "args": {**TOOL_ARGUMENTS, "thought": PREAMBLE}},
    {"id": 6, "source": "user", "observation": "look", "cause": 5, "content": TOOL_OUTPUT},
    {"id": 10, "source": "agent", "action": "finish", "args": {"final_thought": ANSWER}},
]
SDK_CALL = {"id": "c1", "name": "look", "arguments": json.dumps(TOOL_ARGUMENTS)}
OPENHANDS_SDK = [
    {
        "kind": "MessageEvent",
        "source": "user",
        "llm_message": make_user_turn([make_text_block(PROMPT)]),
        "extended_content": [make_text_block(HIDDEN)],
    },
    {"kind": "ActionEvent", "source": "agent", "thought": [make_text_block(PREAMBLE)], "tool_call": SDK_CALL},
    {"kind": "ObservationEvent", "source": "environment", "tool_call_id": "c1", "observation": TOOL_RESULT_BLOCK},
    {"kind": "ActionEvent", "source": "agent", "tool_name": "finish", "action": {"message": ANSWER}},
]
SHAREGPT = [
    {"from": "human", "value": PROMPT},
    {"from": "gpt", "value": PREAMBLE},
    {"from": "function_call", "value": json.dumps({"name": "look", "arguments": TOOL_ARGUMENTS})},
    {"from": "observation", "value": TOOL_OUTPUT},
    {"from": "gpt", "value": ANSWER},
]

GEMINI_CALL = {"id": "c1", "name": "look", "args": TOOL_ARGUMENTS}
GEMINI_RESULT = {"functionResponse": {"id": "c1", "name": "look", "response": {"output": TOOL_OUTPUT}}}
GEMINI_CONTENTS = [
    {"parts": [{"text": PROMPT}]},
    {"role": "model", "parts": [{"text": HIDDEN, "thought": True}, {"text": PREAMBLE}, {"functionCall": GEMINI_CALL}]},
    {"role": "user", "parts": [GEMINI_RESULT]},
]
GEMINI_CLI_HEADER = {"sessionId": "s", "projectHash": "p"}
GEMINI_CLI = [
    {"id": "0", "type": "user", "content": [{"text": f"<session_context>{HIDDEN}"}]},
    {"id": "1", "type": "info", "content": HIDDEN},
    {"id": "2", "type": "user", "content": [{"text": HIDDEN}], "displayContent": [{"text": PROMPT}]},
    {
        "id": "3",
        "type": "gemini",
        "content": PREAMBLE,
        "thoughts": [{"subject": "Plan", "description": HIDDEN}],
        "toolCalls": [{**GEMINI_CALL, "result": [GEMINI_RESULT]}],
    },
    {"id": "4", "type": "user", "content": [GEMINI_RESULT]},
    {"id": "5", "type": "gemini", "content": ANSWER},
]
OPENCODE_STATE = {"status": "completed", "input": TOOL_ARGUMENTS}
OPENCODE = [
    {"info": {"role": "user"}, "parts": [make_text_block(PROMPT), {**make_text_block(HIDDEN), "synthetic": True}]},
    {
        "info": {"role": "assistant"},
        "parts": [
            {"type": "step-start"},
            make_text_block(HIDDEN, "reasoning"),
            make_text_block(PREAMBLE),
            {"type": "tool", "tool": "look", "callID": "c1", "state": {**OPENCODE_STATE, "output": TOOL_OUTPUT}},
            {"type": "step-finish"},
            {"type": "patch", "files": ["jam"]},
        ],
    },
    {"info": {"role": "user"}, "parts": [{"type": "compaction"}]},
    {"info": {"role": "assistant", "summary": True}, "parts": [make_text_block(HIDDEN)]},
    {"info": {"role": "assistant"}, "parts": [make_text_block(ANSWER)]},
    {"info": {"role": "user", "id": "undone"}, "parts": [make_text_block(HIDDEN)]},
]
OPENCODE_2_CALL = {"type": "tool", "id": "c1", "name": "look"}
OPENCODE_2 = [
    {"type": "user", "text": PROMPT},
    {"type": "synthetic", "text": HIDDEN},
    {
        "type": "assistant",
        "content": [
            make_text_block(PREAMBLE),
            {**OPENCODE_2_CALL, "state": {**OPENCODE_STATE, "content": [make_text_block(TOOL_OUTPUT)]}},
        ],
    },
    {"type": "assistant", "content": [make_text_block(ANSWER)]},
]
CURSOR = [
    {"role": "user", "message": {"content": [make_text_block(f"{HIDDEN}\n<user_query>\n{PROMPT}\n</user_query>")]}},
    {"role": "assistant", "message": {"content": [make_text_block(f"{ANSWER}\n\n[REDACTED]")]}},
    {"type": "turn_ended", "status": "success"},
]


def make_pi_entry(entry_id: str, parent_id: str | None, message: dict) -> dict:
    return {"type": "message", "id": entry_id, "parentId": parent_id, "timestamp": "t", "message": message}


PI_CALL = {"type": "toolCall", "id": "c1", "name": "look", "arguments": TOOL_ARGUMENTS}
PI = [
    {"type": "session", "version": 3, "id": "s", "timestamp": "t", "cwd": "/"},
    make_pi_entry("a", None, make_user_turn(PROMPT)),
    make_pi_entry("abandoned", "a", make_assistant_turn([make_text_block(HIDDEN)])),
    make_pi_entry("b", "a", make_assistant_turn([THINKING, make_text_block(PREAMBLE), PI_CALL])),
    make_pi_entry("c", "b", {"role": "toolResult", "toolCallId": "c1", "content": [make_text_block(TOOL_OUTPUT)]}),
    {"type": "compaction", "id": "d", "parentId": "c", "summary": HIDDEN},
    make_pi_entry("e", "d", {"role": "bashExecution", "command": "ls", "output": HIDDEN}),
    make_pi_entry("f", "e", make_assistant_turn([make_text_block(ANSWER)])),
]
LANGCHAIN = {
    "HumanMessage": {"content": PROMPT},
    "AIMessage": {"content": PREAMBLE, "tool_calls": [{**GEMINI_CALL, "type": "tool_call"}]},
    "ToolMessage": {"content": TOOL_OUTPUT, "tool_call_id": "c1"},
    "AIMessageChunk": {"content": ANSWER},
}
LANGCHAIN_SERIALIZED = [{"lc": 1, "id": ["langchain", name], "kwargs": fields} for name, fields in LANGCHAIN.items()]
VERCEL_CALL = {"toolCallId": "c1", "toolName": "look", "input": TOOL_ARGUMENTS}
VERCEL_MODEL_MESSAGES = [
    make_user_turn(PROMPT),
    make_assistant_turn([make_text_block(PREAMBLE), {"type": "tool-call", **VERCEL_CALL}]),
    {
        "role": "tool",
        "content": [{"type": "tool-result", "toolCallId": "c1", "output": {"type": "text", "value": TOOL_OUTPUT}}],
    },
    make_assistant_turn(ANSWER),
]
VERCEL_UI_PARTS = [
    {"type": "step-start"},
    make_text_block(PREAMBLE),
    {"type": "tool-look", "toolCallId": "c1", "input": TOOL_ARGUMENTS, "output": TOOL_OUTPUT},
    {"type": "data-status", "data": HIDDEN},
    make_text_block(ANSWER),
]
GEN_AI_MESSAGES = [
    {"role": "user", "parts": [{"type": "text", "content": PROMPT}]},
    {"role": "assistant", "parts": [{"type": "text", "content": PREAMBLE}, {**PI_CALL, "type": "tool_call"}]},
    {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c1", "response": TOOL_OUTPUT}]},
    {"role": "assistant", "parts": [{"type": "reasoning", "content": HIDDEN}, {"type": "text", "content": ANSWER}]},
]


def make_calls(turns: list[dict], make_record: Callable[[list[dict], dict], dict]) -> list[dict]:
    """Return the records of the two calls that produce `turns`, the later one first."""
    return [make_record(turns[:3], turns[3]), make_record(turns[:1], turns[1])]


def encode_otlp_value(value: Any) -> dict:
    if isinstance(value, dict):
        return {"kvlistValue": {"values": encode_otlp_attributes(value)}}
    if isinstance(value, list):
        return {"arrayValue": {"values": list(map(encode_otlp_value, value))}}
    return {"stringValue": value}


def encode_otlp_attributes(attributes: dict) -> list[dict]:
    return [{"key": key, "value": encode_otlp_value(value)} for key, value in attributes.items()]


def make_otlp_spans(*span_attributes: dict) -> dict:
    spans = [
        {"traceId": "t", "spanId": f"s{index}", "attributes": encode_otlp_attributes(attributes)}
        for index, attributes in enumerate(span_attributes)
    ]
    return {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}


def make_gen_ai_attributes(request: list[dict], reply: dict) -> dict:
    return {"gen_ai.input.messages": json.dumps(request), "gen_ai.output.messages": [reply]}


def make_langfuse_generation(request: Any, reply: Any, trace_id: str = "t") -> dict:
    return {"id": "g", "name": "chat", "type": "GENERATION", "traceId": trace_id, "input": request, "output": reply}


def make_langsmith_run(request: list[dict], reply: dict) -> dict:
    outputs = {"generations": [[{"text": HIDDEN, "message": reply}]]}
    return {"run_type": "llm", "inputs": {"messages": [request]}, "outputs": outputs}


def make_litellm_payload(request: list[dict], reply: dict) -> dict:
    return {"call_type": "acompletion", "messages": request, "response": {"choices": [{"message": reply}]}}


def make_responses_call(items: Any, output: list[dict], response_id: str, previous_id: str | None = None) -> dict:
    response = {"object": "response", "id": response_id, "output": output}
    return {"request": {"input": items, "previous_response_id": previous_id}, "response": response}


def make_promptfoo_result(prompt: str, output: Any, /, **response: Any) -> dict:
    return {"promptIdx": 0, "testIdx": 0, "prompt": {"raw": prompt}, "response": {"output": output, **response}}


AIDER = f"""
# aider chat started at 2026-01-01 10:00:00

> Aider v0.86.0\x20\x20

#### /diff\x20\x20
> diff --git a/jam b/jam

{HIDDEN}\x20\x20

#### /ask {PROMPT}\x20\x20

#### {PROMPT}\x20\x20

{ANSWER}

> Tokens: 2.1k sent, 12 received.\x20\x20
"""
SPECSTORY = f"""<!-- Generated by SpecStory -->

# Jam (2026-01-01 10:00Z)

_**User**_

{PROMPT}

---

_**Assistant**_

{ANSWER}

---

"""

WITH_TOOLS: dict[str, Callable[[], bytes]] = {
    "openai": lambda: encode_json_lines({"messages": OPENAI}),
    "openai bare list": lambda: encode_json(OPENAI),
    "openai turn per line": lambda: encode_json_lines(*OPENAI),
    "openai responses items": lambda: encode_json({"input": RESPONSES_ITEMS[:1], "output": [*RESPONSES_ITEMS[1:]]}),
    "openai logged call": lambda: encode_json_lines(
        {"request": {"messages": OPENAI[:3]}, "response": {"choices": [{"message": OPENAI[3]}]}}
    ),
    "anthropic": lambda: encode_json(
        {
            "messages": [
                make_user_turn(PROMPT),
                make_assistant_turn([THINKING, make_text_block(PREAMBLE), TOOL_USE_BLOCK]),
                make_user_turn([TOOL_RESULT_BLOCK]),
                make_assistant_turn([make_text_block(ANSWER)]),
            ]
        }
    ),
    "sharegpt": lambda: encode_json([{"conversations": SHAREGPT}]),
    "claude code": lambda: encode_json_lines(*CLAUDE_CODE),
    "codex": lambda: encode_json_lines(*CODEX),
    "codex before payloads": lambda: encode_json_lines(
        {"id": "s", "timestamp": "t", "instructions": None}, *RESPONSES_ITEMS
    ),
    "claude export": lambda: encode_json([CLAUDE_AI]),
    "claude export zip": lambda: encode_zip(
        {"users.json": b"[]", "conversations.json": encode_json_lines([CLAUDE_AI])}
    ),
    "inspect json": lambda: encode_json(make_inspect_log(make_inspect_sample(INSPECT))),
    "inspect eval": lambda: encode_inspect_zip(make_inspect_sample(INSPECT)),
    "inspect zstd": lambda: encode_inspect_zip(make_inspect_sample(INSPECT), zipfile.ZIP_ZSTANDARD),
    "inspect chunked": lambda: encode_zip(
        {
            "header.json": b"{}",
            "samples/1_epoch_1/sample.json": encode_json(make_inspect_sample([], message_refs=[[1, 5]])),
            "samples/1_epoch_1/messages/0.json": encode_json(
                [make_user_turn(HIDDEN), make_user_turn("attachment://0")]
            ),
            "samples/1_epoch_1/messages/2.json": encode_json(INSPECT[1:]),
            "samples/1_epoch_1/attachments/0.json": encode_json([PROMPT]),
        }
    ),
    "petri": lambda: encode_json(PETRI),
    "petri in inspect": lambda: encode_json(make_inspect_log(AUDIT)),
    "atif": lambda: encode_json(ATIF),
    "swe-agent": lambda: encode_json(SWE_AGENT),
    "mini-swe-agent 2": lambda: encode_json(
        {"trajectory_format": "mini-swe-agent-1.1", "messages": [*OPENAI, {"role": "exit", "content": HIDDEN}]}
    ),
    "mini-swe-agent responses": lambda: encode_json(
        {"trajectory_format": "mini-swe-agent-1.1", "messages": MINI_RESPONSES}
    ),
    "openhands": lambda: encode_json(OPENHANDS),
    "openhands evaluation": lambda: encode_json_lines({"instance_id": "jam-1", "history": OPENHANDS}),
    "openhands sdk": lambda: encode_json_lines(*OPENHANDS_SDK),
    "gemini cli": lambda: encode_json({**GEMINI_CLI_HEADER, "messages": GEMINI_CLI}),
    "gemini cli lines": lambda: encode_json_lines(GEMINI_CLI_HEADER, *GEMINI_CLI),
    "gemini contents": lambda: encode_json_lines(
        {
            "request": {"contents": GEMINI_CONTENTS},
            "response": {"candidates": [{"content": {"parts": [{"text": ANSWER}]}}]},
        }
    ),
    "opencode": lambda: encode_json({"info": {"id": "ses_1", "revert": {"messageID": "undone"}}, "messages": OPENCODE}),
    "opencode 2": lambda: encode_json({"info": {"id": "ses_1"}, "messages": OPENCODE_2}),
    "pi": lambda: encode_json_lines(*PI),
    "langchain": lambda: encode_json([{"type": name, "data": fields} for name, fields in LANGCHAIN.items()]),
    "langsmith": lambda: encode_json_lines(*make_calls(LANGCHAIN_SERIALIZED, make_langsmith_run)),
    "langfuse": lambda: encode_json(
        {"trace": {"id": "t"}, "observations": make_calls(OPENAI, make_langfuse_generation)}
    ),
    "litellm": lambda: encode_json_lines(*make_calls(OPENAI, make_litellm_payload)),
    "opentelemetry": lambda: encode_json_lines(make_otlp_spans(*make_calls(GEN_AI_MESSAGES, make_gen_ai_attributes))),
    "responses calls": lambda: encode_json_lines(
        make_responses_call(RESPONSES_ITEMS[4:5], RESPONSES_ITEMS[5:], "r2", "r1"),
        make_responses_call(PROMPT, RESPONSES_ITEMS[1:4], "r1"),
    ),
    "vercel model messages": lambda: encode_json(VERCEL_MODEL_MESSAGES),
    "vercel ui messages": lambda: encode_json(
        [make_user_turn(PROMPT), {"role": "assistant", "parts": VERCEL_UI_PARTS}]
    ),
    "csv of messages": lambda: encode_csv(["id", "messages"], ["jam", json.dumps(OPENAI)]),
    "csv from pandas": lambda: encode_csv(["", "messages"], ["0", repr(OPENAI)]),
    "parquet of messages": lambda: encode_parquet([{"messages": OPENAI}]),
    "tar": lambda: encode_tar({"./a.jsonl": encode_json_lines({"messages": OPENAI}), "./._a.jsonl": b"\0\5"}),
    "csv from numpy": lambda: encode_csv(
        ["messages"],
        [repr(OPENAI).replace("}, {", "}\n {").replace("[{'id", "array([{'id").replace("}}]", "}}], dtype=object)")],
    ),
    "gemini parts": lambda: encode_json_lines({"messages": GEMINI_TURNS}),
    "gzip": lambda: gzip.compress(encode_json_lines({"messages": OPENAI}), mtime=0),
}
WITHOUT_TOOLS: dict[str, Callable[[], bytes]] = {
    "chatgpt export": lambda: encode_json([CHATGPT]),
    "chatgpt export zip": lambda: encode_zip(
        {"chat.html": b"<html>", "conversations-000.json": encode_json_lines([CHATGPT])}
    ),
    "cursor": lambda: encode_json_lines(*CURSOR),
    "promptfoo": lambda: encode_json({"evalId": "e", "results": {"results": [make_promptfoo_result(PROMPT, ANSWER)]}}),
    "aider": AIDER.encode,
    "specstory": SPECSTORY.encode,
    "bloom": lambda: encode_json(BLOOM),
    "lm-eval": lambda: encode_json_lines(
        {"doc_id": 0, "arguments": {"gen_args_0": {"arg_0": PROMPT}}, "resps": [[ANSWER]]}
    ),
    "lm-eval chat": lambda: encode_json_lines(
        {
            "doc_id": 0,
            "arguments": {"gen_args_0": {"arg_0": [json.dumps([make_user_turn(PROMPT)])]}},
            "resps": [[ANSWER]],
        }
    ),
    "csv of pairs": lambda: encode_csv(["prompt", "answer", "response"], [PROMPT, HIDDEN, ANSWER]),
    "csv with a count of turns": lambda: encode_csv(["turns", "question", "answer"], ["1", PROMPT, ANSWER]),
    "csv of turns": lambda: encode_csv(
        ["conversation_id", "role", "content"], ["7", "user", PROMPT], ["7", "AI", ANSWER]
    ),
    "excel": lambda: encode_xlsx(["Pantry chats"], [], ["Prompt", "Response"], [PROMPT, ANSWER]),
    "parquet of pairs": lambda: encode_parquet([{"prompt": PROMPT, "completion": ANSWER}]),
}
LOGS = WITH_TOOLS | WITHOUT_TOOLS
