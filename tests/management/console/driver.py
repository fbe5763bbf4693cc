"""Drives the console by the labels that a user sees."""

import json
import re
from urllib.parse import urlencode

from playwright.sync_api import expect

from tests.management.client import escaped

# Markup, and all that has a meaning in a URL.
ODD = "<img src=x onerror=alert(1)> a/b %2F%zz?c=d#e&f+\"'é"


class Console:
    def __init__(self, page, url):
        self.page = page
        self.url = url
        self.main = page.get_by_role("main")
        self.dialog = page.get_by_role("dialog")
        self.rows = self.main.locator("tbody tr")

    def adopt(self, token):
        self.page.add_init_script(f"localStorage['leveret:/:token'] = {json.dumps(token)}")

    def visit(self, *segments, **query):
        self.page.goto(f"{self.url}#/{'/'.join(map(escaped, segments))}?{urlencode(query)}")

    def log_in(self, name, password):
        self.page.get_by_label("User name").fill(name)
        self.page.get_by_label("Password").fill(password)
        self.page.keyboard.press("Enter")

    def click(self, name, within=None):
        (within or self.main).get_by_role("button", name=name, exact=True).click()

    def follow(self, name):
        self.main.get_by_role("link", name=name, exact=True).click()

    def field(self, label):
        return self.dialog.get_by_label(label, exact=True)

    def fill(self, values):
        for label, value in values.items():
            self.field(label).fill(value)

    def choose(self, label, value):
        self.field(label).select_option(value)

    def submit(self, verb):
        self.click(verb, self.dialog)
        expect(self.dialog).to_be_hidden()

    def choose_import(self, file, scope):
        card = self.main.get_by_role("region", name="Import")
        card.get_by_label("Scope").select_option(scope)
        card.get_by_label("Definitions file").set_input_files(file)
        self.click("Import…")

    def expect_ready(self, verb):
        expect(self.dialog.get_by_role("button", name=verb, exact=True)).to_be_enabled()

    def expect_in_dialog(self, *texts):
        for text in texts:
            expect(self.dialog).to_contain_text(text)

    def expect_field_error(self, label, text):
        """Check that the field has the focus, and that the error is its description."""
        expect(self.field(label)).to_have_accessible_description(re.compile(re.escape(text)))
        expect(self.field(label)).to_have_attribute("aria-invalid", "true")
        expect(self.field(label)).to_be_focused()

    def expect_toast(self, text):
        expect(self.page.locator(".toast")).to_contain_text(text)

    def tile(self, label):
        return self.main.locator(f".tiles div:has(dt:text-is('{label}')) dd")

    def expect_heading(self, text):
        expect(self.page.get_by_role("heading", level=1)).to_have_text(text)

    def expect_text(self, text):
        expect(self.main).to_contain_text(text)
