"""The manual's examples run, and its links lead somewhere.

`python` blocks are executed, and so is each `approxkl` line of an `sh` block. A `console` block
needs a cluster, a model or a user's files: its lines must at least parse. A `py` block needs a
trainer.
"""

import doctest
import inspect
import re
import shlex
from pathlib import Path
from unittest.mock import patch

import pytest
from conftest import RESULT_TYPES, ROOT

import approxkl as akl
from approxkl.catalog.built_in import BUILT_IN
from approxkl.cli.arguments import parser
from approxkl.io.fields import NAMES
from approxkl.study.config import KINDS
from approxkl.study.families import FAMILIES

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture
def definitions_undone():
    """What the page on extending defines must not outlive it."""
    with patch.dict(BUILT_IN), patch.dict(FAMILIES), patch.dict(KINDS):
        yield


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(cli, definitions_undone, page):
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        if language == "python":
            for optional in re.findall(r"^(?:import|from) (torch|stable_baselines3)", code, re.M):
                pytest.importorskip(optional)
            if named := re.match(r"# (\w+\.py)\n", code):
                Path(named[1]).write_text(code, "utf-8")
            exec(code, {})
        if language == "toml":
            Path("example.toml").write_text(code, "utf-8")
            assert len(akl.run_study("example.toml").table)
        for line in re.findall(r"^approxkl (.*)", code.replace("\\\n", ""), re.MULTILINE):
            arguments = shlex.split(line, comments=True)
            assert parser().parse_args(arguments).handler
            assert language == "console" or cli(*arguments)[0] == 0, line


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            text = (
                path.read_text("utf-8").lower().replace("`", "").replace("'", "").replace(" ", "-")
            )
            assert f"#-{anchor}\n" in text or f'id="{anchor}"' in text, anchor


def test_every_public_name_and_field_is_documented():
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    names = [*akl.__all__, *" ".join(NAMES.values()).split()]
    assert [name for name in names if f"`{name}" not in manual] == []


@pytest.mark.parametrize("name", sorted(set(akl.__all__) - RESULT_TYPES))
def test_a_docstring_covers_its_parameters_and_its_example_runs(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    text = inspect.getdoc(public := getattr(akl, name))
    described = {
        word
        for line in re.findall(r"^(\w+(?:, \w+)*)\n    ", text, re.M)
        for word in line.split(", ")
    }
    assert described == set(inspect.signature(public).parameters)
    assert inspect.isclass(public) or "\nReturns\n" in text
    outcome = doctest.DocTestRunner().run(
        doctest.DocTestParser().get_doctest(text, {}, name, None, 0)
    )
    assert outcome.attempted > 1 and not outcome.failed


def test_the_manual_shows_what_an_audit_prints(cli):
    assert cli("audit", "--example")[1] in (ROOT / "docs/audit.md").read_text("utf-8")


def test_the_kl_in_chunks_keeps_no_logits_and_has_their_gradient():
    torch, names = pytest.importorskip("torch"), {}
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/penalty.md").read_text("utf-8"), re.S)
    exec(next(block for block in blocks if "def kl_in_chunks" in block), names)
    torch.manual_seed(0)
    hidden, ref_hidden = torch.randn(2, 150, 8, dtype=torch.float64)
    layer, ref_layer = (torch.nn.Linear(8, 1000).double() for _ in range(2))
    trained, kept = [hidden.requires_grad_(), layer.weight], []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        kl = names["kl_in_chunks"](hidden, ref_hidden, layer, ref_layer)
    assert max(tensor.numel() for tensor in kept) == 64 * 8
    q, p = layer(hidden).log_softmax(-1), ref_layer(ref_hidden).log_softmax(-1)
    expected = (q.exp() * (q - p)).sum(-1)
    found = ([one, *torch.autograd.grad(one.sum(), trained)] for one in (kl, expected))
    torch.testing.assert_close(*found)


def test_k3_shows_its_formula():
    assert "expm1(d) - d" in inspect.getsource(akl.k3)


def test_the_terms_have_their_example_s_numbers():
    q, p = akl.Categorical([0.8, 0.2]), akl.Categorical([0.5, 0.5])
    k1, k2, k3 = (akl.exact_moments(q, p, name) for name in ("k1", "k2", "k3"))
    values = [f(q.logprobs, p.logprobs) for f in (akl.k1, akl.k2, akl.k3)]
    phrases = [
        f"{akl.kl(q, p):.3f}, while KL(p‖q) is {akl.kl(p, q):.3f}",
        *(f"{first:.3f} and {second:.3f}" for first, second in values),
        f"{k2.bias:.3f} for k2",
        f"{k1.std:.3f} for k1, and {k3.std:.3f} for k3",
        f"{k3.std / 8:.3f} for k3 on 64 draws",
    ]
    page = (ROOT / "docs/terms.md").read_text("utf-8").replace("−", "-")
    assert [phrase for phrase in phrases if phrase not in page] == []


def test_the_readme_s_findings_are_the_report_s():
    pages = (ROOT.joinpath(folder, "README.md").read_text("utf-8") for folder in (".", "results"))
    readme, report = (" ".join(page.split()) for page in pages)
    for phrase in (
        "k3 wins up to a KL of 0.02, and k1 from 0.08 on",
        "130 to 2,100 tokens",
        "64° off",
        "2.6° off",
        "770 tokens",
        "120,000",
        "reports 0.045 for a KL of 0.14",
        "up to 56°",
    ):
        assert phrase in readme and phrase in report
