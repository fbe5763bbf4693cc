"""Fixtures that open the console in a browser."""

import pytest

from tests.management.console.driver import Console
from tests.support.browser import browser, new_page, page  # noqa: F401


@pytest.fixture
def new_console(new_page, api):  # noqa: F811
    """Return a function that opens the console as a user, skipping the login form."""

    def open_as(user=api, **options):
        console = Console(new_page(**options), user.url)
        console.adopt(user.post("token")["token"])
        return console

    return open_as


@pytest.fixture
def console(vhost, new_console):
    """The console. It depends on `vhost`, so that the page closes before that is deleted."""
    return new_console()
