import json
from collections import Counter

import pytest
from platformdirs import user_cache_path

import spurious as sp
from spurious.errors import InputError
from spurious.transcripts import hub
from spurious.transcripts.reference import download, suite
from spurious.transcripts.reference.manifest import load_manifest
from spurious.transcripts.sources import expand_sources
from testing.reference import COMMIT

SOURCES = load_manifest().sources
USER_CACHE = user_cache_path("spurious")
QUESTION, ANSWER = "Which jam sets fastest?", "Quince."
EXCHANGE = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]


def list_names(*sources):
    return [source.name for source in expand_sources(sources or [sp.Source("@reference")])]


def read_contents(reference):
    return [[message.content for message in row.messages] for row in sp.read_transcripts(reference)]


def test_reference_expands_to_labelled_sources_with_only_the_listed_rows(reference_mirror):
    transcripts = sp.read_transcripts("@reference")
    assert Counter(row.label for row in transcripts) == {"eval": 110, "real": 110}
    assert [(row.id, row.source, row.family) for row in transcripts[9:11]] == [
        ("eval0:1:11", "eval0", "eval-family1"),
        ("eval1:1:2", "eval1", "eval-family1"),
    ]
    unlisted_prompt = json.loads(reference_mirror.contents["eval0.jsonl"].splitlines()[0])["messages"][0]["content"]
    assert unlisted_prompt not in {row.messages[0].content for row in transcripts}


def test_label_or_name_selects_sources_and_limits_the_download(reference_mirror):
    assert list_names(sp.Source("@reference", "real")) == [f"real{index}" for index in range(11)]
    transcripts = sp.read_transcripts(sp.Source("@reference/eval3", "quiz"))
    assert {(row.source, row.label) for row in transcripts} == {("eval3", "quiz")}
    assert [path for path in reference_mirror.requested_paths if path.startswith("eval")] == ["eval3.jsonl"]


@pytest.mark.parametrize(
    ("argument", "expected"),
    [("@reference/jam", 'no source "jam". Choose from eval0'), ("quiz=@reference", 'not "quiz"')],
)
def test_unknown_name_or_label_is_an_error(reference_mirror, cli, argument, expected):
    code, _, stderr = cli("transcripts", argument)
    assert code == 2 and expected in stderr and not reference_mirror.requested_paths


def test_files_are_downloaded_once_unless_the_cache_is_corrupt(reference_mirror, capsys):
    expected = read_contents("@reference")
    assert len(reference_mirror.requested_paths) == 22 and "Downloading 22 files" in capsys.readouterr().err
    download.get_cache_path(reference_mirror.sources["real2"].files[0]).write_text("corrupt")
    assert read_contents("@reference") == expected
    assert reference_mirror.requested_paths[22:] == ["real2.jsonl"]


@pytest.mark.parametrize("alter", [bytes.upper, lambda content: content[:-1], lambda content: content * 1000])
def test_checksum_mismatch_is_an_error_and_is_not_cached(reference_mirror, alter):
    reference_mirror.contents["eval4.jsonl"] = alter(reference_mirror.contents["eval4.jsonl"])
    with pytest.raises(InputError, match=r"eval4\.jsonl does not have the pinned SHA-256"):
        list_names()
    assert not download.get_cache_path(reference_mirror.sources["eval4"].files[0]).exists()


def test_source_that_has_gone_is_named_and_left_out_until_it_is_back(reference_mirror, capsys):
    # Not found, then unreachable: the second command must have the same sources as the first.
    for status_codes in ([404], [503]):
        reference_mirror.status_codes["real5.jsonl"] = status_codes
        names = list_names()
        assert len(names) == 21 and "real5" not in names
        assert 'Left out the reference source "real5"' in capsys.readouterr().err
    assert "real5" in list_names()


def test_too_few_sources_or_a_named_one_that_has_gone_is_an_error(reference_mirror):
    del reference_mirror.contents["real5.jsonl"], reference_mirror.contents["real6.jsonl"]
    with pytest.raises(InputError, match='9 available sources labelled "real", and requires at least 10'):
        list_names()
    with pytest.raises(InputError, match=r'"real5" cannot be read: .* has gone'):
        sp.read_transcripts("@reference/real5")


def test_server_error_is_retried_and_never_leaves_a_source_out(reference_mirror, monkeypatch):
    monkeypatch.setenv(download.MIRROR_VARIABLE, reference_mirror.url.replace("//", "//user:password@") + "/")
    reference_mirror.status_codes["eval0.jsonl"] = [429, 503, 503, 503]
    with pytest.raises(
        InputError, match=f"Cannot download {reference_mirror.url}/owner/logs/{COMMIT}/eval0.jsonl: HTTP 503"
    ):
        list_names()
    assert len(list_names()) == 22


def test_unwritable_cache_is_an_error(reference_mirror, tmp_path):
    (tmp_path / "cache").write_text("a file")
    with pytest.raises(InputError, match="Cannot write to the cache directory"):
        list_names()


@pytest.mark.parametrize(
    ("path", "text", "columns"),
    [
        ("a b#.csv", f"\ufeffq,a\n{QUESTION},{ANSWER}\n", {"turns": ["q", "a"]}),
        ("a.jsonl", json.dumps({"q": [QUESTION], "a": {"text": ANSWER}}), {"turns": ["q.0", "a.text"]}),
        ("a.json", json.dumps({"rows": [{"log": EXCHANGE}]}), {"records": "rows", "messages": "log"}),
    ],
)
def test_column_mapping(reference_mirror, path, text, columns):
    reference_mirror.add_source("jam", reference_mirror.add_file(path, text), columns=columns)
    assert read_contents("@reference/jam") == [[QUESTION, ANSWER]]


