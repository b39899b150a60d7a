"""Handwritten digits, read as 8 rows of 8 pixels: positional against standard attention.

The 1,797 images come with scikit-learn. They are the test set of *Optical Recognition of
Handwritten Digits* (Alpaydin and Kaynak, 1998, UCI Machine Learning Repository).

    python examples/digits.py
"""

import argparse

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import posjax


def digits_task() -> posjax.Task:
    """A quarter of the images are the test. `from_arrays` holds a tenth of the rest out."""
    digits = load_digits()
    x, x_test, y, y_test = train_test_split(
        digits.images / 16, digits.target, stratify=digits.target, random_state=0
    )
    return posjax.Task.from_arrays(x, y, num_classes=10, tests={"unseen": (x_test, y_test)})


def accuracies(task: posjax.Task, model: str, rates: list[float], **settings: int) -> list[float]:
    """Each seed's test accuracy, at the rate whose seeds do best on the validation images."""
    sizes = {"num_layers": 2, "width": 32, "mlp_width": 64, "num_heads": 4, "weight_decay": 0.1}
    runs = [posjax.fit(task, model=model, learning_rate=r, **sizes, **settings) for r in rates]
    results = [run.results for run in runs if run.results]
    best = max(results, key=lambda result: result["metrics"]["validation"]["accuracy"])
    seeds = best["seeds"].values() if "seeds" in best else [best["metrics"]]
    return [scores["tests"]["unseen"]["accuracy"] for scores in seeds]


def main(arguments: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--num_seeds", type=int, default=3)
    parser.add_argument("--rates", type=float, nargs="+", default=[0.003, 0.01, 0.03])
    settings, task, medians = vars(parser.parse_args(arguments)), digits_task(), {}
    for model in ("positional", "standard"):
        scores = accuracies(task, model, **settings)
        medians[model] = float(np.median(scores))
        print(f"{model}: {medians[model]:.1%}, from {min(scores):.1%} to {max(scores):.1%}")
    return medians


if __name__ == "__main__":
    main()
