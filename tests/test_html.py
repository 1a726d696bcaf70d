"""The interactive page, driven in headless Chromium."""

import json
import re
import shutil

import pytest
import torch

from prenorm import plot

WORDS = list("abcd")


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if chromium is None:
        pytest.skip("needs chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page offline, and fails the test if it raises or asks for anything but itself."""
    path, requests, errors = tmp_path / "view.html", [], []
    tab = browser.new_page(offline=True)
    tab.set_default_timeout(10_000)
    tab.on("request", lambda request: requests.append(request.url))
    tab.on("pageerror", lambda error: errors.append(error))

    def show(page):
        page.save(path)
        tab.goto(path.as_uri())
        return tab

    yield show
    tab.close()
    assert (requests, errors) == ([path.as_uri()], [])


def attention(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).softmax(-1)


def texts(view, selector):
    return view.locator(selector).all_text_contents()


def assert_shows(view, row):
    keys = view.locator(".pn-keys .pn-token")
    weights = keys.evaluate_all("keys => keys.map(key => Number(key.title))")
    shades = keys.evaluate_all("keys => keys.map(key => +key.style.getPropertyValue('--shade'))")
    assert weights == pytest.approx(row.tolist(), abs=row.max().item() / 255 + 0.0005)
    assert shades == pytest.approx((row / row.max()).tolist(), abs=0.01)
    assert texts(view, ".pn-top bdi")[0] == keys.all_text_contents()[row.argmax()]


def test_pick_a_layer_and_a_head_then_hover_or_focus(show):
    first, second = attention(2, 1, 3, 4, 4)
    tab = show(plot.html([None, first, None, second], WORDS, heads=[5, 0, 2]))
    assert texts(tab, ".pn-layer option") == ["1", "3"]
    assert texts(tab, ".pn-head option") == ["5", "0", "2", "mean"]
    assert_shows(tab, first[0, 0, 0])
    tab.select_option(".pn-head", "2")
    tab.select_option(".pn-layer", "3")
    tab.locator("button").nth(1).hover()
    assert_shows(tab, second[0, 2, 1])
    tab.locator("button").nth(2).focus()
    tab.keyboard.press("Tab")
    assert_shows(tab, second[0, 2, 3])
    tab.select_option(".pn-head", "mean")
    assert_shows(tab, second[0, :, 3].mean(0))


def test_padding_of_the_chosen_sequence_is_cropped(show):
    maps = attention(2, 1, 4, 4).bfloat16()
    maps[1, ..., [0, 2]] = 0
    tab = show(plot.html([maps.requires_grad_()], WORDS, sequence=1))
    assert texts(tab, ".pn-token") == ["b", "d"]
    assert_shows(tab, maps[1, 0, 1, [1, 3]].float())


def test_partial_rows_get_a_strip_of_their_own(show):
    maps = attention(1, 1, 2, 4)
    tab = show(plot.html([maps], WORDS, rows=[-1, 1]))
    assert (texts(tab, "button"), texts(tab, ".pn-keys .pn-token")) == (["d", "b"], WORDS)
    tab.locator("button").nth(1).hover()
    assert_shows(tab, maps[0, 0, 1])


def test_tokens_stay_text(show):
    tokens = ["</script>", "<!--<script>", "<s>", "<img src=x>", "&amp;", "$data", '"\\', " a", ""]
    tokens += ["สวัสดี", "👩‍🔬", "שלום", "\u2028"]
    tab = show(plot.html([attention(1, 1, 15, 15)], [*tokens, "\n", "\ud800"], heads=["<s>"]))
    assert texts(tab, ".pn-token") == [*tokens, r"\n", r"\ud800"]
    assert tab.locator("s, img").count() == 0


def test_the_saved_page_spells_out_what_no_font_draws(tmp_path):
    odd, spelled = ["\0", "\ud800", "\ufffe"], [r"\x00", r"\ud800", r"\ufffe"]
    path = tmp_path / "view.html"
    plot.html([attention(1, 3, 3, 3)], odd, rows=odd[::-1], heads=odd).save(path)
    data = json.loads(re.search('application/json">(.*?)</script>', path.read_text("utf-8"))[1])
    assert data["keys"] == data["heads"] == data["queries"][::-1] == spelled


def test_nan_is_shown_in_its_own_row(show):
    maps = attention(1, 1, 4, 4)
    maps[0, 0, 0, 1] = torch.nan
    tab = show(plot.html([maps], WORDS))
    assert texts(tab, ".pn-top li")[0].startswith("NaN")
    tab.locator("button").nth(1).focus()
    assert_shows(tab, maps[0, 0, 1])


def test_views_on_one_page_do_not_interfere(show):
    a, b = attention(2, 1, 2, 4, 4)
    one, other = (plot.html([maps], WORDS)._repr_html_() for maps in (a, b))
    views = show(plot.Page(one + other + one)).locator(".prenorm-view").all()
    views[2].locator(".pn-head").select_option("1")
    views[2].locator("button").nth(3).focus()
    for view, row in zip(views, [a[0, 0, 0], b[0, 0, 0], a[0, 1, 3]], strict=True):
        assert_shows(view, row)


def test_a_base_model_at_128_tokens_is_under_5_mb(tmp_path):
    plot.html([attention(1, 12, 128, 128)] * 12).save(tmp_path / "view.html")
    assert (tmp_path / "view.html").stat().st_size < 5e6


@pytest.mark.parametrize("mask", [None, torch.zeros(1, 4096, dtype=torch.bool)])
def test_too_many_weights_point_to_select(mask):
    maps = [torch.ones(1).expand(1, 12, 4096, 4096)] * 12
    with pytest.raises(ValueError, match=r"144 maps of 4096 x 4096.*16,777,216.*Select"):
        plot.html(maps, padding_mask=mask)


def test_padding_does_not_count_towards_the_limit():
    maps = [(torch.arange(512) < 4).float().expand(1, 12, 512, 512)] * 6
    assert len(plot.html(maps, WORDS)._repr_html_()) < 20_000


def test_negative_weights_are_refused():
    with pytest.raises(ValueError, match="layer 1 holds -2"):
        plot.html([None, torch.full((1, 1, 2, 2), -2.0)])
