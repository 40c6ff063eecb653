"""The fingerprint of a user's code depends on what it computes, and not on its line numbers."""

import sys
import types

import pytest

from phaseguard.runs import describe

HEADER = """
import dataclasses, typing
import torch
import phaseguard as pg
from phaseguard.validated import validated
"""
SOURCES = {
    "annotated module": """
class Network(torch.nn.Module):
    scale: torch.Tensor
    def forward(self, x: torch.Tensor) -> torch.Tensor: return 7 * x
value = Network()
""",
    "annotated base class": """
class Base(pg.LossTerm):
    weight: float = 7
class Term(Base):
    def loss(self, batch): return self.weight
value = Term()
""",
    "dataclass": """
@dataclasses.dataclass(frozen=True)
class Options:
    weight: float = 7
    names: list = dataclasses.field(default_factory=list)
value = Options()
""",
    "dataclass with slots": """
@dataclasses.dataclass(slots=True)
class Options:
    weight: float = 7
value = Options
""",
    "validated part": """
@validated
class Term(pg.LossTerm):
    weight: float = 7
    def loss(self, batch): return self.weight
value = Term()
""",
    "named tuple": """
class Options(typing.NamedTuple):
    weight: float = 7
value = Options
""",
    "generic class": """
class Options[T]:
    weight: T = 7
value = Options()
""",
    "class in a function": """
def value():
    class Options:
        weight: float = 7
        bias = 1000 if torch.cuda.is_available() else 2000
    return Options()
""",
    "method of a class in a method": """
class Factory:
    def build(self):
        class Network(torch.nn.Module):
            def forward(self, x): return 7 * x
        return Network()
value = Factory()
""",
}


@pytest.fixture
def compute_fingerprint(monkeypatch):
    def execute_source(source):
        module = types.ModuleType("user_module")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(HEADER + source, vars(module))
        return describe(module.value)

    return execute_source


# Line numbers above 255 use another opcode, and line 1000 shares a constant with the class body.
@pytest.mark.parametrize("comment_count", [1, 300, 993])
@pytest.mark.parametrize("name", SOURCES)
def test_comments_do_not_change_the_fingerprint(name, comment_count, compute_fingerprint):
    commented_source = "# A comment.\n" * comment_count + SOURCES[name]
    assert compute_fingerprint(commented_source) == compute_fingerprint(SOURCES[name])


@pytest.mark.parametrize("name", SOURCES)
def test_an_edited_constant_changes_the_fingerprint(name, compute_fingerprint):
    edited_source = SOURCES[name].replace("7", "8")
    assert compute_fingerprint(edited_source) != compute_fingerprint(SOURCES[name])