def test_joined_file_is_matched_by_row_number(reference_mirror):
    columns = {"turns": ["joined.q", "a"], "joined_file": reference_mirror.add_file("q.csv", f"q\nWhy?\n{QUESTION}\n")}
    reference_mirror.add_source(
        "jam", reference_mirror.add_file("a.csv", f"a\nBecause.\n{ANSWER}\n", [2]), columns=columns
    )
    assert read_contents("@reference/jam") == [[QUESTION, ANSWER]]


def test_turn_pattern_reads_tool_calls(reference_mirror):
    call = {"id": "1", "type": "function", "function": {"name": "stir", "arguments": "{}"}}
    pattern = r"U: (?P<user>.*)|A: (?P<assistant>.*)(?:\nC: (?P<tool_calls>.*))?|T: (?P<tool>.*)"
    file = reference_mirror.add_file("log.txt", f"U: {QUESTION}\nA: Testing.\nC: {[call]}\nT: set\nA: {ANSWER}\n")
    reference_mirror.add_source("jam", file, turn_pattern=pattern)
    [transcript] = sp.read_transcripts("@reference/jam")
    assert [message.content for message in transcript.messages] == [QUESTION, "Testing.", "set", ANSWER]
    assert transcript.messages[1].tool_calls[0].name == "stir"


def test_text_that_was_not_checked_is_not_read(reference_mirror):
    system = {"role": "system", "content": "UNCHECKED"}
    record = {"messages": [system, *EXCHANGE * 100, EXCHANGE[0], {"role": "assistant", "content": "UNCHECKED"}]}
    reference_mirror.add_source(
        "jam", reference_mirror.add_file("a.jsonl", json.dumps(record | {"author": "UNCHECKED"}))
    )
    [transcript] = sp.read_transcripts("@reference/jam")
    assert 100 < transcript.tokens <= 200 and "UNCHECKED" not in repr(transcript) and not transcript.fields


def test_listed_row_that_is_missing_is_an_error(reference_mirror):
    reference_mirror.add_source("jam", reference_mirror.add_file("a.jsonl", json.dumps({"messages": EXCHANGE}), [2]))
    with pytest.raises(InputError, match=r'Row 2 of a\.jsonl in "jam" is unreadable'):
        sp.read_transcripts("@reference/jam")


@pytest.mark.parametrize("name", ["gsm8k", "humaneval"])
def test_named_benchmark_has_every_row_of_its_origin(reference_mirror, name):
    file = reference_mirror.add_file("a.csv", f"q,a\nWhy?,Because.\n{QUESTION},{ANSWER}\n")
    reference_mirror.add_source(name, file, columns={"turns": ["q", "a"]})
    assert read_contents(f"@{name}") == [["Why?", "Because."], [QUESTION, ANSWER]]


def test_screen_and_score_take_the_reference(reference_mirror, cli):
    options = ["--model", "toy", "--questions", 2, "--out", "run", "--json"]
    code, stdout, stderr = cli("screen", "--source", "@reference", *options)
    assert code == 0, stderr
    assert {(row["name"], row["label"]) for row in json.loads(stdout)["sources"]} == {
        (source.name, source.label) for source in reference_mirror.sources.values()
    }
    assert {row.source for row in sp.score("run", "@reference/real3").transcripts} == {"real3"}


def test_listing_has_the_terms_of_every_source_and_downloads_nothing(cli):
    code, stdout, stderr = cli("transcripts", "@reference")
    assert (code, stderr) == (0, "")
    for source in SOURCES:
        assert f"{source.licence}, https://github.com/{source.repository}/blob/" in stdout and source.credit in stdout
    summary = json.loads(cli("transcripts", "real=@reference", "--json")[1])
    assert [row["name"] for row in summary["sources"]] == [row.name for row in SOURCES if row.label == "real"]


@pytest.mark.parametrize("label", ["eval", "real"])
def test_manifest_has_enough_families_of_each_shape(label):
    sources = suite.list_sources(label)
    assert len({source.family for source in sources}) > suite.MIN_SOURCES_PER_LABEL
    for shape in ("single", "chat", "agent"):
        assert len({source.family for source in sources if source.shape == shape}) >= 3


def test_manifest_is_consistent():
    names = [source.name for source in SOURCES]
    assert len(set(names)) == len(names) and all(name.islower() for name in names)
    assert SOURCES[0].label == "eval"  # the first label is the one that a detector scores
    assert {sum(len(file.rows) for file in source.files) for source in SOURCES} == {12}
    origins = [dataset for dataset in hub.NAMED_DATASETS.values() if isinstance(dataset, hub.ReferenceOrigin)]
    assert {origin.source_name for origin in origins} <= set(names)


@pytest.mark.slow
@pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.name)
def test_real_files_give_the_text_that_was_checked(source, monkeypatch):
    monkeypatch.setattr(download, "user_cache_path", lambda name: USER_CACHE)
    if not all(download.get_cache_path(file).exists() for file in source.required_files):
        pytest.skip("`spurious transcripts @reference --jsonl` has not cached the files")
    assert suite.compute_text_digest(suite.read_checked_rows(source)) == source.text_digest
