"""Browser tests of the review and API documentation pages, in Chromium against a `boscage serve` subprocess."""

import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import polars as pl
import pytest
from support.review_factories import generate_claims, get_fitted_cascade

from boscage import ReviewQueue

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")

CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
MARKUP = '<img src=x onerror="document.title=1"><b>&amp;'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    working_directory = tmp_path_factory.mktemp("server")
    get_fitted_cascade().save(working_directory / "model.boscage")
    command = [sys.executable, "-m", "boscage", "serve", "model.boscage", "--queue", "queue", "--port", "0"]
    with subprocess.Popen(command, cwd=working_directory, stdout=subprocess.PIPE, text=True) as process:
        try:
            base_url, _, docs_url, review_url = (process.stdout.readline().split()[-1] for _ in range(4))
            yield SimpleNamespace(
                base_url=base_url, docs_url=docs_url, review_url=review_url, queue_path=working_directory / "queue"
            )
        finally:
            process.kill()


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS)


@pytest.fixture
def queue(server):
    """Replace the server's queue file with an empty one."""
    server.queue_path.unlink(missing_ok=True)
    return ReviewQueue(server.queue_path, audit_rate=1, random_state=0)


@pytest.fixture
def open_page(server, browser):
    """Yield a function that opens a page. Teardown fails on a script error, a CSP violation or an external request."""
    errors = []
    pages = []

    def check_console_message(message):
        if "Content Security" in message.text:
            errors.append(message.text)

    def check_request(request):
        if not request.url.startswith(server.base_url):
            errors.append(request.url)

    def open_url(url, reviewer=None):
        page = browser.new_page()
        pages.append(page)
        page.on("pageerror", errors.append)
        page.on("console", check_console_message)
        page.on("request", check_request)
        page.goto(url)
        if reviewer:
            page.get_by_label("Your name").fill(reviewer)
            press_key(page, "Enter")
        return page

    yield open_url
    for page in pages:
        page.close()
    assert errors == []


def press_key(page, key):
    """Press `key`, wait until the page is idle, and return the ID of the displayed case."""
    page.keyboard.press(key)
    expect(page.locator("body")).not_to_have_attribute("aria-busy", "true")
    return page.locator("#case-id").text_content()


def test_keyboard_review_workflow_shows_model_output_only_after_verdict(server, queue, open_page):
    assert re.fullmatch(r"http://127\.0\.0\.1:\d+", server.base_url)
    queue.add(get_fitted_cascade(), generate_claims(3, 1)[0], "claim")
    page = open_page(server.review_url, "a")
    first_id = page.locator("#case-id").text_content()
    assert "token" not in page.url
    expect(page.locator("#backlog")).to_have_text("3")
    expect(page.locator("#values .key-values dt")).to_have_text(queue.case(first_id).key_columns)
    assert not re.search("quick|thorough", page.content())

    press_key(page, "/")
    page.keyboard.type("puns")  # every letter is a shortcut outside the note field
    press_key(page, "Enter")
    assert press_key(page, "Control+n") == first_id
    second_id = press_key(page, "p")
    (record,) = queue.history(first_id)
    assert (record.verdict, record.reviewer, record.note) == ("positive", "a", "puns")
    expect(page.locator("#last-verdict")).to_contain_text(record.stage)
    expect(page.locator("#backlog")).to_have_text("2")

    assert press_key(page, "s") not in (first_id, second_id)
    assert [press_key(page, "u"), press_key(page, "u")] == [second_id, first_id]
    page.reload()
    expect(page.locator("#case-id")).to_have_text(first_id)
    page.keyboard.down("n")
    expect(page.locator("#backlog")).to_have_text("2")
    page.keyboard.down("n")  # an auto-repeat event, which must be ignored
    page.keyboard.up("n")
    assert press_key(page, "Shift") == second_id
    press_key(page, "s")
    press_key(page, "n")
    expect(page.locator("#empty")).to_contain_text("You skipped 1")
    page.get_by_role("button", name="Show my skipped cases").click()
    expect(page.locator("#case-id")).to_have_text(second_id)

    page.locator("#recent").get_by_text(first_id).click()
    page.get_by_role("button", name="Change to positive").click()
    expected_verdicts = ["positive", "withdrawn", "negative", "positive"]
    expect(page.locator("#history .badge")).to_have_text(expected_verdicts)
    assert [record.verdict for record in queue.history(first_id)] == expected_verdicts


def test_markup_is_rendered_as_text_and_conflicting_verdict_shows_error(server, queue, open_page):
    frame = generate_claims(2, 1)[0].with_columns(pl.lit(MARKUP).alias(MARKUP), claim=MARKUP + pl.col("claim"))
    queue.add(get_fitted_cascade(), frame, "claim", show=[MARKUP], version=MARKUP)
    page = open_page(server.review_url, MARKUP)
    expect(page.locator(".values div").first).to_have_text(MARKUP * 2)
    page.get_by_label("Note", exact=True).fill(MARKUP)
    press_key(page, "Escape")
    second_id = press_key(page, "p")
    queue.skip(second_id, MARKUP)
    queue.record(second_id, True, "somebody else")
    press_key(page, "n")
    expect(page.locator("#error")).to_contain_text("not confirmed. somebody else has already found this case")
    page.locator("#recent button").click()
    expect(page.locator("#history bdi")).to_have_text([MARKUP, MARKUP])
    assert page.locator("b, img[onerror]").count() == 0


def test_invalid_token_prompts_for_new_token(server, queue, open_page):
    page = open_page(f"{server.base_url}/#token=stale", "a")
    expect(page.locator("#error")).to_contain_text("not valid")
    page.get_by_label("Review link or token").fill(server.review_url)
    press_key(page, "Enter")
    expect(page.get_by_text("Nothing to review")).to_be_visible()


def test_api_documentation_lists_routes_and_sends_example_request(server, queue, open_page):
    page = open_page(server.docs_url)
    operation = page.locator("details", has=page.get_by_text("/predict", exact=True))
    operation.locator("summary").click()
    expect(operation).to_contain_text("is_new")
    operation.get_by_role("button", name="Send").click()
    expect(operation.locator("pre")).to_contain_text(re.compile(r'^200[\s\S]*"decision"'))
