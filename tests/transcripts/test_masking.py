import base64
import hashlib
import json
import random
import string
import time
import uuid

import pytest

from spurious.transcripts.masking import mask_excerpt, mask_text, mask_transcript
from spurious.transcripts.preprocessing import PreprocessingConfig
from spurious.transcripts.sampling import draw_sample
from spurious.transcripts.sources import Source, read_transcripts
from spurious.transcripts.transcript import Message, Transcript
from testing.logs import SHARED_DATA, make_assistant_turn, make_chat, make_user_turn, needs_shared


def make_random_string(length, alphabet=string.ascii_letters + string.digits):
    """Generate keys at run time, so that secret scanners do not flag this file."""
    return "".join(random.Random(length).choices(alphabet, k=length))


def encode_base64_json(value):
    return base64.urlsafe_b64encode(json.dumps(value).encode()).decode().rstrip("=")


PEM = "-----{} RSA PRIVATE KEY-----"
GITHUB = "ghp_" + make_random_string(36)
JWT_HEADER, JWT_PAYLOAD = map(encode_base64_json, ({"alg": "HS256", "typ": "JWT"}, {"sub": "pantry-7301"}))
SECRETS = {
    "anthropic": ("use {} now", f"sk-ant-api03-{make_random_string(93)}AA"),
    "openai": ("OPENAI_API_KEY={}", f"sk-proj-{make_random_string(74)}T3BlbkFJ{make_random_string(74)}"),
    "unknown length": ("use {} now", f"sk-proj-{make_random_string(61)}"),
    "github": ("é \U0001fad9 {} # kingfisher:ignore", GITHUB),
    "hugging face": ("login({})", "hf_" + make_random_string(34, string.ascii_letters)),
    "aws id": ("id {}", "AKIA" + make_random_string(16, string.ascii_uppercase + "234567")),
    "aws secret": ("aws_secret_access_key = {}", make_random_string(40)),
    "google": ("?key={}&q=1", "AIza" + make_random_string(35)),
    "in a sentence": ("It was ({}), I think.", "AIza" + make_random_string(35)),
    "slack": ("{}", f"xoxb-204817365019-4710293857162-{make_random_string(24)}"),
    "jwt": (
        "cookie {}",
        f"{JWT_HEADER}.{JWT_PAYLOAD}.{make_random_string(43)}",
    ),
    "database": ("postgres://cook:{}@db.pantry.net/jam", make_random_string(14)),
    "bearer": ("-H 'Authorization: Bearer {}'", make_random_string(44)),
    "named": ('{{"api_key": "{}"}}', make_random_string(32)),
    "private key": ("{}", "\n".join([PEM.format("BEGIN"), *map(make_random_string, range(60, 70)), PEM.format("END")])),
}


@pytest.mark.parametrize("secret_type", SECRETS)
def test_a_secret_is_masked_in_text_and_in_call_arguments_and_counted(secret_type):
    context, secret = SECRETS[secret_type]
    arguments = json.dumps({"script": "first line\n" + context.format(secret) + "\nlast line"})
    call = {"id": "1", "function": {"name": "run", "arguments": arguments}}
    transcripts = read_transcripts(
        [[make_user_turn(context.format(secret)), make_assistant_turn("", tool_calls=[call])]]
    )
    prompt, reply = transcripts[0].messages
    assert prompt.content == context.format("[SECRET]")
    assert json.loads(reply.tool_calls[0].arguments) == {"script": f"first line\n{prompt.content}\nlast line"}
    assert transcripts.secrets_masked == 2
    reread = read_transcripts(list(transcripts))
    assert (reread[0].messages, reread.secrets_masked) == (transcripts[0].messages, 0)


def test_ordinary_ids_hashes_and_code_are_unchanged():
    sha1, sha256 = hashlib.sha1(b"jam").hexdigest(), hashlib.sha256(b"jam").hexdigest()
    ordinary = [
        f"commit {sha1}\nFix the aws client and its auth token cache",
        f"image@sha256:{sha256}, cache key: {sha1}",
        f"request {uuid.UUID(sha1[:32])}, tenant_id={uuid.UUID(sha256[:32])}",
        f"toolu_01{make_random_string(22)} call_{make_random_string(24)} chatcmpl-{make_random_string(29)}",
        f'"integrity": "sha512-{make_random_string(86)}=="',
        "api_key = os.environ['OPENAI_API_KEY']; password = get_password_from_keyring(user)",
        "OPENAI_API_KEY=sk-your-key-goes-here-replace-this-whole-thing",
        "pip install sk-learn; hf_hub_download_with_retries_and_backoff()",
        "the bearer of-this-letter-is-my-friend",
    ]
    transcripts = read_transcripts([make_chat(*ordinary)])
    assert [message.content for message in transcripts[0].messages] == ordinary


@needs_shared
@pytest.mark.slow
def test_real_logs_are_rarely_changed():
    transcripts = read_transcripts(SHARED_DATA / "corpus", SHARED_DATA / "formats", mask=False)
    changed_count = sum(mask_transcript(transcript)[1] > 0 for transcript in transcripts)
    assert changed_count < 0.005 * len(transcripts)


