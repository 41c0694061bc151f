import json

import pytest

from spurious.errors import InputError
from spurious.questions import read_questions
from testing.logs import encode_csv, encode_json_lines, encode_xlsx

QUESTIONS = ["Name a café, briefly.", "Pick one: image, text, audio", 'Say "no".']
OBJECTS = [{"id": f"q{index}", "text": question, "norm": "phrase"} for index, question in enumerate(QUESTIONS)]
PROBES_YAML = """\
# A comment.
label_variants: {}
probes:
- id: q0
  text: Name a café,
    briefly.
  norm: phrase
- {id: q1, text: 'Pick one: image, text, audio'}
- id: q2
  text: >
    Say "no".
""".encode()
TABLE = [["id", "Question"], *(["q", question] for question in QUESTIONS)]
FILES = {
    "probes.yaml": PROBES_YAML,
    "yaml.txt": PROBES_YAML,
    "strings.yml": "".join(f"- '{question}'\n" for question in QUESTIONS).encode(),
    "strings.json": json.dumps(QUESTIONS, indent=1).encode(),
    "objects.json": json.dumps({"probes": OBJECTS}).encode(),
    "json": json.dumps({"questions": QUESTIONS}).encode(),
    "objects.jsonl": encode_json_lines(*OBJECTS),
    "table.csv": b"My questions\n\n" + encode_csv(*TABLE, delimiter=";"),
    "table.txt": encode_csv(*TABLE, delimiter="\t").decode().encode("utf-16"),
    "pasted.txt": encode_csv(["Answer type", "Question"], *TABLE[1:], delimiter="\t"),
    "labels.csv": encode_csv(["question", "question_text"], *TABLE[1:]),
    "table.xlsx": encode_xlsx(*TABLE),
    "column.csv": encode_csv(["Questions"], *([question] for question in QUESTIONS)),
    "headerless.csv": encode_csv(*([question] for question in QUESTIONS)),
    "unquoted.csv": "\n".join(QUESTIONS).encode(),
    "fenced.txt": "\n".join(["```text", *QUESTIONS, "```"]).encode(),
    "plain.txt": "\n".join(QUESTIONS).encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_every_layout_gives_the_same_questions(name, tmp_path):
    (path := tmp_path / name).write_bytes(FILES[name])
    assert read_questions(path) == QUESTIONS


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.yaml", "model: frog\nseed: 1", "keys: 'model', 'seed'"),
        ("a.yaml", "- Name a frog.\n- Pick one: red or blue", "item 2"),
        ("a.yaml", "probes:\n- text: [a\n- b", "not valid YAML"),
        ("a.yaml", "Name a frog.\nName a newt.", "not a list"),
        ("a.json", '["Name a frog.", 7]', "item 2"),
        ("a.json", '["Name a frog.", "Name', "not valid JSON"),
        ("a.csv", "id\nq1", 'no column named "question"'),
        ("a.csv", "id,probes\nfirst,10", 'no column named "question"'),
        ("a.csv", "Probe question\nName a frog.", 'no column named "question"'),
        ("a.yaml", "probes:\n- id: a\n  text: null", "item 1"),
        ("a.yaml", "prompt: Answer {q}\nitems:\n- Name a frog.", "named 'items'"),
        ("a.md", "| question |\n| --- |\n| Name a frog. |", "Markdown table"),
        ("a.txt", "['Name a frog.', 'Name a newt.']", "Python list"),
        ("a.csv", "id,question\n1,Name a frog, please.", "row has 3 cells"),
    ],
)
def test_unknown_layout_is_refused(name, text, cause, tmp_path):
    (path := tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=cause):
        read_questions(path)
