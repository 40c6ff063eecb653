import re
from pathlib import Path

import phaseguard

LAYERS = """errors text validated plugins ranks randomness progress memory processes threat data
models accel attacks optim methods runs evaluation monitoring auto training analysis theory sweeps
report stored exporting closing diagnosis api lightning studies experiments __init__ cli
__main__"""


def test_a_part_imports_only_from_parts_above_it():
    order, root = LAYERS.split(), Path(phaseguard.__file__).parent
    for path in root.rglob("*.py"):
        part = path.relative_to(root).parts[0].removesuffix(".py")
        for imported in re.findall(r"from phaseguard\.(\w+)", path.read_text()):
            assert order.index(imported) <= order.index(part), f"{path} imports {imported}"


def test_every_public_name_resolves():
    assert all(getattr(phaseguard, name) for name in phaseguard.__all__)
