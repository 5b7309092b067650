import pytest


@pytest.fixture(scope="module")
def chromium(find_program):
    from tests.support.browser import CHROMIUM_ARGUMENTS, playwright

    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(
            executable_path=find_program("chromium"), args=CHROMIUM_ARGUMENTS
        )


@pytest.fixture
def page(chromium):
    from tests.support.browser import TABLET_VIEWPORT

    context = chromium.new_context(
        viewport=TABLET_VIEWPORT, timezone_id="Europe/Berlin", ignore_https_errors=True
    )
    page, errors = context.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("dialog", lambda dialog: errors.append(dialog))
    yield page
    context.close()
    assert not errors
