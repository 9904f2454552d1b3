"""The examples in the README and the manual run."""

import re

import pytest
from common import ROOT


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/operations.md",
        "docs/attention.md",
        "docs/audio.md",
        "docs/compile.md",
        "docs/reliability.md",
        "docs/gradients.md",
        "docs/migrating.md",
        pytest.param("docs/torch.md", marks=pytest.mark.cpu),  # Only the CPU reads edited weights in place.
        "docs/jax.md",
        "docs/precision.md",
        "docs/extending.md",
    ],
)
def test_examples_run(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    exec(compile("\n".join(blocks), page, "exec"), {})


def test_every_public_name_is_in_the_manual():
    import stridewise

    manual = "".join(page.read_text("utf-8") for page in (ROOT / "docs").glob("*.md"))
    assert [name for name in stridewise.__all__ if not re.search(rf"\b{name}\b", manual)] == ["__version__"]
