"""How a Secret's values are found in text. `test_canary.py` follows one through a real operator."""

import asyncio
import base64
import json
import logging
import pickle
import random
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote, quote_plus

import pytest
import structlog
from kubernetes_asyncio.client import V1ObjectMeta, V1Secret, V1SecretList
from rich.pretty import pretty_repr

import controllerkit as ck
from controllerkit._log import Logger, log
from controllerkit._masking import (
    known_secrets,
    mask,
    mask_status,
    mask_value,
    masking,
    note_secret,
)
from controllerkit._text import describe, printable
from controllerkit.admission import Converter
from controllerkit.admission._converter import Versions
from controllerkit.testing import eventually, rehearse

PASSWORD = "correct-horse"


def b64(value):
    return base64.b64encode(value if isinstance(value, bytes) else value.encode()).decode()


def secret(value, **metadata):
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": {"k": b64(value)}}


def read(value):
    note_secret(json.dumps(secret(value)).encode())


@pytest.fixture
def run():
    with masking():
        read(PASSWORD)
        yield


@pytest.fixture
def default_structlog():
    before, configured = structlog.get_config(), structlog.is_configured()
    structlog.reset_defaults()
    yield
    structlog.reset_defaults()
    if configured:
        structlog.configure(**before)


def go_quoted(text):
    short = {"\n": "\\n", "\t": "\\t", '"': '\\"', "\\": "\\\\", "\a": "\\a"}

    def spell(c):
        escape = f"\\x{ord(c):02x}" if c < "\x80" else f"\\u{ord(c):04x}"
        return short.get(c) or (c if c.isprintable() else escape)

    return f'"{"".join(map(spell, text))}"'


ESCAPES = [
    repr,
    ascii,
    json.dumps,
    go_quoted,
    lambda text: json.dumps(text, ensure_ascii=False).replace("<", "\\u003c"),
    lambda text: repr(text.encode()),
    lambda text: quote(text, safe=""),
]
FIRST = [
    str,
    str.strip,
    b64,
    quote_plus,
    shlex.quote,
    lambda text: b64(f"user:{text}"),
    lambda text: b64(f"users:{text}!"),
    lambda text: base64.urlsafe_b64encode(text.encode()).decode().rstrip("="),
    lambda text: base64.encodebytes(text.encode() * 9).decode(),
]


def test_a_value_is_masked_however_it_is_escaped_and_the_rest_stays():
    chance = random.Random(1)
    for _ in range(1500):
        odd = "".join(chance.choices("\"'\\ <%41/+&\t\aé\x85€😀n", k=chance.randrange(6)))
        value = f"QZXJ{odd}WVKY" + chance.choice(["", "\n"])
        text = plain = chance.choice(FIRST)(value)
        for escape in chance.choices(ESCAPES, k=chance.randrange(4)):
            text = escape(text)
        with masking():
            read(value)
            masked = mask(f"before: {text} :after")
        assert masked.startswith("before: ") and masked.endswith(" :after")
        assert "(hidden)" in masked, (value, text)
        assert not any(part in masked for part in ("QZXJ", "WVKY", plain[2:8])), (value, text)


def test_each_line_of_a_value_is_masked_and_so_are_values_that_overlap_or_are_binary():
    with masking():
        for value in ("first line\r\n  second line\n", "abcdefgh", "efghijkl", b"\xff\0\xfe\x80ab"):
            read(value)
        assert mask("> second line\n> first line") == "> (hidden)\n> (hidden)"
        assert mask(printable("first line\r\n  second line")) == "(hidden)"
        assert mask("-abcdefghijkl-") == "-(hidden)-"
        assert mask(repr(b"\xff\0\xfe\x80ab")) == "b'(hidden)'"


def test_six_bytes_is_the_shortest_value_and_a_run_knows_only_its_own():
    with masking():
        read("12345")
        read("abcdef")
        assert mask("12345 abcdef") == "12345 (hidden)"
        with masking():
            assert mask("abcdef") == "abcdef"
    assert mask("abcdef") == "abcdef"


@pytest.mark.parametrize(
    "noted",
    [
        {"stringData": {"k": PASSWORD}},
        {"data": {"k": PASSWORD}},
        {"items": [secret("another"), secret(PASSWORD)]},
        [{"op": "add", "path": "/data/k", "value": b64(PASSWORD)}],
        [{"op": "add", "path": "/stringData", "value": {"k": PASSWORD}}],
        secret("rotated", annotations={"kapp.k14s.io/original": json.dumps(secret(PASSWORD))}),
    ],
)
def test_values_are_found_in_each_form_that_is_read_or_sent(noted):
    with masking():
        for junk in (b"not JSON", b"[1, {}]", b'{"data": 1, "items": [2], "metadata": []}'):
            note_secret(junk)
        note_secret(json.dumps(noted).encode())
        assert mask(PASSWORD) == "(hidden)"


