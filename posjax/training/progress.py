"""A progress bar in a terminal or a notebook, and plain lines elsewhere."""

import sys
import time

import tqdm

from posjax.types import Json

_SECONDS_BETWEEN_LINES = 10


class Progress:
    """Shows training progress. Call it with each new row of `metrics.jsonl`."""

    def __init__(self, total_steps: int, first_step: int = 0, shown: bool = True) -> None:
        self._total, self._shown = total_steps, shown
        # A notebook's stream is not a terminal, but it can redraw a line too.
        redraws = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._bar: tqdm.tqdm | None = None
        if shown and redraws:
            self._bar = tqdm.tqdm(
                total=total_steps, initial=first_step, unit="step", dynamic_ncols=True
            )
        # Speed is measured from the first row, which excludes the time of compilation.
        self._first: tuple[int, float] | None = None
        self._last_line = -float("inf")

    def __call__(self, row: Json) -> None:
        (validation,) = (value for name, value in row.items() if name.startswith("validation"))
        losses = f"loss {row['loss']:.2e}, validation {validation:.2e}"
        if self._bar is not None:
            self._bar.set_postfix_str(losses, refresh=False)
            self._bar.update(row["step"] - self._bar.n)
        elif self._shown:
            self._print_line(row["step"], losses)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _print_line(self, step: int, losses: str) -> None:
        now = time.monotonic()
        first_step, first_time = self._first = self._first or (step, now)
        if step < self._total and now - self._last_line < _SECONDS_BETWEEN_LINES:
            return
        line = f"step {step}/{self._total}: {losses}"
        if step > first_step:
            left = (self._total - step) * (now - first_time) / (step - first_step)
            line += f", {tqdm.tqdm.format_interval(left)} left"
        print(line, file=sys.stderr, flush=True)
        self._last_line = now
