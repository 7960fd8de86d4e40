"""People at Airflow's UI, in headless Chromium."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]

expect.set_options(timeout=120_000)


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_QUIET)


class Person:
    def __init__(self, browser, up, name, **options):
        self.root, self.context = (
            up.login["airflow"],
            browser.new_context(viewport={"width": 1440, "height": 900}, **options),
        )
        self.context.set_default_timeout(120_000)
        self.page = page = self.context.new_page()
        #: Of Starloom's pages: requests to other hosts, and whatever the browser refused or failed to run.
        self.faults = []
        self.context.route(lambda url: not url.startswith(self.root), self._refuse)
        page.on("console", self._note)
        page.on(
            "pageerror",
            lambda error: "/starloom/" in (error.stack or "") and self.faults.append(error.message),
        )
        page.goto(self.root)
        page.locator("[name=username]").fill(name)
        page.locator("[name=password]").fill(up.login["logins"].get(name, up.login["password"]))
        page.locator("[type=submit]").click()
        expect(page.get_by_role("link", name="Starloom")).to_be_visible()
        self.frame = page.frame_locator("iframe[title=Starloom]")

    def visit(self, path):
        self.page.goto(f"{self.root}/plugin/starloom/starloom/{path}")
        expect(self.frame.locator("main")).to_be_visible()
        return self.frame

    def confirm(self, button):
        """Gives what the page then says."""
        button.click()
        self.frame.locator("dialog [value=yes]").click()
        return self.frame.locator("#said")

    def get(self, path):
        return self.context.request.get(f"{self.root}/starloom/{path}")

    def post(self, path, headers=None, **form):
        own = {"Starloom-Page": "1"} if headers is None else headers
        return self.context.request.post(f"{self.root}/starloom/{path}", headers=own, form=form)

    def _refuse(self, route):
        self.faults.append(route.request.url)
        route.abort()

    def _note(self, message):
        if "Content Security Policy" in message.text and "/starloom/" in message.location["url"]:
            self.faults.append(message.text)
