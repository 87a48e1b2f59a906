"""The table of changed behaviour is well formed, and its releases exist."""

import re

import pytest
from packaging.requirements import Requirement

from torchtriage.catalogue.packages.changes import Change
from torchtriage.knowledge.ecosystem import history, is_published
from torchtriage.knowledge.tables import load

CHANGES = [Change(**row) for row in load("changes.toml")["change"]]


@pytest.mark.parametrize("change", CHANGES, ids=lambda change: change.what[:40])
def test_a_row_can_match_and_has_a_way_out(change):
    assert not re.search("['\"`]", change.words), "messages are searched without their quotation marks"
    assert re.compile(change.words) and re.compile(change.where)
    assert change.needs or change.edit
    assert change.where or not change.alone


@pytest.mark.parametrize("needs", sorted({change.needs for change in CHANGES if change.needs}))
def test_a_pin_parts_the_known_releases(needs):
    wanted = Requirement(needs)
    if known := history(wanted.name):
        versions = [version for one in known.releases for version in (one.series, one.version)]
        assert {wanted.specifier.contains(version, True) for version in versions} == {True, False}
    else:
        assert is_published(wanted.name)
