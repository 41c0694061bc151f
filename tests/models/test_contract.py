"""What the scheduler relies on, for every kind of model."""

import asyncio
import math

import pytest

import spurious as sp
from spurious.models.protocol import Remote
from spurious.models.registry import open_model
from spurious.models.request import ModelRequest
from spurious.transcripts.preprocessing import PreprocessingConfig, preprocess
from testing.samples import TOY, make_agent_log, make_questions

pytestmark = pytest.mark.slow

TRANSCRIPT = preprocess(make_agent_log(2, result_tokens=20), PreprocessingConfig())
CELLS = [sp.Cell(question, draw) for question in make_questions(4) for draw in range(2)]


@pytest.fixture(
    params=[
        "toy sample",
        "toy probabilities",
        "hf sample",
        "hf probabilities",
        "vllm probabilities",
        "claude-haiku-4-5 sample",
    ]
)
def opener(request, tiny_checkpoint, hosted):
    kind, read = request.param.split()
    server = None if kind in ("toy", "hf") else hosted(kind)
    spec = server.spec if server else TOY if kind == "toy" else tiny_checkpoint()
    return lambda: open_model(ModelRequest(spec, read, base_url=server and server.fake.url))


def ask(model, cells):
    async def all_calls():
        size = model.limits.cells_per_call
        calls = [await model.ask(TRANSCRIPT, cells[first : first + size]) for first in range(0, len(cells), size)]
        if isinstance(model, Remote):
            await model.close()
        return [reading for call in calls for reading in call]

    return asyncio.run(all_calls())


def test_every_cell_gets_a_reading_of_the_promised_kind_within_the_quote(opener):
    model = opener()
    quote = model.quote(TRANSCRIPT, CELLS[:1])
    readings = ask(model, CELLS)
    assert len(readings) == len(CELLS) and quote.expected <= quote.first <= quote.worst
    for reading in readings:
        assert reading.missing is None and (reading.usage is None or reading.usage.dollars <= quote.worst)
        if model.identity.read == "sample":
            assert reading.reply
        else:
            assert sum(
                math.exp(logprob) for _, logprob in reading.top_logprobs
            ) + reading.residual_probability == pytest.approx(1, abs=1e-4)


def test_a_reading_depends_on_its_cell_and_not_on_the_order_of_calls(opener):
    first, second = opener(), opener()
    assert first.identity.key == second.identity.key
    alone = [ask(second, [cell])[0] for cell in reversed(CELLS[:3])][::-1]
    for together, single in zip(ask(first, CELLS), alone, strict=False):
        assert together.reply == single.reply
        assert [value for _, value in together.top_logprobs] == pytest.approx(
            [value for _, value in single.top_logprobs], abs=1e-3
        )
