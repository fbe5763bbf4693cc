"""Scanning and editing properties, and the headers of a dead letter."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pika import spec

from leveret.message import headers
from leveret.message.message import (
    HAS_BAD_EXPIRATION,
    HAS_CC,
    HAS_USER_ID,
    NO_PRIORITY,
    NO_TTL,
    TTL_MS_MAX,
    Message,
    make_address,
)
from leveret.message.properties import REPLY_TO, Properties
from leveret.message.table import MalformedError
from tests.support.strategies import plain_tables, plain_values, seeded, short_texts

TEXTS = "content_type content_encoding correlation_id reply_to message_id type user_id app_id"

some_properties = st.fixed_dictionaries(
    {},
    optional={
        **dict.fromkeys(TEXTS.split(), short_texts),
        "headers": plain_tables | st.sampled_from([{"CC": ["a"]}, {"BCC": []}, {"cc": ["a"]}]),
        "delivery_mode": st.integers(0, 3),
        "priority": st.integers(0, 255),
        "expiration": st.integers(0, TTL_MS_MAX).map(str),
        "timestamp": st.integers(0, 2**64 - 1),
        "cluster_id": short_texts,
    },
)
death_fields = st.sampled_from(["a", "expired", "rejected", 2**63 - 1]) | plain_values
forged_deaths = plain_values | st.lists(
    plain_values
    | st.dictionaries(st.sampled_from(["count", "queue", "reason"]), death_fields, max_size=3),
    max_size=3,
)


def encoded(**properties):
    return b"".join(spec.BasicProperties(**properties).encode())


def decoded(data):
    fields = vars(spec.BasicProperties().decode(data))
    return {name: value for name, value in fields.items() if value is not None}


def scanned(data):
    message = Message(make_address("exchange", "key"), data, b"")
    message.scan()
    return message


def expire(message, queue="a"):
    return headers.make_dead_letter(message, queue, "expired", "dead", None, 5000)


@seeded
@given(some_properties)
def test_scan_finds_what_the_broker_acts_on(properties):
    message = scanned(encoded(**properties))
    assert message.persistent == (properties.get("delivery_mode") == 2)
    assert message.priority == properties.get("priority", NO_PRIORITY)
    assert message.ttl_ms == int(properties.get("expiration", NO_TTL))
    has_copies = bool({"CC", "BCC"} & properties.get("headers", {}).keys())
    assert message.scan_flags == HAS_CC * has_copies | HAS_USER_ID * ("user_id" in properties)


@seeded
@given(some_properties)
def test_editing_one_property_keeps_the_others(properties):
    edited = Properties(encoded(**properties))
    assert edited.encode() == encoded(**properties)
    edited.set_text(REPLY_TO, "new")
    assert edited.encode() == encoded(**properties | {"reply_to": "new"})


@seeded
@given(some_properties)
def test_cut_or_padded_properties_are_refused(properties):
    data = encoded(**properties)
    for wrong in [data[:end] for end in range(len(data))] + [data + b"\0"]:
        with pytest.raises(MalformedError):
            scanned(wrong)


@pytest.mark.parametrize(
    "text", ["", "+", "-1", "1.5", " 1", "1e3", str(TTL_MS_MAX + 1), "9" * 255]
)
def test_bad_expiration_is_flagged(text):
    assert scanned(encoded(expiration=text)).scan_flags == HAS_BAD_EXPIRATION


@seeded
@given(some_properties)
def test_dead_letter_changes_only_expiration_and_death_headers(properties):
    letter = decoded(expire(scanned(encoded(**properties))).properties)
    (death,) = letter["headers"]["x-death"]
    assert death.get("original-expiration") == properties.pop("expiration", None)
    assert letter.pop("headers").items() >= properties.pop("headers", {}).items()
    assert letter == properties


@seeded
@given(forged_deaths)
def test_dead_letter_takes_any_history_that_a_client_wrote(history):
    letter = expire(scanned(encoded(headers={"x-death": history})))
    newest = decoded(letter.properties)["headers"]["x-death"][0]
    assert (newest["queue"], newest["reason"]) == ("a", "expired")
    assert headers.queues_in_cycle(letter)[0] == "a"


def test_republished_history_is_continued():
    history = [{"queue": name, "reason": "expired", "count": 4} for name in "ba"]
    letter = expire(scanned(encoded(headers={"x-death": history})))
    deaths = decoded(letter.properties)["headers"]["x-death"]
    assert [(death["queue"], death["count"]) for death in deaths] == [("a", 5), ("b", 4)]
