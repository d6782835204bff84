"""The console, in Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from nodekin import Node, Reason
from nodekin_api.http import responses
from tests.http.conftest import KEYS
from tests.support.services import require_program

MARKUP = """<img src=x onerror="document.title='run'"><script>document.title='run'</script>"""

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    require_program(shutil.which("chromium"), "Chromium")
    # Only the loopback address resolves, so that the browser contacts no other host.
    arguments = [
        "--disable-gpu",
        "--disable-quic",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=arguments)


@pytest.fixture
def page(browser):
    errors = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert errors == []


def pick_item(page, item_id):
    """Searches for an id, and picks the first match."""
    with page.expect_response("**/v1/search"):
        page.fill("#search", item_id)
    expect(page.locator("#matches .details").first).to_contain_text(f"{item_id} ·")
    page.locator("#matches button").first.click()


def add_filter(page, column, operator, value):
    page.select_option("#filter-column", column)
    page.select_option("#filter-operator", label=operator)
    page.fill("#filter-value", value)
    page.keyboard.press("Enter")


def test_picks_and_filters_change_the_recommendations(shop, page, monkeypatch):
    def fetch_hits(item_ids, **options):
        query = Node(type="user", neighbors=item_ids, relations="rated")
        return shop.grpc.recommend([query], "item", columns=["title"], **options)[0]

    def expect_hits(item_ids, **options):
        hits = fetch_hits(item_ids, **options)
        expect(page.locator("#hits .title")).to_have_text([hit.columns["title"] for hit in hits])
        expect(page.locator("#hits .score")).to_have_text([f"{hit.score:.2f}" for hit in hits])
        return hits

    urls, messages = [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("console", lambda message: messages.append(message.text))  # such as violations of the policy
    page.goto(shop.url)
    expect(page.locator("#status")).to_contain_text("item nodes40")
    expect_hits([])
    pick_item(page, "17")
    expect_hits(["17"])
    pick_item(page, "23")
    best_hit = expect_hits(["17", "23"])[0]
    top_neighbor_id = max(
        ["17", "23"], key=lambda key: fetch_hits([key], among=[best_hit.id], rerank=False)[0].score
    )
    strongest_title = page.locator("#picks span").nth(["17", "23"].index(top_neighbor_id)).inner_text()
    expect(page.locator("#hits .reason").first).to_contain_text(f"embeddingstrongest pick: {strongest_title}")
    add_filter(page, "price", "at most", "12")
    add_filter(page, "tags", "does not have", "a")
    expect_hits(["17", "23"], where={"price": {"lte": 12}, "tags": {"not_in": ["a"]}})
    page.get_by_label("Remove price at most 12").click()
    page.locator("#picks button").first.click()
    expect_hits(["23"], where={"tags": {"not_in": ["a"]}})
    assert (messages, [url for url in urls if not url.startswith(shop.url)]) == ([], [])

    convert_hits = responses.convert_hits
    reason = Reason("trending", {"age": -0.5, "count": 1.25, "baseline": 5.0})
    monkeypatch.setattr(
        responses, "convert_hits", lambda hits: convert_hits([hit._replace(reason=reason) for hit in hits])
    )
    page.get_by_label("Remove tags does not have a").click()
    expect(page.locator("#hits .reason").first).to_have_text("trendingcount1.25age-0.50")
    add_filter(page, "price", "is", "cheap")
    expect(page.locator("#hits-message")).to_contain_text("cheap")
    page.select_option("#relation", index=2)
    expect(page.locator("#hits .details").first).to_contain_text("age")


def test_a_key_is_requested_and_markup_stays_text(start_shop, keys_file, page):
    gateway = start_shop(keys_file=keys_file)
    features = {"title": MARKUP, "brand": MARKUP, "tags": [MARKUP]}
    gateway.grpc.upsert([Node(f"{MARKUP}{index}", type="item", features=features) for index in range(2)])
    assert "default-src 'none'" in page.goto(gateway.url).headers["content-security-policy"]
    for key in ("wrong-0123456789abcdef", KEYS["read"]):
        page.fill("#key", key)
        page.keyboard.press("Enter")
        expect(page.locator("#status-message")).to_have_text(
            "" if key == KEYS["read"] else "The server does not accept this API key."
        )
    pick_item(page, f"{MARKUP}0")
    add_filter(page, "brand", "is", MARKUP)
    for selector in ("#picks span", "#hits .title"):
        expect(page.locator(selector)).to_have_text([MARKUP])
    assert (page.title(), page.locator("main img, main script").count()) == ("nodekin console", 0)
    assert page.evaluate("localStorage.length + sessionStorage.length + document.cookie.length") == 0


def test_a_page_of_another_origin_cannot_write(start_shop, page):
    gateway = start_shop(metrics_port=0)
    page.goto(f"http://{gateway.server.metrics_address}/livez")  # another port is another origin
    outcomes = page.evaluate(
        """async (url) => {
            const text = '{"nodes": ["1"], "type": "item"}';
            const headers = { "content-type": "application/json" };
            const attempts = [
                { body: text, headers },
                { body: text, headers, mode: "no-cors" },
                { body: new Blob([text], { type: "application/json" }), mode: "no-cors" },
            ];
            const responses = attempts.map((init) => fetch(url, { method: "POST", ...init }));
            return (await Promise.allSettled(responses)).map((result) => result.status);
        }""",
        f"{gateway.url}/v1/delete",
    )
    assert (outcomes, gateway.grpc.info().position) == (["rejected", "fulfilled", "fulfilled"], 0)
