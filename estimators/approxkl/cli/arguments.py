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
  approxkl compare int8.npz int4.npz    which of two KLs is larger
  approxkl explain verl/low_var_kl      what a framework's penalty logs and minimises"""

# A value is read as text, unless the help calls it one of these.
_TYPES = {"N": int, "INCHES": float, "POINTS": float, "FILE": Path, "FOLDER": Path, "DIR": Path}


class _Parser(ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=RawDescriptionHelpFormatter, allow_abbrev=False, **options)

    def add(self, name: str, metavar: str, about: str = "", **options: Any) -> None:
        options.setdefault("type", _TYPES.get(metavar, str))
        self.add_argument(name, metavar=metavar, help=about, **options)

    def repeated(self, flag: str, metavar: str, about: str, default: object = None) -> None:
        self.add(flag, metavar, f"{about}; may be repeated", action="append", default=default)

    def switch(self, flag: str, about: str) -> None:
        self.add_argument(flag, action="store_true", help=about)

    def field_flags(self, *, for_two: bool = False) -> None:
        for role in ("policy", "reference", "mask", "group"):
            self.add(f"--{role}", "FIELD", f"the field that holds the {role}")
        if for_two:
            self.add("--policy-file", "FILE", "of one policy, if the two files hold its references")
            self.repeated("--reference-file", "FILE", "of the reference, for both or for each")
        else:
            self.add("--reference-file", "FILE", "a second file, of the reference")
        self.add("--group-size", "N", "consecutive sequences that share a prompt")

    def estimate_flags(self) -> None:
        about = "or seq-mean-token-mean, -token-sum or -token-sum-norm"
        self.add("--aggregate", "HOW", about, default="token-mean")
        self.add("--length", "LENGTH", "the fixed length of seq-mean-token-sum-norm", type=float)
        self.switch("--on-policy", "the tokens were drawn exactly as they are scored")
        self.add("--out", "DIR", "also write tables and figures")
        self.switch("--json", "print JSON")


