"""A URI is understood or refused, and its password is never shown."""

from urllib.parse import quote

from hypothesis import given
from hypothesis import strategies as st

from leveret.client.uri import UriError, parse_uri
from tests.support.strategies import seeded


@seeded
@given(st.text("a1:/@?#%[]= \n", max_size=6), st.text("a1:/@?#%[]= \n", max_size=6))
def test_no_password_is_shown_however_badly_it_is_escaped(before, after):
    try:
        shown = repr(parse_uri(f"amqp://user:{before}hush{after}@host/v", "src-uri"))
    except UriError as refusal:
        shown = str(refusal)
    assert "hush" not in shown


@seeded
@given(st.text(min_size=1, max_size=9), st.text(max_size=9), st.text(min_size=1, max_size=9))
def test_escaped_names_come_back(user, password, vhost):
    escaped = [quote(text, safe="") for text in (user, password, vhost)]
    uri = parse_uri("amqps://{}:{}@[::1]/{}".format(*escaped), "src-uri")
    assert (uri.user, uri.password, uri.vhost) == (user, password, vhost)
    assert (uri.host, uri.port) == ("::1", 5671)
