"""What SQL filters, JMS selectors and property filters mean, and how bad ones are refused."""

from datetime import UTC, datetime
from uuid import UUID

import proton
import pytest

from leveret.broker.errors import RefusalError
from leveret.broker.filters.lexer import Dialect
from leveret.broker.filters.parser import parse_filter
from leveret.broker.filters.property_filters import application_properties_sql, properties_sql
from tests.broker.filters.messages import NOW_MS, amqp091, amqp10, truth

ID = UUID("0a1b2c3d-0000-4000-8000-00000000ffff")
HEADERS = {"n": 7, "text": "héllo_%", "yes": True, "none": None, "odd [name]": "it's"}
FROM_091 = amqp091(
    headers=HEADERS | {"x-tenant": "a", "at": datetime.fromtimestamp(5, UTC), "list": [1]},
    message_id="m1",
    correlation_id="c1",
    content_type="text/plain",
    priority=9,
    delivery_mode=2,
    timestamp=NOW_MS // 1000 - 60,
)
FROM_10 = amqp10(
    properties=HEADERS | {"at": proton.timestamp(5000), "big": proton.ulong(2**64 - 1), "f": 1.5},
    annotations={proton.symbol("x-tenant"): "a"},
    id="m1",
    correlation_id="c1",
    content_type="text/plain",
    priority=9,
    durable=True,
    creation_time=NOW_MS // 1000 - 60,
    subject="order.paid",
    group_id="g",
    group_sequence=3,
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("n = 7 AND a.n = 7.0 AND application_properties.n != 8", True),
        ("n + 1 * 2 = 9 AND (n + 1) * 2 = 16 AND n - 2 - 1 = 4 AND -n = 0 - 7", True),
        ("n / 2 = 3.5 AND n % 4 = 3 AND -n % 4 = -3 AND n < 1.0E1", True),
        ("n / 0 = 1", None),
        ("n % 1.5 = 1", None),
        ("text + 1 = 1", None),
        ("n = '7' OR n > '1' OR yes = 1 OR yes > FALSE", False),
        ("n <> '7'", True),
        ("absent = 1", None),
        ("absent = 1 OR yes", True),
        ("absent = 1 AND NOT yes", False),
        ("NOT n = 8 AND FALSE OR TRUE", True),
        ("absent IS NULL AND none IS NULL AND list IS NULL AND n IS NOT NULL", True),
        ("EXISTS(none) AND NOT EXISTS(absent)", True),
        ("n IN (1, 3 + 4) AND text NOT IN ('a', 7)", True),
        ("absent IN (1)", None),
        ("text LIKE 'h_llo%' AND text LIKE '%!_!%' ESCAPE '!' AND text NOT LIKE 'h__llo%'", True),
        ("n LIKE '7'", None),
        ("""[odd [[name]]] = 'it''s' AND "it's" = 0x69742773""", True),
        ("[x-tenant] = 'a' AND at = 5000", True),
        ("h.priority = 9 AND header.durable AND p.message_id = 'm1'", True),
        ("properties.correlation_id > 'c0' AND p.content_type LIKE 'text/%'", True),
        ("UTC() - p.creation_time = 60000 AND p.reply_to IS NULL", True),
        ("n between 7 and 8 and n not between 8 and 9", True),
    ],
)
def test_sql_means_the_same_for_every_protocol(text, expected):
    assert truth(text, FROM_091) is expected
    assert truth(text, FROM_10) is expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("JMSPriority > 4 AND JMSDeliveryMode = 'PERSISTENT' AND JMSType = 'order.paid'", True),
        ("JMSCorrelationID = 'c1' AND JMSMessageID = 'ID:AMQP_NO_PREFIX:m1'", True),
        (f"JMSTimestamp = {NOW_MS - 60_000}L AND JMSExpiration = 0", True),
        ("JMSXGroupID = 'g' AND JMSXGroupSeq = 3 AND amqp.subject LIKE 'order.%'", True),
        ("n = 07 AND 010 = 8 AND 0x1F = 31 AND n = 7. AND f = 1.5f AND .5 < 5E-0", True),
        ("\"odd [name]\" = 'it''s' AND $a IS NULL AND _é IS NULL", True),
        ("big = 18446744073709551615", True),
        ("n <> '7' OR n NOT BETWEEN 'a' AND 'b'", False),
        ("n BETWEEN absent AND 9", None),
        ("n BETWEEN absent AND 6", False),
    ],
)
def test_selectors(text, expected):
    assert truth(text, FROM_10, Dialect.JMS) is expected


