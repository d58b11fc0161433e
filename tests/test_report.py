import json
import math
import re
import shutil
from html.parser import HTMLParser

import pytest

import ppo_demo
import tiny
from ppo_support.errors import UserError
from ppo_tools import report

ATTACK = '</p></style><script>alert(1)</script><img src=x onerror="alert(2)">\'"{{ 7 * 7 }}\ud83d'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text += text


def test_the_page_shows_the_numbers_that_the_update_used(settings, monkeypatch):
    def watched(log_probs, old_log_probs, advantages, mask, *args):
        used.extend(row[real].tolist() for row, real in zip(advantages, mask, strict=True))
        return plain(log_probs, old_log_probs, advantages, mask, *args)

    class PPO(tiny.PPO):
        def learn(self, batch, *args):
            used.clear()
            best = [max(reversed(batch.episodes), key=lambda episode: episode.score)]
            (before, entropy), (reference, _) = (
                tiny.plain_log_probs(each.model, best) for each in (self.actor, self.reference)
            )
            expected.update(
                kl=before - reference, entropy=entropy, value=self.critic(*tiny.batch_of(best).inputs)
            )
            metrics = super().learn(batch, *args)
            expected["change"] = tiny.plain_log_probs(self.actor.model, best)[0].exp() - before.exp()
            return metrics

    used, expected, plain = [], {}, ppo_demo.policy_loss
    monkeypatch.setattr(ppo_demo, "policy_loss", watched)
    out = tiny.run(PPO, **settings)
    rows = tiny.log(out, "credit.jsonl")
    assert [row["step"] for row in rows] == [1, 1, 2, 2] and all(
        row["credit"]["advantage"] in used for row in rows[2:]
    )
    for name, values in expected.items():
        assert rows[2]["credit"][name] == pytest.approx(values[0].tolist(), abs=1e-5) and values.any()
    shown = [
        attributes["data-numbers"]
        for _, attributes in Page(out / "report.html").tags
        if "data-numbers" in attributes
    ]
    logged = [
        [row["credit"][name][t] for name in ("advantage", "value", "kl", "entropy", "change")]
        for row in rows
        for t in range(len(row["tokens"]))
    ]
    for numbers, values in zip(shown, logged, strict=True):
        assert [float(part.split()[-1]) for part in numbers.split(" · ")] == pytest.approx(values, rel=0.01)


@pytest.fixture
def hostile(settings):
    """A run in whose files every text is an attack."""
    out = tiny.run(**settings | {"eval_every": 1, "steps": 3})
    for name in ("samples.jsonl", "credit.jsonl", "notes.jsonl"):
        texts = {
            "prompt": ATTACK,
            "response": ATTACK,
            "note": ATTACK,
            f"reward/{ATTACK}": 1,
            "tokens": [ATTACK],
        }
        tiny.write_jsonl(
            out / name,
            [row | texts for row in (tiny.log(out, name) if (out / name).exists() else [{"step": 0}])],
        )
    (out / "config.json").write_text(
        json.dumps(json.loads((out / "config.json").read_text()) | {"model": ATTACK})
    )
    report.main([str(out), f"--out={out}/report.html"])
    return out


def test_text_stays_text_and_nothing_is_fetched(hostile):
    page = Page(hostile / "report.html")
    assert not {tag for tag, _ in page.tags} & {"script", "img"} and page.text.count(ATTACK[:-1]) > 20
    assert [a.get("href", a.get("src")) for _, a in page.tags if a.keys() & {"href", "src"}] == ["data:,"]
    assert not re.search(r"url\(|@import", page.text)


def test_the_page_is_current_during_the_run_and_small_after_10000_steps(settings):
    def reward(completions, trainer_state):
        seen.append(f"step {trainer_state.global_step} of 2" in (settings["out"] / "report.html").read_text())
        return range(len(completions))

    seen = []
    out = tiny.run(**settings | {"reward": reward})
    assert seen == [True, True]
    row, credit = tiny.log(out)[0], tiny.log(out, "credit.jsonl")[0]
    credit |= {
        "prompt": "<" * 9000,
        "response": "<" * 9000,
        "tokens": ["<<<<"] * 2000,
        "credit": dict.fromkeys(credit["credit"], [math.pi] * 2000),
    }
    tiny.write_jsonl(
        out / "metrics.jsonl", [row | {"step": i, "seconds": 1, "reward": math.sin(i)} for i in range(10_000)]
    )
    tiny.write_jsonl(out / "credit.jsonl", [credit | {"step": i // 2} for i in range(40)])
    tiny.write_jsonl(
        out / "samples.jsonl", [credit | {"step": i // 300, "tokens": 0, "credit": 0} for i in range(600)]
    )
    report.main([str(out), f"--out={out}/report.html"])
    assert (out / "report.html").stat().st_size < 5e6


def test_runs_side_by_side(settings, tmp_path):
    runs = [str(tiny.run(**settings | {"lr": lr, "out": tmp_path / str(lr)})) for lr in (0.001, 0.002)]
    report.main([*runs, f"--out={tmp_path}/both.html"])
    page = Page(tmp_path / "both.html")
    assert "reward against seconds" in page.text and "reward against kl" in page.text
    assert "lr0.0010.002" in page.text and [tag for tag, _ in page.tags].count("tr") == 2
    for argv, message in [
        ([*runs, f"--out={runs[0]}/config.json"], "not a report"),
        ([str(tmp_path), "--out=x"], "not a run"),
    ]:
        with pytest.raises(UserError, match=message):
            report.main(argv)


@pytest.mark.browser
def test_in_a_browser_at_a_phones_width(hostile):
    from playwright.sync_api import sync_playwright

    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
    ):
        page, events = browser.new_page(viewport={"width": 360, "height": 700}), []
        page.on("dialog", events.append)
        page.on("request", lambda request: events.append(request.url))
        page.goto(address := (hostile / "report.html").as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        token, colour = page.locator(".token").first, "token => getComputedStyle(token).background"
        by_advantage = token.evaluate(colour)
        page.click("label[for=entropy]")
        assert token.evaluate(colour) != by_advantage
        token.focus()
        assert "advantage" in token.evaluate("token => getComputedStyle(token, '::after').content")
        assert events == [address]
