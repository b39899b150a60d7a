import runpy

import pytest

from support import ROOT

API = runpy.run_path(str(ROOT / "docs" / "make_api.py"))
PUBLIC = dict(API["public_objects"]())


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_its_arguments_and_an_example(name):
    sections = {section.kind.value: section.value for section in API["sections"](PUBLIC[name])}
    described = {item.name.lstrip("*") for item in sections.get("parameters", [])}
    assert described == {parameter.name for parameter in API["parameters"](name, PUBLIC[name])}
    assert sections["text"]
    assert sections["examples"]


def test_the_page_is_what_the_docstrings_give():
    assert API["PAGE"].read_text("utf-8") == API["page"](), "run python docs/make_api.py"
