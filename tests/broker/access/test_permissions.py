"""Which permission each operation needs."""

import pytest
from pika.exceptions import ChannelClosedByBroker, ProbableAccessDeniedError

from tests.support.messaging import Inbox, closes_channel, drain, get, publish, round_trip, wait_on
from tests.support.operator import unique

pytestmark = pytest.mark.leveret_only

# What a user does, and each right that it needs: to configure, write or read which name.
OPERATIONS = {
    "declare exchange": (lambda c: c.exchange_declare("new"), ["configure exchange new"]),
    "delete exchange": (lambda c: c.exchange_delete("x"), ["configure exchange x"]),
    "declare queue": (lambda c: c.queue_declare("new"), ["configure queue new"]),
    "delete queue": (lambda c: c.queue_delete("q"), ["configure queue q"]),
    "purge": (lambda c: c.queue_purge("q"), ["read queue q"]),
    "get": (lambda c: c.basic_get("q"), ["read queue q"]),
    "consume": (lambda c: Inbox(c, "q"), ["read queue q"]),
    "publish": (lambda c: publish(c, "", b"", exchange="x"), ["write exchange x"]),
    "publish to a queue": (lambda c: publish(c, "q", b""), ["write exchange amq.default"]),
    "bind": (lambda c: c.queue_bind("q", "x"), ["write queue q", "read exchange x"]),
    "unbind": (lambda c: c.queue_unbind("q", "x"), ["write queue q", "read exchange x"]),
    "bind exchange": (lambda c: c.exchange_bind("y", "x"), ["write exchange y", "read exchange x"]),
    "unbind exchange": (
        lambda c: c.exchange_unbind("y", "x"),
        ["write exchange y", "read exchange x"],
    ),
    "dead-letter": (
        lambda c: c.queue_declare("new", arguments={"x-dead-letter-exchange": "x"}),
        ["configure queue new", "read queue new", "write exchange x"],
    ),
    "alternate": (
        lambda c: c.exchange_declare("new", arguments={"alternate-exchange": "x"}),
        ["configure exchange new", "read exchange new", "write exchange x"],
    ),
}


def only(needs):
    patterns = dict.fromkeys(("configure", "write", "read"), "")
    for right, _, name in map(str.split, needs):
        patterns[right] = f"^{name}$"
    return patterns


def refused(operator, channel, user, right, kind, name):
    subject = f"{kind} '{name}' in vhost '{operator.vhost}'"
    return closes_channel(channel, 403, f"{right} access to {subject} refused for user '{user}'")


@pytest.fixture
def owner(operator):
    channel = operator.channel()
    channel.queue_declare("q")
    channel.exchange_declare("x")
    channel.exchange_declare("y")
    return channel


@pytest.mark.parametrize("operation", OPERATIONS)
def test_an_operation_needs_exactly_its_rights(operator, owner, operation):
    act, needs = OPERATIONS[operation]
    user = operator.add_user()
    for missing in needs:
        operator.permit(user, **only([need for need in needs if need != missing]))
        channel = operator.channel(user)
        with refused(operator, channel, user, *missing.split()):
            act(channel)
    operator.permit(user, **only(needs))
    channel = operator.channel(user)
    act(channel)
    round_trip(channel)
    assert channel.is_open


def test_a_passive_declare_needs_no_right(operator, owner):
    channel = operator.channel(operator.add_user("", "", ""))
    assert channel.queue_declare("q", passive=True).method.queue == "q"


def test_direct_reply_to_needs_no_right_to_read(operator, owner):
    channel = operator.channel(operator.add_user("", ".*", ""))
    replies = Inbox(channel, "amq.rabbitmq.reply-to", auto_ack=True)
    publish(channel, "q", b"question", reply_to="amq.rabbitmq.reply-to")
    publish(owner, get(owner, "q").properties.reply_to, b"answer")
    assert replies.wait_for_bodies(1) == [b"answer"]


def test_a_pattern_may_look_ahead(operator, owner):
    user = operator.add_user(write=r"^(?!amq\.).*")
    channel = operator.channel(user)
    publish(channel, "", b"", exchange="x")
    with refused(operator, channel, user, "write", "exchange", "amq.topic"):
        publish(channel, "", b"", exchange="amq.topic")


