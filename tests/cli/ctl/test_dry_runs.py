"""--dry-run says what a verb would remove, and --at-most refuses if that has grown."""

import json

import pytest

from tests.management.client import Api
from tests.management.impact.dry_runs import fill, length

LIMIT = {"name": "p", "pattern": "", "definition": {"max-length": 0}}


@pytest.mark.parametrize(
    "words",
    [
        ["purge_queue", "q"],
        ["delete_queue", "q"],
        ["delete_vhost"],
        ["set_policy", "p", "", '{"max-length": 0}'],
        ["import_definitions", "-"],
    ],
    ids=lambda words: words[0],
)
def test_a_verb_loses_no_more_than_its_dry_run_said(broker, ctl, words):
    api, file = Api.of(broker), json.dumps({"policies": [LIMIT]})
    vhost = words[0]
    api.put(f"vhosts/{vhost}")
    words = [*words, vhost] if vhost == "delete_vhost" else [*words, "-p", vhost]
    fill(api, vhost, "q", 2)
    said = ctl(*words, "--dry-run", stdin=file).splitlines()
    assert said[:2] == ["Dry run. Messages that would be lost: 2", "  queue 'q': 2"]
    fill(api, vhost, "q", 1)
    refused = ctl.attempt(*words, "--at-most", said[-1].split()[-1], stdin=file)
    assert (refused.returncode != 0, length(api, vhost, "q")) == (True, 3)
    assert "messages from 2 to 3" in refused.stderr
    ctl(*words, "--at-most", "messages:3", stdin=file)
    assert api.send("GET", f"queues/{vhost}/q").json.get("messages", 0) == 0
    api.send("DELETE", f"vhosts/{vhost}")
