"""Setting policies costs what the job needs, counted in patterns tried on names."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import leveret
from leveret.broker.definitions.declarations import QueueDeclaration
from leveret.broker.errors import RefusalError
from leveret.broker.patterns import Pattern
from leveret.broker.records import PolicyRecord
from tests.management.client import Api
from tests.support.manual import ManualNode


@pytest.fixture
def tries(monkeypatch):
    tried, search = [], Pattern.search
    monkeypatch.setattr(
        Pattern, "search", lambda pattern, name: tried.append(name) or search(pattern, name)
    )
    return tried


@pytest.fixture
def own_api():
    with leveret.Broker() as broker:
        yield Api(broker.http_url)


def policy(name, pattern, priority=0):
    rule = {"pattern": pattern, "priority": priority, "definition": {"max-length": 1}}
    return {"name": name, "apply-to": "queues"} | rule


def queues(count):
    return [{"name": f"shop.{n % (count // 10)}.{n}"} for n in range(count)]


@pytest.mark.parametrize(
    "form", [r"^shop\.{}\.", r"p\.{}\.\d+$", r"^(shop|till)\.({}|x)\.", r"^none|^[a-z]+\.{}\."]
)
def test_an_import_tries_few_patterns_on_each_queue(own_api, tries, form):
    own_api.post("definitions/%2F", queues=queues(400))
    own_api.post("definitions/%2F", policies=[policy(f"p{n}", form.format(n)) for n in range(40)])
    assert len(tries) <= 3 * 400
    for queue in own_api.get("queues?columns=name,policy"):
        assert queue["policy"] == "p" + queue["name"].split(".")[1]


def test_one_change_costs_the_same_however_many_other_policies_there_are(own_api, tries):
    others = [policy(f"p{n}", f"(?i)^other{n}") for n in range(40)]
    own_api.post("definitions/%2F", queues=queues(200), policies=others)
    tries.clear()
    own_api.put("policies/%2F/one", **policy("one", r"(?i)^SHOP\.7\.7$"))
    assert len(tries) <= 200 + 41
    assert own_api.get("queues/%2F/shop.7.7")["policy"] == "one"
    tries.clear()  # The queue's diagnosis has tried the other policies.
    own_api.delete("policies/%2F/one")
    assert len(tries) <= 200 + 41
    assert own_api.get("queues/%2F/shop.7.7")["policy"] == ""


def test_an_outranked_limit_never_applies_during_an_import(own_api):
    own_api.put("queues/%2F/orders", durable=True)
    for _ in range(3):
        own_api.publish("%2F", "orders")
    roomy = policy("roomy", "^orders", 9) | {"definition": {"max-length": 100}}
    own_api.post("definitions/%2F", policies=[policy("tight", ".*"), roomy])
    assert own_api.get("queues/%2F/orders")["messages"] == 3


def record(name, pattern, definition):
    return PolicyRecord(0, "/", name, False, pattern, "all", 0, definition)


def test_a_policy_for_other_queues_does_not_put_off_an_expiry():
    node = ManualNode()
    vhost = node.broker.vhosts["/"]
    node.broker.put_definition(record("brief", "^q", {"expires": 1000}))
    vhost.get_or_create_queue(QueueDeclaration("q", durable=True))
    node.host.advance(600)
    node.broker.put_definition(record("other", "^other", {"max-length": 1}))
    node.host.advance(600)
    assert "q" not in vhost.queues
    node.close()


PIECES = [*"aab.*+?|()^$-", r"\.", r"\d", r"\|", "{0}", "{1,2}", "[a|]", "(?i)", "(?:", "{e<=1}"]
PIECES += ["(a|b)", "(?!", r"\x61", "{,1}"]


@given(st.lists(st.sampled_from(PIECES), max_size=6), st.lists(st.text("abA.|-1\n", max_size=4)))
def test_a_name_that_matches_has_the_text_by_which_its_pattern_is_indexed(pieces, names):
    try:
        pattern = Pattern("".join(pieces))
    except RefusalError:
        return
    texts = pattern.required_texts()
    for name in filter(pattern.search, names):
        assert any(
            name.startswith(text) if is_prefix else text in name for text, is_prefix in texts
        )
