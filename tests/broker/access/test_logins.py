"""The pace and fairness of logins, on a clock that the test moves."""

from contextlib import closing

import pytest

from leveret.broker.access import passwords
from leveret.broker.access.logins import REFUSAL_DELAY_MS
from leveret.broker.endpoint import Endpoint
from leveret.broker.records import UserRecord
from tests.support.manual import ManualNode

LOOPBACK = Endpoint("127.0.0.1", 40000, "127.0.0.1", 5672, is_loopback=True)
ELSEWHERE = Endpoint("192.0.2.7", 40000, "192.0.2.1", 5672, is_loopback=False)


def refusals(node):
    outcomes = node.broker.logins.outcomes
    return sum(count for (_, is_accepted), count in outcomes.items() if not is_accepted)


@pytest.fixture
def node():
    with closing(ManualNode()) as started:
        yield started


def add_user(node, name, algorithm=passwords.ARGON2):
    password_hash = passwords.hash_password(algorithm, b"right")
    node.broker.put_definition(UserRecord(0, name, password_hash, algorithm))


def attempt(node, name, password, endpoint=LOOPBACK):
    return node.broker.logins.with_password(name, password, endpoint)


def test_guest_may_connect_from_loopback_only(node):
    near, far = attempt(node, "guest", b"guest"), attempt(node, "guest", b"guest", ELSEWHERE)
    node.host.advance(REFUSAL_DELAY_MS)
    assert (near.user.name, far.decided.done, far.user) == ("guest", True, None)


@pytest.mark.parametrize("name", ["guest", "slow", "nobody"])
def test_every_refusal_takes_the_same_time(node, name):
    add_user(node, "slow")
    login = attempt(node, name, b"wrong")
    node.host.advance(REFUSAL_DELAY_MS - 1)
    assert not login.decided.done
    node.host.advance(1)
    assert (login.decided.done, login.user) == (True, None)


def test_guesses_at_one_user_do_not_hold_up_another(node):
    add_user(node, "target")
    add_user(node, "bystander")
    guesses = [attempt(node, "target", b"%d" % number) for number in range(10)]
    login = attempt(node, "bystander", b"right")
    while not login.decided.done:
        assert node.host.step()
    assert login.user.name == "bystander"
    assert refusals(node) <= 2 < len(guesses)


def test_a_verified_password_decides_later_attempts_without_hashing(node):
    add_user(node, "app")
    attempt(node, "app", b"right")
    node.host.settle()
    wrong, right = attempt(node, "app", b"wrong"), attempt(node, "app", b"right")
    assert (wrong.user, right.user.name) == (None, "app")
    assert refusals(node) == 1


def test_a_user_with_no_password_cannot_log_in_with_one(node):
    node.broker.put_definition(UserRecord(0, "by-certificate", "", passwords.SHA256))
    login = attempt(node, "by-certificate", b"")
    node.host.advance(REFUSAL_DELAY_MS)
    assert (login.decided.done, login.user) == (True, None)


def test_the_worked_example_in_rabbitmqs_manual_verifies():
    password_hash = "kI3GCqW5JLMJa4iX1lo7X4D6XbYqlLgxIs30+P6tENUV2POR"
    assert passwords.verify_password(passwords.SHA256, password_hash, b"test12")
    assert not passwords.verify_password(passwords.SHA256, password_hash, b"test13")


def test_after_many_failures_a_right_password_is_answered_as_late(node):
    for _ in range(5):
        attempt(node, "guest", b"wrong")
    login = attempt(node, "guest", b"guest")
    assert not login.decided.done
    node.host.advance(REFUSAL_DELAY_MS)
    assert (login.decided.done, login.user.name) == (True, "guest")
    node.host.advance(10_000)
    assert attempt(node, "guest", b"guest").decided.done


def test_guesses_from_one_host_do_not_hold_up_the_user_on_another(node):
    add_user(node, "app")
    for number in range(10):
        attempt(node, "app", b"%d" % number, ELSEWHERE)
    login, refused_before = attempt(node, "app", b"right"), []
    login.decided.then(lambda: refused_before.append(refusals(node)))
    while not login.decided.done:
        assert node.host.step()
    assert login.user.name == "app"
    assert refused_before == [2]