def test_nothing_is_parsed_until_text_is_emitted_and_a_long_task_keeps_only_values(monkeypatch):
    parsed, values_in = [], known_secrets.values_in
    monkeypatch.setattr(
        known_secrets, "values_in", lambda data: parsed.append(1) or values_in(data)
    )
    with masking():
        for number in range(1000):
            read(f"value-{number:04}")
        assert not parsed
        assert mask("value-0777, value-1777") == "(hidden), value-1777"
    monkeypatch.setattr(known_secrets, "_NOTED_BYTES", 1000)
    with masking() as secrets:
        read(PASSWORD)
        for version in range(1000):
            note_secret(json.dumps(secret("the same", resourceVersion=str(version))).encode())
        assert len(secrets._notes) < 20
        assert mask(PASSWORD) == "(hidden)"


def test_a_secret_that_no_run_has_read_is_masked_as_a_dict_or_a_model_however_short():
    copies = {"kapp.k14s.io/original": '{"data": "cGlu"}', "kapp.k14s.io/original-diff": "+ cGlu"}
    model = V1Secret(metadata=V1ObjectMeta(name="db", annotations=copies), data={"k": "cGlu"})
    as_dict = secret("pin", name="db", annotations=copies)
    for value in (as_dict, model, V1SecretList(items=[model]), {"found": [as_dict]}):
        shown = repr(mask_value(value))
        assert "cGlu" not in shown and "'k'" in shown and "'db'" in shown
    assert as_dict["data"] == {"k": "cGlu"}
    shown = repr(ck.ObjectMeta(annotations=copies | {"team": "shop"}))
    assert "cGlu" not in shown and "shop" in shown


def test_a_hidden_field_stays_hidden_in_the_repr_of_a_version_that_lacks_it():
    class Old(ck.Resource, api_version="masking.example.com/v1", kind="Login"):
        user: str = ""

    class New(ck.Resource, api_version="masking.example.com/v2", kind="Login"):
        user: str = ""
        password: str = ck.field(default="", repr=False)

    converter = Converter(
        Old,
        New,
        up=lambda old: New(metadata=old.metadata, user=old.user),
        down=lambda new: Old(metadata=new.metadata, user=new.user),
    )
    new = New(metadata=ck.ObjectMeta(name="a", uid="1"), user="me", password=PASSWORD)
    stored = Versions([converter]).convert(ck.to_dict(new), Old.api_version)
    assert PASSWORD in stored["metadata"]["annotations"]["controllerkit.dev/conversion"]
    old = ck.from_dict(Old, stored)
    assert PASSWORD not in repr(old) + pretty_repr(old)


def test_an_error_stays_masked_after_its_run():
    class Odd(Exception):
        def __str__(self):
            return PASSWORD

    errors = [
        subprocess.CalledProcessError(1, ["psql", PASSWORD]),
        FileNotFoundError(2, "No such file", PASSWORD),
        KeyError(PASSWORD.encode()),
        Odd(),
    ]
    with pytest.raises(ExceptionGroup) as raised, masking():
        read(PASSWORD)
        ours = [ck.NotReady("Down", PASSWORD), ck.Invalid(PASSWORD, details={"a": [PASSWORD]})]
        assert PASSWORD not in repr(ours) and ours[1].details == {"a": [PASSWORD]}
        raise ExceptionGroup(PASSWORD, errors[1:] + ours) from errors[0]
    assert all("(hidden)" in describe(error) for error in errors + ours)
    assert PASSWORD not in f"{errors!r} {list(map(str, errors))} {ours!r} {ours[1].details}"
    assert PASSWORD not in f"{raised.value} {raised.value!r}"


def test_no_logger_of_ours_prints_local_variables(default_structlog, capsys):
    def fail(unread_password):
        raise ValueError("refused")

    try:
        fail("hunter2"[::-1])
    except ValueError as error:
        Logger(key="a").bind().exception("failed")
        log.warning("failed", exc_info=error)
    out = capsys.readouterr().out
    assert out.count("ValueError: refused") == 2 and "2retnuh" not in out


def test_a_runs_logger_masks_in_a_thread_without_its_context(default_structlog, run, capsys):
    with ThreadPoolExecutor() as pool:
        pool.submit(Logger().bind(bound=PASSWORD).info, "saw %s", PASSWORD).result()
    assert capsys.readouterr().out.count("(hidden)") == 2