def test_a_pattern_may_repeat_many_groups_side_by_side(operator):
    user = operator.add_user(configure="|".join(rf"^(app{n}|[(x]{{2}})+\.\w+$" for n in range(100)))
    assert operator.channel(user).queue_declare("app99.orders").method.queue == "app99.orders"


def test_a_pattern_that_takes_too_long_refuses(operator):
    user, name = operator.add_user(configure="^(a|aa)+$|b$"), "a" * 200 + "b"
    channel = operator.channel(user)
    with pytest.raises(ChannelClosedByBroker) as closed:
        channel.queue_declare(name)
    assert closed.value.reply_code == 403


@pytest.mark.parametrize(
    "pattern",
    ["(", "((a{200}){200}){200}", "(?:" * 24 + "a" + ")+" * 24, "(?x)(a{2 00}){2 00}", "a" * 9000],
)
def test_a_pattern_that_is_invalid_or_too_costly_is_refused(operator, pattern):
    rights = {"configure": pattern, "write": "", "read": ""}
    status, answer = operator.request("PUT", f"permissions/{operator.vhost}/guest", rights)
    assert status == 400
    assert "pattern" in answer["reason"]


def test_withdrawing_write_stops_a_publisher_that_repeats_its_route(operator, owner):
    user = operator.add_user()
    channel = operator.channel(user)
    publish(channel, "q", b"first", b"second")
    operator.permit(user, ".*", "", ".*")
    with refused(operator, channel, user, "write", "exchange", "amq.default"):
        publish(channel, "q", b"third")
    assert drain(owner, "q") == [b"first", b"second"]


def test_withdrawing_read_ends_a_consumer_and_requeues(operator, owner):
    user = operator.add_user()
    channel = operator.channel(user)
    inbox = Inbox(channel, "q")
    publish(owner, "q", b"held")
    inbox.wait_for(1)
    operator.permit(user, ".*", ".*", "")
    publish(owner, "q", b"later")
    assert drain(owner, "q") == [b"held", b"later"]
    with pytest.raises(ChannelClosedByBroker, match="403"):
        wait_on(channel, lambda: round_trip(channel))


def test_topic_permissions_limit_keys_copies_and_bindings(operator, owner):
    user = operator.add_user(name=unique("a.b"))
    rights = {"exchange": "amq.topic", "write": "^{username}[.]", "read": "^public[.]"}
    operator.put(f"topic-permissions/{operator.vhost}/{user}", rights)
    channel = operator.channel(user)
    channel.queue_bind("q", "amq.topic", "public.#")
    publish(channel, f"{user}.own", b"", exchange="amq.topic")
    publish(channel, "any key", b"", exchange="amq.direct")
    look_alike = user.replace(".", "x") + ".own"
    for key, act in [
        ("other", lambda c: publish(c, "other", b"", exchange="amq.topic")),
        (look_alike, lambda c: publish(c, look_alike, b"", exchange="amq.topic")),
        ("b", lambda c: publish(c, f"{user}.a", b"", exchange="amq.topic", headers={"BCC": ["b"]})),
        ("#", lambda c: c.queue_bind("q", "amq.topic", "#")),
    ]:
        channel = operator.channel(user)
        exchange = f"exchange 'amq.topic' in vhost '{operator.vhost}'"
        right = "read" if key == "#" else "write"
        detail = f"{right} access to topic '{key}' in {exchange} refused for user '{user}'"
        with closes_channel(channel, 403, detail):
            act(channel)


def test_only_an_impersonator_may_claim_another_user_id(operator, owner):
    publish(operator.channel(operator.add_user(tags="impersonator")), "q", b"", user_id="alice")
    assert get(owner, "q").properties.user_id == "alice"
    with pytest.raises(ChannelClosedByBroker, match="user_id"):
        publish(
            operator.channel(operator.add_user(tags="administrator")), "q", b"", user_id="alice"
        )


def test_a_user_without_permission_cannot_enter_a_vhost(operator):
    user = operator.add_user()
    with pytest.raises(ProbableAccessDeniedError, match=f"vhost '/' refused for user '{user}'"):
        operator.connect(user, vhost="/")
