import json
import re
from html.parser import HTMLParser

import pytest

from devmem.errors import InvalidArgument
from devmem.memory.map import MemoryMap
from devmem.memory.planning import Buffer, Gap, plan

MARKUP = '</script><!--<b id="x">{{data}} &amp; \u2028'


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.data = [], None
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        if self.data is None and self.tags and self.tags[-1][1].get("id") == "data":
            self.data = json.loads(text)


def test_the_page_holds_the_plan_and_loads_nothing(tmp_path):
    buffers = [Buffer(10, 14, 8, name="a", gaps=[Gap(11, 12)]), Buffer(13, 15, 4, offset=9)]
    plan(buffers).memory_map().save(tmp_path / "map.html")

    text = (tmp_path / "map.html").read_text(encoding="utf-8")
    data = Page(text).data

    assert (data["origin"], data["pool"], data["bound"]) == ("10", 13, 12)
    assert data["buffers"] == [["a", 0, 4, 0, 8], ["1", 3, 5, 9, 4]]
    assert data["pieces"] == [[0, 0, 1, 0, 8], [0, 2, 4, 0, 8], [1, 3, 5, 9, 13]]
    assert (data["times"], data["alive"]) == ([0, 1, 2, 3, 4, 5], [8, 0, 8, 12, 4, 0])
    assert not re.search(r"src=|href=|url\(|https?:", text)


def test_markup_in_names_stays_text():
    picture = MemoryMap([Buffer(0, 1, 1, name=MARKUP, offset=0)], title=MARKUP, steps=[MARKUP])

    [(tag, frame)] = Page(picture._repr_html_()).tags
    page = Page(frame["srcdoc"])

    assert tag == "iframe"
    assert page.tags == Page(MemoryMap([]).html()).tags
    assert page.data["title"] == page.data["steps"][0] == page.data["buffers"][0][0] == MARKUP


def test_a_buffer_without_an_offset_is_refused():
    with pytest.raises(InvalidArgument, match="'loose' has no offset"):
        MemoryMap([Buffer(0, 1, 1, name="loose")])