def test_a_message_without_fields_has_the_defaults_of_jms():
    text = "JMSPriority = 4 AND JMSDeliveryMode = 'NON_PERSISTENT' AND JMSTimestamp = 0"
    assert truth(text, amqp091(), Dialect.JMS)
    assert truth(text, amqp10(), Dialect.JMS)


def test_ids_of_other_types_are_spelt_as_jms_shows_them():
    message = amqp10(id=ID, correlation_id=proton.ulong(12))
    text = f"JMSMessageID IN ('ID:AMQP_UUID:{ID}') AND 'ID:AMQP_ULONG:12' = JMSCorrelationID"
    assert truth(text, message, Dialect.JMS)


def test_bytes_that_are_no_message_have_no_fields():
    assert parse_filter("n IS NULL AND p.subject IS NULL").matches_encoded(b"\0St\xc1", 0, 4, 0)


@pytest.mark.parametrize(
    ("translate", "references", "expected"),
    [
        (properties_sql, {"subject": "&p:order.", "group-sequence": 3, "to": None}, True),
        (properties_sql, {"subject": "&s:.paid", "message-id": "m2"}, False),
        (properties_sql, {"subject": "&p:order_"}, False),
        (application_properties_sql, {"text": "&s:_%", "odd [name]": "it's", "n": 7.0}, True),
        (application_properties_sql, {"none": None, "yes": True, "f": 1.5}, True),
        (application_properties_sql, {"absent": None}, False),
        (application_properties_sql, {"text": "&&", "n": -1e-30}, False),
    ],
)
def test_property_filters(translate, references, expected):
    assert truth(" AND ".join(translate(references)), FROM_10) is expected


@pytest.mark.parametrize(
    ("references", "problem"),
    [
        ({"colour": "red"}, "no such field"),
        ({"subject": "&x:a"}, "must start with &p:"),
        ({"subject": ["a"]}, "it must be null"),
        (dict.fromkeys("abcdefghijklmnopq"), "16 fields"),
    ],
)
def test_bad_property_filters(references, problem):
    with pytest.raises(RefusalError, match=problem):
        properties_sql(references)


@pytest.mark.parametrize(
    ("text", "position", "problem"),
    [
        ("", 1, "expected a value, found the end"),
        ("a = 1 AND", 10, "expected a value, found the end"),
        ("a = 1 b", 7, "expected an operator, found 'b'"),
        ("(a = 1", 7, "expected ')'"),
        ("a = 'b\nc", 5, "is not closed"),
        ("a == 1", 4, "expected a value, found '='"),
        ("a ? 1", 3, "cannot be read"),
        ("a < b < c", 7, "expected AND or OR"),
        ("a + 1", 6, "expected a comparison"),
        ("a = NULL", 5, "IS NULL"),
        ("p.colour = 1", 1, "'p.colour' is no field"),
        ("LOWER(a) = 'b'", 1, "there is no function 'LOWER'"),
        ("a LIKE b", 8, "expected a text in quotes"),
        ("a LIKE 'b!' ESCAPE '!'", 8, "ends with its escape character"),
        ("a LIKE 'b' ESCAPE '!!'", 19, "one character"),
        ("a = 0x123", 5, "not a valid literal"),
        ("a = 1E999", 5, "not a valid literal"),
        pytest.param("a = " + "9" * 40, 5, "not a valid literal", id="large"),
        pytest.param("a" * 4097, 4097, "4096 characters", id="long"),
        pytest.param("a IN (" + "1," * 600, 1004, "1000 tokens", id="tokens"),
        pytest.param("(" * 500, 101, "nested 100 deep", id="parentheses"),
        pytest.param("1+" * 200, 202, "nested 100 deep", id="sum"),
        pytest.param(f"a LIKE '{'_' * 257}'", 8, "256 bytes", id="pattern"),
        pytest.param("a LIKE '_' OR " * 17, 232, "16 patterns", id="patterns"),
    ],
)
def test_a_refusal_names_the_place(text, position, problem):
    with pytest.raises(RefusalError) as refused:
        parse_filter(text)
    assert refused.value.detail.startswith(f"invalid filter at character {position}: ")
    assert problem in refused.value.detail
    assert "\n" not in refused.value.detail


def test_a_pattern_that_would_backtrack_for_ever_ends():
    message = amqp091(headers={"a": "a" * 20_000})
    for piece in ("%a", "%a_"):
        assert truth(f"a LIKE '{piece * 60}%b%'", message) is False
