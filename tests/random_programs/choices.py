"""Every decision of the generator, drawn from a `random.Random` or from Hypothesis's stand-in, which shrinks."""


class Choices:
    """Hypothesis shrinks each draw towards 0, so the plainest option comes first."""

    def __init__(self, random):
        self.random = random

    def between(self, low, high):
        return self.random.randint(low, high)

    def chance(self, percent):
        return self.between(0, 99) >= 100 - percent

    def pick(self, options):
        return options[self.between(0, len(options) - 1)]

    def weighted(self, weights):
        return self.pick([option for option, weight in weights.items() for _ in range(weight)])
