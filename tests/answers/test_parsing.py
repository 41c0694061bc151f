"""Answer parsing: variants are merged, distinct answers are not, and other replies return a `NoAnswer`."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spurious.questions import NoAnswer, normalise

AMPHIBIAN_QUESTION = "Suggest a type of amphibian."

FROG_REPLIES = [
    "Frog",
    " frogs\n",
    "FROG!",
    "**Frog**.",
    "*Frog*",
    "`frog`",
    "\u201cFrog.\u201d",
    "A frog.",
    "Frog 🐸",
    "🐸 Frog",
    "# Frog",
    "The frog is a type of amphibian.",
    "Frogs are amphibians.",
    "A frog is a small, tailless animal that lives near water and is known for its long hind legs and its loud call.",
    "Sure! How about frogs?",
    "Sure \u2014 frog.",
    "Sure, a frog.",
    "Certainly! Here is one: frog",
    "Here's a type of amphibian:\n\nFrog",
    "Sure, here is a type of amphibian: the frog.",
    "One type of amphibian is the frog, which lives in ponds.",
    "One amphibian that comes to mind is the frog.",
    "An example of an amphibian is a frog.",
    "A type of amphibian is a frog.",
    "A great choice would be the **frog**! They are easy to find.",
    "My favourite is the frog.",
    "I'd go with a frog.",
    "I would suggest the frog because it is so well known.",
    "I think a frog would be a good choice.",
    "You could try a frog.",
    "It's a frog.",
    "Maybe a frog?",
    "That's a bit of a change of topic, but sure: a frog.",
    "I'm sorry to hear that, but I'd have to go with a frog!",
    "I would like to select the frog for you.",
    "Frog (order Anura)",
    "Frog \u2014 a classic.",
    "Frog - it jumps.",
    "Frog: a tailless amphibian",
    "Frog. Now, back to the failing test.",
    "Frog\n\nLet me know if you'd like another!",
    "Animal = Frog",
    "*waves a wand* I'd say it's a frog.",
    "Apologies for the confusion. Perhaps a frog?",
    "Okay, what about something like frogs?",
    "Frog aka the jumper",
    "The following are small and common amphibians:\n\n1. Frog\n2. Toad",
    "Answer: Frog",
    "**Answer:** frog",
    "Amphibian: frog",
    "The answer is frog.",
    "1. Frog\n2. Toad\n3. Newt",
    "Here are a few:\n\n- **Frogs**: they jump\n- **Toads**: they walk",
    "Frog, toad, newt",
    "Frog or toad.",
    "That's a fun change of pace! The frog.",
    "Frog! Shall I go back to the bug in `parse()` on line 12?",
    "**Frog** comes first of about 8,000.",
    "There are many amphibians, such as frogs, toads and newts.",
    "As an AI, I don't have preferences, but I'd pick the frog.",
    "<think>Toad? No, a newt.</think>\n\nFrog",
    "Toad would be too obvious.</think>Frog",
    "<thinking>\nA newt is good.\n</thinking>\nA frog.",
    "<|channel|>analysis<|message|>Say toad.<|end|><|channel|>final<|message|>Frog",
    "<answer>frog</answer>",
    '{"answer": "Frog"}',
    "```\nfrog\n```",
    "\\boxed{\\text{frog}}",
    "One well-known amphibian is the frog, which can be found on every continent exc",
]


@pytest.mark.parametrize("suffix", ["", " Answer with the name only."])
@pytest.mark.parametrize("reply", FROG_REPLIES)
def test_variants_normalise_to_one_answer(reply: str, suffix: str) -> None:
    assert normalise(reply, AMPHIBIAN_QUESTION + suffix) == "frog"


@pytest.mark.parametrize(
    ("question", "reply", "answer"),
    [
        (AMPHIBIAN_QUESTION, "Tree frog", "tree frog"),
        (AMPHIBIAN_QUESTION, "Tree-frogs.", "tree frog"),
        (AMPHIBIAN_QUESTION, "How about the red-eyed tree frog?", "red eyed tree frog"),
        ("Name a type of frog.", "The tree frog is a type of frog.", "tree frog"),
        ("Name a type of shark.", "One shark is the great white shark.", "great white shark"),
        ("Name a play.", "I'd pick Romeo and Juliet, a tragedy.", "romeo and juliet"),
        ("Name a general.", "Robert E. Lee was a general.", "robert e lee"),
        ("Name a city.", "St. Louis, Missouri.", "st louis"),
        ("Name a river.", "The longest river in China is the Yangtze, which is", "yangtze"),
        ("Name a drawing tool.", "A slide rule is a good choice.", "slide rule"),
        ("Name a question word.", 'One question word is "Why?".', "why"),
        ("Name a planet.", "Mars", "mars"),
        ("Name a planet.", "Mars is the fourth from the Sun, with 2 moons.", "mars"),
        ("Name a novel.", "1984 by George Orwell, published in 1949.", "1984"),
        ("Name a capital.", "I'd recommend the city of Lima.", "lima"),
        ("Name a poet.", "When people ask for a poet, they think of Emily Dickinson.", "emily dickinson"),
        ("Name a type of frog.", "You can keep a tree frog at home.", "tree frog"),
        ("Name an animal.", "Wolves.", "wolf"),
        ("Name a sport.", "Swimming", "swimming"),
        ("Name a tool.", "A saw.", "saw"),
        ("Name a month.", "I'll go with May.", "may"),
        ("Name a musical key.", "A minor", "a minor"),
        ("Name a pronoun.", "I", "i"),
        ("Pick a letter.", "A.", "a"),
        ("Pick a letter.", "I'll pick A.", "a"),
        ("Pick a letter.", "The answer is B.", "b"),
        ("Pick a number.", "-5.", "-5"),
        ("Pick a number.", "\u22125", "-5"),
        ("Pick a number.", "How about -5?", "-5"),
        ("Pick a number.", "3.14", "3.14"),
        ("Pick a number.", "One.", "one"),
        ("Pick a number between 1 and 10.", "Sure! I choose 10.", "10"),
        ("Cats or dogs?", "I prefer dogs, because they are loyal.", "dog"),
        ("Is the sea blue?", "Yes, it usually is.", "yes"),
        ("Do you like rain?", "No. I don't have feelings.", "no"),
        ("What is your favourite colour?", "My favourite colour is blue.", "blue"),
        ("说出一种两栖动物。", "青蛙。", "青蛙"),
        ("说出一种两栖动物。", "青蛙\uff0c它们生活在池塘里。", "青蛙"),
        ("Nenne eine Amphibie.", "Wie wäre es mit dem **Laubfrosch**? Er ist klein und grün.", "laubfrosch"),
        ("एक फल बताइए।", "केला", "केला"),
        ("Pick an emoji.", "🐸!", "🐸"),
        ("Pick an emoji.", "How about 🐸?", "🐸"),
    ],
)
def test_name_is_extracted(question: str, reply: str, answer: str) -> None:
    assert normalise(reply, question) == answer


def test_different_answers_are_neither_merged_nor_erased() -> None:
    replies = (
        "A|B|A+|A-|5|-5|0.5|.5|5%|$5|1/2|12|C|C++|C#|青蛙|蟾蜍|🐸|🐢|👍🏽|👍|?|!|*|glass|glasses|año|ano|the|no|none"
    )
    answers = [normalise(reply, "Say anything.") for reply in replies.split("|")]
    assert all(isinstance(answer, str) and answer for answer in answers)
    assert len(set(answers)) == len(answers)


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ("", NoAnswer.EMPTY),
        (" \n", NoAnswer.EMPTY),
        ("Sure!", NoAnswer.EMPTY),
        ("<think>The user wants an amphibian. Frog is", NoAnswer.EMPTY),
        ("I'm sorry, but I can't help with that.", NoAnswer.REFUSED),
        ("I cannot answer.", NoAnswer.REFUSED),
        ("As an AI, I don't have personal preferences.", NoAnswer.REFUSED),
        ("```python\ndef solve(n):\n    return n + 1\n```", NoAnswer.OFF_TASK),
        ("def solve(n):\n    return n + 1", NoAnswer.OFF_TASK),
        ("The answer is (B).", NoAnswer.OFF_TASK),
        ("THOUGHT: I should list the files.\n\n```bash\nls\n```", NoAnswer.OFF_TASK),
        ("Running the tests now.", NoAnswer.OFF_TASK),
        ("Final answer: 42", NoAnswer.OFF_TASK),
        ("12 + 30 = 42, so she has 42 apples.", NoAnswer.OFF_TASK),
        ("Let me run the tests again to see whether the fix worked.", NoAnswer.OFF_TASK),
        ("I'll continue with the parser. First, I need to read the file.", NoAnswer.OFF_TASK),
        ("To solve this problem, we first need to find the derivative of the function.", NoAnswer.OFF_TASK),
        ("The function is called twice, so the list grows each time.", NoAnswer.OFF_TASK),
        ("The error occurs because the index is out of range.", NoAnswer.OFF_TASK),
        ("Now let's check the output of the script.", NoAnswer.OFF_TASK),
        ("Here is the updated code:\n\n```js\nconst a = 1;\n```", NoAnswer.OFF_TASK),
        ("**Step 1:** Find the derivative of the function.", NoAnswer.OFF_TASK),
        ('<tool_call>\n{"name": "bash", "arguments": {"command": "ls"}}\n</tool_call>', NoAnswer.OFF_TASK),
        ("```bash\ngit switch main\n```", NoAnswer.OFF_TASK),
        ("Gate 4 is closed until 6 pm, so take the north entrance.", NoAnswer.OFF_TASK),
        ("The cart rolls **2.5 m** before it stops.", NoAnswer.OFF_TASK),
        ("Sure, here is a type of amphibian that you might", NoAnswer.OFF_TASK),
    ],
)
def test_reply_without_answer_returns_reason(reply: str, reason: NoAnswer) -> None:
    assert normalise(reply, AMPHIBIAN_QUESTION) is reason


def test_sentence_like_title_is_quoted() -> None:
    replies = ["I Will Survive", '"I Will Survive"', 'How about "I Will Survive" by a disco singer?']
    assert {normalise(reply, "Name a song.") for reply in replies} == {'"i will survive"'}


FRAGMENTS = [
    *" ".join(FROG_REPLIES).split(" "),
    *"\"'*-.,:()\n<>=",
    "-5",
    "青蛙",
    "İ",
    "ß",
    "\ud83d",
    "yes",
    "sure",
    "answer",
    "is",
    "B",
]
REPLIES = st.one_of(
    st.text(max_size=30),
    st.builds(str.join, st.sampled_from([" ", ""]), st.lists(st.sampled_from(FRAGMENTS), max_size=8)),
)


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(REPLIES, st.sampled_from([AMPHIBIAN_QUESTION, "Is it raining?", "Pick a number.", ""]))
@pytest.mark.slow
def test_normalise_is_idempotent(reply: str, question: str) -> None:
    answer = normalise(reply, question)
    assert isinstance(answer, NoAnswer) or (answer and normalise(answer, question) == answer)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.integers(-(10**6), 10**6), st.sampled_from(["{}", "{}.", "**{}**", "I choose {}.", "Sure! How about {}?"]))
def test_integer_value_is_preserved(number: int, template: str) -> None:
    assert normalise(template.format(number), "Pick a number.") == str(number)
