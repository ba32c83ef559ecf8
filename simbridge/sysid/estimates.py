"""A fitted value, and how well the data pin it down."""

from dataclasses import dataclass

from reconstruct.scene.manifest import PhysicalValue


@dataclass(frozen=True)
class Estimate:
    value: float
    uncertainty: float | None  # Half the width of its 95% interval. None if the data cannot determine it.

    def to_physical(self) -> PhysicalValue[float]:
        source = "assumed" if self.uncertainty is None else "identified"
        return PhysicalValue[float].model_validate(vars(self) | {"source": source})

    def __str__(self) -> str:
        return (
            f"{self.value:z.4f} ?"
            if self.uncertainty is None
            else f"{self.value:z.4f} ±{self.uncertainty:.4f}"
        )
