"""Runs the Python blocks of the README and docs/, each page in order and in one namespace."""

import os
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch._inductor.config

ROOT = Path(__file__).resolve().parents[2]
OPTIONAL_LIBRARIES = {"accelerate", "lightning", "timm", "torchao", "transformers"}
BLOCK = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def blocks_of(text):
    """The source of each block, by the line on which it starts."""
    return {
        text.count("\n", 0, found.start(2)) + 1: re.sub(f"(?m)^{found[1]}", "", found[2])
        for found in BLOCK.finditer(text)
    }


def needs_gpu(source):
    return bool(re.search(r"""["'.]cuda\b""", source)) and "is_available" not in source


class Page:
    def __init__(self, path):
        self.path = path
        self.blocks = blocks_of(path.read_text())
        self.errors = None

    def error_of(self, line, folder):
        """Runs the whole page at the first question, so that any one block can be selected."""
        if self.errors is None:
            self.errors, namespace = {}, {"__name__": "__main__"}
            with pytest.MonkeyPatch.context() as patch, mock.patch.dict(os.environ):
                patch.chdir(folder)
                os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
                for start, source in self.blocks.items():
                    if torch.cuda.is_available() or not needs_gpu(source):
                        self._run(start, source, namespace)
            # Libraries keep the namespace alive. Dynamo removes its own names from it later.
            namespace.update({name: None for name in namespace if not name.startswith("_")})
        return self.errors.get(line)

    def _run(self, line, source, namespace):
        try:
            exec(compile("\n" * (line - 1) + source, self.path, "exec"), namespace)
        except Exception as error:
            self.errors[line] = error


def examples():
    for page in map(Page, [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]):
        for line, source in page.blocks.items():
            marks = [pytest.mark.cuda] if needs_gpu(source) else []
            yield pytest.param(page, line, id=f"{page.path.name}:{line}", marks=marks)


@pytest.mark.slow
@pytest.mark.parametrize(("page", "line"), list(examples()))
@torch._inductor.config.patch(compile_threads=1)
def test_example_runs(page, line, tmp_path):
    error = page.error_of(line, tmp_path)
    if isinstance(error, ModuleNotFoundError) and error.name in OPTIONAL_LIBRARIES:
        pytest.skip(f"needs {error.name}")
    if error:
        raise error


def test_blocks_share_a_namespace_and_a_failure_is_laid_at_its_own_block(tmp_path):
    path = tmp_path / "page.md"
    path.write_text("```python\nx = 0\n```\n- A list:\n  ```python\n  1 / x\n  ```\n")
    page = Page(path)
    assert list(page.blocks) == [2, 6]
    assert page.error_of(2, tmp_path) is None
    assert isinstance(page.error_of(6, tmp_path), ZeroDivisionError)
