"""Helpers that drive the console in Chromium."""

import pytest

playwright = pytest.importorskip("playwright.sync_api")
playwright.expect.set_options(timeout=30_000)
expect = playwright.expect
CHROMIUM_ARGUMENTS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
PHONE_VIEWPORT, TABLET_VIEWPORT, _ = VIEWPORTS = [
    {"width": width, "height": height} for width, height in ((390, 844), (1024, 768), (1920, 1080))
]


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def click_link(page, name):
    page.get_by_role("link", name=name).first.click()


def fill_form(page, **fields):
    for name, value in fields.items():
        control = page.locator(f"form:not(.filters) [name={name}]").last
        is_select = control.evaluate("control => control.tagName") == "SELECT"
        if is_select:
            control.select_option(value)
        else:  # type key by key, as a user would
            control.clear()
            control.press_sequentially(value)


def submit_dialog(page, button, **fields):
    """Fill in and submit the open dialog, and wait for it to close."""
    fill_form(page, **fields)
    page.locator(".dialog").get_by_role("button", name=button).click()
    expect(page.locator(".dialog")).to_be_hidden()


def submit_review(page, judgement, **fields):
    fill_form(page, **fields)
    page.locator(f".judging [value={judgement}]").click()
    expect(page.locator("#notice")).to_contain_text(judgement)


def draw_rectangle(page, selector, start, end):
    """Drag from `start` to `end`, given as fractions of the element's width and height."""
    box = page.locator(selector).first.bounding_box()
    (x1, y1), (x2, y2) = (
        (box["x"] + x * box["width"], box["y"] + y * box["height"]) for x, y in (start, end)
    )
    page.mouse.move(x1, y1)
    page.mouse.down()
    page.mouse.move(x2, y2, steps=3)
    page.mouse.up()


def assert_visible_in_all_viewports(page, *selectors):
    for viewport in (*VIEWPORTS, page.viewport_size):
        page.set_viewport_size(viewport)
        for selector in selectors:
            expect(page.locator(selector).first).to_be_in_viewport(ratio=0.97)
        assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"]
