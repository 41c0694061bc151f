"""Trajectories of SWE-agent and mini-swe-agent. Command output keeps the role in which the model saw it."""

from spurious.transcripts.formats.format import (
    Format,
    Json,
    ParsedConversation,
    make_agent_conversation,
    require_objects,
)
from spurious.transcripts.formats.messages import parse_turns


def _parse_history(record: Json) -> ParsedConversation:
    turns = [turn for turn in require_objects(record["history"]) if not turn.get("is_demo")]
    # Subroutines write to the same history under their own names.
    return make_agent_conversation(
        parse_turns(turn for turn in turns if turn.get("agent") in (None, turns[0].get("agent"))), record
    )


def _parse_mini_trajectory(record: Json) -> ParsedConversation:
    return make_agent_conversation(parse_turns(require_objects(record.get("messages"))), record)


SWE_AGENT = Format("SWE-agent", lambda keys: {"history", "trajectory"} <= keys, _parse_history, priority=120)
MINI_SWE_AGENT = Format(
    "mini-swe-agent", lambda keys: "trajectory_format" in keys, _parse_mini_trajectory, priority=110
)
