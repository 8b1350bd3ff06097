"""Which of a file's fields plays which role.

Every trainer has its own names for the same few arrays. A *role* is what an array is for, such as
the policy's log-probs or the mask, and a *field* is its name in the file. Past this module, columns
go by their roles. The two sides and the mask decide the answer, so a fault in them is an error. A
fault in any other field only sets it aside, with a note, unless the user asked for that field.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Literal

from approxkl._core.text import listed, writable

# In order of preference: ours, then the frameworks'. Where a trainer keeps both, the policy as it
# was at sampling comes before the updated one, because the draws are its own.
NAMES = {
    "policy": """logprob policy_logprob policy_logprobs old_per_token_logps per_token_logps
        old_log_probs old_log_prob old_action_log_probs action_log_probs prev_logprobs new_logprobs
        log_probs log_prob""",
    "reference": """ref_logprob ref_per_token_logps ref_log_prob base_action_log_probs ref_logprobs
        reference_policy_logprobs ref_log_probs reference_logprob reference_logprobs
        teacher_log_probs""",
    "mask": """mask completion_mask response_mask response_masks action_mask token_loss_mask
        loss_masks loss_mask token_mask attention_mask""",
    "mask 2": "tool_mask",
    "mask 3": "sample_mask sample_loss_mask",
    "sampler": """sampler_logprob sampling_per_token_logps rollout_log_probs vllm_logprobs
        generation_logprobs""",
    # Whichever state of the trainer's policy is not the "policy".
    "old": """old_logprob old_per_token_logps old_log_probs old_log_prob old_action_log_probs
        prev_logprobs""",
    "updated": "per_token_logps action_log_probs new_logprobs curr_logprobs log_probs log_prob",
    "group": "group groups group_id group_index prompt_id prompt_index uid prompt prompt_ids",
    "sequence": "sequence sequence_id seq seq_id completion_id sample_id",
    "position": "position pos token_index position_ids",
    "step": "step global_step",
    "exact": "exact_kl",
    "tokens": """tokens token token_ids token_id completion_ids response_ids responses
        generated_tokens generated_ids output_ids output_token_ids input_ids""",
    "text": "text token_text token_str",
    "head": "head_logprob",
    "ref head": "head_ref_logprob",
    "in head": "in_head",
    "on_policy": "on_policy",
    "format": "approxkl_format",
}
MASKS = ("mask", "mask 2", "mask 3")  # which are multiplied
STATES = ("old", "updated")  # of the trainer's policy
TOKENS = ("tokens", "text")
HEADS = ("head", "ref head", "in head")  # the first two have several values for each token
LABELS = ("group", "sequence", *TOKENS)  # the roles that need not hold numbers
_HAVE_FLAGS = ("policy", "reference", "mask", "group")
_OF_THE_REFERENCE = {"ref", "reference", "teacher", "base"}  # as in `teacher.logprob`


class NoRollouts(ValueError):
    """The file lacks a side, as a config or a table of metrics does. A folder passes it over."""


@dataclass
class Fields:
    """What the user asked of one file, and what reading it has shown so far."""

    path: str = ""
    wanted: Mapping[str, str] = field(default_factory=dict)  # the user's field, by role
    only: Literal["policy", "reference", None] = None  # the one side to read, as the "policy"
    found: list[str] = field(default_factory=list)
    used: dict[str, str] = field(default_factory=dict)  # by role
    notes: list[str] = field(default_factory=list)
    has_reference: bool = True  # or else two states of the policy stand in for the two sides
    not_drawn: str = ""  # why the tokens are not the policy's draws, if the file says so

    def copy(self) -> "Fields":
        return replace(self, used=dict(self.used), notes=list(self.notes))

    def count_roles(self, names: Iterable[str], roles: Iterable[str] = NAMES) -> int:
        """Count the roles that these names could fill, which tells a header from a title."""
        names = [name for name in names if any(map(str.isalpha, name))]  # not a row of numbers
        return sum(bool(self._ranks(role, names)) for role in roles)

    def pick(self, names: Iterable[str]) -> dict[str, str]:
        """Choose a field for each role, from all that the file has."""
        self.found = list(names)
        if not self.count_roles(self.found, ("policy", "reference")):
            raise NoRollouts(self._lack("policy"))
        for role in sorted(NAMES, key=lambda role: role not in self.wanted):
            if self._is_sought(role):
                self._fill(role)
        if "policy" not in self.used:
            raise ValueError(self._lack("policy"))
        if "reference" not in self.used and not self.only:
            self._do_without_reference()
        if {"approxkl_format", "prompts", "exact_kl"} <= {*self.found}:
            # A recording may lack the flag. Its format's version, 1, then serves as a true one.
            self.used.setdefault("on_policy", "approxkl_format")
        self.used = {role: self.used[role] for role in NAMES if role in self.used}
        self._note_masks()
        return self.used

    def set_aside(self, role: str, cause: object) -> None:
        """Go on without an optional field, or else raise the cause."""
        if role in ("policy", "reference", "format", "mask", *self.wanted):
            raise ValueError(str(cause)) from None
        self.note_unused(self.used.pop(role, f"the {role}"), cause)

    def note_unused(self, name: str, cause: object) -> None:
        cause = re.sub(f"^{re.escape(name)} (?!at )", "it ", str(cause))
        self.notes.append(f"{name} is not used: {cause}")

    @contextmanager
    def in_errors(self) -> Iterator[None]:
        """Add the file's name and its fields to any refusal."""
        try:
            yield
        except ValueError as error:
            kind = NoRollouts if isinstance(error, NoRollouts) else ValueError
            raise kind(refusal(self.path, error, self.found)) from None

    def _is_sought(self, role: str) -> bool:
        if role == "updated":
            return is_named_as("old", self.used.get("policy", ""))
        if role in HEADS:  # which are of the file's own two sides
            sides = [self.used.get(side) for side in ("policy", "reference")]
            return sides == ["logprob", "ref_logprob"]
        if role in MASKS and "mask" in self.wanted:
            return role in self.wanted
        return role != "reference" or not self.only

    def _fill(self, role: str) -> None:
        ranks = self._ranks(role, [name for name in self.found if name not in self.used.values()])
        if not ranks:
            if role in self.wanted:
                raise ValueError(self._lack(role))
            return
        best = [name for rank, name in ranks if rank == ranks[0][0]]
        if len(best) > 1:
            cure = f", or choose with --{role}" if role in _HAVE_FLAGS else ""
            cause = f"{' and '.join(map(repr, best))} could each be the {role}: rename one{cure}"
            if role in ("sequence", "position", "step"):  # rows would be gathered wrongly
                raise ValueError(cause)
            return self.set_aside(role, cause)
        self.used[role] = best[0]
        if role in _HAVE_FLAGS and len(ranks) > 1:
            side, others = self._meaning(role), " or ".join(sorted(name for _, name in ranks[1:]))
            self.notes.append(f"the {side} is {best[0]}, not {others}; --{side} changes that")

    def _meaning(self, role: str) -> str:
        """In a file of the reference alone, its log-probs are read as the "policy"."""
        return "reference" if role == "policy" and self.only == "reference" else role

    def _ranks(self, role: str, names: Iterable[str]) -> list[tuple[tuple[bool, bool, int], str]]:
        """Rank the names that could fill a role, best first.

        A whole name beats a nested one's last part, and an exact spelling beats a loose one.
        """
        meaning, ranks = self._meaning(role), []
        if role in self.wanted:
            usual = [self.wanted[role]]
        elif meaning != role:
            usual = NAMES["reference"].split() + NAMES["policy"].split()
        else:
            usual = NAMES[role].split()
        for name in names:
            parents, _, last = name.rpartition(".")
            usual_last = usual
            if is_of_the_reference(parents):
                if meaning in ("policy", "sampler", *STATES):
                    usual_last = []
                elif meaning == "reference" and role not in self.wanted:
                    usual_last = usual + NAMES["policy"].split()
            matches = [
                (is_nested, form != one, place)
                for is_nested, form, candidates in ((False, name, usual), (True, last, usual_last))
                for place, one in enumerate(candidates)
                if _loosely(form) == _loosely(one)
            ]
            if matches:
                ranks.append((min(matches), name))
        return sorted(ranks)

    def _do_without_reference(self) -> None:
        """Most trainers save no reference, but often two states of the policy."""
        policy = self.used["policy"]
        if "policy" in self.wanted or not self.used.keys() & {"sampler", "updated"}:
            raise NoRollouts(self._lack("reference"))
        if "sampler" in self.used:
            q, p, what = self.used.pop("sampler"), policy, "the gap between sampler and trainer"
        else:
            q, p, what = policy, self.used.pop("updated"), "the size of the update"
        self.used |= {"policy": q, "reference": p}
        self.used.pop("exact", None)  # which is of some other pair
        self.has_reference = False
        self.notes.insert(0, f"there is no reference, so q is {q}, p is {p}, and the KL is {what}")

    def _note_masks(self) -> None:
        mask = self.used.get("mask", "")
        if _loosely(mask).endswith("attentionmask"):
            self.notes.append(
                f"{mask} may cover the prompt, whose tokens the policy did not draw: "
                "if so, save a mask of the completion"
            )
        mentioned = {name for _, name in self._ranks("mask", self.found)} | {*self.used.values()}
        unused = [
            name
            for name in self.found
            if _loosely(name).endswith(("mask", "masks"))
            if "prompt" not in _loosely(name) and name not in mentioned
        ]
        if unused:
            both = "*".join(filter(None, [*map(self.used.get, MASKS), unused[0]]))
            self.notes.append(f"no use is made of {listed(unused)}; --mask '{both}' would apply it")

    def _lack(self, role: str) -> str:
        flag = self._meaning(role).split()[0]
        if role in self.wanted:
            return f"there is no field {self.wanted[role]!r} for --{flag}"
        elsewhere = " or --reference-file" if role == "reference" else ""
        return (
            f"no field holds the {flag}'s log-probs: name one with --{flag}{elsewhere}, "
            f"or save them as {NAMES[flag].split()[0]}"
        )


def is_of_the_reference(name: str) -> bool:
    return bool(_OF_THE_REFERENCE & set(re.split(r"[\W_]+", name.casefold())))


def is_named_as(role: str, name: str) -> bool:
    return bool(Fields().count_roles([name], [role]))


def drawn_from(names: Sequence[str]) -> str | None:
    """Return the field that a file's `on_policy` speaks of, whatever the user chose to read."""
    ranks = Fields()._ranks("sampler", names) or Fields()._ranks("policy", names)
    return ranks[0][1] if ranks else None


def refusal(path: str, cause: object, found: Sequence[str]) -> str:
    message = f"{path}: {cause}" if path else str(cause)
    if found:
        message += ". Fields found: " + ", ".join(found[:40]) + (", …" if len(found) > 40 else "")
    return writable(message)


@lru_cache(maxsize=4096)
def _loosely(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))