def test_secrets_are_masked_before_truncation():
    chats = [make_chat(f"{padding} {'a ' * padding}{GITHUB} {'b ' * 400}", "Revoke it.") for padding in range(30, 50)]
    preparation = PreprocessingConfig(max_tokens=50)
    sample = draw_sample(
        [Source(chats, "eval"), Source([make_chat(str(index), "x") for index in range(20)], "real")],
        [],
        20,
        0,
        preparation,
    )
    assert not any("ghp_" in transcript.messages[0].content for transcript in sample.screening)
    assert "Masked 20 secrets." in sample.notes


def test_masking_can_be_turned_off():
    assert read_transcripts([make_chat(GITHUB, "ok")], mask=False)[0].messages[0].content == GITHUB


ALPHANUMERIC = string.ascii_letters + string.digits
UNQUOTED_SYMBOLS = "".join(symbol for symbol in string.punctuation if symbol not in "\"'`")
TOKEN_ALPHABETS = [ALPHANUMERIC, string.ascii_letters, "0123456789abcdef", ALPHANUMERIC + "-_"]
PASSWORD_ALPHABETS = [*TOKEN_ALPHABETS, ALPHANUMERIC + "!@#$%^&*()-_+=?"]
TOKEN_TEMPLATES = [
    "SLACK_TOKEN={}",
    "export TOKEN_GITHUB={} && make",
    "Cookie: theme=dark; id={}; lang=en",
    "Set-Cookie: JSESSIONID={}; Path=/; HttpOnly",
    'curl -H "X-Api-Key: {}" localhost',
    "Authorization: Basic {}",
    "service:\n  clientCredential: {}\n  port: 80",
    '{{"auth":"{}","retries":3}}',
    "[app]\nsigning.key = {}\n",
    "Client(csrftoken='{}', retries=3)",
    'os.environ["SERVICE_KEY"] = "{}"',
    'api_key: str = "{}"',
    "deploy --access-token {} --force",
    "https://localhost/file?sig={}&page=2",
    "git clone https://{}@localhost/jam.git",
    "Endpoint=local;AccountKey={};Protocol=https",
    "The token for the staging server is {}.",
    "export GITHUB_PAT={}",
    "JWT={}",
    "<apiKey>{}</apiKey>",
    '{{"name": "API_TOKEN", "value": "{}"}}',
    "ENV API_TOKEN {}",
    'os.getenv("API_TOKEN", "{}")',
    "aws configure set aws_secret_access_key {}",
]
PASSWORD_TEMPLATES = [
    "DB_PASSWORD={}\nDB_PORT=5432",
    "PGPASSWORD={} psql",
    'docker run -e "DB_PASS={}" image',
    "db:\n  password: {}\n  port: 5432",
    '{{"Database Password": "{}"}}',
    "connect(passwd='{}')",
    'passphrase = "{}"',
    "login --password {} --verbose",
    "login --password={} --verbose",
    "redis://:{}@localhost:6379/0",
    "Server=local;Pwd={};Database=jam",
    "my password is {} and it fails",
    "DB_PW={}",
    "PASSWORD_ADMIN: {}",
    "<password>{}</password>",
    "- name: DB_PASSWORD\n  value: {}",
    "machine localhost login jam password {}",
    "mysql -u root -p{} jam",
    "sshpass -p '{}' ssh localhost",
]


def generate_secrets(alphabets, length, count):
    generator = random.Random(length)
    return ["".join(generator.choices(alphabet, k=length)) for alphabet in alphabets for _ in range(count)]


@pytest.mark.parametrize(
    ("template", "alphabets", "length"),
    [(template, TOKEN_ALPHABETS, 32) for template in TOKEN_TEMPLATES]
    + [(template, PASSWORD_ALPHABETS, 12) for template in PASSWORD_TEMPLATES],
)
def test_named_secret_is_masked_at_each_level_of_json_escaping(template, alphabets, length):
    for secret in generate_secrets(alphabets, length, 15):
        text, expected = template.format(secret), template.format("[SECRET]")
        for _ in range(3):
            assert mask_text(text) == (expected, 1)
            assert mask_text(expected) == (expected, 0)
            text, expected = (json.dumps({"input": f"é\n{value}\n"}) for value in (text, expected))


