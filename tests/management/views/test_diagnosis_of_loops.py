"""The diagnosis names a message that comes back again and again."""

import pytest

from tests.support.waiting import wait_until

ROUNDS = 12
QUORUM = {"x-queue-type": "quorum"}
LOOPING = {"message": "order-7", "routing_key": "q", "times": ROUNDS}


def get(channel):
    """Wait for a message, and return its delivery tag."""
    return wait_until(lambda: channel.basic_get("q")[0]).delivery_tag


def nack(channel):
    channel.basic_nack(get(channel))


def reject(channel):
    channel.basic_reject(get(channel))


def crash(channel):
    doomed = channel.connection.channel()
    next(doomed.consume("q"))
    doomed.close()


@pytest.mark.parametrize("fail", [nack, reject, crash])
@pytest.mark.parametrize("arguments", [{}, QUORUM, {"x-delayed-retry-min": 1}])
def test_a_message_loops_until_it_is_acknowledged(
    api, vhost, findings, open_channel, arguments, fail
):
    api.put(f"queues/{vhost}/q", durable=True, arguments=arguments)
    api.publish(vhost, "q", "poison", message_id="order-7")
    channel = open_channel()
    for _ in range(ROUNDS):
        fail(channel)
    tag = get(channel)
    assert findings() == {"message_loops": LOOPING}
    api.publish(vhost, "q")
    channel.basic_ack(tag)
    channel.queue_declare("q", passive=True)
    assert findings() == {}


def test_one_that_loops_is_found_among_many_that_fail_once(api, vhost, findings, open_channel):
    api.put(f"queues/{vhost}/q")
    channel = open_channel()
    for body in [*[b"fine"] * 50, b"poison"]:
        channel.basic_publish("", "q", body)
    rounds = 0
    for delivery, _, body in channel.consume("q"):
        rounds += body == b"poison"
        if rounds == 2 * ROUNDS:
            break
        if body == b"fine" and delivery.redelivered:
            assert "message_loops" not in findings()
            channel.basic_ack(delivery.delivery_tag)
        else:
            channel.basic_nack(delivery.delivery_tag)
    assert findings()["message_loops"]["message"] == "poison"


def test_a_message_that_is_not_text_is_named_too(api, vhost, findings, open_channel):
    api.put(f"queues/{vhost}/q")
    api.post(f"bindings/{vhost}/e/amq.fanout/q/q")
    channel = open_channel()
    channel.basic_publish("amq.fanout", b"key\xff", b"\xff" + b"x" * 99)
    for _ in range(ROUNDS):
        nack(channel)
    get(channel)
    looping = findings()["message_loops"]
    assert (looping["message"], looping["routing_key"][:3]) == ("\ufffd" + "x" * 39, "key")


def test_only_a_user_who_may_read_the_queue_learns_which_it_is(
    api, vhost, findings, open_channel, new_user
):
    api.put(f"queues/{vhost}/q")
    api.publish(vhost, "q", "card number", correlation_id="order-7")
    channel = open_channel()
    for _ in range(ROUNDS):
        nack(channel)
    get(channel)
    assert findings(user=new_user("management", vhost))["message_loops"] == LOOPING
    onlooker = new_user("management", vhost, read="")
    hidden = {"message": "…", "routing_key": "…"}
    assert findings(user=onlooker)["message_loops"] == LOOPING | hidden
    assert "order-7" not in str(onlooker.get(f"queues/{vhost}"))


def test_a_retry_cycle_through_a_dead_letter_exchange(api, vhost, findings, open_channel):
    for name, target, more in [("q", "wait", {}), ("wait", "q", {"x-message-ttl": 1})]:
        route = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": target}
        api.put(f"queues/{vhost}/{name}", arguments=route | more)
    api.publish(vhost, "q", "poison", message_id="order-7")
    channel = open_channel()
    for _ in range(ROUNDS):
        channel.basic_reject(get(channel), requeue=False)
    tag = get(channel)
    assert findings()["dead_letter_loops"] == LOOPING
    channel.basic_ack(tag)
    assert wait_until(lambda: findings() == findings("wait") == {})
