"""Every command and flag."""

from argparse import ArgumentParser, RawDescriptionHelpFormatter
from pathlib import Path
from typing import Any

from approxkl import __version__

_EXAMPLES = """examples:
  approxkl run schulman                 Schulman's tables, beside the exact values
  approxkl new mine                     write mine.toml, a commented starter config
  approxkl run mine.toml --out results  run it
  approxkl figure results/mine spread   draw one of its figures again, for a paper
  approxkl audit --example              estimate and check the KL of real log-probs
  approxkl explain verl/low_var_kl      what a framework's penalty logs and minimises"""


def parser() -> ArgumentParser:
    main = ArgumentParser(
        prog="approxkl",
        description="Monte Carlo estimators of KL(q‖p), measured against exact answers.",
        epilog=_EXAMPLES,
        formatter_class=RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    main.add_argument("--version", action="version", version=f"approxkl {__version__}")
    commands = main.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, handler: str, about: str, *examples: str) -> Any:
        one = commands.add_parser(
            name,
            help=about,
            description=about,
            epilog="\n  approxkl ".join(["examples:", *examples]) if examples else None,
            formatter_class=RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        one.set_defaults(handler=handler)
        return one.add_argument

    add = command(
        "run",
        "running:run",
        "run studies, and write their tables and figures",
        "run gaussian mine.toml",
        "run scoreboard --estimator mine=my_file.py:function",
        "run gaussian --vary capped.cap=2,4,8",
    )
    add(
        "configs",
        nargs="*",
        metavar="CONFIG",
        help="a TOML file or a bundled name; default: all bundled",
    )
    add("--out", type=Path, default=Path("results"), metavar="DIR", help="default: results")
    add("--workers", type=int, metavar="N", help="threads; default: every usable CPU")
    add(
        "--estimator",
        action="append",
        default=[],
        metavar="LABEL=FILE:FUNCTION",
        help="add your own, or a built-in or a recipe by its name; may be repeated",
    )
    add(
        "--vary",
        action="append",
        default=[],
        metavar="LABEL.PARAMETER=2,4,8",
        help="try an estimator at each of these values; may be repeated",
    )
    add("--scheduler", metavar="ADDRESS", help="of a Dask cluster to run on")

    add = command(
        "figure",
        "figures:figure",
        "draw a stored study's figure again, for a paper",
        "figure results/gaussian",
        'figure results/gaussian spread --pair "mean shift" --width 3.3 --out figs',
        "figure results/gaussian spread --font serif --label 'k3=$k_3$'",
    )
    add("folder", type=Path, metavar="FOLDER", help="one study's results")
    add("figure", nargs="?", metavar="FIGURE", help="without it, list them")
    add("--pair", action="append", metavar="NAME", help="draw only this; may be repeated")
    add("--estimator", action="append", metavar="NAME", help="draw only this; may be repeated")
    add(
        "--where",
        action="append",
        default=[],
        metavar="COLUMN=1,2",
        help="keep only these values; may be repeated",
    )
    add("--width", type=float, metavar="INCHES", help="default: 3.25 for one panel, else 6.25")
    add("--font", metavar="FAMILY", help="such as serif")
    add("--font-size", type=float, metavar="POINTS", help="default: 8")
    add(
        "--label",
        action="append",
        default=[],
        metavar="NAME=TEXT",
        help="rename a series, title or axis, with $maths$ if you like; may be repeated",
    )
    add("--out", type=Path, default=Path("figs"), metavar="DIR", help="default: figs")
    add("--name", help="of the files and the LaTeX label; default: the figure's")

    command("list", "configs:list_studies", "list the bundled studies")
    add = command(
        "new",
        "configs:new",
        "write a commented starter config",
        "new mine",
        "new mine --like gaussian",
    )
    add("name", metavar="NAME")
    add("--like", metavar="STUDY", help="copy a bundled study instead")

    add = command(
        "audit",
        "auditing:audit",
        "estimate the KL of saved log-probs, and name what is wrong with them",
        "audit rollouts.npz --group-size 8",
        "audit dumps/ --out report",
        "audit batch.pt --policy rollout_log_probs --reference old_log_probs",
    )
    add(
        "files",
        nargs="*",
        type=Path,
        metavar="FILE",
        help="several, or a folder, are a training run",
    )
    add("--example", action="store_true", help="audit the bundled SmolLM2 sample")
    _field_flags(add)
    add(
        "--aggregate",
        default="token-mean",
        metavar="HOW",
        help="or seq-mean-token-mean, -token-sum or -token-sum-norm",
    )
    add("--length", type=float, help="the fixed length of seq-mean-token-sum-norm")
    add(
        "--densities", action="store_true", help="the values are log-densities, and may be positive"
    )
    add("--on-policy", action="store_true", help="the tokens were drawn exactly as they are scored")
    add("--out", type=Path, metavar="DIR", help="also write tables and figures")
    add("--json", action="store_true", help="print JSON")
    add("--strict", action="store_true", help="exit with 1 if a finding is a fault")

    add = command(
        "recipes",
        "penalties:recipes",
        "list the KL terms of training frameworks",
        "recipes rollouts.npz",
    )
    add(
        "file",
        nargs="?",
        type=Path,
        metavar="FILE",
        help="show what each would log for these rollouts",
    )
    _field_flags(add)
    add = command(
        "explain",
        "penalties:explain",
        "say what a recipe logs and minimises",
        "explain trl-grpo/k3 rollouts.npz",
    )
    add(
        "recipe",
        metavar="RECIPE",
        help="a name from `approxkl recipes`, or a TOML file of your own",
    )
    add(
        "file",
        nargs="?",
        type=Path,
        metavar="FILE",
        help="show what it would log for these rollouts",
    )
    add("--placement", help="loss or reward, where a framework offers both")
    _field_flags(add)

    add = command(
        "record",
        "auditing:record",
        "sample and score with two Hugging Face causal models",
        "record --policy ./tuned --reference ./base --prompts prompts.txt --out rollouts.npz",
    )
    add("--policy", required=True, metavar="MODEL", help="a name or a folder; this one is sampled")
    add("--reference", required=True, metavar="MODEL")
    add(
        "--prompts",
        required=True,
        type=Path,
        metavar="FILE",
        help="text, with a prompt on each line",
    )
    add("--out", required=True, type=Path, metavar="FILE", help="a new .npz file")
    add("--completions", type=int, default=8, metavar="N", help="for each prompt; default: 8")
    add("--max-tokens", type=int, default=64, metavar="N", help="default: 64")
    add("--temperature", type=float, default=1.0, help="of both models; default: 1")
    add(
        "--no-chat",
        dest="chat",
        action="store_false",
        help="do not apply the policy's chat template",
    )
    add(
        "--distributions",
        type=int,
        default=0,
        metavar="N",
        help="also keep N whole next-token distributions",
    )
    add("--seed", type=int, default=0)
    add("--device", default="cpu", help="default: cpu")
    return main


def _field_flags(add: Any) -> None:
    for role in ("policy", "reference", "mask", "group"):
        add(f"--{role}", metavar="FIELD", help=f"the field that holds the {role}")
    add("--reference-file", type=Path, metavar="FILE", help="a second file, of the reference")
    add("--group-size", type=int, metavar="N", help="consecutive sequences that share a prompt")