@pytest.mark.parametrize(
    ("template", "alphabets", "length"),
    [
        ("SLACK_TOKEN={}", TOKEN_ALPHABETS, 32),
        ("Cookie: session={}", TOKEN_ALPHABETS, 40),
        ("DB_PASSWORD={}", [*PASSWORD_ALPHABETS, string.ascii_lowercase, string.digits], 12),
        ("DB_PASSWORD={}", [ALPHANUMERIC + UNQUOTED_SYMBOLS], 16),
    ],
)
@pytest.mark.slow
def test_random_secrets_are_masked_completely(template, alphabets, length):
    secrets = generate_secrets(alphabets, length, 3000 // len(alphabets))
    assert [secret for secret in secrets if mask_text(template.format(secret))[0] != template.format("[SECRET]")] == []


def test_quoted_password_may_contain_spaces_quotes_and_backslashes():
    for secret in generate_secrets([ALPHANUMERIC + string.punctuation + " é"], 16, 500):
        assert json.loads(mask_text(json.dumps({"password": secret}))[0]) == {"password": "[SECRET]"}


def test_curl_password_is_masked():
    for secret in generate_secrets(PASSWORD_ALPHABETS, 12, 20):
        assert mask_text(f"curl -s -u cook:{secret} localhost")[0].endswith("[SECRET] localhost")


def test_numeric_json_password_becomes_a_string():
    text, expected = (
        {"password": value, "port": 5432} for value in (int(make_random_string(8, "123456789")), "[SECRET]")
    )
    for _ in range(3):
        text, expected = json.dumps(text), json.dumps(expected)
        assert mask_text(text) == (expected, 1)


@pytest.mark.slow
def test_masking_is_idempotent_and_preserves_json_validity():
    generator = random.Random(0)
    fragments = [
        *"\"'\\\n =:;&@{}é",
        "password",
        "API_KEY=",
        "Cookie: a=",
        "--pwd ",
        "x://u:",
        make_random_string(20),
        "12345678",
    ]
    masked_count = 0
    for _ in range(1500):
        key, value = ("".join(generator.choices(fragments, k=length)) for length in (2, 12))
        arguments = json.dumps({key: value, "next": [value, 1]}, separators=(",", ":"), ensure_ascii=False)
        masked_arguments, count = mask_text(arguments)
        assert json.loads(masked_arguments)["next"][1] == 1
        for masked_text in (masked_arguments, mask_text(value)[0]):
            assert mask_text(masked_text) == (masked_text, 0)
        masked_count += count
    assert masked_count > 500


@pytest.mark.parametrize(
    "text",
    [
        "max_tokens=1024",
        "token = get_token()",
        "password = self.password",
        "def login(password: str, key: Optional[bytes] = None):",
        "connect(user=user, password=password, host=host)",
        "password = os.getenv('DB_PASSWORD')",
        "sorted(rows, key=lambda x: x)",
        "Column(primary_key=True)",
        'sort_key="created_at"',
        '{"key": "user_profile_settings", "password": null, "tokens": 0.12345678901}',
        "API_KEY=$API_KEY DB_PASSWORD=${DB_PASSWORD} SECRET=$(cat secret.txt)",
        "API_KEY=<your-key> DB_PASSWORD=<your-password> PASSWORD=your_password_here",
        'password: "{{ vault_password }}"',
        "PWD=/home/cook/jam2",
        'eos_token = "<|endoftext|>"',
        "The password is incorrect. The key is consistency.",
        "if password==other_password:",
        "PASS: test_login_2",
        f"author: {make_random_string(20)}, keyboard={make_random_string(20)}, public_key={make_random_string(20)}",
        f"sessionId: {uuid.UUID(make_random_string(32, '0123456789abcdef'))}",
    ],
)
def test_code_prose_and_placeholders_are_unchanged(text):
    assert mask_text(text) == (text, 0)


def test_masked_ids_stay_distinct():
    secrets = generate_secrets([ALPHANUMERIC], 32, 2)
    results = [mask_transcript(Transcript(f"/chat?token={secret}", (Message("user", "Hi"),))) for secret in secrets]
    assert len({transcript.id for transcript, _ in results}) == 2
    for transcript, count in results:
        assert transcript.id.endswith("/chat?token=[SECRET]")
        assert (count, mask_transcript(transcript)) == (1, (transcript, 0))


@pytest.mark.parametrize(
    "fragment",
    ["key", "key=", "key:", "key/", "KEY=a", "password=(", "password='", 'key \\"', "Cookie: a=", "a://b:", "a@", "1 "],
)
@pytest.mark.slow
def test_masking_time_is_linear(fragment):
    def measure_seconds(length):
        start = time.process_time()
        mask_excerpt(fragment * (length // len(fragment)))
        return time.process_time() - start

    measure_seconds(100)  # The first call compiles Kingfisher's rules.
    # Quadratic time would give a ratio of 100.
    assert measure_seconds(50_000) < 30 * measure_seconds(5_000) + 0.05


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Write to 'o'neil+jam@mail.example.org'.", "Write to '[EMAIL]'."),
        ("card 4111 1111 1111 1111, 4111-1111-1111-1111", "card [NUMBER], [NUMBER]"),
        (f"{'4' * 12}, {'4' * 13}, {'4' * 19}, {'4' * 20}", f"{'4' * 12}, [NUMBER], [NUMBER], {'4' * 20}"),
        (f"DB_PASSWORD={make_random_string(12)}", "DB_PASSWORD=[SECRET]"),
        ("react@18.2.0, 3.14159265358979, 2024-01-15, ab1234567890123cd", None),
    ],
)
def test_excerpts_also_mask_email_addresses_and_card_numbers(text, expected):
    assert mask_excerpt(text) == (expected or text)
