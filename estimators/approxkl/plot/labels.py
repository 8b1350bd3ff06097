"""A user's labels: new names for what a figure says, and the only text in which $ starts maths."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from matplotlib.mathtext import MathTextParser

from approxkl.plot.maths import portable, stand_ins
from approxkl.tables.escaping import latex

_MATHS = re.compile(r"(?<!\\)(\$.+?(?<!\\)\$)")


@dataclass(frozen=True)
class Labels:
    by_name: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, label in self.by_name.items():
            if not (isinstance(name, str) and name.strip() and isinstance(label, str)):
                raise ValueError(f"labels must map names to text, not {name!r} to {label!r}")
            for maths in _MATHS.findall(label):
                try:
                    MathTextParser("path").parse(maths)
                except ValueError as error:
                    cause = str(error).strip().splitlines()[-1]
                    raise ValueError(
                        rf"the label {label} is not valid maths ({cause}): write \$ for a dollar"
                    ) from None

    def pieces(self, text: str) -> Iterator[tuple[str, bool]]:
        """Yield the relabelled text in pieces, and whether each is maths."""
        for index, part in enumerate(self._split(text)):
            for at, piece in enumerate(_MATHS.split(self.by_name[part]) if index % 2 else [part]):
                is_maths = at % 2 == 1
                yield piece.replace(r"\$", "$") if index % 2 and not is_maths else piece, is_maths

    def found_in(self, text: str) -> set[str]:
        return set(self._split(text)[1::2])

    def text(self, text: str) -> str:
        return "".join(piece for piece, _ in self.pieces(text))

    def latex(self, text: str) -> str:
        return "".join(portable(one) if maths else latex(one) for one, maths in self.pieces(text))

    def definitions(self, text: str) -> list[str]:
        """Return the LaTeX that must come before this text, for its maths."""
        return stand_ins(" ".join(piece for piece, is_maths in self.pieces(text) if is_maths))

    def _split(self, text: str) -> list[str]:
        """Put names at the odd places. A name is whole words: k3 is no part of token-k3."""
        names = "|".join(map(re.escape, sorted(self.by_name, key=len, reverse=True)))
        return re.split(rf"(?<![\w-])({names})(?![\w-])", text) if names else [text]
