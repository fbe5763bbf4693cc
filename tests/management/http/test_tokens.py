"""What a bearer token allows, and when it ends."""

import asyncio

import pytest

from leveret.broker.access.users import User
from leveret.broker.records import UserRecord
from leveret.management.http.tokens import PER_USER_MAX, Tokens


def bearer_of(user):
    return {"Authorization": f"Bearer {user.post('token')['token']}"}


def test_a_token_has_its_users_present_rights_until_it_is_revoked(api, new_user):
    user = new_user("administrator")
    name, bearer, other = user.credentials[0], bearer_of(user), bearer_of(user)
    assert api.send("GET", "whoami", headers=bearer).json["name"] == name
    api.put(f"users/{name}", **api.get(f"users/{name}") | {"tags": "management"})
    assert api.send("GET", "users", headers=bearer).refusal == (401, "Not administrator user")
    assert api.status("DELETE", "token", headers=bearer) == 204
    assert api.send("GET", "whoami", headers=bearer).refusal == (401, "The token is not valid")
    assert api.status("GET", "whoami", headers=other) == 200


@pytest.mark.parametrize("is_deleted_first", [False, True])
def test_a_new_password_or_a_new_user_of_that_name_ends_it(api, new_user, is_deleted_first):
    user = new_user("management")
    name, bearer = user.credentials[0], bearer_of(user)
    record = api.get(f"users/{name}")
    if is_deleted_first:
        api.delete(f"users/{name}")
    api.put(
        f"users/{name}", **record if is_deleted_first else {"password": "new", "tags": "management"}
    )
    assert api.status("GET", "whoami", headers=bearer) == 401


def test_a_token_cannot_prolong_itself(api):
    assert api.status("POST", "token", headers=bearer_of(api)) == 400
    assert api.status("DELETE", "token") == 400


@pytest.mark.parametrize("value", ["Bearer", "Bearer é", "Basic eDp5"])
def test_a_script_is_refused_without_a_pop_up(api, value):
    headers = {"Authorization": value, "X-Requested-With": "fetch"}
    answer = api.send("GET", "whoami", headers=headers)
    assert (answer.status, answer.headers["WWW-Authenticate"].split()[0]) == (401, "Bearer")


def test_tokens_expire_stay_on_loopback_and_are_bounded():
    tokens, ann, bob = Tokens(), *[User(UserRecord(0, name, "", "")) for name in ("ann", "bob")]
    local, remote = [asyncio.run(tokens.issue(ann, is_local, 1000)) for is_local in (True, False)]
    assert [tokens.holder(local, True, now_ms) for now_ms in (999, 1000)] == [ann, None]
    assert [tokens.holder(token, False, 0) for token in (local, remote)] == [None, ann]
    many = [asyncio.run(tokens.issue(bob, True, 1000)) for _ in range(PER_USER_MAX + 1)]
    assert [tokens.holder(token, True, 0) for token in many] == [None] + [bob] * PER_USER_MAX
    assert tokens.holder(local, True, 0) is ann
