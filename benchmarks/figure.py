from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    what: str
    value: float
    unit: str
    at_most: float | None
    baseline: str

    @property
    def met(self) -> bool:
        return self.at_most is None or self.value <= self.at_most

    def __str__(self) -> str:
        verdict = "" if self.at_most is None else "ok" if self.met else "MISSED"
        target = "" if self.at_most is None else f"at most {self.at_most:g}{self.unit}; "
        return f"{verdict:7}{self.what}: {self.value:.3g}{self.unit} ({target}{self.baseline})"
