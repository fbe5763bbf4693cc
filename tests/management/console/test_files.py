"""How the files are served, and that the translation keeps up with the code."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from leveret.broker.definitions import policy
from leveret.broker.inspection.findings import SENTENCES
from leveret.management import console
from leveret.management.health.conditions import CONDITIONS
from leveret.management.impact import report

pytestmark = pytest.mark.leveret_only

STATIC = Path(console.__file__).with_name("static")
SOURCE = "".join(path.read_text() for path in STATIC.rglob("*.js") if "vendor" not in path.parts)
ENGLISH = {text: text for text in re.findall(r'\bt\(\s*"([^"]*)"', SOURCE)} | {
    f"finding:{code}": sentence for code, (_, sentence) in SENTENCES.items()
}
for name, condition in CONDITIONS.items():
    ENGLISH |= {f"condition:{name}": condition.sentence, f"remedy:{name}": condition.remedy}
CHINESE = json.loads((STATIC / "locales/zh.json").read_text())


@pytest.fixture
def visitor(api):
    return replace(api.anonymous(), description=None)


def test_the_page_needs_no_login_and_has_a_strict_policy(visitor):
    answer = visitor.send("GET", "/", headers={"Sec-Fetch-Site": "cross-site"})
    assert (answer.status, answer.headers["Content-Type"]) == (200, "text/html; charset=utf-8")
    policy = dict(
        part.strip().split(" ", 1) for part in answer.headers["Content-Security-Policy"].split(";")
    )
    assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
    assert set(policy.values()) == {"'none'", "'self'", "'script'"}


@pytest.mark.parametrize(
    ("name", "media_type"),
    [
        ("main.js", "text/javascript"),
        ("styles/theme.css", "text/css"),
        ("icon.svg", "image/svg+xml"),
        ("locales/zh.json", "application/json"),
    ],
)
def test_a_file_has_its_type_and_is_sent_again_only_if_it_differs(visitor, name, media_type):
    path = f"/static/{name}"
    answer = visitor.send("GET", path)
    assert answer.body == (STATIC / name).read_bytes()
    assert answer.headers.get_content_type() == media_type
    assert answer.headers["Cache-Control"] == "no-cache"
    for known, status in ((answer.headers["ETag"], 304), ('"older"', 200)):
        assert visitor.status("GET", path, headers={"If-None-Match": known}) == status
    weakened_by_a_proxy = {"If-None-Match": f"W/{answer.headers['ETag']}"}
    assert visitor.status("GET", path, headers=weakened_by_a_proxy) == 304


@pytest.mark.parametrize("name", ["", "lib", "absent.js", "../files.py", "%2e%2e%2ffiles.py"])
def test_nothing_but_the_consoles_files_is_served(visitor, name):
    assert visitor.status("GET", f"/static/{name}") == 404


def test_files_can_only_be_read(visitor):
    assert (visitor.status("HEAD", "/"), visitor.status("POST", "/")) == (200, 405)


def test_the_catalogues_have_the_same_texts_and_values():
    def values(catalogue):
        return {key: set(re.findall(r"\{(\w+)", text)) for key, text in catalogue.items()}

    assert values(CHINESE) == values(ENGLISH)


def test_every_text_is_written_where_it_can_be_found():
    assert re.findall(r'(?<!function )\bt\(\s*[^"\s].*', SOURCE) == []


def test_every_finding_has_a_title_and_every_policy_key_an_explanation():
    assert [code for code in SENTENCES if f"{code}: t(" not in SOURCE] == []
    assert [key for key in policy.QUEUE_KEYS if f'"x-{key}"' not in SOURCE] == []


def test_every_refusal_and_every_note_of_the_api_has_a_sentence():
    python = "".join(path.read_text() for path in STATIC.parents[2].rglob("*.py"))
    codes = set(re.findall(r'(?:because|_failed)\(\s*"(\w+)"', python)) | set(report.SENTENCES)
    assert len(codes) > 50
    assert [code for code in sorted(codes) if not re.search(rf"\n  {code}: ", SOURCE)] == []
