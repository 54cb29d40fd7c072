"""Test that the manual's examples run, its relative links resolve, and its API reference is current."""

import inspect
import re
import runpy
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import matplotlib.pyplot as plt
import pytest
from markdown_it import MarkdownIt

import boscage

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PUBLIC_CLASSES = [
    item
    for item in (getattr(boscage, name) for name in boscage.__all__)
    if inspect.isclass(item) and not issubclass(item, Exception)
]


@cache
def parse_page(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def extract_examples(page):
    """Return the `python` code blocks, each padded with empty lines so that tracebacks show the page's line numbers."""
    code_blocks = [token for token in parse_page(page) if token.type == "fence" and token.info == "python"]
    return ["\n" * (block.map[0] + 1) + block.content for block in code_blocks]


def extract_links(page):
    """Return the parsed URL of each link and image."""
    inline_tokens = [child for token in parse_page(page) for child in token.children or ()]
    urls = [token.attrGet("href") or token.attrGet("src") for token in inline_tokens]
    return [urlsplit(url) for url in urls if url]


def extract_anchors(page):
    """Return the anchors that GitHub generates from the headings."""
    tokens = parse_page(page)
    headings = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_valid_link(link, page):
    target = (page.parent / unquote(link.path)).resolve() if link.path else page
    return target.exists() and (not link.fragment or unquote(link.fragment) in extract_anchors(target))


@pytest.mark.usefixtures("restore_registry")
@pytest.mark.parametrize("page", list(filter(extract_examples, PAGES)), ids=lambda page: page.name)
def test_examples_run_in_order_in_empty_directory(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    request.addfinalizer(lambda: plt.close("all"))
    namespace = {"__name__": "__main__"}
    for example in extract_examples(page):
        exec(compile(example, page, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve_to_existing_files_and_headings(page):
    assert [link.geturl() for link in extract_links(page) if not link.scheme and not is_valid_link(link, page)] == []


@cache
def load_api_builder():
    return runpy.run_path(str(ROOT / "docs/build_api.py"))


def extract_documented_names(cls, section_title):
    """Return the sorted names of the `name : type` entries in one section of the docstring that `help` shows."""
    section = inspect.getdoc(cls).partition(f"\n{section_title}\n----------\n")[2].partition("\n\n")[0]
    return sorted(name for names in re.findall(r"^([\w, ]+) : ", section, re.MULTILINE) for name in names.split(", "))


def test_api_reference_matches_current_docstrings():
    builder = load_api_builder()
    is_current = builder["OUTPUT_PATH"].read_text(encoding="utf-8") == builder["build_reference"]()
    assert is_current, "docs/api.md is stale. Rebuild it with: python docs/build_api.py"


@pytest.mark.parametrize("cls", PUBLIC_CLASSES, ids=lambda cls: cls.__name__)
def test_api_docstring_documents_exactly_the_constructor_parameters(cls):
    assert extract_documented_names(cls, "Parameters") == sorted(inspect.signature(cls).parameters)


@pytest.mark.parametrize("cls", PUBLIC_CLASSES, ids=lambda cls: cls.__name__)
def test_api_docstring_documents_exactly_the_fitted_attributes(cls):
    names = {*dir(cls), *(name for base in cls.__mro__ for name in inspect.get_annotations(base))}
    expected_names = sorted(name for name in names if re.fullmatch(r"[a-z]\w*_", name))
    assert extract_documented_names(cls, "Attributes") == expected_names


@pytest.mark.parametrize("cls", PUBLIC_CLASSES, ids=lambda cls: cls.__name__)
def test_api_reference_describes_every_parameter_attribute_and_method(cls):
    builder = load_api_builder()
    entries = [*builder["list_parameters"](cls), *builder["list_attributes"](cls), *builder["list_methods"](cls)]
    assert [entry[0] for entry in entries if not all(entry)] == []
    listed_names = {name for label, *_ in entries for name in re.findall(r"`(\w+)", label)}
    assert {name for name in dir(cls) if not name.startswith("_")} - listed_names == set()
