"""Ray's dashboard in headless Chromium, which can reach loopback and nothing else."""

import contextlib
import os
import shutil
from unittest import mock

from selenium import webdriver

from tests.support.cluster.clusters import until

_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",  # the page links to web fonts
    "--window-size=1700,1300",
)
_ROWS = "return [...document.querySelectorAll('tbody tr')].map(row => row.innerText)"


def has_chromium():
    return all(map(shutil.which, ("chromium", "chromedriver")))


@contextlib.contextmanager
def dashboard(ray):
    """A browser that has logged in with the Ray's token."""
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in (*_FLAGS, *["--no-sandbox"] * (os.geteuid() == 0)):
        options.add_argument(flag)
    # With a driver named, Selenium downloads none.
    driver = webdriver.ChromeService(shutil.which("chromedriver"))
    with mock.patch.dict(os.environ, no_proxy="localhost,127.0.0.1"):
        browser = webdriver.Chrome(options, driver)
    with browser:
        browser.get(ray.dashboard_url)
        (field,) = until(
            lambda: browser.find_elements("css selector", "[type=password]"), "it asks"
        )
        field.send_keys(ray.token + "\n")
        until(lambda: not browser.find_elements("css selector", "[type=password]"), "it lets us in")
        yield browser


def row_with(browser, *texts):
    """The text of the table row that holds all of these, once there is one."""

    def find():
        rows = browser.execute_script(_ROWS)
        return next((row for row in rows if all(text in row for text in texts)), None)

    return until(find, f"a row shows {texts}")
