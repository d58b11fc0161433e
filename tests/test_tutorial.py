import re

import pytest

from benchmarks.tutorial import PAGE, WHY, run_page

NUMBER = re.compile(r"-?\d+\.?\d*")


@pytest.mark.parametrize(
    "page", [pytest.param(PAGE, marks=pytest.mark.download), WHY], ids=["tutorial", "why"]
)
def test_the_page_prints_what_it_shows(page):
    text = page.read_text(encoding="utf-8")
    outputs, _ = run_page(text)
    assert len(outputs) == text.count("```python")
    for printed, shown in outputs:
        words, numbers = [], []
        for output in (printed, shown):
            words.append("".join(NUMBER.sub("#", output).split()))
            numbers.append([float(number) for number in NUMBER.findall(output)])
        assert words[0] == words[1] and numbers[0] == pytest.approx(numbers[1], abs=0.021)
