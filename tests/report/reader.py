"""A reader of the report, in a real browser."""

import base64
import subprocess

from selenium.common.exceptions import StaleElementReferenceException
from selenium.webdriver import ActionChains
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

LAPTOP, PHONE = (1366, 657), (390, 800)


_READABLE = "return document.querySelector(arguments[0]).innerText"


class Reader:
    """Does with the page what a reader does."""

    def __init__(self, chrome, path):
        self.chrome, self.path = chrome, path

    def load(self):
        self.resize(*LAPTOP)
        self.chrome.get("about:blank")
        self.chrome.get(self.path.as_uri())
        # On a busy machine, a test could otherwise read a page that is only partly parsed.
        self.until(lambda: self.ask("location.protocol === 'file:' && document.readyState === 'complete'"))

    def open(self, address=""):
        """Returns once the page has met the change."""
        script = """const [address, done] = arguments;
            if (address === location.hash.slice(1)) return done();
            addEventListener("hashchange", () => setTimeout(done), { once: true });
            location.hash = address;"""
        self.chrome.execute_async_script(script, address)

    def resize(self, width, height):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.chrome.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)

    def until(self, condition):
        wait = WebDriverWait(self.chrome, 20, 0.05, [StaleElementReferenceException])
        return wait.until(lambda _: condition())

    def find(self, selector):
        return self.until(lambda: self.chrome.find_element("css selector", f".shown {selector}"))

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((found) => found.textContent.trim())"
        return self.chrome.execute_script(script, f".shown {selector}")

    def text(self, selector=""):
        """What can be read of the first match, or of the whole view, with folds left shut."""
        self.find(selector)
        return " ".join(self.chrome.execute_script(_READABLE, f".shown {selector}").split())

    def shows(self, selector, expected):
        """Waits for it, so that a failure is a wrong page and not a slow one."""
        self.until(lambda: self.texts(selector) == expected)

    def lists(self, names):
        self.shows(".tabulator-cell:first-child a", names[:15])

    def choose(self, **options):
        for name, text in options.items():
            self.find(".tabulator-row")
            Select(self.find(f"[name={name}]")).select_by_visible_text(text)

    def press(self, *keys):
        ActionChains(self.chrome).send_keys(*keys).perform()

    def ask(self, expression):
        return self.chrome.execute_script(f"return {expression}")

    def printed(self, path):
        pdf = self.chrome.execute_cdp_cmd("Page.printToPDF", {"preferCSSPageSize": True})
        path.write_bytes(base64.b64decode(pdf["data"]))
        return subprocess.run(["pdftotext", "-layout", path, "-"], capture_output=True, text=True, check=True).stdout