def test_other_loggers_are_masked_only_in_the_run(default_structlog, capsys, caplog):
    cycle = [PASSWORD]
    cycle.append(cycle)
    with masking():
        read(PASSWORD)
        with structlog.contextvars.bound_contextvars(bound=PASSWORD):
            structlog.get_logger().info("saw", cycle=cycle, error=ValueError(PASSWORD))
        try:
            raise ValueError(PASSWORD)
        except ValueError:
            logging.exception("saw %s %d", PASSWORD, 5, extra={"more": PASSWORD})
    out = capsys.readouterr().out
    assert out.count("(hidden)") == 3 and PASSWORD not in out
    assert "saw (hidden) 5" in caplog.text and "ValueError: (hidden)" in caplog.text
    assert PASSWORD not in repr(vars(caplog.records[0]))
    assert not structlog.is_configured()
    logging.error(PASSWORD)
    assert PASSWORD in caplog.text


@pytest.mark.parametrize(
    "value",
    [
        "postgres://shop:correct-horse@database.example.com/shop",
        "amqp://:correct%2Dhorse@database.example.com",
        '{"host": "database.example.com", "password": "correct-horse"}',
        '{"auths":{"database.example.com":{"auth":"correct\\u002dhorse"}}}',
        "host: database.example.com\nusers:\n- user:\n    token: correct-horse\n",
        "host=database.example.com password='correct-horse' port=5432",
        "Server=database.example.com;Pwd=correct-horse;",
        "[default]\naws_secret_access_key = correct-horse",
    ],
)
def test_a_credential_that_is_cut_out_of_a_file_or_a_url_is_masked(value):
    with masking():
        read(value)
        assert mask(f"{PASSWORD} at database.example.com") == "(hidden) at database.example.com"


def test_new_prose_in_a_status_is_masked_and_what_code_reads_back_is_not(run):
    stored = {"theirs": f"the {PASSWORD}", "log": [f"old {PASSWORD}"]}
    status = stored | {
        "host": PASSWORD,
        "note": f"cannot use {PASSWORD}",
        "steps": [{"lastError": PASSWORD, "reason": PASSWORD, "tries": 2}],
        "log": [f"old {PASSWORD}", f"new {PASSWORD}"],
    }
    assert mask_status(status, stored) == status | {
        "note": "cannot use (hidden)",
        "steps": [{"lastError": "(hidden)", "reason": "Hidden", "tries": 2}],
        "log": [f"old {PASSWORD}", "new (hidden)"],
    }


async def test_what_a_run_logs_from_an_executor_or_leaves_in_a_task_is_masked(
    default_structlog, capsys, caplog
):
    async def fails():
        raise ValueError(PASSWORD)

    async def reconcile(key, ctx):
        def work():
            ctx.log.info("ours", value=PASSWORD)
            structlog.get_logger().info("theirs", value=PASSWORD)
            logging.error("a library sent %s", PASSWORD, extra={"more": PASSWORD})

        await ctx.get("v1/Secret", key)
        await asyncio.get_running_loop().run_in_executor(None, work)
        asyncio.create_task(fails())  # noqa: RUF006
        await eventually(lambda: "never retrieved" in caplog.text)

    await rehearse(ck.Controller("v1/Secret", reconcile), secret(PASSWORD, name="a"))
    out = capsys.readouterr().out
    assert out.count("(hidden)") == 2 and "a library sent (hidden)" in caplog.text
    assert PASSWORD not in out + caplog.text + repr([vars(each) for each in caplog.records])


def test_the_servers_words_can_be_searched_though_they_are_never_shown():
    details = {"causes": [{"reason": "NamespaceTerminating"}]}
    with pytest.raises(ck.Forbidden) as raised, masking():
        for value in ("exceeded", "Terminating", "causes"):
            read(value)
        raise ck.Forbidden("exceeded quota", 403, "Forbidden", details)
    error = raised.value
    assert error.search("exceeded quota") and error.has_cause("NamespaceTerminating")
    assert not error.search("hidden") and not error.has_cause("Other")
    assert "exceeded" not in f"{error} {error!r} {vars(error)} {pickle.dumps(error)}"


def test_our_own_reasons_cost_no_parsing_and_a_clean_text_is_searched_again_for_a_new_value():
    with masking() as secrets:
        read("Reconciled")
        assert (mask("Reconciled"), mask("")) == ("Reconciled", "") and secrets._notes
        assert mask(f"saw {PASSWORD}") == f"saw {PASSWORD}"
        read(PASSWORD)
        assert mask(f"saw {PASSWORD}") == "saw (hidden)"
