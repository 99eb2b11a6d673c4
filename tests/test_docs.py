"""The manual's Python examples run, and its links lead somewhere.

The examples of a page run in order and share their names. One that follows a line such as
`<!-- needs: cuda -->` runs by itself, and is skipped without that backend. With
`<!-- needs: download -->`, it is skipped without `--full`.
"""

import re
from pathlib import Path

import pytest
from probes import first_device

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
KERNEL_GUIDE = ROOT / "docs" / "writing-a-kernel.md"
EXAMPLE = re.compile(r"(?:<!-- needs: (\w+) -->\n+)?```python\n(.*?)```", re.DOTALL)


def examples(page):
    """What each needs, and its code, padded so that tracebacks give the page's own lines."""
    text = page.read_text(encoding="utf-8")
    for found in EXAMPLE.finditer(text):
        yield found[1], "\n" * text.count("\n", 0, found.start(2)) + found[2]


def unmarked(page):
    return [code for need, code in examples(page) if not need]


@pytest.fixture
def run(monkeypatch, tmp_path):
    def run(page, codes, device="cpu"):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("DEVMEM_DEVICE", device)
        names = {"__name__": "manual"}
        for code in codes:
            exec(compile(code, f"<{page.name}>", "exec"), names)

    return run


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if unmarked(page) and page != KERNEL_GUIDE],
    ids=lambda p: p.name,
)
def test_a_pages_examples_run(run, page):
    run(page, unmarked(page))


def test_the_kernel_guide_runs_on_every_backend(run, device):
    assert sum("assert" in code for code in unmarked(KERNEL_GUIDE)) >= 4
    run(KERNEL_GUIDE, unmarked(KERNEL_GUIDE), device.id)


@pytest.mark.parametrize(
    ("page", "need", "code"),
    [
        pytest.param(page, need, code, id=f"{page.name}-{need}")
        for page in PAGES
        for need, code in examples(page)
        if need
    ],
)
def test_an_example_with_a_need_runs(run, request, page, need, code):
    if need != "download":
        first_device(need)
    elif not request.config.getoption("full"):
        pytest.skip("it downloads a model, and needs --full")
    run(page, [code])


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_no_link_is_dead():
    dead = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                dead.append(f"{page.name}: {path}#{anchor}")
    assert not dead, "\n".join(dead)
