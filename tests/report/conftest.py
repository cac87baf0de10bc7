import os
import shutil

import pytest
from selenium import webdriver


@pytest.fixture(scope="module")
def chrome():
    if not (driver := shutil.which("chromedriver")):
        pytest.skip("chromedriver is not on PATH")
    options = webdriver.ChromeOptions()
    for flag in ("headless", "disable-gpu", "disable-background-networking", "disable-component-update"):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as started:
        yield started