def parser() -> ArgumentParser:
    purpose = "Monte Carlo estimators of KL(q‖p), measured against exact answers."
    main = _Parser(prog="approxkl", description=purpose, epilog=_EXAMPLES)
    main.add_argument("--version", action="version", version=f"approxkl {__version__}")
    commands = main.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, handler: str, about: str, *examples: str) -> _Parser:
        epilog = f"\n  approxkl {name} ".join(["examples:", *examples]) if examples else None
        one = commands.add_parser(name, help=about, description=about, epilog=epilog)
        one.set_defaults(handler=handler)
        return one

    run = command(
        "run",
        "running:run",
        "run studies, and write their tables and figures",
        "gaussian mine.toml",
        "scoreboard --estimator mine=my_file.py:function",
        "gaussian --vary capped.cap=2,4,8",
    )
    run.add("configs", "CONFIG", "a TOML file or a bundled name; default: all bundled", nargs="*")
    run.add("--out", "DIR", "default: results", default="results")
    run.add("--workers", "N", "threads; default: every usable CPU")
    about = "add your own, or a built-in or a recipe by its name"
    run.repeated("--estimator", "LABEL=FILE:FUNCTION", about, default=[])
    about = "try an estimator at each of these values"
    run.repeated("--vary", "LABEL.PARAMETER=2,4,8", about, default=[])
    run.add("--scheduler", "ADDRESS", "of a Dask cluster to run on")

    figure = command(
        "figure",
        "figures:figure",
        "draw a stored study's figure again, for a paper",
        "results/gaussian",
        'results/gaussian spread --pair "mean shift" --width 3.3 --out figs',
        "results/gaussian spread --font serif --label 'k3=$k_3$'",
    )
    figure.add("folder", "FOLDER", "one study's results")
    figure.add("figure", "FIGURE", "without it, list them", nargs="?")
    figure.repeated("--pair", "NAME", "draw only this")
    figure.repeated("--estimator", "NAME", "draw only this")
    figure.repeated("--where", "COLUMN=1,2", "keep only these values", default=[])
    figure.add("--width", "INCHES", "default: 3.25 for one panel, else 6.25")
    figure.add("--font", "FAMILY", "such as serif")
    figure.add("--font-size", "POINTS", "default: 8")
    about = "rename a series, title or axis, with $maths$ if you like"
    figure.repeated("--label", "NAME=TEXT", about, default=[])
    figure.add("--caption", "TEXT", "your own, for the snippet, with $maths$ if you like")
    figure.add("--out", "DIR", "default: figs", default="figs")
    figure.add("--name", "NAME", "of the files and the LaTeX label; default: the figure's")

    command("list", "configs:list_studies", "list the bundled studies")
    new = command(
        "new", "configs:new", "write a commented starter config", "mine", "mine --like gaussian"
    )
    new.add("name", "NAME")
    new.add("--like", "STUDY", "copy a bundled study instead")

    audit = command(
        "audit",
        "auditing:audit",
        "estimate the KL of saved log-probs, and name what is wrong with them",
        "rollouts.npz --group-size 8",
        "dumps/ --out report",
        "replies.jsonl --reference-file scores.jsonl --max-kl 0.01",
        "batch.pt --policy rollout_log_probs --reference old_log_probs",
    )
    audit.add("files", "FILE", "several, or a folder, are a training run", nargs="*")
    audit.switch("--example", "audit the bundled SmolLM2 sample")
    audit.field_flags()
    audit.estimate_flags()
    audit.switch("--densities", "the values are log-densities, and may be positive")
    audit.switch("--strict", "exit with 1 if a finding is a fault")
    about = "exit with 0 if the KL is below this, 1 if it is above, and 3 if that is undecided"
    audit.add("--max-kl", "KL", about, type=float)

    compare = command(
        "compare",
        "auditing:compare",
        "say which of two KLs is larger, paired by prompt",
        "int8.npz int4.npz --out report",
        "int8.jsonl int4.jsonl --policy-file full.jsonl",
    )
    compare.add("first", "FILE")
    compare.add("second", "FILE", "the difference is this one's KL minus the first's")
    compare.field_flags(for_two=True)
    compare.estimate_flags()

    recipes = command(
        "recipes", "penalties:recipes", "list the KL terms of training frameworks", "rollouts.npz"
    )
    recipes.add("file", "FILE", "show what each would log for these rollouts", nargs="?")
    recipes.field_flags()

    explain = command(
        "explain",
        "penalties:explain",
        "say what a recipe logs and minimises",
        "trl-grpo/k3 rollouts.npz",
    )
    explain.add("recipe", "RECIPE", "a name from `approxkl recipes`, or a TOML file of your own")
    explain.add("file", "FILE", "show what it would log for these rollouts", nargs="?")
    explain.add("--placement", "PLACEMENT", "loss or reward, where a framework offers both")
    explain.field_flags()

    record = command(
        "record",
        "recording:record",
        "sample from a Hugging Face causal model, and score its draws with others",
        "--policy ./tuned --reference ./base --prompts prompts.txt --out rollouts.npz",
        "--policy ./full --reference ./int8 --reference ./int4 --prompts prompts.txt --out runs",
    )
    record.add("--policy", "MODEL", "a name, a folder or an adapter, to sample", required=True)
    about = "one to score the draws; may be repeated, also as LABEL=MODEL"
    record.add("--reference", "MODEL", about, action="append", required=True)
    record.add("--prompts", "FILE", "text, with a prompt on each line", required=True)
    record.add(
        "--out", "FILE", "a new .npz file, or a folder for several references", required=True
    )
    record.add("--completions", "N", "for each prompt; default: 8", default=8)
    record.add("--max-tokens", "N", "default: 64", default=64)
    record.add_argument("--temperature", type=float, default=1.0, help="of all models; default: 1")
    record.switch("--no-chat", "do not apply the policy's chat template")
    record.add("--distributions", "N", "also keep N whole next-token distributions", default=0)
    record.add("--batch-size", "N", "completions that are drawn at once; default: up to 64")
    record.add_argument("--seed", type=int, default=0)
    record.add_argument("--device", default="cpu", help="default: cpu")
    return main
