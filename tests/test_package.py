"""The package as it reaches users: its import, its wheel and its docs' code."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def code_of(page):
    """The page's Python blocks, as one program. Of the README, the one that needs no extra."""
    blocks = blocks_of(page)
    return "\n".join(blocks[:1] if page == "README.md" else blocks)


def blocks_of(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(f"docs/{name}.md" for name in ("masks", "maps", "variants", "migrating", "serving")),
    ],
)
def test_the_code_in_the_docs_runs(page, tmp_path, monkeypatch):
    if "plot" in code_of(page):
        pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    assert "prenorm" in code_of(page)
    exec(code_of(page), {})


@pytest.mark.models
def test_the_readme_accelerates_a_model():
    exec(blocks_of("README.md")[1], names := {})
    model = names["model"]
    assert names["prenorm"].explain(model, model.preprocess(["a", "b c"])).packed
    assert names["vectors"].shape == (2, 768)


def test_importing_is_light_and_changes_no_setting():
    script = """
import sys, torch
def settings():
    return (torch.get_num_threads(), torch.get_default_dtype(), torch.get_rng_state().tolist(),
            torch.get_float32_matmul_precision(), torch.backends.mkldnn.enabled)
before, loaded = settings(), set(sys.modules)
import prenorm
assert settings() == before
prenorm.Encoder(1, 256, 4, 256)(torch.randn(2, 200, 256))[0].sum().backward()
print(*set(sys.modules) - loaded)
"""
    loaded = run(sys.executable, "-c", script, env=os.environ | {"PYTHONPATH": str(ROOT / "src")})
    assert "prenorm.block" in loaded.split()
    assert not {"triton", "matplotlib", "transformers", "torch._dynamo"} & set(loaded.split())


@pytest.mark.install
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_fresh_environment_runs_the_readme(source, tmp_path):
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
        code = ROOT / "src"
        files = {
            p.relative_to(code).as_posix()
            for p in code.glob("prenorm/**/*.*")
            if p.suffix != ".pyc"
        }
        assert files <= set(zipfile.ZipFile(package).namelist())
    else:
        package = f"git+{ROOT.as_uri()}"
    outside = {"cwd": tmp_path, "env": {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}}
    run(sys.executable, "-m", "venv", tmp_path / "env", **outside)
    python = tmp_path / "env" / "bin" / "python"
    run(
        python, "-m", "pip", "install", "--constraint", ROOT / "constraints.txt", package, **outside
    )
    run(python, "-c", code_of("README.md"), **outside)
    for extra, use in (("plot", "plot.heatmap(torch.eye(2))"), ("pretrained", "pretrained.load")):
        script = f"import torch, prenorm\ntry: prenorm.{use}\nexcept ImportError as e: print(e)"
        assert f"prenorm[{extra}]" in run(python, "-c", script, **outside)
