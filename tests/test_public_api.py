"""A program written against a release works in every later one."""

import json

import pytest

from tests import public_api
from tests.public_api import breaks, parameters_of

RECORDED = json.loads(public_api.LISTING.read_text())


@pytest.fixture(scope="module")
def surface():
    return public_api.surface()


def test_nothing_has_disappeared_or_changed_incompatibly(surface):
    problems = {}
    for name, (is_async, parameters) in RECORDED.items():
        if name not in surface:
            problems[name] = "it is gone"
        elif surface[name]["async"] != is_async:
            problems[name] = "whether it is awaited has changed"
        elif problem := breaks(parameters, surface[name]["parameters"]):
            problems[name] = problem
    assert problems == {}


def test_the_listing_and_the_reference_are_current(surface):
    remedy = "if the addition is deliberate, run `python -m tests.public_api`"
    assert {n: [each["async"], each["parameters"]] for n, each in surface.items()} == RECORDED, (
        remedy
    )
    assert public_api.PAGE.read_text() == public_api.page(surface), remedy


def test_the_reference_explains_every_name(surface):
    assert [
        n for n, each in surface.items() if public_api.is_on_page(n) and not each["summary"]
    ] == []


@pytest.mark.parametrize(
    ("new", "problem"),
    [
        (lambda a, b=1, d=0, *, c=2, e=0: None, None),
        (lambda a=0, b=1, c=2: None, None),
        (lambda a, *, c=2: None, "b is gone"),
        (lambda a, *, b=1, c=2: None, "b has moved"),
        (lambda a, d=0, b=1, *, c=2: None, "b has moved"),
        (lambda a, b=5, *, c=2: None, "the default of b has changed"),
        (lambda a, b=1, *, c=2, d: None, "d is new, and required"),
    ],
)
def test_a_break_is_told_from_an_addition(new, problem):
    assert breaks(parameters_of(lambda a, b=1, *, c=2: None), parameters_of(new)) == problem
