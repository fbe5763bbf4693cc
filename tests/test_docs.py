"""The manual's examples run, and its links lead somewhere."""

import re
import tomllib
from pathlib import Path

import pika
import pytest

from leveret.server.settings import load_settings
from tests.support.process import BrokerProcess

pytestmark = pytest.mark.leveret_only

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    return [
        pytest.param(block, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, block in enumerate(
            re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)
        )
    ]


@pytest.mark.parametrize("source", blocks("python"))
def test_a_python_example_runs(source, tmp_path):
    with (
        BrokerProcess(tmp_path / "data") as broker,
        pika.BlockingConnection(pika.URLParameters(broker.url)) as connection,
    ):
        assert "assert " in source, "an example should show what comes of it"
        source = source.replace("localhost:5672", f"127.0.0.1:{broker.port}")
        exec(source, {"pika": pika, "channel": connection.channel()})


@pytest.mark.parametrize("text", blocks("toml"))
def test_a_settings_example_loads(text, tmp_path):
    (tmp_path / "leveret.toml").write_text(text)
    settings = load_settings(tmp_path / "leveret.toml", {}, {})
    assert {name: getattr(settings, name) for name in tomllib.loads(text)} == tomllib.loads(text)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings
            ]
