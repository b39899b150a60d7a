from posjax.theory import Protocol, if_positive, maximum, minimum


def random_protocol(rng, bound=10):
    """Returns a protocol of a few rounds of every operation, on a real and an integer input."""
    machines = int(rng.integers(1, 10))
    protocol = Protocol(machines)
    reals = [protocol.input("x", bound=bound), protocol.constant(rng.normal(size=machines))]
    wholes = [protocol.input("k", bound=5, whole=True), protocol.index]

    def pick(words):
        return words[rng.integers(max(0, len(words) - 4), len(words))]

    def pattern():
        return [(rng.integers(machines), i) for i in range(machines) if rng.random() < 0.8]

    operations = [
        lambda a, b: rng.normal() * a + b / 2 - rng.normal(),
        lambda a, b: maximum(a, b, rng.normal()),
        lambda a, b: minimum(a, b),
        lambda a, b: abs(a - b),
        lambda a, b: if_positive(pick(wholes) - 1, a, b),
        lambda a, b: a * protocol.constant(rng.normal(size=machines)) + b * (protocol.index > 0),
    ]
    for number in range(rng.integers(2, 6)):
        if number:
            whole, *arrived = protocol.round(
                *((pick(words), pattern()) for words in [wholes, *[reals] * rng.integers(1, 3)])
            )
            wholes.append(minimum(3, whole - pick(wholes)))
            reals += arrived
        for _ in range(rng.integers(3)):
            reals.append(operations[rng.integers(len(operations))](reals[-1], pick(reals)))
    protocol.output(reals[-1], reals[-2] + reals[0], wholes[-1])
    return protocol
