"""`approxkl record`."""

import re
from argparse import Namespace
from pathlib import Path

from approxkl._core import checks
from approxkl.io import recording
from approxkl.io.recorder import condensing_note
from approxkl.io.rollouts import require_new_npz, save


def record(options: Namespace) -> None:
    references = _by_file(options.reference, options.out)
    settings = recording.Settings(
        options.completions,
        options.max_tokens,
        options.temperature,
        not options.no_chat,
        checks.count("--seed", options.seed, least=0),
        options.device,
        options.batch_size,
        options.distributions,
    )
    prompts = recording.read_prompts(options.prompts)
    if options.out not in references:
        options.out.mkdir(parents=True, exist_ok=True)
    for path in references:
        require_new_npz(path)
    failures = []
    for path, arrays in recording.recordings(options.policy, references, prompts, settings).items():
        try:
            save(arrays, path)
        except ValueError as error:  # the other files are still to be saved
            failures.append(str(error))
        else:
            print(f"{path} has {arrays['mask'].sum():,} tokens; {condensing_note(arrays)}.")
    if failures:
        raise ValueError("; ".join(failures))
    files = [str(path) for path in references][:2]
    print("Next: approxkl", "compare" if len(files) > 1 else "audit", *files)


def _by_file(references: list[str], out: Path) -> dict[Path, str]:
    """Name each reference's file. Of several, each is LABEL=MODEL, or goes by its last part."""
    if len(references) > 1 and (out.suffix == ".npz" or out.is_file()):
        raise ValueError(f"--out {out}: for several references, name a folder")
    files = {}
    for given in references:
        labelled = None if Path(given).exists() else re.fullmatch(r"(\w[\w.-]*)=(.+)", given)
        label, model = labelled.groups() if labelled else (Path(given).resolve().name, given)
        is_one_file = len(references) == 1 and (out.suffix == ".npz" or not labelled)
        files[out if is_one_file else out / f"{label}.npz"] = model
    if len({str(path).casefold() for path in files}) < len(references):
        raise ValueError("two references would share a file: label each, as in int8=./model")
    return files
